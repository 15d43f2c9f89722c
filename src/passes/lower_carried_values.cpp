// Each value that a loop carries, or that a branch yields, gets a buffer. Passing the value becomes
// a store, and its Carried and Result nodes become loads. A load is a snapshot, so the stores at
// the end of an iteration cannot disturb one another, even if they swap two values.

#include <utility>

#include "ir/builder/typing.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

void store_whole(Node* buffer, Node* value, const Location& where, Block& block) {
  if (value->op == Op::Undefined) return;
  Node store = whole_access(Op::Store, buffer, value->shape, where);
  store.args.push_back(value);
  buffer->graph->append(block, std::move(store));
}

/// Turns each of `nodes` into a load of its buffer, so that its users need not change.
void load_whole(const Nodes& buffers, const Nodes& nodes, Nodes& statements, size_t position) {
  for (size_t i = 0; i < nodes.size(); ++i) {
    Node* node = nodes[i];
    node->graph->redefine(node, whole_access(Op::Load, buffers[i], node->shape, node->where));
  }
  statements.insert(statements.begin() + position, nodes.begin(), nodes.end());
}

/// The buffers of one loop or branch, and for a loop the values that they hold in this iteration.
struct Variables {
  Nodes buffers;
  Nodes current;
};

void pass_values(Node* terminator, const Variables& to, Block& block) {
  const Nodes values = std::exchange(terminator->args, {});
  for (size_t i = 0; i < values.size(); ++i) {
    const bool unchanged = !to.current.empty() && values[i] == to.current[i];
    if (!unchanged) store_whole(to.buffers[i], values[i], terminator->where, block);
  }
}

void lower_owner(Node* node, Block& block, const Variables& outer_loop);

/// Yield passes its values to `owner`. Break and Continue pass theirs to `loop`.
void lower_passed_values(Block& block, const Variables& owner, const Variables& loop) {
  for (Node* node : std::exchange(block.nodes, {})) {
    if (!node->blocks.empty()) {
      lower_owner(node, block, loop);
      continue;
    }
    if (is_terminator(node->op)) pass_values(node, node->op == Op::Yield ? owner : loop, block);
    if (node->op != Op::Yield) block.nodes.push_back(node);
  }
}

void lower_owner(Node* node, Block& block, const Variables& outer_loop) {
  const Nodes results = std::exchange(node->results, {});
  const NodeSpan initial = node->initial_values();
  Variables own = {{}, std::exchange(node->blocks[0].parameters, {})};
  for (size_t i = 0; i < results.size(); ++i) {
    const Node* like = initial.empty() ? results[i] : initial[i];
    own.buffers.push_back(node->graph->append(
        block,
        {.op = Op::Buffer, .dtype = like->dtype, .shape = like->shape, .where = node->where}));
    if (!initial.empty()) store_whole(own.buffers[i], initial[i], node->where, block);
  }
  node->args.resize(node->args.size() - initial.size());
  for (Block& inner : node->blocks)
    lower_passed_values(inner, own, is_loop(node->op) ? own : outer_loop);
  load_whole(own.buffers, own.current, node->blocks[0].nodes, 0);
  block.nodes.push_back(node);
  load_whole(own.buffers, results, block.nodes, block.nodes.size());
}

}  // namespace

void lower_carried_values(Graph& graph) { lower_passed_values(graph.body, {}, {}); }

}  // namespace tilewright::passes
