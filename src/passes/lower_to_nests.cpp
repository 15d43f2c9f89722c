#include <algorithm>
#include <map>
#include <utility>

#include "passes/bounds.h"
#include "passes/lower_orderings.h"
#include "passes/lower_products.h"
#include "passes/passes.h"
#include "support/stack.h"

namespace tilewright::passes {
namespace {

using namespace ir;

class Lowering {
 public:
  Lowering(Graph& graph, const Layout& layout, Assumptions* gpu)
      : graph_(graph),
        layout_(layout),
        on_gpu_(gpu),
        kept_(plan_scratch(graph, layout, gpu ? Processor::Gpu : Processor::Cpu)) {
    int64_t longest = 1;
    walk(graph.body, [&](const Node* node) {
      if (node->op == Op::Reshape && merges_last_axis(node)) row_major_.insert(node->input());
      for (const Node* extent : node->shape) longest = std::max(longest, extent->range.high);
    });
    if (!gpu) return;
    graph.longest_tile = std::max<int64_t>(longest, 2);
    products_.emplace(graph, layout, *gpu,
                      [this](Node* tile, const Point& at) { return element(tile, at); });
  }

  Block lower(const Block& block) {
    return within([&] {
      for (Node* node : block.nodes) {
        where_ = node->where;
        lower(node);
      }
    });
  }

 private:
  using Point = Nodes;  ///< A coordinate for each axis of a tile.
  using Sink = std::function<Node(const Point&)>;

  // Statements.

  void lower(Node* node) {
    switch (node->op) {
      case Op::Buffer: {
        Node buffer = *node;
        buffer.shape = scalar_(node->shape);
        return scalar_.bind(node, pin(std::move(buffer)));
      }
      case Op::Store: return lower_store(node);
      case Op::Reduce: return lower_reduce(node);
      case Op::ArgSort:
      case Op::CumSum:
      case Op::Scan: return lower_along_axis(node);
      case Op::Component: buffers_[node] = components_.at(node->input())[node->number()]; return;
      case Op::Dot:
        if (node->find<attr::InPlace>()) return;
        buffers_[node] = new_buffer(node->dtype, scalar_(node->shape));
        return multiply(node, Update::Assign, [&](const Point& at) { return element(node, at); });
      case Op::Check:
        return nest(scalar_(node->shape), [&](const Point& at) {
          Node check = *node;
          check.args = elements(node->args, at);
          check.shape = {};
          return check;
        });
      case Op::Print: {
        Node print = *node;
        for (Node*& value : print.args) value = copy_to_buffer(value, value->rank() - 1);
        pin(std::move(print));
        return;
      }
      default: break;
    }
    if (!has_result(node->op)) {
      lower_control(node);
    } else if (node->rank() == 0) {
      scalar_.bind(node, pin({.op = Op::Let, .dtype = node->dtype, .args = {evaluate(node, {})}}));
    } else if (kept_.contains(node)) {
      Node* buffer = copy_to_buffer(node, best_axis(node, node));
      buffers_[node] = buffer;
    }
  }

  void lower_control(const Node* node) {
    Node control = *node;
    for (Node*& arg : control.args) {
      if (arg->op == Op::Index && is_loop(node->op)) {
        scalar_.bind(arg, new_index(scalar_(arg->args), arg->attributes));
      }
      arg = scalar_(arg);
    }
    const bool is_stage = on_gpu_ && node->op == Op::Parallel;
    if (is_stage) products_->start_stage();
    for (Block& block : control.blocks) block = lower(block);
    if (is_stage) products_->start_stage();
    pin(std::move(control));
  }

  void lower_store(Node* store) {
    const auto coordinates = store->coordinates();
    if (store->stored()->find<attr::InPlace>()) {
      return multiply(store->stored(), store->update(), [&](const Point& at) {
        return read(scalar_(store->memory()), elements(coordinates, at));
      });
    }
    const bool distinct = std::all_of(coordinates.begin(), coordinates.end(), is_regular);
    nest(scalar_(store->shape), [&](const Point& at) {
      const Point target = elements(coordinates, at);
      Node sink = write(scalar_(store->memory()), target, element(store->stored(), at));
      sink.attributes = attr::Write{store->update(), distinct, separating_axes(target, at)};
      sink.set(Role::Mask, element(store->mask(), at));
      return sink;
    });
    if (on_gpu_ && store->is_copy() && store->memory()->op == Op::Buffer)
      block_->nodes.back()->attributes = attr::AsyncCopy{};
  }

  /// The axes that some coordinate follows, and follows alone.
  static std::vector<int> separating_axes(const Point& coordinates, const Point& at) {
    std::vector<int> axes;
    for (Node* coordinate : coordinates) {
      Nodes followed = at;
      std::erase_if(followed, [&](const Node* axis) {
        return axis->op != Op::Axis || !varies_with(coordinate, axis);
      });
      const Node* rate = followed.size() == 1 ? slope(coordinate, followed[0]) : nullptr;
      if (rate && constant_value(rate).value_or(0) != 0) axes.push_back(followed[0]->axis());
    }
    return axes;
  }

  void lower_reduce(Node* reduce) {
    const int inner = best_axis(reduce->input(), reduce);
    Node* result = buffers_[reduce] = new_buffer(reduce->dtype, scalar_(reduce->shape), inner);
    nest(scalar_(reduce->input()->shape), inner, [&](const Point& at) {
      Point target = at;
      for (const int reduced : reduce->get<attr::Reduction>().axes) target[reduced] = zero();
      return Node{.op = Op::Fold,
                  .dtype = reduce->dtype,
                  .args = {result, offset(result, target), element(reduce->input(), at)},
                  .attributes = attr::Reduction{reduce->combiner()}};
    });
  }

  void lower_along_axis(Node* node) {
    const int inner = node->op == Op::ArgSort ? node->axis() : best_axis(node->args[0], node);
    const Nodes& results = components_[node] = lower_ordering(
        node, inner, [&](Node* tile, const Point& at) { return element(tile, at); },
        on_gpu_ ? Processor::Gpu : Processor::Cpu, *block_);
    buffers_[node] = results[0];
    for (const Node* buffer : inner == node->rank() - 1 ? Nodes{} : results)
      inner_axes_[buffer] = inner;
  }

  /// `target` gives a Read of the place where an element of the product belongs.
  void multiply(Node* dot, Update update, const std::function<Node*(const Point&)>& target) {
    const Nodes shape = scalar_(dot->shape);
    loops({shape.begin(), shape.end() - 2}, {}, [&](const Point& batch) {
      Node* rows = shape.end()[-2];
      Node* output = matrix(strided_view(target, batch), rows, shape.back());
      if (on_gpu_) return products_->multiply(dot, batch, output, update, *block_);
      Node* depth = scalar_(dot->left()->shape.back());
      pin({.op = Op::MatMul,
           .dtype = dot->dtype,
           .args = {output, matrix(view_or_copy(dot->left(), batch), rows, depth),
                    matrix(view_or_copy(dot->right(), batch), depth, shape.back())},
           .attributes = attr::Write{update}});
    });
  }

  Node* matrix(const Nodes& view, Node* rows, Node* columns) {
    return graph_.intern(
        {.op = Op::Matrix, .dtype = view[0]->dtype, .args = view, .shape = {rows, columns}});
  }

  /// The operands of a Matrix for the elements that `value` gives, if they are regular Reads.
  Nodes strided_view(const std::function<Node*(const Point&)>& value, const Point& batch) {
    Node* any = value(joined(batch, {axis(0), axis(1)}));
    if (any->op != Op::Read || !is_constant(any->mask(), true) || any->offset()->uses(Op::Read))
      return {};
    const Nodes view = {any->memory(), value(joined(batch, {zero(), zero()}))->offset(),
                        slope(any->offset(), axis(0)), slope(any->offset(), axis(1))};
    return view[2] && view[3] ? view : Nodes{};
  }

  /// One matrix of a tile: where it lies already, if that is regular, or else in a copy.
  Nodes view_or_copy(Node* tile, const Point& batch) {
    Nodes view = strided_view([&](const Point& at) { return element(tile, at); }, batch);
    if (!view.empty()) return view;
    const Nodes shape = scalar_(std::span(tile->shape).last(2));
    Node* copy = new_buffer(tile->dtype, shape);
    nest(shape, [&](const Point& at) { return write(copy, at, element(tile, joined(batch, at))); });
    return {copy, zero(), shape[1], graph_.integer(1)};
  }

  Node* copy_to_buffer(Node* value, int inner) {
    const Nodes shape = scalar_(value->shape);
    Node* buffer = new_buffer(value->dtype, shape, inner);
    nest(shape, [&](const Point& at) { return write(buffer, at, element(value, at)); });
    return buffer;
  }

  /// The axis along which `tile` is best computed, and so the contiguous one of `kept`'s buffer.
  int best_axis(Node* tile, const Node* kept) {
    if (row_major_.contains(kept)) return tile->rank() - 1;
    return best_axis(scalar_(tile->shape), [&](const Point& at) {
      return Node{.op = Op::Let, .args = {element(tile, at)}};
    });
  }

  // One element of a tile, as a scalar expression.

  Node* element(Node* tile, Point at) {
    if (tile->rank() == 0) return scalar_(tile);
    for (int i = 0; i < tile->rank(); ++i) {
      if (is_constant(scalar_(tile->shape[i]), 1)) at[i] = zero();
    }
    if (const auto kept = buffers_.find(tile); kept != buffers_.end())
      return read(kept->second, at);
    Node*& known = elements_[{tile, at}];
    if (!known) known = evaluate(tile, at);
    return known;
  }

  Nodes elements(NodeSpan tiles, const Point& at) {
    Nodes results;
    for (Node* tile : tiles) results.push_back(element(tile, at));
    return results;
  }

  Node* evaluate(Node* tile, const Point& at) {
    if (stack_is_low()) return on_new_stack([&] { return evaluate(tile, at); });
    Node* source = tile->args[0];
    switch (tile->op) {
      case Op::Ramp: {
        const auto [axis, step] = tile->get<attr::Ramp>();
        return add(scalar_(tile->start()), mul(at[axis], step));
      }
      case Op::Broadcast: return element(source, at);
      case Op::Reshape: return evaluate_reshape(tile, at);
      case Op::Permute: {
        Point from(at.size());
        for (size_t i = 0; i < at.size(); ++i)
          from[tile->get<attr::Permutation>().order[i]] = at[i];
        return element(source, from);
      }
      case Op::Load: {
        const Point from = elements(tile->coordinates(), at);
        Node* mask = element(tile->mask(), at);
        if (source->is_memory()) return read(scalar_(source), from, mask);
        if (is_constant(tile->mask(), true)) return element(source, from);
        if (source->op != Op::Ramp) return read(buffers_.at(source), from, mask);
        return select(mask, element(source, from), zero());
      }
      default: return compute_like(tile, elements(tile->args, at));
    }
  }

  Node* evaluate_reshape(Node* reshape, const Point& at) {
    Node* source = reshape->input();
    const Nodes from = scalar_(source->shape);
    const Nodes to = scalar_(reshape->shape);
    const auto kept = buffers_.find(source);
    if (kept != buffers_.end() && !inner_axes_.contains(kept->second))
      return read_at(kept->second, graph_.boolean(true), flatten(graph_, at, to));
    // Axes that both shapes begin or end with keep their coordinates; the rest are regrouped.
    std::vector<int> old_axes = long_axes(from);
    std::vector<int> new_axes = long_axes(to);
    Point point(from.size(), zero());
    for (int side = 0; side < 2; ++side) {
      while (!old_axes.empty() && !new_axes.empty() &&
             from[old_axes.back()] == to[new_axes.back()]) {
        point[old_axes.back()] = at[new_axes.back()];
        old_axes.pop_back();
        new_axes.pop_back();
      }
      std::reverse(old_axes.begin(), old_axes.end());
      std::reverse(new_axes.begin(), new_axes.end());
    }
    Node* flat = zero();
    for (const int i : new_axes) flat = add(mul(flat, to[i]), at[i]);
    for (; old_axes.size() > 1; old_axes.pop_back()) {
      point[old_axes.back()] = compute(Op::Mod, {flat, from[old_axes.back()]});
      flat = floordiv(flat, from[old_axes.back()]);
    }
    if (!old_axes.empty()) point[old_axes[0]] = flat;
    return element(source, point);
  }

  // Memory.

  Node* offset(Node* memory, const Point& at) {
    if (const auto inner = inner_axes_.find(memory); inner != inner_axes_.end())
      return flatten(graph_, moved_last(at, inner->second), memory->shape);
    if (memory->op == Op::Buffer) return flatten(graph_, at, memory->shape);
    Node* total = zero();
    for (int i = 0; i < std::ssize(at); ++i) {
      const bool unit = i == std::ssize(at) + layout_.parameters[memory->parameter()].unit_axis;
      Node* stride = graph_.along_axis(Op::Stride, memory, i);
      total = add(total, unit ? at[i] : mul(at[i], stride));
    }
    return total;
  }

  Node* read_at(Node* memory, Node* mask, Node* position) {
    return graph_.intern(
        {.op = Op::Read, .dtype = memory->dtype, .args = {memory, mask, position}});
  }

  Node* read(Node* memory, const Point& at, Node* mask = nullptr) {
    return read_at(memory, mask ? mask : graph_.boolean(true), offset(memory, at));
  }

  Node write(Node* memory, const Point& at, Node* value) {
    return {.op = Op::Write,
            .dtype = memory->dtype,
            .args = {memory, graph_.boolean(true), offset(memory, at), value},
            .attributes = attr::Write{}};
  }

  // Building the lowered program.

  Node* zero() { return graph_.integer(0); }
  Node* axis(int number) { return nest_axis(graph_, number); }

  static Nodes moved_last(Nodes items, int position) {
    std::rotate(items.begin() + position, items.begin() + position + 1, items.end());
    return items;
  }

  static std::vector<int> long_axes(const Nodes& shape) {
    std::vector<int> axes;
    for (int i = 0; i < std::ssize(shape); ++i) {
      if (!is_constant(shape[i], 1)) axes.push_back(i);
    }
    return axes;
  }

  Node* pin(Node node) {
    if (node.where.file.empty()) node.where = where_;
    return graph_.append(*block_, std::move(node));
  }

  Block within(const std::function<void()>& fill) {
    Block block = {{}, graph_.new_scope()};
    Block* outer = std::exchange(block_, &block);
    fill();
    block_ = outer;
    return block;
  }

  Node* new_buffer(DType dtype, const Nodes& shape) {
    return pin({.op = Op::Buffer, .dtype = dtype, .shape = shape});
  }

  Node* new_buffer(DType dtype, const Nodes& shape, int inner) {
    if (inner == std::ssize(shape) - 1) return new_buffer(dtype, shape);
    Node* buffer = new_buffer(dtype, moved_last(shape, inner));
    inner_axes_[buffer] = inner;
    return buffer;
  }

  Node* new_index(const Nodes& bounds, const Attributes& unroll = {}) {
    return graph_.add(
        {.op = Op::Index, .dtype = DType::Int64, .args = bounds, .attributes = unroll},
        graph_.new_scope());
  }

  /// Axes of extent 1 get no loop, so that tiles which differ only in those can share a nest.
  std::pair<Point, Nodes> point_and_extents(const Nodes& shape, int inner) {
    std::vector<int> order = long_axes(shape);
    std::stable_partition(order.begin(), order.end(), [&](int i) { return i != inner; });
    Point at(shape.size(), zero());
    Nodes extents;
    for (const int i : order) {
      at[i] = axis(static_cast<int>(extents.size()));
      extents.push_back(shape[i]);
    }
    return {at, extents};
  }

  int best_axis(const Nodes& shape, const Sink& sink) {
    const int last = static_cast<int>(shape.size()) - 1;
    const std::vector<int> axes = long_axes(shape);
    if (on_gpu_ || axes.size() < 2) return last;
    const auto [at, extents] = point_and_extents(shape, last);
    const int best = axes[choose_vector_axis(extents, sink(at))];
    return best == axes.back() ? last : best;
  }

  void nest(const Nodes& shape, const Sink& sink) { nest(shape, best_axis(shape, sink), sink); }

  void nest(const Nodes& shape, int inner, const Sink& sink) {
    const auto [at, extents] = point_and_extents(shape, inner);
    Node statement = sink(at);
    pin({.op = Op::Nest, .shape = extents, .blocks = {within([&] { pin(statement); })}});
  }

  /// Sequential loops over `shape`, whose indices extend `outer`.
  void loops(const Nodes& shape, const Point& outer,
             const std::function<void(const Point&)>& body) {
    if (shape.empty()) return body(outer);
    const Nodes rest(shape.begin() + 1, shape.end());
    if (is_constant(shape[0], 1)) return loops(rest, joined(outer, {zero()}), body);
    Node* index = new_index({zero(), shape[0], graph_.integer(1)});
    const Block inner = within([&] { loops(rest, joined(outer, {index}), body); });
    pin({.op = Op::For, .args = {index}, .blocks = {inner}});
  }

  Graph& graph_;
  const Layout& layout_;
  const bool on_gpu_;
  const std::unordered_set<const Node*> kept_;
  std::optional<GpuProducts> products_;
  Block* block_ = nullptr;
  Location where_;
  std::unordered_set<const Node*> row_major_;  ///< Tiles that a reshape reads in that order.
  std::map<const Node*, Node*> buffers_;
  std::map<const Node*, Nodes> components_;  ///< The buffers of each Scan.
  std::map<const Node*, int> inner_axes_;    ///< Of the buffers that are not row-major.
  std::map<std::pair<Node*, Point>, Node*> elements_;
  Substitution scalar_{[this](Node* node) -> Node* {
    if (node->op == Op::TileSize) return scalar_(node->input());
    return node->op == Op::Size ? tile_extent(scalar_(node->index())) : nullptr;
  }};
};

}  // namespace

void lower_to_nests(Graph& graph, const Layout& layout, Assumptions* gpu) {
  graph.body = Lowering(graph, layout, gpu).lower(graph.body);
}

}  // namespace tilewright::passes
