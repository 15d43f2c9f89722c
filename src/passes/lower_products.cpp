#include "passes/lower_products.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "passes/assumptions.h"

namespace tilewright::passes {
namespace {

using namespace ir;

constexpr int64_t kFragmentSide = 16;
constexpr int64_t kLongestSide = 256;
constexpr int64_t kLargestResult = 128 * 128;
constexpr int64_t kBlockSide = 64;        // of the parts of a larger result
constexpr int64_t kDepthPerBlock = 1024;  // then the sums move to compensated totals

int64_t whole_fragments(int64_t extent) {
  return (std::max<int64_t>(extent, 1) + kFragmentSide - 1) / kFragmentSide * kFragmentSide;
}

/// A power of two, so that the warps can share the rows evenly.
int64_t whole_rows(int64_t rows) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(whole_fragments(rows)));
}

/// Many columns get more padding, so that several warps can share them.
int64_t whole_columns(int64_t columns) {
  return columns > 2 * kBlockSide ? (columns + kBlockSide - 1) / kBlockSide * kBlockSide
                                  : whole_fragments(columns);
}

/// Whether the reads in an element of a matrix mostly find neighbours down its columns.
bool runs_down_columns(Node* element) {
  Node* row = nest_axis(*element->graph, 0);
  Node* column = nest_axis(*element->graph, 1);
  int votes = 0;
  walk_uses(element, Op::Read, [&](const Node* read) {
    if (varies_with(read->offset(), row) && varies_with(read->offset(), column))
      votes += has_slope(read->offset(), row, 1) - has_slope(read->offset(), column, 1);
  });
  return votes > 0;
}

}  // namespace

class GpuProducts::Product : NestBuilder {
 public:
  Product(GpuProducts& all, Node* dot, Nodes batch, Block& block)
      : NestBuilder(dot, block),
        all_(all),
        dot_(dot),
        batch_(std::move(batch)),
        rows_(all.element_(dot->shape.end()[-2], {})),
        columns_(all.element_(dot->shape.back(), {})),
        depth_(all.element_(dot->left()->shape.back(), {})) {}

  void append(Node* output, Update update) {
    const bool is_deep = depth_->range.high > kDeepestTile;
    const int64_t step = depth_of_a_step(is_half(dot_->left()->dtype));
    const int64_t rows = rows_->range.high;
    const int64_t columns = columns_->range.high;
    const bool is_large = std::max(rows, columns) > kLongestSide ||
                          whole_rows(rows) * whole_columns(columns) > kLargestResult;
    const auto side = [&](int64_t extent) {
      return is_large ? std::min(extent, kBlockSide) : extent;
    };
    is_tiled_ = can_be_tiled(side(rows), side(columns), is_deep ? step : depth_->range.high);
    // The general variant's calls are small, whatever the bounds say.
    if (all_.assumptions_.is_general() && (is_large || is_deep)) is_tiled_ = false;
    if (!is_tiled_) return multiply(output, update, zero(), depth_);
    in_blocks(top_, rows_, side(rows), [&] {
      in_blocks(left_, columns_, side(columns), [&] {
        Node block = *output;
        block.set(Role::Offset, offset_in(output, {top_, left_}));
        block.shape = {rows_, columns_};
        Node* part = graph_.intern(std::move(block));
        is_deep ? multiply_in_steps(part, step) : multiply(part, update, zero(), depth_);
      });
    });
  }

 private:
  /// Narrows one axis of the result to each block of `side` in turn, if it may be longer.
  void in_blocks(Node*& start, Node*& extent, int64_t side, const std::function<void()>& fill) {
    if (extent->range.high <= side) return fill();
    loop(zero(), extent, side, [&](Node* index) {
      start = index;
      extent = all_.assumptions_.tile_extent(index);
      fill();
    });
  }

  static Node* offset_in(const Node* matrix, const Nodes& at) {
    return add(matrix->offset(), add(mul(at[0], matrix->operand(Role::RowStride)),
                                     mul(at[1], matrix->operand(Role::ColumnStride))));
  }

  bool can_be_tiled(int64_t rows, int64_t columns, int64_t depth) const {
    const int64_t elements = (whole_rows(rows) + whole_columns(columns)) * whole_fragments(depth);
    return dot_->dtype == DType::Float32 && !all_.has_staging_ &&
           all_.bytes_ + elements * size_of(dot_->left()->dtype) <= kOperandBytes;
  }

  /// The terms from `first` on, `depth` of them.
  void multiply(Node* output, Update update, Node* first, Node* depth) {
    Node* left = operand(Role::Left, {top_, first}, {rows_, depth});
    Node* right = operand(Role::Right, {first, left_}, {depth, columns_});
    pin({.op = Op::MatMul,
         .dtype = dot_->dtype,
         .args = {output, left, right},
         .attributes = attr::Write{update}});
  }

  void multiply_in_steps(const Node* output, int64_t step) {
    const Nodes shape = {rows_, columns_};
    const Nodes parts = {buffer(dot_->dtype, shape), buffer(dot_->dtype, shape)};  // total and sum
    Node* nothing = graph_.constant({}, dot_->dtype);
    Node* sums = matrix(parts[1], {columns_, graph_.integer(1)}, shape);
    nest(shape, [&](const Nodes& at) { return write(parts, at, {nothing, nothing}); });
    loop(zero(), depth_, kDepthPerBlock, [&](Node* block) {
      loop(block, min(add(block, kDepthPerBlock), depth_), step, [&](Node* first) {
        multiply(sums, Update::Add, first, all_.assumptions_.tile_extent(first));
      });
      nest(shape, [&](const Nodes& at) { return write(parts, at, compensated(read(parts, at))); });
    });
    nest(shape, [&](const Nodes& at) {
      const Nodes both = read(parts, at);
      Node sink = write({parts[0]}, at, {add(both[0], both[1])})[0];
      sink.set(Role::Memory, output->memory());
      sink.set(Role::Offset, offset_in(output, at));
      return std::vector{sink};
    });
  }

  /// Moves a sum to its total, and leaves what the total had no room for (Kahan's method).
  Nodes compensated(const Nodes& parts) const {
    Node* total = add(parts[0], parts[1]);
    Node* infinity =
        graph_.constant(Scalar::of(std::numeric_limits<double>::infinity()), total->dtype);
    return {total, select(less(compute(Op::Abs, {total}), infinity),
                          sub(parts[1], sub(total, parts[0])), graph_.constant({}, total->dtype))};
  }

  /// A Matrix for a copy of part of an operand, in the orientation of its source.
  Node* operand(Role role, const Nodes& start, const Nodes& shape) {
    Node* tile = dot_->operand(role);
    const auto element = [&](const Nodes& at) {
      return all_.element_(tile, joined(batch_, {add(start[0], at[0]), add(start[1], at[1])}));
    };
    const Nodes axes = nest_axes(graph_, 2);
    const bool by_columns = runs_down_columns(element(axes));
    const auto oriented = [&](Nodes pair) { return by_columns ? Nodes{pair[1], pair[0]} : pair; };
    const Nodes room = is_tiled_ ? oriented(tiled_room(role, shape)) : padded(oriented(shape));
    // A warp reads float32 along the rows of the buffer, unless those run along the depth.
    const bool swizzled = is_half(tile->dtype) || by_columns == (role == Role::Right);

    Node* value = element(oriented(axes));
    Node*& copy = all_.copies_[{scope(), reads_only_constants(value) ? nullptr : tile, value,
                                joined(oriented(shape), room), swizzled}];
    if (!copy) {
      copy = buffer(tile->dtype, room);
      if (is_tiled_) {
        copy->attributes = attr::Operand{swizzled};
        all_.bytes_ += product(graph_, room)->range.high * size_of(tile->dtype);
      }
      nest(oriented(shape),
           [&](const Nodes& at) { return write({copy}, at, {element(oriented(at))}); });
    }
    return matrix(copy, oriented({room[1], graph_.integer(1)}), shape);
  }

  Nodes tiled_room(Role role, const Nodes& shape) const {
    return {
        graph_.integer((role == Role::Left ? whole_rows : whole_fragments)(shape[0]->range.high)),
        graph_.integer(
            (role == Role::Left ? whole_fragments : whole_columns)(shape[1]->range.high))};
  }

  /// With longer rows, a column spans the banks of shared memory.
  Nodes padded(const Nodes& shape) const {
    constexpr int64_t kPadding = 8;
    Node* width =
        shape[1]->range.high <= kLongestSide ? graph_.integer(shape[1]->range.high) : shape[1];
    return {shape[0], mul(add(ceildiv(width, kPadding), 1), kPadding)};
  }

  bool reads_only_constants(Node* value) const {
    bool constant = true;
    walk_uses(value, Op::Read,
              [&](const Node* read) { constant &= all_.written_.leave_constant(read->memory()); });
    return constant;
  }

  Node* matrix(Node* memory, const Nodes& strides, const Nodes& shape) const {
    return graph_.intern({.op = Op::Matrix,
                          .dtype = memory->dtype,
                          .args = {memory, zero(), strides[0], strides[1]},
                          .shape = shape});
  }

  GpuProducts& all_;
  Node* dot_;
  Nodes batch_;
  Node* top_ = zero();  ///< The block of the result that is being computed starts here.
  Node* left_ = zero();
  Node* rows_;
  Node* columns_;
  Node* depth_;
  bool is_tiled_ = false;
};

bool copies_an_operand(const Node* nest) {
  if (nest->op != Op::Nest || nest->blocks[0].nodes.size() != 1) return false;
  const Node* sink = nest->blocks[0].nodes[0];
  return sink->op == Op::Write && sink->memory()->find<attr::Operand>() &&
         sink->stored()->op == Op::Read && sink->stored()->memory()->op == Op::Tensor;
}

GpuProducts::GpuProducts(const Graph& graph, const Layout& layout, Assumptions& assumptions,
                         ElementOf element)
    : assumptions_(assumptions),
      element_(std::move(element)),
      written_(graph.body, layout),
      has_staging_(
          contains(graph.body, [](const Node* node) { return node->find<attr::Staged>(); })) {}

void GpuProducts::start_stage() {
  bytes_ = 0;
  copies_.clear();
}

void GpuProducts::multiply(Node* dot, const Nodes& batch, Node* output, Update update,
                           Block& block) {
  Product(*this, dot, batch, block).append(output, update);
}

}  // namespace tilewright::passes
