#include "backends/cpu/transposed_reads.h"

#include <algorithm>

#include "support/text.h"

namespace tilewright::cpu {

using ir::Node;
using ir::Op;

std::optional<TransposedReads> TransposedReads::of(const Node* nest) {
  constexpr size_t kMostSquares = 8;
  const ir::Nodes axes = ir::nest_axes(*nest->graph, nest->rank());
  TransposedReads found;
  found.nest_ = nest;
  const auto note = [&](Node* read) {
    const Node* stride = ir::slope(read->offset(), axes.back());
    if (!stride || ir::is_constant(stride, 0) || ir::is_constant(stride, 1) ||
        is_shuffled(read, axes.back()) || !ir::is_constant(read->mask(), true) ||
        read->offset()->uses(Op::Read) || std::ranges::count(found.reads_, read))
      return;
    for (int axis = 0; axis + 1 < nest->rank() && found.reads_.size() < kMostSquares; ++axis) {
      if (!ir::has_slope(read->offset(), axes[axis], 1) || ir::varies_with(stride, axes[axis]) ||
          (found.axis_ >= 0 && found.axis_ != axis))
        continue;
      found.axis_ = axis;
      found.reads_.push_back(read);
    }
  };
  for (const Node* sink : nest->blocks[0].nodes) {
    if (sink->op == Op::Prefetch) continue;
    if (sink->op != Op::Write || !sink->get<ir::attr::Write>().distinct) return {};
    ir::walk_uses(sink->stored(), Op::Read, note);
  }
  return found.reads_.empty() ? std::nullopt : std::optional(found);
}

// The start has a node of its own, since the writer remembers what it has derived from the axis.
void TransposedReads::start_at(Writer& out, const std::string& position) const {
  out.bind(start(), position);
}

void TransposedReads::for_each_row(
    Writer& out, int lanes, const std::string& count,
    const std::function<void(const VectorBody::Names&)>& body) const {
  ir::Graph& graph = *nest_->graph;
  Node* axis = ir::nest_axis(graph, axis_);
  const std::string rows = out.scalar(ir::min(ir::sub(nest_->shape[axis_], start()), lanes));
  const std::string row = out.fresh_name("row");
  ir::Substitution at_start;
  at_start.bind(axis, start());
  VectorBody::Names names;
  for (Node* read : reads_) {
    const std::string square = out.fresh_name("square");
    const std::string from = out.address(at_start(read));
    const std::string stride =
        out.scalar(ir::slope(read->offset(), ir::nest_axis(graph, nest_->rank() - 1)));
    out.line(cat(value_type(read->dtype, lanes), " ", square, "[", lanes, "];"));
    out.line(cat("load_square(", square, ", ", from, ", ", stride, ", ",
                 count.empty() ? cat(lanes) : count, ", ", rows, ");"));
    names[read] = cat(square, "[", row, "]");
  }
  out.block(cat("for (int ", row, " = 0; ", row, " < ", rows, "; ++", row, ")"), [&] {
    out.bind(axis, out.declare("i64", "i", cat(out.scalar(start()), " + ", row)));
    body(names);
  });
}

}  // namespace tilewright::cpu
