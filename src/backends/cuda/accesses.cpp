#include "backends/cuda/accesses.h"

#include <algorithm>
#include <unordered_set>

#include "ir/arith.h"

namespace tilewright::cuda {

using ir::Node;
using ir::Op;

std::vector<Access> accesses_of(const Node* statement) {
  std::vector<Access> accesses;
  std::unordered_set<const Node*> seen;
  const auto note_reads = [&](const Node* user) {
    for (Node* operand : user->args) {
      ir::walk_uses(operand, Op::Read, [&](Node* node) {
        if (seen.insert(node).second) accesses.push_back({node->memory(), false, node});
      });
    }
  };
  switch (statement->op) {
    case Op::MatMul:
      for (Node* matrix : statement->args)
        accesses.push_back({matrix->memory(), accesses.empty(), matrix});  // the output is first
      break;
    case Op::Print:
      for (Node* buffer : statement->values()) accesses.push_back({buffer, false});
      break;
    case Op::Let: note_reads(statement); break;
    case Op::Nest:
      for (Node* sink : statement->blocks[0].nodes) {
        note_reads(sink);
        if (sink->op != Op::Check) accesses.push_back({sink->memory(), true, sink});
      }
      break;
    default: break;
  }
  return accesses;
}

Node* inner_axis(const Node* nest) { return ir::nest_axis(*nest->graph, nest->rank() - 1); }

bool is_contiguous(const Access& access, const Node* nest) {
  const Node* node = access.node;
  const bool is_plain =
      node->op == Op::Read || (node->op == Op::Write && node->get<ir::attr::Write>().distinct &&
                               !is_atomic(node->update()));
  const Node* rate = is_plain ? ir::slope(node->offset(), inner_axis(nest)) : nullptr;
  return rate && is_constant(rate, 1);
}

const Node* any_fold(const Node* nest) {
  const ir::Nodes& sinks = nest->blocks[0].nodes;
  const auto fold = std::find_if(sinks.begin(), sinks.end(),
                                 [](const Node* sink) { return sink->op == Op::Fold; });
  return fold == sinks.end() ? nullptr : *fold;
}

}  // namespace tilewright::cuda
