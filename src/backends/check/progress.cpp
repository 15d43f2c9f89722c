#include "backends/check/progress.h"

namespace tilewright::check {

std::string iteration_text(std::span<const Step> steps) {
  if (steps.empty()) return "";
  return "iteration " + join(steps, ", ", [](const Step& step) {
           const bool is_span =
               step.index->op == ir::Op::Index && !ir::is_constant(step.index->step(), 1);
           return cat(step.start, is_span ? cat(":", step.start + step.size) : "", " (",
                      line_of(step.index), ")");
         });
}

std::string Progress::explain(const ir::Node* site, const std::string& problem) const {
  return site->where.annotate(steps.empty() ? problem : problem + ", in " + iteration_text(steps));
}

}  // namespace tilewright::check
