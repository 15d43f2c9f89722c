#include "backends/cuda/tiled_product.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/points.h"
#include "passes/bounds.h"
#include "support/text.h"

namespace tilewright::cuda {
namespace {

using namespace ir;

constexpr int kMostWarps = 8;
constexpr int64_t kSmallestPart = 16;        // of the result, for a warp, along either axis
constexpr int64_t kPointsPerWarp = 32 * 32;  // with fewer, loading operands takes most of the time

bool is_row_major(const Node* matrix) {
  return is_constant(matrix->operand(Role::ColumnStride), 1);
}

/// The extent of an operand's buffer along an axis of the matrix.
int64_t room_along(const Node* matrix, int axis) {
  return matrix->memory()
      ->shape.end()[is_row_major(matrix) ? axis - 2 : -1 - axis]
      ->value()
      .integer;
}

}  // namespace

bool wants_whole_rows(const Block& stage) {
  int uses = 0;
  walk(stage, [&](const Node* node) { uses += node->op == Op::MatMul || node->op == Op::Fold; });
  return uses > 1;
}

TiledProduct::TiledProduct(const Node* product, int warps, bool whole_rows)
    : product_(product),
      rows_(room_along(product->left(), 0)),
      columns_(room_along(product->right(), 1)),
      depth_(room_along(product->left(), 1)) {
  while (warps_down_ * warps_across_ < warps) {
    const int64_t height = rows_ / warps_down_;
    const int64_t width = columns_ / warps_across_;
    const bool can_cut_rows = height % (2 * kSmallestPart) == 0;
    const bool can_cut_columns = width % (2 * kSmallestPart) == 0;
    if (!can_cut_rows && !can_cut_columns) break;
    const bool cuts_rows = can_cut_rows && (whole_rows || height > width || !can_cut_columns);
    (cuts_rows ? warps_down_ : warps_across_) *= 2;
  }
}

int TiledProduct::best_warps(const Node* product, bool whole_rows) {
  const TiledProduct sizes(product, 1, whole_rows);
  const bool has_enough_rows = whole_rows && sizes.rows_ >= 4 * kSmallestPart;
  const int64_t warps =
      has_enough_rows ? sizes.rows_ / kSmallestPart : sizes.rows_ * sizes.columns_ / kPointsPerWarp;
  return static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(warps, 1, kMostWarps)));
}

// Four neighbouring lanes hold eight adjacent elements of a row, and a warp holds eight such rows.
std::optional<ThreadLayout> TiledProduct::layout_of(const Node* matrix, Node* thread) const {
  const Nodes shape = passes::long_extents(matrix->memory()->shape);
  const bool is_output = matrix == product_->operand(Role::Output);
  const bool is_left = matrix == product_->left() && matrix != product_->right() &&
                       is_half(matrix->dtype) && warps_across_ == 1;
  if (!(is_output || is_left) || shape.size() != 2 || !is_constant(matrix->offset(), 0) ||
      !is_row_major(matrix) || matrix->operand(Role::RowStride) != shape[1])
    return std::nullopt;

  Graph& graph = *thread->graph;
  const auto along = [&](int64_t extent, int warps, int warp_bit, int lane_bits, int pack) {
    constexpr int64_t kStride = 8;
    const auto field = [&](int bits) {
      return compute(Op::Shr, {compute(Op::And, {thread, graph.integer(bits)}),
                               graph.integer(bits ? std::countr_zero<unsigned>(bits) : 0)});
    };
    const int warp_bits = (warps - 1) * warp_bit;
    return ThreadLayout::Axis{
        add(mul(field(warp_bits), extent / warps), mul(field(lane_bits), pack)),
        graph.integer(kStride),
        graph.integer(warp_bits | lane_bits),
        pack,
        extent / warps / kStride,
        extent};
  };
  return ThreadLayout{{along(rows_, warps_down_, kWarp * warps_across_, 0b11100, 1),
                       along(is_output ? columns_ : depth_, warps_across_, kWarp, 0b11, 2)},
                      less(thread, graph.integer(int64_t{kWarp} * warps_down_ * warps_across_))};
}

std::string TiledProduct::operand(const Context& context, const Node* matrix) const {
  const Node* buffer = matrix->memory();
  const std::string data = context.out.scalar(buffer);
  const std::string_view type = storage_type(buffer->dtype);
  if (context.stage.space_of(buffer) == MemorySpace::Registers)
    return cat("HeldOperand<", type, ", ", depth_, ">{", data, "}");
  return cat("SharedOperand<", type, ", ", context.out.list(std::span(buffer->shape).last(2)), ", ",
             buffer->get<attr::Operand>().swizzled, ">{", data, " + ",
             context.out.scalar(matrix->offset()), "}");
}

void TiledProduct::write(const Context& context) const {
  Writer& out = context.out;
  const Node* output = product_->operand(Role::Output);
  const bool in_registers = context.stage.space_of(output->memory()) == MemorySpace::Registers;
  const std::string to =
      in_registers ? out.scalar(output->memory())
                   : cat("Matrix<f32>{", out.matrix(output), "}, ", out.list(output->shape));
  const std::string left = operand(context, product_->left());
  const std::string right = operand(context, product_->right());
  out.line(cat("TiledProduct<", context.stage.threads, ", ", warps_down_, ", ", warps_across_, ", ",
               rows_, ", ", columns_, ", ", depth_, ", ", is_row_major(product_->left()), ", ",
               !is_row_major(product_->right()), ">::run(", to, ", ", left, ", ", right, ", ",
               out.scalar(product_->left()->shape[1]), ", ", product_->update() == Update::Add,
               ");"));
}

}  // namespace tilewright::cuda
