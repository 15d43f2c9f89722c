// Back ends count only upwards. This runs after guard_accesses, which could prove little about a
// position that is computed from a count.

#include "ir/arith.h"
#include "passes/passes.h"

namespace tilewright::passes {

using namespace ir;

void lower_descending_loops(Graph& graph) {
  walk(graph.body, [&](Node* loop) {
    if (loop->op != Op::For || !loop->index()->find<attr::Descending>()) return;
    Node* index = loop->index();
    Node* trips = trip_count(index);
    Node* count = graph.add({.op = Op::Index,
                             .dtype = DType::Int64,
                             .args = {graph.integer(0), trips, graph.integer(1)},
                             .where = index->where},
                            index->scope);
    Node* start = add(index->start(), mul(sub(add(trips, -1), count), index->step()));
    Substitution replace;
    replace.bind(index, start);
    if (Node* size = tile_extent(index); size->op == Op::Size)
      replace.bind(size, max(min(index->step(), sub(index->stop(), start)), 1));
    loop->set(Role::Index, count);
    walk(loop->blocks[0], [&](Node* node) {
      node->args = replace(node->args);
      node->shape = replace(node->shape);
      // The bounds of an inner loop are operands of its index, which is in no block.
      for (Node* inner : node->indices()) inner->args = replace(inner->args);
    });
  });
}

}  // namespace tilewright::passes
