#pragma once

// The ways to find a schedule. Effort is counted in actions visited and never in time, so that a
// result does not depend on the machine.

#include <optional>

#include "pipeline/search/problem.h"

namespace tilewright::pipeline {

/// No schedule within the room has a lower score.
double lower_bound(const Problem& problem, bool may_offload = false);

/// The best that list scheduling gives, with its rules tuned to the problem. One microbatch must
/// fit.
Solution construct(const Problem& problem, int64_t effort, Random& random);

/// The same, but it plans for more room than there is and offloads the excess. Each stage's
/// activations must fit. It stops early at `goal`.
Solution construct_with_offloads(const Problem& problem, double goal, int64_t effort,
                                 Random& random);

/// Improves `best` by local search. It must have no offloads, and take its microbatches in order.
void refine(const Problem& problem, Solution& best, int64_t effort, Random& random);

/// Looks among all schedules for a better one than `best`. Returns whether it got through them,
/// which proves `best` optimal.
bool search_exactly(const Problem& problem, Solution& best, int64_t effort);

/// `rows` with the offloads that make them fit, if any do.
std::optional<Rows> add_offloads(const Problem& problem, const Rows& rows);

}  // namespace tilewright::pipeline
