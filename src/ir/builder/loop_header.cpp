#include "ir/builder/loop_header.h"

#include <map>
#include <unordered_set>

#include "support/text.h"

namespace tilewright::ir {

void require_repeatable(const Block& header) {
  walk(header, [](const Node* node) {
    const bool stores = node->op == Op::Store && node->memory()->op == Op::Tensor;
    if (!stores && node->op != Op::Print && kind_of(node->op) != OpKind::Staging) return;
    throw KernelError(
        node->where,
        "this stands between two parallel loops, so each inner iteration would repeat it; move it "
        "to a loop of its own, or make the inner loop sequential with tw.steps or range");
  });
}

void require_independent(const Block& header, const Block& body) {
  std::map<int, const Node*> loads;  // by parameter
  std::unordered_set<const Node*> buffers;
  walk(header, [&](const Node* node) {
    if (node->op == Op::Buffer) buffers.insert(node);
    if (node->op == Op::Load && node->memory()->op == Op::Tensor)
      loads.emplace(node->memory()->parameter(), node);
  });
  walk(body, [&](const Node* node) {
    if (node->op != Op::Store) return;
    const Node* memory = node->memory();
    if (buffers.contains(memory)) {
      throw KernelError(node->where,
                        "a value cannot be carried across the iterations of a parallel loop; use "
                        "tw.steps or range, or add to a tensor with tw.accumulate");
    }
    if (memory->op != Op::Tensor || !loads.contains(memory->parameter())) return;
    throw KernelError(
        loads.at(memory->parameter())->where,
        cat("each iteration of the inner parallel loop repeats this load, while others write to ",
            parameter_of(memory).name, " in line ", node->where.line,
            "; write to another tensor, or make the inner loop sequential with tw.steps or range"));
  });
}

}  // namespace tilewright::ir
