#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "support/text.h"

namespace tilewright::check {

/// One index of a loop, in one iteration.
struct Step {
  const ir::Node* index;
  int64_t start;
  int64_t size;
};

/// "line 7"
inline std::string line_of(const ir::Node* node) { return cat("line ", node->where.line); }

/// "iteration 3 (line 5), 64:128 (line 7)", or "" outside any loop.
inline std::string iteration_text(std::span<const Step> steps) {
  const auto text = [](const Step& step) {
    const bool is_span = step.index->op == ir::Op::Index && !ir::is_constant(step.index->step(), 1);
    return cat(step.start, is_span ? cat(":", step.start + step.size) : "", " (",
               line_of(step.index), ")");
  };
  return steps.empty() ? "" : "iteration " + join(steps, ", ", text);
}

/// The current iteration of each loop that is running, which every error reports.
struct Progress {
  std::vector<Step> steps;

  /// `problem` at the line of `site`, with the iteration.
  std::string explain(const ir::Node* site, const std::string& problem) const {
    return site->where.annotate(steps.empty() ? problem
                                              : problem + ", in " + iteration_text(steps));
  }

  template <class... Parts>
  [[noreturn]] void fail(const ir::Node* site, const Parts&... parts) const {
    throw CheckError(explain(site, cat(parts...)));
  }

  /// For a fault between two statements: `role` is shown at the line of `other`.
  [[noreturn]] void fail_with(const ir::Node* site, const std::string& problem,
                              const ir::Node* other, const std::string& role) const {
    throw CheckError(explain(site, problem) + "\n" + other->where.annotate(role));
  }
};

}  // namespace tilewright::check
