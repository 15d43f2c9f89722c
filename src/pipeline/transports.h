#pragma once

#include <string>

#include "pipeline/plan.h"

namespace tilewright::pipeline {

/// For rows that deadlock if their transfers block, says under which transports they finish. Their
/// messages must pair up.
std::string transport_verdicts(const Shape& shape, const Rows& rows);

}  // namespace tilewright::pipeline
