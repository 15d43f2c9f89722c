#include "backends/cpu/column_sum.h"

#include <bit>

#include "ir/arith.h"
#include "passes/bounds.h"
#include "support/text.h"

namespace tilewright::cpu {

std::optional<ColumnSum> ColumnSum::of(const ir::Node* sink, const ir::Node* nest) {
  if (sink->op != ir::Op::Fold || sink->combiner() != ir::Op::Add || !is_float(sink->dtype))
    return {};
  ir::Graph& graph = *nest->graph;
  const unsigned kept = passes::moving_axes(sink);
  ColumnSum sum;
  sum.fold_ = sink;
  sum.terms_ = sum.row_length_ = graph.integer(1);
  sum.term_ = graph.integer(0);
  for (int axis = 0; axis < static_cast<int>(std::bit_width(kept)); ++axis) {
    ir::Node* extent = nest->shape[axis];
    if (kept >> axis & 1) {
      sum.row_length_ = ir::mul(sum.row_length_, extent);
    } else {
      sum.axis_ = axis;
      sum.row_length_ = graph.integer(1);
      sum.terms_ = ir::mul(sum.terms_, extent);
      sum.term_ = ir::add(ir::mul(sum.term_, extent), ir::nest_axis(graph, axis));
    }
  }
  if (sum.terms_->range.high <= kTermsPerBlock) return {};
  ir::Substitution at_start;
  for (int axis = sum.axis_ + 1; axis < nest->rank(); ++axis)
    at_start.bind(ir::nest_axis(graph, axis), graph.integer(0));
  sum.row_start_ = at_start(sink->offset());
  return sum;
}

void ColumnSum::write_before_nest(Writer& out) {
  const ir::Nodes& shape = fold_->memory()->shape;
  totals_ = out.fresh_name("totals");
  out.line(cat("f64* ", totals_, " = nullptr;"));
  out.block(cat("if (", out.scalar(terms_), " > ", kTermsPerBlock, ")"), [&] {
    out.line(cat("if (!(", totals_, " = ", out.scratch(DType::Float64, shape), ")) return;"));
    out.line(cat("fill(", totals_, ", ", out.scalar(ir::product(*fold_->graph, shape)), ", 0);"));
  });
}

void ColumnSum::write_after_step(Writer& out, int axis) const {
  if (axis != axis_) return;
  const std::string term = out.scalar(term_);
  const std::string start = out.scalar(row_start_);
  const std::string sums = out.scalar(fold_->memory());
  out.line(cat("if (", totals_, " && u64(", term, " + 1) % ", kTermsPerBlock, " == 0) end_block(",
               totals_, " + ", start, ", ", sums, " + ", start, ", ", out.scalar(row_length_),
               ");"));
}

void ColumnSum::write_after_nest(Writer& out) const {
  const std::string count = out.scalar(ir::product(*fold_->graph, fold_->memory()->shape));
  out.line(cat("if (", totals_, ") end_sums(", totals_, ", ", out.scalar(fold_->memory()), ", ",
               count, ");"));
}

}  // namespace tilewright::cpu
