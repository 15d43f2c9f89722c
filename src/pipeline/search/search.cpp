// Runs the methods in turn, on every placement that could still win.

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <utility>

#include "pipeline/named.h"
#include "pipeline/search/methods.h"
#include "support/text.h"

namespace tilewright::pipeline {
namespace {

constexpr int kMostSearchedPasses = 1 << 20;
constexpr int kMostSearchedChunks = 64;

constexpr int64_t kEffortAnAction = 8'000;
constexpr int64_t kMostEffort = 22'000'000;
constexpr int64_t kLargestExactSize = 64;
constexpr int64_t kExactEffort = 500'000;

/// Each item `times` over.
std::vector<int> stretched(const std::vector<int>& items, int times) {
  std::vector<int> result;
  for (const int item : items) result.insert(result.end(), times, item);
  return result;
}

/// Stages that follow each other on one rank act as one, so fewer chunks are among the choices.
std::vector<std::vector<int>> usual_placements(int ranks, int chunks) {
  std::vector<std::vector<int>> placements;
  for (int joined = 1; joined <= chunks; ++joined) {
    if (chunks % joined != 0) continue;
    for (const auto place : {zigzag_placement, looped_placement}) {
      std::vector<int> placement = stretched(place(ranks, chunks / joined), joined);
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

/// The published schedules that have the problem's placement.
void for_each_named(const Problem& problem, auto visit) {
  const Shape& shape = problem.shape();
  const int chunks = shape.stages() / shape.ranks;
  for (int parts = 1; parts <= chunks; ++parts) {
    for (const std::string_view name : names()) {
      if (chunks % parts != 0 || !has_chunks(name, chunks / parts)) continue;
      if (stretched(build(name, shape.ranks, 1, chunks / parts).placement(), parts) !=
          shape.placement)
        continue;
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
      if (propagates(action)) action.microbatch = backwards[action.stage]++;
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
  return tidied(problem.model.fixed_memory[rank] + problem.temporary(rank) +
                (may_offload ? largest : problem.activations(rank)));
}

bool is_feasible(const Problem& problem, bool may_offload) {
  for (int rank = 0; rank < problem.shape().ranks; ++rank) {
    if (!problem.allows(rank, least_memory(problem, rank, may_offload))) return false;
  }
  return true;
}

/// With all the digits that it takes for the number to be used as it is printed.
std::string exact_text(double value) {
  std::string text(32, '\0');
  text.resize(std::to_chars(text.data(), text.data() + text.size(), value).ptr - text.data());
  return text;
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
  if (const double* cap = std::get_if<double>(&memory)) {
    throw ScheduleError(cat("memory is ", exact_text(*cap),
                            ", which no schedule fits; the least that would do is ",
                            exact_text(std::ranges::max(least))));
  }
  throw ScheduleError(cat("memory is ", tuple_text(std::get<1>(memory), exact_text),
                          ", which no schedule fits; the least that would do is ",
                          tuple_text(least, exact_text)));
}

class Search {
 public:
  Search(std::vector<Problem> problems, bool may_offload)
      : problems_(std::move(problems)),
        may_offload_(may_offload),
        effort_(std::min(kMostEffort, kEffortAnAction * problems_.front().size()) * 2 /
                (may_offload ? 3 : 2)) {
    std::ranges::stable_sort(problems_, {}, &Problem::bound);
  }

  Plan run() {
    for_each_open([&](Problem& problem, int64_t) { enter_named(problem); });
    for_each_open(
        [&](Problem& problem, int64_t open) { enter_constructed(problem, effort_ / 2 / open); });
    race();
    for_each_open([&](Problem& problem, int64_t) { settle_exactly(problem); });
    if (may_offload_) {
      for (Problem& problem : problems_) enter_offloaded(problem);
    }

    Entry& best = entries_.front();
    const double bound = std::ranges::min_element(problems_, {}, &Problem::bound)->bound;
    return {.name = "search",
            .shape = best.problem->shape(),
            .rows = std::move(best.solution.rows),
            .lower_bound = bound};
  }

 private:
  struct Entry {
    const Problem* problem;
    Solution solution;
  };

  double best_score() const {
    return entries_.empty() ? INFINITY : entries_.front().solution.score;
  }

  /// Keeps the entries best first. Of two that are as good, the earlier stays ahead.
  void enter(const Problem& problem, Solution solution) {
    if (solution.rows.empty()) return;
    const auto place = std::ranges::find_if(
        entries_, [&](const Entry& entry) { return beats(solution.score, entry.solution.score); });
    entries_.insert(place, {&problem, std::move(solution)});
  }

  bool is_open(const Problem& problem) const {
    return is_feasible(problem, false) && beats(problem.bound, best_score());
  }

  void for_each_open(auto visit) {
    const int64_t open =
        std::ranges::count_if(problems_, [&](const Problem& p) { return is_open(p); });
    for (Problem& problem : problems_) {
      if (is_open(problem)) visit(problem, open);
    }
  }

  /// The fastest that fits, and of those the smallest.
  void enter_named(const Problem& problem) {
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
    enter(problem, std::move(best));
  }

  /// Tuning gains little after some hundreds of tries, so small problems start afresh instead.
  void enter_constructed(const Problem& problem, int64_t effort) {
    const int64_t starts = std::clamp<int64_t>(effort / problem.size() / 600, 1, 6);
    for (int64_t start = 0; start < starts && is_open(problem); ++start) {
      enter(problem, construct(problem, effort / starts, random_));
    }
  }

  /// Refines all entries a little, the better half of them more, and so on.
  void race() {
    const auto rounds = static_cast<int64_t>(std::bit_width(entries_.size())) + 1;
    for (int64_t round = 0; round < rounds; ++round) {
      const double to_beat = best_score();
      std::vector<Entry> field = std::exchange(entries_, {});
      const auto runs = [&](const Entry& entry) { return beats(entry.problem->bound, to_beat); };
      const int64_t runners = std::ranges::count_if(field, runs);
      for (Entry& entry : field) {
        if (runs(entry) && is_open(*entry.problem)) {
          refine(*entry.problem, entry.solution, effort_ / 2 / rounds / runners, random_);
        }
        enter(*entry.problem, std::move(entry.solution));
      }
      entries_.resize((entries_.size() + 1) / 2);
    }
  }

  void settle_exactly(Problem& problem) {
    if (problem.size() > kLargestExactSize) return;
    Solution found{.score = best_score()};
    if (search_exactly(problem, found, kExactEffort)) problem.bound = found.score;
    enter(problem, std::move(found));
  }

  /// Only an offload that makes the step faster is worth its copies, so these entries come last.
  void enter_offloaded(Problem& problem) {
    const double bound = lower_bound(problem, true);
    if (beats(bound, best_score())) {
      for_each_named(problem, [&](const Rows& rows) {
        const std::optional<Rows> fitted = add_offloads(problem, rows);
        if (fitted) enter(problem, {*fitted, problem.score(*fitted)});
        entries_.resize(std::min<size_t>(entries_.size(), 1));
      });
    }
    if (beats(bound, best_score())) {
      enter(problem,
            construct_with_offloads(problem, bound, effort_ / 2 / std::ssize(problems_), random_));
    }
    problem.bound = bound;
  }

  std::vector<Problem> problems_;
  const bool may_offload_;
  const int64_t effort_;
  std::vector<Entry> entries_;
  Random random_;
};

}  // namespace

Schedule search(int64_t ranks, int64_t microbatches, const Costs& costs,
                const SearchOptions& options) {
  require_size(ranks, options.chunks, microbatches, kMostSearchedPasses);
  const int rank_count = static_cast<int>(ranks);
  int64_t chunks = options.chunks;
  if (const int64_t stages = std::ssize(options.placement); stages > 0) {
    require_size(1, stages, microbatches, kMostSearchedPasses);
    require_placement(options.placement, rank_count);
    if (chunks > 1 && stages != ranks * chunks) {
      throw ScheduleError(
          cat("placement has ", stages, " stages, but ranks x chunks is ", ranks * chunks));
    }
    chunks = (stages + ranks - 1) / ranks;
  }
  if (chunks > kMostSearchedChunks) {
    throw ScheduleError(
        cat("chunks is ", chunks, "; the limit for a search is ", kMostSearchedChunks));
  }
  const Figure memory = options.memory.value_or(INFINITY);
  const std::vector<double> cap = spread("memory", memory, rank_count, "rank");
  if (std::ranges::any_of(cap, [](double value) { return std::isnan(value); })) {
    throw ScheduleError("memory is nan; it must be a number, or left out for no cap");
  }

  std::vector<Problem> problems;
  for (std::vector<int>& placement : options.placement.empty()
                                         ? usual_placements(rank_count, static_cast<int>(chunks))
                                         : std::vector<std::vector<int>>{options.placement}) {
    const Shape shape{rank_count, static_cast<int>(microbatches), std::move(placement)};
    problems.emplace_back(Model(shape, costs), cap, options.objective);
  }
  const bool may_offload = costs.offload_bandwidth.has_value();
  const auto infeasible = [&](const Problem& problem) {
    return !is_feasible(problem, may_offload);
  };
  if (std::ranges::all_of(problems, infeasible)) refuse_memory(problems, memory, may_offload);
  std::erase_if(problems, infeasible);
  for (Problem& problem : problems)
    problem.bound = is_feasible(problem, false) ? lower_bound(problem) : INFINITY;

  Plan plan = Search(std::move(problems), may_offload).run();
  // Where the bound is met, rounding must not put it above the result.
  const Report report = simulate(Plan::trusted(plan), costs);
  const double score = options.objective == Objective::Span ? report.span : report.makespan;
  if (!beats(*plan.lower_bound, score) && !beats(score, *plan.lower_bound))
    plan.lower_bound = score;
  return Plan::trusted(std::move(plan));
}

}  // namespace tilewright::pipeline
