#pragma once

#include <functional>
#include <string>

#include "pipeline/plan.h"

namespace tilewright::pipeline {

/// "row 1, column 3"
std::string place(size_t row, size_t column);

/// Describes for an error message where the action at an index of a rank's row came from.
using Locator = std::function<std::string(int rank, size_t index)>;

/// The `Locator` for rows that did not come from a file.
std::string place_in_rows(int rank, size_t index);

/// The rows as a schedule, or a `ScheduleError` with the place and the cause of their first fault.
Schedule checked(Rows rows, const Locator& locate);

}  // namespace tilewright::pipeline
