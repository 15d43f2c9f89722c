#include <map>

#include "ir/builder/typing.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

/// Enough groups to occupy a large machine, unless their buffers would outgrow the budget.
struct Sizes {
  int64_t most_groups;
  int64_t budget_elements;
  int64_t elements_per_sum;
};
constexpr Sizes kForCpu = {64, 1 << 22, 1024};
constexpr Sizes kForGpu = {1024, 1 << 23, 128};
constexpr int64_t kFewestGroups = 2;

Node* group_count(const Node* loop, const Nodes& targets, const Sizes& sizes) {
  Graph& graph = *loop->graph;
  Node* elements = graph.integer(1);
  for (Node* target : targets) elements = add(elements, product(graph, extents(target)));
  Node* iterations = graph.integer(1);
  for (Node* index : loop->indices()) iterations = mul(iterations, trip_count(index));
  Node* affordable = max(floordiv(graph.integer(sizes.budget_elements), elements), kFewestGroups);
  return max(min(min(iterations, affordable), sizes.most_groups), 1);
}

// By hand, since the language lets no parallel loop write to a buffer from outside it.
void clear(Node* partial, Node* group) {
  Graph& graph = *partial->graph;
  const Nodes shape(partial->shape.begin() + 1, partial->shape.end());
  const int rank = partial->rank() - 1;
  Nodes args = {partial, graph.boolean(true), group};
  for (int axis = 0; axis < rank; ++axis)
    args.push_back(ramp(graph.integer(0), shape[axis], 1, axis, rank));
  args.push_back(graph.constant({}, partial->dtype));
  builder().pin({.op = Op::Store, .dtype = partial->dtype, .args = args, .shape = shape});
}

void add_partial_sums(const Tensor& partial, const Tensor& target, const Sizes& sizes) {
  const auto add_part = [&](Indices index) {
    const Tile old = load(target, index);
    index.insert(index.begin(), all);
    const Tile total = old + sum(load(partial, index), 0);
    index.erase(index.begin());
    store(target, index, total);
  };
  if (target.rank() == 0) return add_part({});
  Tile row = 1;
  for (int axis = 1; axis < target.rank(); ++axis) row = row * target.shape(axis);
  tiles(
      {target.shape(0),
       clamp(floor_divide(sizes.elements_per_sum, row), 1, sizes.elements_per_sum)},
      [&](const Span& rows) {
        if (target.rank() == 1) return add_part({rows});
        tiles(
            {target.shape(-1), sizes.elements_per_sum},
            [&](const Span& columns) {
              add_part({rows, ellipsis, columns});
            },
            builder().where);
      },
      builder().where);
}

void privatise(Node* loop, Block& body, const Sizes& sizes) {
  Nodes stores;
  Nodes targets;
  walk(loop->blocks[0], [&](Node* node) {
    if (node->update != Update::Accumulate) return;
    stores.push_back(node);
    if (!std::count(targets.begin(), targets.end(), node->memory()))
      targets.push_back(node->memory());
  });
  Builder in(*loop->graph, body);
  in.where = loop->where;
  if (!targets.empty()) loop->groups() = group_count(loop, targets, sizes);

  std::map<Node*, Node*> partials;
  for (Node* target : targets) {
    Nodes shape = extents(target);
    shape.insert(shape.begin(), loop->groups());
    partials[target] =
        in.pin({.op = Op::Buffer, .dtype = arithmetic_type(target->dtype), .shape = shape});
  }
  if (!targets.empty()) {
    grid(
        weak(loop->groups()),
        [&](const Tile& group) {
          for (Node* target : targets) clear(partials[target], node_of(group));
        },
        loop->where);
  }
  for (Node* access : stores) {
    Node* group =
        in.graph.intern({.op = Op::Group, .dtype = DType::Int64, .args = {loop->indices()[0]}});
    access->args[0] = partials[access->memory()];
    access->args.insert(access->args.begin() + 2, group);
    access->update = Update::Add;
  }
  body.nodes.push_back(loop);
  for (Node* target : targets) {
    add_partial_sums(Access::wrap<Tensor>(partials[target]), Access::wrap<Tensor>(target), sizes);
  }
}

}  // namespace

void privatise_accumulators(Graph& graph, Processor processor) {
  Block body;
  for (Node* node : graph.body.nodes) {
    if (node->op == Op::Parallel) {
      privatise(node, body, processor == Processor::Gpu ? kForGpu : kForCpu);
    } else {
      body.nodes.push_back(node);
    }
  }
  graph.body = std::move(body);
}

}  // namespace tilewright::passes
