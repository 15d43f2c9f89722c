// Runs the methods of the search in turn, on every placement that could still give the best score.

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "pipeline/named.h"
#include "pipeline/search/methods.h"
#include "support/text.h"

namespace tilewright::pipeline {
namespace {

constexpr int kMaxSearchedChunks = 64;

constexpr int64_t kEffortPerAction = 8'000;
constexpr int64_t kMaxEffort = 22'000'000;
constexpr int64_t kLargestExactSize = 64;
constexpr int64_t kExactEffort = 500'000;

/// `items` with each item repeated `times` times.
std::vector<int> repeated(const std::vector<int>& items, int times) {
  std::vector<int> result;
  for (const int item : items) result.insert(result.end(), times, item);
  return result;
}

/// The looped and zigzag placements. Consecutive stages on one rank act as one stage, so the
/// placements for each divisor of `chunks` are included.
std::vector<std::vector<int>> usual_placements(int ranks, int chunks) {
  std::vector<std::vector<int>> placements;
  for (int joined = 1; joined <= chunks; ++joined) {
    if (chunks % joined != 0) continue;
    for (const auto place : {zigzag_placement, looped_placement}) {
      std::vector<int> placement = repeated(place(ranks, chunks / joined), joined);
      if (std::ranges::count(placements, placement) == 0)
        placements.push_back(std::move(placement));
    }
  }
  return placements;
}

void require_placement(const std::vector<int>& placement, int ranks) {
  std::vector<bool> used(ranks);
  for (size_t stage = 0; stage < placement.size(); ++stage) {
    if (placement[stage] < 0 || placement[stage] >= ranks) {
      throw ScheduleError(
          cat("placement[", stage, "] is ", placement[stage], "; the ranks are 0 to ", ranks - 1));
    }
    used[placement[stage]] = true;
  }
  if (const auto idle = std::ranges::find(used, false); idle != used.end()) {
    throw ScheduleError(cat("placement gives rank ", idle - used.begin(), " no stage"));
  }
}

/// `rows` with each stage cut into `parts`.
Rows subdivided(const Rows& rows, int parts) {
  Rows result(rows.size());
  for (size_t rank = 0; rank < rows.size(); ++rank) {
    for (const Action action : rows[rank]) {
      for (int at = 0; at < parts; ++at) {
        const int part = action.kind == Kind::Forward ? at : parts - 1 - at;
        result[rank].push_back(act(action.stage * parts + part, action.kind, action.microbatch));
      }
    }
  }
  return result;
}

/// Calls `visit(rows)` for each published schedule that has the problem's placement.
void for_each_named(const Problem& problem, auto visit) {
  const Shape& shape = problem.shape();
  const int chunks = shape.stages() / shape.ranks;
  for (int parts = 1; parts <= chunks; ++parts) {
    for (const std::string_view name : names()) {
      if (chunks % parts != 0 || !has_chunks(name, chunks / parts)) continue;
      const Schedule smallest = build(name, shape.ranks, 1, chunks / parts);
      if (repeated(smallest.placement(), parts) != shape.placement) continue;
      const Schedule named = build(name, shape.ranks, shape.microbatches, chunks / parts);
      visit(subdivided(Plan::of(named)->rows, parts));
    }
  }
}

/// Renumbers each stage's backwards to be in order, which changes no time and no peak.
Rows in_order(Rows rows, int stages) {
  std::vector<int> backwards(stages);
  for (Row& row : rows) {
    for (Action& action : row) {
      if (computes_input_gradient(action)) action.microbatch = backwards[action.stage]++;
    }
  }
  number_weight_gradients(rows, stages);
  return rows;
}

/// The least memory that any schedule needs on a rank.
double least_memory(const Problem& problem, int rank, bool may_offload) {
  double largest = 0;
  for (const int stage : problem.stages_of[rank]) {
    largest = std::max(largest, problem.model.stages[stage].activations());
  }
  return without_rounding_error(problem.model.fixed_memory[rank] + problem.temporary[rank] +
                                (may_offload ? largest : problem.activations[rank]));
}

bool is_feasible(const Problem& problem, bool may_offload) {
  for (int rank = 0; rank < problem.shape().ranks; ++rank) {
    if (!problem.allows(rank, least_memory(problem, rank, may_offload))) return false;
  }
  return true;
}

[[noreturn]] void refuse_memory(const std::vector<Problem>& problems, const Figure& memory,
                                bool may_offload) {
  const auto needs = [&](const Problem& problem) {
    std::vector<double> least;
    for (int rank = 0; rank < problem.shape().ranks; ++rank)
      least.push_back(least_memory(problem, rank, may_offload));
    return least;
  };
  const std::vector<double> least = needs(*std::ranges::min_element(
      problems, {}, [&](const Problem& problem) { return std::ranges::max(needs(problem)); }));
  throw ScheduleError(
      cat("memory is ", exact_text(memory), ", which no schedule fits; the least that would do is ",
          exact_text(memory.index() == 0 ? Figure(std::ranges::max(least)) : Figure(least))));
}

class Search {
 public:
  Search(std::vector<Problem> problems, bool may_offload)
      : problems_(std::move(problems)),
        may_offload_(may_offload),
        effort_(search_effort(problems_.front()) * 2 / (may_offload ? 3 : 2)) {
    std::ranges::stable_sort(problems_, {}, &Problem::bound);
  }

  Plan run() {
    for_each_improvable([&](Problem& problem, int64_t) { add_named(problem); });
    for_each_improvable(
        [&](Problem& problem, int64_t count) { add_constructed(problem, effort_ / 2 / count); });
    refine_by_halving();
    for_each_improvable([&](Problem& problem, int64_t) { solve_exactly(problem); });
    if (may_offload_) {
      for (Problem& problem : problems_) add_offloaded(problem);
    }

    Candidate& best = candidates_.front();
    if (!best.problem->fits(best.solution.rows))
      throw InternalError("the search exceeded its memory cap");
    const double bound = std::ranges::min_element(problems_, {}, &Problem::bound)->bound;
    return {.name = "search",
            .shape = best.problem->shape(),
            .rows = std::move(best.solution.rows),
            .lower_bound = bound};
  }

 private:
  struct Candidate {
    const Problem* problem;
    Solution solution;
  };

  double best_score() const {
    return candidates_.empty() ? INFINITY : candidates_.front().solution.score;
  }

  /// Keeps the candidates sorted by score. In a tie, the earlier candidate stays ahead.
  void add(const Problem& problem, Solution solution) {
    if (solution.rows.empty()) return;
    const auto place = std::ranges::find_if(candidates_, [&](const Candidate& candidate) {
      return beats(solution.score, candidate.solution.score);
    });
    candidates_.insert(place, {&problem, std::move(solution)});
  }

  bool can_improve(const Problem& problem) const {
    return is_feasible(problem, false) && beats(problem.bound, best_score());
  }

  void for_each_improvable(auto visit) {
    const int64_t count =
        std::ranges::count_if(problems_, [&](const Problem& p) { return can_improve(p); });
    for (Problem& problem : problems_) {
      if (can_improve(problem)) visit(problem, count);
    }
  }

  /// Adds the fastest published schedule that fits. A tie goes to the lower peak on rank 0.
  void add_named(const Problem& problem) {
    Solution best;
    for_each_named(problem, [&](Rows rows) {
      if (!problem.fits(rows)) return;
      rows = in_order(std::move(rows), problem.shape().stages());
      const double score = problem.score(rows);
      const bool better = beats(score, best.score) ||
                          (!beats(best.score, score) &&
                           problem.model.peak(0, rows[0]) < problem.model.peak(0, best.rows[0]));
      if (better) best = {std::move(rows), score};
    });
    add(problem, std::move(best));
  }

  /// Tuning gains little after a few hundred tries, so small problems restart it several times.
  void add_constructed(const Problem& problem, int64_t effort) {
    const int64_t starts = std::clamp<int64_t>(effort / problem.size() / 600, 1, 6);
    for (int64_t start = 0; start < starts && can_improve(problem); ++start) {
      add(problem, construct(problem, effort / starts, random_));
    }
  }

  /// Successive halving: refines all candidates a little, then the better half more, and so on.
  void refine_by_halving() {
    const auto rounds = static_cast<int64_t>(std::bit_width(candidates_.size())) + 1;
    for (int64_t round = 0; round < rounds; ++round) {
      const double to_beat = best_score();
      std::vector<Candidate> previous = std::exchange(candidates_, {});
      const auto is_refined = [&](const Candidate& candidate) {
        return beats(candidate.problem->bound, to_beat);
      };
      const int64_t refined = std::ranges::count_if(previous, is_refined);
      for (Candidate& candidate : previous) {
        if (is_refined(candidate) && can_improve(*candidate.problem)) {
          refine(*candidate.problem, candidate.solution, effort_ / 2 / rounds / refined, random_);
        }
        add(*candidate.problem, std::move(candidate.solution));
      }
      candidates_.resize((candidates_.size() + 1) / 2);
    }
  }

  void solve_exactly(Problem& problem) {
    if (problem.size() > kLargestExactSize) return;
    Solution found{.score = best_score()};
    if (search_exactly(problem, found, kExactEffort)) problem.bound = found.score;
    add(problem, std::move(found));
  }

  /// Offloaded candidates are added last, so that they lose ties against candidates without copies.
  void add_offloaded(Problem& problem) {
    const double bound = lower_bound(problem, true);
    if (beats(bound, best_score())) {
      for_each_named(problem, [&](const Rows& rows) {
        const std::optional<Rows> fitted = add_offloads(problem, rows);
        if (fitted) add(problem, {*fitted, problem.score(*fitted)});
        candidates_.resize(std::min<size_t>(candidates_.size(), 1));
      });
    }
    if (beats(bound, best_score())) {
      add(problem,
          construct_with_offloads(problem, bound, effort_ / 2 / std::ssize(problems_), random_));
    }
    problem.bound = bound;
  }

  std::vector<Problem> problems_;
  const bool may_offload_;
  const int64_t effort_;
  std::vector<Candidate> candidates_;
  Random random_;
};

}  // namespace

int64_t search_effort(const Problem& problem) {
  return std::min(kMaxEffort, kEffortPerAction * problem.size());
}

Plan solve(Problem problem) { return Search({std::move(problem)}, false).run(); }

Schedule search(int64_t ranks, int64_t microbatches, const Costs& costs,
                const SearchOptions& options) {
  require_size(ranks, options.chunks, microbatches, kMaxSearchedPasses);
  const int rank_count = static_cast<int>(ranks);
  int64_t chunks = options.chunks;
  if (const int64_t stages = std::ssize(options.placement); stages > 0) {
    require_size(1, stages, microbatches, kMaxSearchedPasses);
    require_placement(options.placement, rank_count);
    if (chunks > 1 && stages != ranks * chunks) {
      throw ScheduleError(
          cat("placement has ", stages, " stages, but ranks x chunks is ", ranks * chunks));
    }
    chunks = (stages + ranks - 1) / ranks;
  }
  if (chunks > kMaxSearchedChunks) {
    throw ScheduleError(
        cat("chunks is ", chunks, "; the limit for a search is ", kMaxSearchedChunks));
  }
  const std::vector<double> cap = caps(options.memory, rank_count);

  std::vector<Problem> problems;
  for (std::vector<int>& placement : options.placement.empty()
                                         ? usual_placements(rank_count, static_cast<int>(chunks))
                                         : std::vector<std::vector<int>>{options.placement}) {
    const Shape shape{rank_count, static_cast<int>(microbatches), std::move(placement)};
    problems.emplace_back(CostModel(shape, costs), cap, options.objective);
  }
  const bool may_offload = costs.offload_bandwidth.has_value();
  const auto infeasible = [&](const Problem& problem) {
    return !is_feasible(problem, may_offload);
  };
  if (std::ranges::all_of(problems, infeasible))
    refuse_memory(problems, options.memory.value_or(INFINITY), may_offload);
  std::erase_if(problems, infeasible);
  for (Problem& problem : problems)
    problem.bound = is_feasible(problem, false) ? lower_bound(problem) : INFINITY;

  Plan plan = Search(std::move(problems), may_offload).run();
  // If the result meets the bound, rounding must not leave the bound above the result.
  const Report report = simulate(Plan::unchecked(plan), costs);
  const double score = options.objective == Objective::Span ? report.span : report.makespan;
  if (!beats(*plan.lower_bound, score) && !beats(score, *plan.lower_bound))
    plan.lower_bound = score;
  return Plan::unchecked(std::move(plan));
}

}  // namespace tilewright::pipeline
