#include "autodiff/normalise.h"

#include <algorithm>
#include <utility>

#include "ir/builder/typing.h"
#include "passes/passes.h"
#include "support/stack.h"

namespace tilewright::autodiff {
namespace {

using namespace ir;

/// A branch's result may be saved whichever side ran, so each side must give it some value.
void define_all_results(Graph& graph) {
  walk(graph.body, [&](Node* owner) {
    if (owner->op != Op::If) return;
    for (Block& side : owner->blocks) {
      if (!ends_in_terminator(side) || side.nodes.back()->op != Op::Yield) continue;
      Node* yield = side.nodes.back();
      side.nodes.pop_back();
      for (size_t i = 0; i < yield->args.size(); ++i) {
        const Node* result = owner->results[i];
        if (yield->args[i]->op != Op::Undefined) continue;
        Node* zero = graph.constant({}, result->dtype);
        yield->args[i] = result->rank() == 0 ? zero
                                             : graph.append(side, {.op = Op::Broadcast,
                                                                   .dtype = result->dtype,
                                                                   .args = {zero},
                                                                   .shape = result->shape});
      }
      side.nodes.push_back(yield);
    }
  });
}

void serialise_ragged_loop(Node* outer) {
  Node* loop = ragged_loop_in(outer);
  if (!loop) return;
  serialise_ragged_loop(loop);
  const Nodes indices(loop->indices().begin(), loop->indices().end());
  Block body = loop->blocks[0];
  for (auto index = indices.rbegin(); index != indices.rend(); ++index) {
    const Node level = {.op = Op::For, .args = {*index}, .blocks = {body}, .where = loop->where};
    body.nodes = {loop->graph->add(level, outer->blocks[0].scope)};
  }
  outer->blocks[0].nodes.back() = body.nodes[0];
}

bool is_jump(const Node* node) { return node->op == Op::Break || node->op == Op::Continue; }

/// Whether a statement is a jump, or a branch with one in it.
bool may_leave(const Node* node) {
  if (stack_is_low()) return on_new_stack([&] { return may_leave(node); });
  const auto has_jump = [](const Block& side) {
    return std::ranges::any_of(side.nodes, may_leave);
  };
  return is_jump(node) || (node->op == Op::If && std::ranges::any_of(node->blocks, has_jump));
}

/// Which jump an iteration has taken.
enum Jump : int64_t { kNoJump, kContinued, kBroke };

Node noting(Jump jump, Node* flag) {
  Node store = whole_access(Op::Store, flag, {}, flag->where);
  store.args.push_back(flag->graph->integer(jump));
  return store;
}

void note_jumps(Node* branch, Node* flag, bool& breaks) {
  if (stack_is_low()) return on_new_stack([&] { return note_jumps(branch, flag, breaks); });
  for (Block& side : branch->blocks) {
    for (Node*& node : side.nodes) {
      if (node->op == Op::If) note_jumps(node, flag, breaks);
      if (!is_jump(node)) continue;
      breaks |= node->op == Op::Break;
      node =
          flag->graph->add(noting(node->op == Op::Break ? kBroke : kContinued, flag), side.scope);
    }
  }
}

/// Ends `block`, whose last statement is `branch`, with one that runs `rest` unless that jumped.
void run_unless_jumped(Block& block, Node* branch, const Nodes& rest) {
  Graph& graph = *branch->graph;
  block.nodes.pop_back();
  Node* flag =
      graph.append(block, {.op = Op::Buffer, .dtype = DType::Int64, .where = branch->where});
  graph.append(block, noting(kNoJump, flag));
  block.nodes.push_back(branch);
  bool breaks = false;
  note_jumps(branch, flag, breaks);
  Node* taken = graph.append(block, whole_access(Op::Load, flag, {}, branch->where));
  const auto append_if = [&](Block& to, Jump jump, const Nodes& then) {
    return graph.append(to, {.op = Op::If,
                             .args = {compute(Op::Eq, {taken, graph.integer(jump)})},
                             .blocks = {{then, block.scope}, {{}, block.scope}},
                             .where = branch->where});
  };
  Block& jumped = append_if(block, kNoJump, rest)->blocks[1];
  if (breaks) append_if(jumped, kBroke, {graph.add({.op = Op::Break}, block.scope)});
}

/// Moves the statements that follow a jump into the branch where it was not taken.
void sink_past_jumps(Block& block) {
  if (stack_is_low()) return on_new_stack([&] { return sink_past_jumps(block); });
  const auto first = std::ranges::find_if(block.nodes, may_leave);
  if (first == block.nodes.end()) return;
  Node* branch = *first;
  const Nodes rest(first + 1, block.nodes.end());
  block.nodes.erase(first + 1, block.nodes.end());
  if (is_jump(branch)) return;
  const auto always_jumps = [](const Block& side) {
    return std::ranges::any_of(side.nodes, is_jump);
  };
  const auto leaving = std::ranges::find_if(branch->blocks, always_jumps);
  if (leaving != branch->blocks.end()) {
    Nodes& other = branch->blocks[leaving == branch->blocks.begin() ? 1 : 0].nodes;
    other.insert(other.end(), rest.begin(), rest.end());
  }
  for (Block& side : branch->blocks) sink_past_jumps(side);
  if (leaving != branch->blocks.end() || rest.empty()) return;
  run_unless_jumped(block, branch, rest);
  sink_past_jumps(block.nodes.back()->blocks[0]);
}

}  // namespace

void normalise(Graph& graph) {
  define_all_results(graph);
  passes::lower_carried_values(graph);
  for (Node* statement : graph.body.nodes) serialise_ragged_loop(statement);
  walk(graph.body, [](Node* node) {
    if (is_loop(node->op)) sink_past_jumps(node->blocks[0]);
  });
}

}  // namespace tilewright::autodiff
