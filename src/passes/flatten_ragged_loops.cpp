// The tasks of a ragged loop are its inner iterations, so that threads share one long segment. A
// first loop counts them for each outer iteration, and a running sum numbers them. Each task then
// finds its outer iteration by binary search.
//
// The two loops stay, as sequential loops of one iteration. So their bodies need no change, and
// `continue` still ends the task.

#include <algorithm>
#include <utility>

#include "ir/builder/typing.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

constexpr int64_t kMostTasks = int64_t{1} << 60;

Node* first_parallel_loop(const Block& block) {
  Node* found = nullptr;
  walk(block, [&](Node* node) { found = !found && node->op == Op::Parallel ? node : found; });
  return found;
}

/// Copies a parallel loop as far as the one inside it, and stores the length of that to `counts`.
class CountingLoop {
 public:
  CountingLoop(Node* outer, Node* counts) : graph_(*outer->graph), outer_(outer), counts_(counts) {}

  void append_to(Block& block) { copy(outer_, block); }

 private:
  void copy(Node* node, Block& block) {
    if (node->op == Op::Parallel && node != outer_) return store_count(node, block);
    Node twin = *node;
    for (Block& inner : twin.blocks) inner = {{}, graph_.new_scope()};
    for (Node* index : node->indices()) {
      Node counter = *index;
      counter.args = copied_(index->args);
      copied_.bind(index, graph_.add(std::move(counter), twin.blocks[0].scope));
    }
    twin.args = copied_(node->args);
    twin.shape = copied_(node->shape);
    if (node == outer_) store(graph_.integer(0), twin.blocks[0]);  // in case it continues early
    for (size_t i = 0; i < node->blocks.size(); ++i) {
      for (Node* statement : node->blocks[i].nodes) copy(statement, twin.blocks[i]);
    }
    copied_.bind(node, graph_.append(block, std::move(twin)));
  }

  void store_count(const Node* inner, Block& block) {
    Builder in(graph_, block);
    in.where = inner->where;
    // In floating point, since the product may overflow.
    Node* estimate = cast(counts_->shape[0], DType::Float64);
    for (Node* index : inner->indices())
      estimate = mul(estimate, cast(copied_(trip_count(index)), DType::Float64));
    check(less(estimate, cast(graph_.integer(kMostTasks), DType::Float64)),
          Message() << "this loop has too many iterations to count; check its bounds");
    store(copied_(iteration_count(inner)), block);
  }

  void store(Node* count, Block& block) {
    Node* number = iteration_number(outer_);
    graph_.append(block, {.op = Op::Store,
                          .dtype = DType::Int64,
                          .args = {counts_, graph_.boolean(true), add(copied_(number), 1), count},
                          .attributes = attr::MemoryAccess{},
                          .where = outer_->where});
  }

  Graph& graph_;
  Node* outer_;
  Node* counts_;
  Substitution copied_;
};

/// Turns a parallel loop into sequential ones that run only its iteration `number`.
void keep_one_iteration(Node* loop, Node* number) {
  Graph& graph = *loop->graph;
  const Nodes indices(loop->indices().begin(), loop->indices().end());
  for (size_t i = indices.size(); i-- > 0;) {
    Node* index = indices[i];
    Node* trips = trip_count(index);
    Node* position = i == 0 ? number : compute(Op::Mod, {number, trips});
    number = floordiv(number, trips);
    // The clamp changes nothing, but tells later passes the range.
    Node* start = add(index->start(), mul(position, index->step()));
    start = max(min(start, index->stop()), index->start());
    index->args = {start, min(add(start, index->step()), index->stop()), index->step()};
    index->attributes = {};
    if (i == 0) break;
    Block around = {{}, loop->blocks[0].scope};
    graph.append(around,
                 {.op = Op::For, .args = {index}, .blocks = loop->blocks, .where = loop->where});
    loop->blocks = {around};
  }
  graph.redefine(loop, {.op = Op::For, .args = {indices[0]}});
}

/// The last of the ascending `firsts` that is at most `task`. The very last is above it.
Tile search(const Tile& firsts, const Tile& task, const Location& where) {
  Variable low(0);
  Variable high(firsts.shape(0) - 1);
  const auto halve = [&] {
    const Tile middle = (low.get() + high.get()) >> 1;
    const Tile is_before = firsts.at({middle}) <= task;
    low = tilewright::where(is_before, middle, low.get());
    high = tilewright::where(is_before, high.get(), middle);
  };
  repeat_while([&] { return high.get() - low.get() > 1; }, halve, where);
  return low.get();
}

/// Appends the counting to `body`, and returns the loop of tasks.
Node* flatten_level(Node* outer, Node* inner, Block& body) {
  Builder in(*outer->graph, body);
  in.where = inner->where;
  Node* segments = iteration_count(outer);
  Node* counts = in.pin({.op = Op::Buffer, .dtype = DType::Int64, .shape = {add(segments, 1)}});
  CountingLoop(outer, counts).append_to(body);
  const auto table = Access::wrap<Tensor>(counts);
  store(table, {0}, 0);
  const Tile firsts = cumsum(load(table, {}), 0);
  const Tile tasks = clamp(firsts.at({weak(segments)}), 0, kMostTasks);
  grid(
      tasks,
      [&](const Tile& task) {
        const Tile segment = search(firsts, task, inner->where);
        keep_one_iteration(inner, node_of(task - firsts.at({segment})));
        keep_one_iteration(outer, node_of(segment));
        in.block().nodes.push_back(outer);
      },
      inner->where);
  Node* loop = body.nodes.back();
  body.nodes.pop_back();
  return loop;
}

}  // namespace

void flatten_ragged_loops(Graph& graph) {
  for (Node* statement : std::exchange(graph.body.nodes, {})) {
    while (Node* inner = statement->op == Op::Parallel ? first_parallel_loop(statement->blocks[0])
                                                       : nullptr) {
      statement = flatten_level(statement, inner, graph.body);
      graph.memos.clear();  // the loops' bounds have changed
    }
    graph.body.nodes.push_back(statement);
  }
}

}  // namespace tilewright::passes
