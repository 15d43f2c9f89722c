#include "passes/outputs.h"

#include <algorithm>
#include <set>

#include "ir/builder/outputs.h"
#include "ir/builder/typing.h"
#include "passes/dependence.h"

namespace tilewright::passes {
namespace {

using namespace ir;

/// The positions `first + step * i`, for each i below `count`. All are launch values.
struct Progression {
  Node* first;
  Node* count;
  int64_t step = 1;

  Node* is_apart_from(const Progression& other) const {
    const auto ends_before = [](const Progression& a, const Progression& b) {
      return less(add(a.first, mul(add(a.count, -1), a.step)), b.first);
    };
    Node* apart = either(ends_before(*this, other), ends_before(other, *this));
    if (step != other.step) return apart;
    Node* offset = compute(Op::Mod, {sub(first, other.first), first->graph->integer(step)});
    return either(apart, cast(offset, DType::Bool));
  }
};

/// The elements that a store writes over all the iterations of its loops, if it `runs` at all.
struct Box {
  std::vector<Progression> axes;
  Node* runs;
};

bool may_jump(const Node* owner) {
  return is_loop(owner->op) && std::ranges::any_of(terminators_of(owner), [](const Node* node) {
           return node->op != Op::Yield;
         });
}

/// The positions of one coordinate over a loop, which it takes out of `indices`.
std::optional<Progression> progression_of(Node* coordinate, Nodes& indices) {
  if (!is_regular(coordinate)) return std::nullopt;
  Graph& graph = *coordinate->graph;
  const Reach reach = *reach_of(coordinate);
  const auto* ramp = coordinate->find<attr::Ramp>();
  Node* count = ramp ? coordinate->shape[ramp->axis] : graph.integer(1);
  const int64_t step = ramp ? std::abs(ramp->step) : 1;
  if (reach.low->uniform && count->uniform) return Progression{reach.low, count, step};
  for (Node* index : indices) {
    Node* shift = sub(reach.low, index);
    if (!shift->uniform || step != 1 || count != tile_extent(index)) continue;
    std::erase(indices, index);
    return Progression{add(index->start(), shift),
                       max(sub(index->stop(), index->start()), int64_t{0})};
  }
  return std::nullopt;
}

std::optional<Box> box_of(const Site& site) {
  Box box = {{}, site.access->mask()};
  Nodes indices;
  for (const Enclosure& around : site.path) {
    const Node* owner = around.owner;
    if (owner->op == Op::Loop || may_jump(owner)) return std::nullopt;
    if (owner->op == Op::If)
      box.runs = both(box.runs, around.side ? negation(owner->condition()) : owner->condition());
    for (Node* index : owner->indices()) {
      if (!index->start()->uniform || !index->stop()->uniform) return std::nullopt;
      indices.push_back(index);
    }
  }
  std::set<int> tile_axes;
  for (Node* coordinate : site.coordinates) {
    const std::optional<Progression> axis = progression_of(coordinate, indices);
    const auto* ramp = coordinate->find<attr::Ramp>();
    const bool is_diagonal = ramp && !tile_axes.insert(ramp->axis).second;
    if (!axis || is_diagonal) return std::nullopt;
    box.axes.push_back(*axis);
  }
  for (Node* index : indices) box.runs = both(box.runs, less(index->start(), index->stop()));
  return box.runs->uniform ? std::optional(box) : std::nullopt;
}

/// A launch value: whether `sites`, those of one statement, store every element of a tensor with
/// this `shape` before they use it.
Node* stores_everything(Graph& graph, std::span<const Site> sites, const Nodes& shape) {
  constexpr size_t kMostSites = 16;
  const auto assigns = [](const Site& site) {
    return site.access->op == Op::Store && site.access->update() == Update::Assign;
  };
  if (sites.size() > kMostSites) return graph.boolean(false);
  std::vector<Box> boxes;
  for (const Site& store : sites) {
    const auto uses_zeros = [&](const Site& other) {
      return !assigns(other) && (is_atomic(other.access->update()) ||
                                 is_private(other.access->update()) || may_follow(other, store));
    };
    if (!assigns(store) || std::ranges::any_of(sites, uses_zeros)) continue;
    const std::optional<Box> box = box_of(store);
    const auto repeats = [&](const Box& known) {
      return std::ranges::equal(known.axes, box->axes, [](const auto& a, const auto& b) {
        return a.first == b.first && a.count == b.count;
      });
    };
    if (box && std::ranges::none_of(boxes, repeats)) boxes.push_back(*box);
  }
  // Boxes that do not overlap fill the tensor if their volumes add up to its own.
  Node* holds = graph.boolean(!boxes.empty());
  Node* volume = graph.integer(0);
  for (size_t i = 0; i < boxes.size(); ++i) {
    Nodes counts;
    for (const Progression& axis : boxes[i].axes) counts.push_back(axis.count);
    volume = add(volume, product(graph, counts));
    holds = both(holds, boxes[i].runs);
    for (size_t j = 0; j < i; ++j) {
      Node* apart = graph.boolean(false);
      for (size_t axis = 0; axis < shape.size(); ++axis)
        apart = either(apart, boxes[i].axes[axis].is_apart_from(boxes[j].axes[axis]));
      holds = both(holds, apart);
    }
  }
  return both(holds, compute(Op::Eq, {volume, product(graph, shape)}));
}

void fill_with_zeros(int position, std::span<const Site> sites) {
  Graph& graph = builder().graph;
  const Parameter& parameter = graph.parameters[position];
  const Output& output = *graph.output_at(position);
  Nodes shape = output.shape;
  if (parameter.kind == Parameter::Kind::List) {
    shape = extents(graph.parameter(Op::Tensor, position, graph.integer(0)));
    shape.insert(shape.begin(), graph.parameter(Op::Count, output.like));
  }
  Node* stored = parameter.ragged ? graph.boolean(false) : stores_everything(graph, sites, shape);
  if (is_constant(stored, true)) return;
  const auto fill = [&](const Tile& /*once*/) {
    for_each_part(position, [&](Node* member, const Indices& index) {
      store(Access::wrap<Tensor>(graph.parameter(Op::Tensor, position, member)), index, 0);
    });
  };
  // A parallel loop cannot stand in a branch, so it gets no iterations instead.
  grid(weak(cast(negation(stored), DType::Int64)), fill, builder().where);
}

}  // namespace

void for_each_part(const Tensor& tensor, int64_t elements,
                   const std::function<void(Indices)>& body) {
  const Location where = builder().where;
  const std::function<void(Indices)> extend = [&](Indices index) {
    const int axis = static_cast<int>(index.size());
    if (axis == tensor.rank()) return body(index);
    Tile inner = 1;
    for (int later = axis + 1; later < tensor.rank(); ++later) inner = inner * tensor.shape(later);
    const Tile size = axis + 2 < tensor.rank()
                          ? Tile(1)
                          : clamp(floor_divide(elements, maximum(inner, 1)), 1, elements);
    tiles(
        {tensor.shape(axis), size},
        [&](const Span& part) {
          index.emplace_back(part);
          extend(index);
        },
        where);
  };
  extend({});
}

void for_each_part(int parameter, const std::function<void(Node*, const Indices&)>& body) {
  constexpr int64_t kElements = 4096;
  Graph& graph = builder().graph;
  const auto cover = [&](Node* member) {
    for_each_part(Access::wrap<Tensor>(graph.parameter(Op::Tensor, parameter, member)), kElements,
                  [&](const Indices& index) { body(member, index); });
  };
  if (graph.parameters[parameter].kind != Parameter::Kind::List) return cover(nullptr);
  grid(
      weak(graph.parameter(Op::Count, parameter)), [&](const Tile& i) { cover(node_of(i)); },
      builder().where);
}

void initialise_outputs(Graph& graph) {
  if (graph.outputs.empty()) return;
  const Sites sites(graph.body);
  const Nodes statements = std::exchange(graph.body.nodes, {});
  Builder in(graph, graph.body);
  if (!statements.empty()) in.where = statements[0]->where;
  for (int position = graph.inputs(); position < std::ssize(graph.parameters); ++position) {
    const Output& output = *graph.output_at(position);
    const Parameter& parameter = graph.parameters[position];
    if (parameter.kind == Parameter::Kind::List) require_shapes(position, output.like);
    if (!parameter.has_tensors() || !output.zeroed) continue;
    Node* tensor = graph.parameter(Op::Tensor, position);
    const std::span all = sites.of(tensor);
    fill_with_zeros(position, all.empty() ? all : sites.of(tensor, all[0].statement()));
  }
  graph.body.nodes.insert(graph.body.nodes.end(), statements.begin(), statements.end());
  // The launch makes these checks. They come last, since the kernel's own say more about a mistake.
  for (int position = graph.inputs(); position < std::ssize(graph.parameters); ++position) {
    if (graph.parameters[position].kind == Parameter::Kind::Tensor)
      require_shape(graph.parameter(Op::Tensor, position), graph.output_at(position)->shape);
  }
}

}  // namespace tilewright::passes
