#pragma once

#include <functional>
#include <string>

#include "pipeline/plan.h"

namespace tilewright::pipeline {

/// "row 1, column 3"
std::string place(size_t row, size_t column);

/// Says where the user will find the action at an index of a rank's row.
using Locate = std::function<std::string(int rank, size_t index)>;

/// For rows that came from no file.
std::string place_in_rows(int rank, size_t index);

/// The rows as a schedule, or a `ScheduleError` with the place and the cause of their first fault.
Schedule checked(Rows rows, const Locate& locate);

}  // namespace tilewright::pipeline
