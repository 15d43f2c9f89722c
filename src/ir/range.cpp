#include <algorithm>

#include "ir/graph.h"

namespace tilewright::ir {
namespace {

using Wide = __int128;

/// The smallest range that holds `values`, or all of `dtype` if one of them would wrap.
Range hull(std::initializer_list<Wide> values, DType dtype) {
  const Range limits = range_of(dtype);
  const Wide low = std::min(values);
  const Wide high = std::max(values);
  if (low < limits.low || high > limits.high) return limits;
  return {static_cast<int64_t>(low), static_cast<int64_t>(high)};
}

Range elementwise_range(const Node& node) {
  const Range a = node.args[node.op == Op::Select ? 1 : 0]->range;
  const Range b = node.args.back()->range;
  const Wide low = a.low;
  const Wide high = a.high;
  const DType dtype = node.dtype;
  switch (node.op) {
    case Op::Cast: return hull({low, high}, dtype);
    case Op::Add: return hull({low + b.low, high + b.high}, dtype);
    case Op::Sub: return hull({low - b.high, high - b.low}, dtype);
    case Op::Mul: return hull({low * b.low, low * b.high, high * b.low, high * b.high}, dtype);
    case Op::Min: return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Op::Max: return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case Op::Select: return hull({low, high, b.low, b.high}, dtype);
    case Op::FloorDiv:
      if (b.low < 0) break;
      if (low < 0 || b.low == 0) return hull({low, high, 0}, dtype);
      return hull({low / b.high, high / b.low}, dtype);
    case Op::Mod:
      if (b.low < 0) break;
      return {0, std::max<int64_t>(b.high - 1, 0)};
    case Op::Shr:
      if (a.low < 0 || b.low < 0) break;
      return {0, a.high >> std::min<int64_t>(b.low, 63)};
    case Op::And:
      if (a.low < 0 && b.low < 0) break;
      return {0, a.low < 0 ? b.high : a.high};
    default: break;
  }
  return range_of(dtype);
}

}  // namespace

Range infer_range(const Node& node) {
  if (is_float(node.dtype)) return {};
  switch (node.op) {
    case Op::Const: return {node.value().integer, node.value().integer};
    case Op::Threads:
    case Op::Count: return {1, kMaxExtent};
    case Op::Dim: return {0, node.graph->longest_axis};
    case Op::Stride:
      if (node.graph->longest_stride == INT64_MAX) break;
      return {-node.graph->longest_stride, node.graph->longest_stride};
    case Op::Group: return {0, kMaxExtent};
    case Op::Valid: return {0, node.memory()->shape[node.axis()]->range.high};
    case Op::Axis: return {0, node.graph->longest_tile - 1};
    case Op::TileSize: return {1, kMaxChosenTileSize};
    case Op::Index: {
      const int64_t low = node.start()->range.low;
      return {low, std::max(low + 1, node.stop()->range.high) - 1};
    }
    case Op::Size: return {1, node.index()->step()->range.high};
    default: break;
  }
  return is_elementwise(node.op) && node.dtype != DType::Bool ? elementwise_range(node)
                                                              : range_of(node.dtype);
}

}  // namespace tilewright::ir
