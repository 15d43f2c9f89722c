#include "timeline/pool_tracker.h"

#include <algorithm>
#include <cmath>

#include "support/text.h"
#include "tilewright/error.h"
#include "timeline/escape.h"

namespace tilewright::timeline {
namespace {

// Amounts may be fractions, and three times 0.1 must fit in 0.3. This relative tolerance allows for
// such rounding, and still detects one byte too many in pools below a terabyte.
constexpr double kRounding = 1e-12;

// The tolerance for releasing more than is allocated. It is larger, because rounding errors
// accumulate over a long run and must not make a valid timeline fail.
constexpr double kReleaseTolerance = 1e-9;

bool within(double amount, double capacity) { return amount <= capacity * (1 + kRounding); }

}  // namespace

PoolTracker::PoolTracker(const Timeline& timeline, IdTable<Pool, PoolUse>& pools)
    : timeline_(timeline),
      pools_(pools),
      changes_(timeline.memory_changes(), timeline.tasks().size()) {
  // The curves are the largest part of a result, so reserve exactly their size.
  IdTable<Pool, size_t> steps(pools.size());
  for (const MemoryChange& change : timeline.memory_changes()) ++steps[change.pool];
  steps.for_each([&](PoolId pool, size_t count) { pools_[pool].curve.reserve(count); });
}

const std::vector<Request>& PoolTracker::requests(TaskId task) {
  const auto add = [&](const MemoryChange& change) {
    if (change.amount < 0) return;
    for (Request& request : requests_) {
      if (request.pool != change.pool) continue;
      request.amount += change.amount;
      return;
    }
    requests_.push_back({change.pool, change.amount});
  };
  requests_.clear();
  changes_.for_each(task, add);
  if (const TaskId partner = timeline_.tasks()[task].partner) changes_.for_each(partner, add);
  return requests_;
}

bool PoolTracker::fits(const Request& request) const {
  return within(pools_[request.pool].left + request.amount,
                timeline_.pools()[request.pool].capacity);
}

bool PoolTracker::fits_when_empty(const Request& request) const {
  return within(request.amount, timeline_.pools()[request.pool].capacity);
}

std::optional<Request> PoolTracker::first_unmet_request(TaskId task) {
  for (const Request& request : requests(task)) {
    if (!fits(request)) return request;
  }
  return std::nullopt;
}

void PoolTracker::allocate(TaskId task, double now) {
  for (const auto& [pool, amount] : requests(task)) {
    PoolUse& use = pools_[pool];
    use.left += amount;
    if (std::isinf(use.left)) {
      throw ArgumentError(cat("timeline: the memory in ", in_quotes(timeline_.pools()[pool].name),
                              " overflows; use a larger unit"));
    }
    use.peak = std::max(use.peak, use.left);
    use.curve.push_back({now, use.left});
  }
}

void PoolTracker::apply_release(const MemoryChange& change, double now) {
  PoolUse& use = pools_[change.pool];
  const double level = use.left + change.amount;
  if (level < -kReleaseTolerance * use.peak) {
    throw ArgumentError(
        cat("timeline: ", in_quotes(timeline_.label(change.task)), " releases ",
            number_text(-change.amount), " of ", in_quotes(timeline_.pools()[change.pool].name),
            " at time ", number_text(now), ", when only ", number_text(use.left), " is allocated"));
  }
  use.left = level <= kRounding * use.peak ? 0 : level;
  use.curve.push_back({now, use.left});
}

}  // namespace tilewright::timeline
