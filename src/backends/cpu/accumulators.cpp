#include "backends/cpu/accumulators.h"

#include <algorithm>

#include "ir/arith.h"

namespace tilewright::cpu {
namespace {

using ir::Node;
using ir::Op;

/// With the offsets of the fixed tile that `sink` adds to, or else those of its whole tensor.
Accumulator accumulator_of(const Node* sink, const Node* nest) {
  ir::Graph& graph = *nest->graph;
  Node* zero = graph.integer(0);
  const bool of_a_tile = sink->update() == ir::Update::AccumulateTile;
  const ir::Nodes shape = of_a_tile ? nest->shape : ir::extents(sink->memory());
  ir::Substitution at_start(
      [&](const Node* node) { return node->op == Op::Axis ? zero : nullptr; });
  Node* lowest = of_a_tile ? at_start(sink->offset()) : zero;
  Node* highest = lowest;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    Node* stride = of_a_tile ? ir::slope(sink->offset(), ir::nest_axis(graph, axis))
                             : graph.along_axis(Op::Stride, sink->memory(), axis);
    Node* reach = ir::mul(ir::add(shape[axis], -1), stride);
    lowest = ir::add(lowest, ir::min(reach, zero));
    highest = ir::add(highest, ir::max(reach, zero));
  }
  Node* any = ir::less(zero, ir::product(graph, shape));
  return {sink->memory(), of_a_tile, ir::select(any, lowest, zero),
          ir::select(any, highest, graph.integer(-1))};
}

}  // namespace

std::vector<Accumulator> accumulators_of(Node* statement) {
  std::vector<Accumulator> all;
  ir::walk({{statement}}, [&](const Node* nest) {
    for (const Node* sink : nest->op == Op::Nest ? nest->blocks[0].nodes : ir::Nodes{}) {
      if (!is_private(sink->update())) continue;
      const Accumulator found = accumulator_of(sink, nest);
      const auto known = std::ranges::find(all, found.target, &Accumulator::target);
      if (known == all.end()) {
        all.push_back(found);
      } else {
        known->lowest = ir::min(known->lowest, found.lowest);
        known->highest = ir::max(known->highest, found.highest);
      }
    }
  });
  return all;
}

}  // namespace tilewright::cpu
