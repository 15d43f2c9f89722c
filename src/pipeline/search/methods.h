#pragma once

// The methods of the search. Their effort is counted in actions visited and never in time, so that
// a result does not depend on the machine.

#include <optional>

#include "pipeline/search/problem.h"

namespace tilewright::pipeline {

inline constexpr int kMaxSearchedPasses = 1 << 20;

/// The most effort that a whole search spends on the problem.
int64_t search_effort(const Problem& problem);

/// Runs all the methods on a problem that has its bound, and in which one microbatch fits.
Plan solve(Problem problem);

/// No schedule that fits in memory has a lower score.
double lower_bound(const Problem& problem, bool may_offload = false);

/// The best schedule from list scheduling with a tuned policy. One microbatch must fit in memory.
Solution construct(const Problem& problem, int64_t effort, Random& random);

/// Like `construct`, but schedules for more memory than there is and offloads the excess. Each
/// stage's activations must fit. Stops early if the score reaches `goal`.
Solution construct_with_offloads(const Problem& problem, double goal, int64_t effort,
                                 Random& random);

/// Improves `best` by local search. `best` must have no offloads, and take microbatches in order.
void refine(const Problem& problem, Solution& best, int64_t effort, Random& random);

/// Searches all schedules for one that beats `best`, and stores it there. Returns whether the
/// search finished within `effort`, which proves `best` optimal.
bool search_exactly(const Problem& problem, Solution& best, int64_t effort);

/// `rows` with offloads added so that they fit in memory, or nothing if no such offloads are found.
std::optional<Rows> add_offloads(const Problem& problem, const Rows& rows);

}  // namespace tilewright::pipeline
