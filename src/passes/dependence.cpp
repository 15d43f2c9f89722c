#include "passes/dependence.h"

#include <algorithm>

#include "ir/builder/typing.h"
#include "support/stack.h"

namespace tilewright::passes {
namespace {

using namespace ir;

// Comparing all pairs of more accesses would take too long, so they are taken to overlap.
constexpr size_t kMostCompared = 128;

struct Interval {
  Node* low;
  Node* high;
};

std::optional<Interval> over_loops(Node* low, Node* high, const Nodes& indices) {
  Node* negated_low = greatest(mul(low, -1), indices);
  high = greatest(high, indices);
  return negated_low && high ? std::optional(Interval{mul(negated_low, -1), high}) : std::nullopt;
}

/// The positions along `axis` that a site reaches in the loops of its path from `depth` on.
std::optional<Interval> hull_of(const Site& site, size_t axis, size_t depth) {
  const std::optional<Reach> reach = reach_of(site.coordinates[axis]);
  if (!reach) return std::nullopt;
  Nodes indices;
  int inside = INT_MAX;
  for (const Enclosure& around : std::span(site.path).subspan(depth)) {
    for (Node* index : around.owner->indices()) indices.push_back(index);
    if (is_loop(around.owner->op)) inside = std::min(inside, around.owner->blocks[0].scope);
  }
  const std::optional<Interval> hull = over_loops(reach->low, reach->high, indices);
  // What is left from inside the loops comes from data, and differs between iterations.
  return hull && std::max(hull->low->scope, hull->high->scope) < inside ? hull : std::nullopt;
}

bool is_below(Node* a, Node* b) { return is_constant(less(a, b), true); }

/// What all the positions of a Ramp leave when they are divided by its step, if that is fixed.
std::optional<std::pair<int64_t, int64_t>> remainder_of(const Node* coordinate) {
  if (coordinate->op != Op::Ramp || coordinate->start()->range.unbounded()) return std::nullopt;
  const int64_t step = std::abs(coordinate->get<attr::Ramp>().step);
  const Linear start(coordinate->start());
  for (const Linear::Term& term : start.terms) {
    if (term.coefficient % step != 0) return std::nullopt;
  }
  return std::pair(step, (start.constant % step + step) % step);
}

bool are_apart(const Site& a, const Site& b, size_t depth) {
  for (size_t axis = 0; axis < a.coordinates.size(); ++axis) {
    const auto own = remainder_of(a.coordinates[axis]);
    const auto other = remainder_of(b.coordinates[axis]);
    if (own && other && own->first == other->first && own != other) return true;
    const std::optional<Interval> x = hull_of(a, axis, depth);
    const std::optional<Interval> y = hull_of(b, axis, depth);
    if (x && y && (is_below(x->high, y->low) || is_below(y->high, x->low))) return true;
  }
  return false;
}

/// In every iteration of a loop, a site stays within `slope * index + [low, high]`.
struct Window {
  Node* slope;
  Node* low;
  Node* high;

  Window mirrored() const { return {mul(slope, -1), mul(high, -1), mul(low, -1)}; }
};

/// `depth` is the loop's place in the site's path.
std::optional<Window> window_of(const Site& site, size_t axis, size_t depth, Node* index) {
  std::optional<Interval> hull = hull_of(site, axis, depth + 1);
  if (!hull) return std::nullopt;
  Graph& graph = *index->graph;
  if (Node* size = tile_extent(index); size->op == Op::Size) {
    Node* one = graph.integer(1);
    Node* any_size = graph.add(
        {.op = Op::Index, .dtype = DType::Int64, .args = {one, add(index->step(), 1), one}},
        index->scope);
    Substitution resized;
    resized.bind(size, any_size);
    hull = over_loops(resized(hull->low), resized(hull->high), {any_size});
    if (!hull) return std::nullopt;
  }
  Node* rate = slope(hull->low, index);
  if (!rate || hull->low->range.unbounded() || hull->high->range.unbounded()) return std::nullopt;
  const Window window = {rate, sub(hull->low, mul(rate, index)), sub(hull->high, mul(rate, index))};
  const int inside = site.path[depth].owner->blocks[0].scope;
  const bool is_fixed = std::max({rate->scope, window.low->scope, window.high->scope}) < inside;
  return is_fixed ? std::optional(window) : std::nullopt;
}

/// Whether `second`, in the later iterations of a loop, has moved past what `first` touched.
bool moves_past(const Site& first, const Site& second, size_t depth) {
  const Node* loop = first.path[depth].owner;
  if (loop->op != Op::For) return false;
  Node* index = loop->index();
  const int direction = index->find<attr::Descending>() ? -1 : 1;
  for (size_t axis = 0; axis < first.coordinates.size(); ++axis) {
    const std::optional<Window> a = window_of(first, axis, depth, index);
    const std::optional<Window> b = window_of(second, axis, depth, index);
    if (!a || !b || a->slope != b->slope) continue;
    const auto rises_past = [&](const Window& earlier, const Window& later) {
      Node* rate = mul(later.slope, direction);
      return rate->range.low >= 0 &&
             is_below(earlier.high, add(later.low, mul(rate, index->step())));
    };
    if (rises_past(*a, *b) || rises_past(a->mirrored(), b->mirrored())) return true;
  }
  return false;
}

Node* halo_along(std::span<const Site> sites, size_t axis, size_t depth, Node* index) {
  std::optional<Window> all;
  Node* rate = nullptr;
  for (const Site& site : sites) {
    std::optional<Window> window = window_of(site, axis, depth, index);
    if (!window || (rate && window->slope != rate)) return nullptr;
    rate = window->slope;
    if (rate->range.high < 0) window = window->mirrored();
    if (window->slope->range.low < 0 || is_constant(rate, 0)) return nullptr;
    window->high = sub(window->high, mul(window->slope, index->step()));
    all =
        all ? Window{all->slope, min(all->low, window->low), max(all->high, window->high)} : window;
  }
  if (!all) return nullptr;
  Node* halo = max(add(sub(all->high, all->low), 1), int64_t{0});
  if (halo->range.high == 0) return index->graph->integer(0);
  return halo->uniform && all->slope->range.low > 0 ? halo : nullptr;
}

}  // namespace

Node* storage_of(Node* memory) {
  if (memory->op != Op::Tensor || memory->args.empty()) return memory;
  return memory->graph->parameter(Op::Tensor, memory->parameter());
}

Node* as_ramp(Node* coordinate) {
  if (is_regular(coordinate)) return coordinate;
  const bool shifts =
      (coordinate->op == Op::Add || coordinate->op == Op::Sub) && coordinate->args[1]->rank() == 0;
  if (!shifts && coordinate->op != Op::Reshape) return coordinate;
  if (stack_is_low()) return on_new_stack([&] { return as_ramp(coordinate); });
  const Node* inner = as_ramp(coordinate->args[0]);
  const Nodes& shape = coordinate->shape;
  const Nodes sizes = long_extents(shape);
  if (inner->op != Op::Ramp || sizes.size() != 1 || sizes != long_extents(inner->shape))
    return coordinate;
  Node* start =
      shifts ? compute(coordinate->op, {inner->start(), coordinate->args[1]}) : inner->start();
  const auto axis = static_cast<int>(std::ranges::find(shape, sizes[0]) - shape.begin());
  return ramp(start, sizes[0], inner->get<attr::Ramp>().step, axis, coordinate->rank());
}

Sites::Sites(const Block& body) {
  std::vector<Enclosure> path;
  collect(body, path);
}

void Sites::collect(const Block& block, std::vector<Enclosure>& path) {
  if (stack_is_low()) return on_new_stack([&] { return collect(block, path); });
  for (Node* node : block.nodes) {
    const auto position = static_cast<int>(spans_.size());
    spans_[node].first = position;
    if ((node->op == Op::Load || node->op == Op::Store) && node->memory()->is_memory()) {
      Nodes coordinates = node->memory()->op == Op::Tensor ? node->memory()->args : Nodes{};
      for (Node* coordinate : node->coordinates()) coordinates.push_back(as_ramp(coordinate));
      sites_[storage_of(node->memory())].push_back({node, path, position, coordinates});
    }
    for (int side = 0; side < std::ssize(node->blocks); ++side) {
      path.push_back({node, side});
      collect(node->blocks[side], path);
      path.pop_back();
    }
    spans_[node].second = static_cast<int>(spans_.size()) - 1;
  }
}

std::span<const Site> Sites::of(Node* memory, const Node* statement) const {
  const auto found = sites_.find(storage_of(memory));
  if (found == sites_.end()) return {};
  const std::span all = found->second;
  if (!statement) return all;
  const auto [first, last] = spans_.at(statement);
  return {std::ranges::lower_bound(all, first, {}, &Site::position),
          std::ranges::upper_bound(all, last, {}, &Site::position)};
}

const Site& Sites::at(const Node* access) const { return of(access->memory(), access)[0]; }

bool Sites::may_come_after(const Node* access,
                           const std::function<bool(const Node*)>& chosen) const {
  const std::span all = of(access->memory());
  return std::ranges::any_of(all, [&](const Site& other) {
    return chosen(other.access) && (all.size() > kMostCompared || may_follow(other, at(access)));
  });
}

bool Sites::is_overwritten(const Node* load) const {
  const std::span all = of(load->memory());
  return std::ranges::any_of(all, [&](const Site& other) {
    return other.access->op == Op::Store &&
           (all.size() > kMostCompared || may_follow(at(load), other));
  });
}

bool may_follow(const Site& first, const Site& second) {
  const Node* memory = first.access->memory();
  const int lifetime = memory->op == Op::Tensor ? 0 : memory->scope;
  size_t depth = 0;
  for (; depth < std::min(first.path.size(), second.path.size()); ++depth) {
    const Node* owner = first.path[depth].owner;
    if (owner != second.path[depth].owner) break;
    if (first.path[depth] != second.path[depth]) return false;  // the two sides of a branch
    const bool repeats = owner->op != Op::If && owner->op != Op::Parallel;
    if (repeats && owner->blocks[0].scope > lifetime && !are_apart(first, second, depth) &&
        !moves_past(first, second, depth))
      return true;
  }
  return first.position < second.position && !are_apart(first, second, depth);
}

Node* halo_of(std::span<const Site> sites, const Node* loop, Node* index) {
  const std::vector<Enclosure>& path = sites[0].path;
  const size_t depth = std::ranges::find(path, loop, &Enclosure::owner) - path.begin();
  Node* best = nullptr;
  for (size_t axis = 0; axis < sites[0].coordinates.size(); ++axis) {
    Node* halo = halo_along(sites, axis, depth, index);
    if (halo && (!best || is_constant(halo, 0))) best = halo;
  }
  return best;
}

}  // namespace tilewright::passes
