#pragma once

#include <vector>

#include "timeline/ledger.h"
#include "timeline/schedule.h"

namespace tilewright::timeline {

/// The waits behind a simulation that stopped with tasks left, as `Schedule::deadlock` holds them.
/// Tasks that are merely stuck behind the cycle are left out.
std::vector<Wait> find_deadlock(const Schedule& schedule, Ledger& ledger);

}  // namespace tilewright::timeline
