// A scan across the contiguous axis is a loop, each step of which is a nest over the other axes.
// Along that axis, the CPU scans within its vectors, and a GPU's threads double their reach in each
// round (Hillis and Steele). The CPU sorts in its prelude, and a GPU by a bitonic network.

#include "passes/lower_orderings.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ir/arith.h"
#include "ir/scan.h"

namespace tilewright::passes {
namespace {

using namespace ir;

/// Shapes and points are in the order of the buffers, where the axis `inner` is the last.
class OrderingLowering : NestBuilder {
 public:
  OrderingLowering(Node* node, int inner, const ElementOf& element, Block& block)
      : NestBuilder(node, block), node_(node), inner_(inner), element_(element) {
    const auto* scan = node->find<attr::Scan>();
    const int axis = scan ? scan->axis : node->axis();
    axis_ = axis == inner ? node->rank() - 1 : axis - (axis > inner);
    reverse_ = scan && scan->reverse;
    shape_ = shape_of(node->op == Op::ArgSort ? node->input() : node);
  }

  Nodes scan(Processor processor) {
    operands_ = node_->op == Op::Scan ? ScanOperands(node_) : running_sum();
    Nodes results;
    for (const Node* input : operands_.inputs) results.push_back(buffer(input->dtype, shape_));
    const auto last_long = std::find_if_not(shape_.rbegin(), shape_.rend(), is_one);
    if (shape_.rend() - last_long - 1 != axis_) {
      scan_in_steps(results);
    } else {
      processor == Processor::Cpu ? scan_in_vectors(results) : scan_in_rounds(results);
    }
    return results;
  }

  Node* argsort(Processor processor) {
    Node* keys = buffer(node_->input()->dtype, shape_);
    Node* result = buffer(DType::Int64, shape_of(node_));
    assign({keys}, [&](const Nodes& at) { return Nodes{element(node_->input(), at)}; });
    if (processor == Processor::Cpu) {
      pin({.op = Op::SortRows, .args = {result, keys}});
      return result;
    }
    Node* indices = buffer(DType::Int64, shape_);
    assign({indices}, [&](const Nodes& at) { return Nodes{at[axis_]}; });
    sort_in_rounds({keys, indices});
    assign({result}, [&](const Nodes& at) { return read({indices}, at); });
    return result;
  }

 private:
  using Values = std::function<Nodes(const Nodes& at)>;

  // Scans.

  /// A running float32 sum would soon be too large to notice its terms.
  ScanOperands running_sum() const {
    const DType wide = is_float(node_->dtype) ? DType::Float64 : node_->dtype;
    ScanOperands sum;
    sum.inputs = {node_->input()};
    sum.combined = {add(scan_element(graph_, 0, wide), scan_element(graph_, 1, wide))};
    return sum;
  }

  /// The point whose place in the order of the scan is that of `at`.
  Nodes in_order(const Nodes& at) const {
    return reverse_ ? moved(at, sub(add(shape_[axis_], -1), at[axis_])) : at;
  }

  Nodes inputs(const Nodes& at) const {
    Nodes values;
    for (size_t i = 0; i < operands_.inputs.size(); ++i) {
      Node* value = cast(element(operands_.inputs[i], at), operands_.combined[i]->dtype);
      // A sum starts from 0, and so is never -0.0.
      values.push_back(node_->op == Op::CumSum ? add(value, graph_.constant({}, value->dtype))
                                               : value);
    }
    return values;
  }

  Nodes combine(const Nodes& earlier, const Nodes& later, const Nodes& at) const {
    Nodes given = joined(earlier, later);
    for (Node* tile : operands_.captured) given.push_back(element(tile, moved(at, zero())));
    Substitution apply([&](Node* node) -> Node* {
      if (node->op == Op::Element) return given[node->number()];
      return node->uses(Op::Element) ? nullptr : element_(node, {});
    });
    return apply(operands_.combined);
  }

  void scan_in_steps(const Nodes& results) {
    const Nodes slice = moved(shape_, graph_.integer(1));
    const Nodes running = buffers_like(operands_.combined, slice);
    const auto take_steps = [&](Node* start, Node* stop, bool combines) {
      loop(start, stop, 1, [&](Node* step) {
        nest(slice, [&](const Nodes& at) {
          const Nodes from = in_order(moved(at, step));
          const Nodes next = combines ? combine(read(running, at), inputs(from), at) : inputs(from);
          return joined(write(running, at, next), write(results, from, next));
        });
      });
    };
    take_steps(zero(), min(shape_[axis_], 1), false);
    take_steps(graph_.integer(1), shape_[axis_], true);
  }

  void scan_in_vectors(const Nodes& results) {
    nest(shape_, [&](const Nodes& at) {
      ScanOperands lanes;
      lanes.inputs = inputs(in_order(at));
      lanes.captured = {at[axis_]};
      Nodes earlier;
      Nodes later;
      for (const Node* input : lanes.inputs) {
        const size_t i = earlier.size();
        earlier.push_back(scan_element(graph_, i, input->dtype, lanes.captured));
        later.push_back(scan_element(graph_, results.size() + i, input->dtype, lanes.captured));
      }
      lanes.combined = combine(earlier, later, at);
      Node* scan = graph_.intern(lanes.node({}, at[axis_]->axis(), false));
      Nodes components;
      for (size_t i = 0; i < results.size(); ++i)
        components.push_back(graph_.intern(scan_component(scan, i)));
      return write(results, in_order(at), components);
    });
  }

  void scan_in_rounds(const Nodes& results) {
    const Nodes running = buffers_like(operands_.combined, shape_);
    assign(running, [&](const Nodes& at) { return inputs(in_order(at)); });
    for_each_power_of_two([&](Node* level) {
      update(running, [&](const Nodes& at) {
        Node* before = sub(at[axis_], power_of_two(level));
        const Nodes own = read(running, at);
        const Nodes earlier = read(running, moved(at, max(before, int64_t{0})));
        return choose(less(before, zero()), own, combine(earlier, own, at));
      });
    });
    assign(results, [&](const Nodes& at) { return read(running, in_order(at)); });
  }

  // Sorting.

  /// Each merge starts by comparing mirror images, so that every exchange puts the lesser first. A
  /// partner beyond the end can then be left out, and the length need not be a power of two.
  void sort_in_rounds(const Nodes& pairs) {
    for_each_power_of_two([&](Node* level) {
      loop(zero(), add(level, 1), 1, [&](Node* round) {
        Node* mirror = add(power_of_two(add(level, 1)), -1);
        Node* flip = select(less(zero(), round), power_of_two(sub(level, round)), mirror);
        update(pairs, [&](const Nodes& at) {
          Node* partner = compute(Op::Xor, {at[axis_], flip});
          partner = select(less(partner, shape_[axis_]), partner, at[axis_]);
          const Nodes own = read(pairs, at);
          const Nodes other = read(pairs, moved(at, partner));
          Node* is_tie = compute(Op::Eq, {own[0], other[0]});
          Node* is_lesser = either(less(own[0], other[0]), both(is_tie, less(own[1], other[1])));
          return choose(compute(Op::Xor, {is_lesser, less(at[axis_], partner)}), other, own);
        });
      });
    });
  }

  // Points and values.

  static bool is_one(const Node* extent) { return is_constant(extent, 1); }
  Node* power_of_two(Node* level) const { return compute(Op::Shl, {graph_.integer(1), level}); }

  Nodes moved(Nodes at, Node* position) const {
    at[axis_] = position;
    return at;
  }

  static Nodes choose(Node* condition, Nodes chosen, const Nodes& otherwise) {
    for (size_t i = 0; i < chosen.size(); ++i)
      chosen[i] = select(condition, chosen[i], otherwise[i]);
    return chosen;
  }

  Nodes shape_of(const Node* tile) const {
    Nodes shape;
    for (Node* extent : tile->shape) shape.push_back(element_(extent, {}));
    std::rotate(shape.begin() + inner_, shape.begin() + inner_ + 1, shape.end());
    return shape;
  }

  Node* element(Node* tile, Nodes at) const {
    std::rotate(at.begin() + inner_, at.end() - 1, at.end());
    return element_(tile, at);
  }

  // Statements.

  Nodes buffers_like(Nodes values, const Nodes& shape) {
    for (Node*& value : values) value = buffer(value->dtype, shape);
    return values;
  }

  void assign(const Nodes& buffers, const Values& values) {
    nest(buffers[0]->shape, [&](const Nodes& at) { return write(buffers, at, values(at)); });
  }

  /// The same, for values that read other points of those buffers.
  void update(const Nodes& buffers, const Values& values) {
    const Nodes next = buffers_like(buffers, shape_);
    assign(next, values);
    assign(buffers, [&](const Nodes& at) { return read(next, at); });
  }

  /// Gives `body` the exponent of each one below the axis's length.
  void for_each_power_of_two(const std::function<void(Node*)>& body) {
    loop(zero(), graph_.integer(std::bit_width(uint64_t{kMaxExtent})), 1, [&](Node* level) {
      only_if(less_equal(shape_[axis_], power_of_two(level)), [&] { pin({.op = Op::Break}); });
      body(level);
    });
  }

  Node* node_;
  int inner_;
  const ElementOf& element_;
  Nodes shape_;
  int axis_;
  bool reverse_;
  ScanOperands operands_;
};

}  // namespace

Nodes lower_ordering(Node* node, int inner, const ElementOf& element, Processor processor,
                     Block& block) {
  OrderingLowering lowering(node, inner, element, block);
  return node->op == Op::ArgSort ? Nodes{lowering.argsort(processor)} : lowering.scan(processor);
}

}  // namespace tilewright::passes
