#pragma once

#include "pipeline/plan.h"

namespace tilewright::pipeline {

/// `Schedule::program` for every rank.
Rows programs(const Plan& plan, const Costs& costs, bool training);

}  // namespace tilewright::pipeline
