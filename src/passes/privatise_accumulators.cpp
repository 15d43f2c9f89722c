#include <algorithm>
#include <set>
#include <utility>

#include "ir/builder/typing.h"
#include "passes/assumptions.h"
#include "passes/bounds.h"
#include "passes/fixed_point_sums.h"
#include "passes/outputs.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

// Enough groups to occupy a large GPU, unless their buffers would outgrow the budget.
constexpr int64_t kMostGroups = 1024;
constexpr int64_t kBudgetElements = 1 << 23;
constexpr int64_t kElementsPerSum = 128;
constexpr int64_t kFewestGroups = 2;
constexpr int64_t kWorthAtomics = 8;
constexpr int64_t kIterationsPerBlock = 64;

Node* group_count(const Node* loop, const Nodes& targets) {
  Graph& graph = *loop->graph;
  Node* elements = graph.integer(1);
  for (Node* target : targets) elements = add(elements, product(graph, extents(target)));
  Node* affordable = max(floordiv(graph.integer(kBudgetElements), elements), kFewestGroups);
  return max(min(min(iteration_count(loop), affordable), kMostGroups), 1);
}

/// Each group's sums for one target. A group may get any number of terms, and float32 stops
/// counting at 2^24, so the totals of floats are float64. Where that would be slow, terms first go
/// to float32 sums of a block of iterations, and a launch in which no group has more needs no
/// totals.
struct PartialSums {
  Node* target;
  Node* totals;
  Node* block = nullptr;
};

/// Whether each iteration adds one tile of float32 to the same place, as for a weight's gradient.
bool adds_to_a_fixed_tile(Node* store, const Node* loop) {
  const Block& body = loop->blocks[0];
  const auto is_fixed = [](const Node* at) { return at->scope == 0 && is_regular(at); };
  return store->rank() > 0 && store->stored()->dtype == DType::Float32 &&
         std::ranges::count(body.nodes, store) > 0 && is_constant(store->mask(), true) &&
         std::ranges::all_of(store->coordinates(), is_fixed) &&
         !contains(body, [](const Node* node) { return node->op == Op::Continue; });
}

bool is_summed_in_blocks(const Node* target, const Nodes& stores, const Node* statement) {
  return statement->op == Op::Parallel && std::ranges::all_of(stores, [&](Node* store) {
           return store->memory() != target || adds_to_a_fixed_tile(store, statement);
         });
}

/// For the CPU, whose generator keeps the sums. A group is at most a block of iterations, so there
/// are more of them the longer the loop is.
void divide_into_groups(Node* statement, const Nodes& stores) {
  constexpr int64_t kEnoughGroups = 64;
  constexpr int64_t kIterationsPerLargeTile = 4;  // each group clears and merges a copy of it
  Graph& graph = *statement->graph;
  Node* elements = graph.integer(1);
  for (Node* store : stores) {
    const bool in_blocks = is_summed_in_blocks(store->memory(), stores, statement);
    store->get<attr::MemoryAccess>().update =
        in_blocks ? Update::AccumulateTile : Update::Accumulate;
    if (in_blocks) elements = add(elements, product(graph, store->shape));
  }
  if (statement->op != Op::Parallel) return;
  Node* iterations = iteration_count(statement);
  Node* affordable = max(floordiv(graph.integer(kBudgetElements / 2), elements),
                         max(ceildiv(iterations, kIterationsPerLargeTile), kFewestGroups));
  Node* groups = max(min(affordable, kEnoughGroups), ceildiv(iterations, kIterationsPerBlock));
  statement->set(Role::Groups, max(min(iterations, groups), 1));
}

// These build accesses by hand, since the language lets no parallel loop write to a buffer from
// outside it.

Node* append(Block& block, Node node) {
  node.where = builder().where;
  return builder().graph.append(block, std::move(node));
}

Block& append_if(Block& block, Node* condition) {
  Graph& graph = *condition->graph;
  const std::vector<Block> branches = {{{}, graph.new_scope()}, {{}, graph.new_scope()}};
  return append(block, {.op = Op::If, .args = {condition}, .blocks = branches})->blocks[0];
}

void clear(Node* sums, Node* group, Block& block) {
  Graph& graph = *sums->graph;
  const Nodes shape(sums->shape.begin() + 1, sums->shape.end());
  const int rank = sums->rank() - 1;
  Nodes args = {sums, graph.boolean(true), group};
  for (int axis = 0; axis < rank; ++axis)
    args.push_back(ramp(graph.integer(0), shape[axis], 1, axis, rank));
  args.push_back(graph.constant({}, sums->dtype));
  append(block, {.op = Op::Store,
                 .dtype = sums->dtype,
                 .args = args,
                 .shape = shape,
                 .attributes = attr::MemoryAccess{}});
}

void clear(const PartialSums& sums, Node* group, Block& block) {
  if (!sums.block) return clear(sums.totals, group, block);
  clear(sums.block, group, block);
  clear(sums.totals, group, append_if(block, less(group, sums.totals->shape[0])));
}

/// Makes the last iteration of each block move what `store` has added to the totals.
void end_blocks(Node* loop, const Node* store, Node* totals) {
  Graph& graph = *loop->graph;
  Node* number = iteration_number(loop);
  Node* place = compute(Op::Mod, {add(number, 1), graph.integer(kIterationsPerBlock)});
  Block& block = append_if(loop->blocks[0], both(less(graph.integer(0), totals->shape[0]),
                                                 less(place, graph.integer(1))));

  Node load = {.op = Op::Load,
               .dtype = DType::Float32,
               .args = store->args,
               .shape = store->shape,
               .attributes = attr::MemoryAccess{}};
  load.args.pop_back();
  Node move = *store;
  move.set(Role::Memory, totals);
  move.set(Role::Stored, append(block, load));
  append(block, move);
  Node reset = *store;
  reset.get<attr::MemoryAccess>().update = Update::Assign;
  reset.set(Role::Stored, graph.constant({}, DType::Float32));
  append(block, reset);
}

void add_to_target(const PartialSums& sums) {
  const auto target = Access::wrap<Tensor>(sums.target);
  for_each_part(target, kElementsPerSum, [&](Indices index) {
    const Tile old = load(target, index);
    index.insert(index.begin(), all);
    Tile total = sum(load(Access::wrap<Tensor>(sums.totals), index), 0);
    if (sums.block) total = total + sum(load(Access::wrap<Tensor>(sums.block), index), 0);
    index.erase(index.begin());
    store(target, index, old + total);
  });
}

/// Has a store that now adds to a float64 buffer convert its value first.
void widen_term(Node* node, Block& block) {
  if (node->op != Op::Store || node->memory()->dtype != DType::Float64) return;
  node->dtype = DType::Float64;
  node->set(Role::Stored, append_cast(block, node->stored(), node->dtype, node->where));
}

void privatise(Node* statement, const Nodes& stores, const Layout& layout, Assumptions& assumptions,
               Block& body) {
  Nodes targets;
  for (const Node* access : stores) {
    if (!std::count(targets.begin(), targets.end(), access->memory()))
      targets.push_back(access->memory());
  }
  Builder in(*statement->graph, body);
  in.where = statement->where;
  Node* groups = in.graph.integer(1);
  Node* own_group = in.graph.integer(0);
  if (statement->op == Op::Parallel) {
    groups = group_count(statement, targets);
    // Fixed point takes two runs and atomics, which many more blocks must make up for.
    Node* starves = less(mul(groups, kWorthAtomics), min(iteration_count(statement), kMostGroups));
    if (can_sum_in_fixed_point(statement, stores, layout) && assumptions.holds(starves))
      return sum_in_fixed_point(statement, stores, targets);
    statement->set(Role::Groups, groups);
    own_group = group_of(statement);
  }

  const auto new_sums = [&](Node* target, DType dtype, Node* copies) {
    Nodes shape = extents(target);
    shape.insert(shape.begin(), copies);
    return in.pin({.op = Op::Buffer, .dtype = dtype, .shape = shape});
  };
  std::vector<PartialSums> partials;
  for (Node* target : targets) {
    if (is_summed_in_blocks(target, stores, statement)) {
      Node* is_long = less(mul(groups, kIterationsPerBlock), iteration_count(statement));
      partials.push_back(
          {target, new_sums(target, DType::Float64, mul(groups, cast(is_long, DType::Int64))),
           new_sums(target, DType::Float32, groups)});
    } else {
      partials.push_back(
          {target,
           new_sums(target, is_float(target->dtype) ? DType::Float64 : target->dtype, groups)});
    }
  }
  grid(
      weak(groups),
      [&](const Tile& group) {
        for (const PartialSums& sums : partials) clear(sums, node_of(group), in.block());
      },
      statement->where);
  for (Node* access : stores) {
    const PartialSums& sums = *std::ranges::find(partials, access->memory(), &PartialSums::target);
    access->set(Role::Memory, sums.block ? sums.block : sums.totals);
    access->prepend(Role::Coordinate, own_group);
    access->get<attr::MemoryAccess>().update = Update::Add;
    if (sums.block) end_blocks(statement, access, sums.totals);
  }
  body.nodes.push_back(statement);
  for (const PartialSums& sums : partials) add_to_target(sums);
}

}  // namespace

Nodes private_accumulations(Node* statement, const Layout& layout) {
  const Block alone = {{statement}};
  const bool loops = contains(alone, [](const Node* node) { return is_loop(node->op); });
  const auto rounds_again = [&](const Node* store) {
    const Node* target = store->memory();
    return target->args.empty() && is_float(target->dtype) && target->dtype != DType::Float64 &&
           (loops || !std::ranges::all_of(store->coordinates(), is_regular));
  };
  Nodes stores;
  std::set<const Node*> used;
  walk(alone, [&](Node* node) {
    if ((node->op != Op::Load && node->op != Op::Store) || node->memory()->op != Op::Tensor) return;
    if (node->update() == Update::Accumulate ||
        (node->update() == Update::Add && rounds_again(node))) {
      stores.push_back(node);
    } else {
      used.insert(node->memory());
    }
  });
  std::erase_if(stores, [&](const Node* store) {
    return store->update() == Update::Add && std::ranges::any_of(used, [&](const Node* other) {
             return layout.may_alias(store->memory(), other);
           });
  });
  return stores;
}

void privatise_accumulators(Graph& graph, const Layout& layout, Assumptions* gpu) {
  Block body;
  for (Node* node : graph.body.nodes) {
    const Nodes stores = private_accumulations(node, layout);
    if (!stores.empty() && gpu) {
      privatise(node, stores, layout, *gpu, body);
    } else {
      if (!stores.empty()) divide_into_groups(node, stores);
      body.nodes.push_back(node);
    }
  }
  if (gpu) rewrite(body, widen_term);
  graph.body = std::move(body);
}

}  // namespace tilewright::passes
