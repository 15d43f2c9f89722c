#include "backends/cuda/scatter.h"

#include "backends/cuda/points.h"
#include "ir/arith.h"
#include "support/text.h"

namespace tilewright::cuda {

bool scatters_in_turns(const ir::Node* statement) {
  return statement->op == ir::Op::Nest && most_points(statement) > kWarp &&
         ordered_axes(statement) == all_axes(statement);
}

void write_scatter(const Context& context, const ir::Node* nest) {
  Writer& out = context.out;
  const ir::Node* sink = nest->blocks[0].nodes[0];
  const DType dtype = sink->memory()->dtype;
  const int threads = context.stage.threads;
  const std::string count = out.scalar(ir::product(*nest->graph, nest->shape));
  const auto find_target = [&] {
    std::string rest = "(first + thread)";
    for (int axis = nest->rank(); axis-- > 0;) {
      const std::string extent = out.scalar(nest->shape[axis]);
      out.bind(ir::nest_axis(*nest->graph, axis),
               out.declare("i64", "i", axis == 0 ? rest : cat(rest, " % ", extent)));
      rest += " / " + extent;
    }
    const std::string guard = out.guard(sink->mask());
    const std::string address = out.pointer(sink->memory(), sink->offset());
    out.line(cat(guard, "to = ", address, ", x = ", out.scalar(sink->stored()), ";"));
  };
  out.block(cat("ROLLED for (i64 first = 0; first < ", count, "; first += ", threads, ")"), [&] {
    out.line(cat(storage_type(dtype), "* to = nullptr;"));
    out.line(cat(value_type(dtype), " x = 0;"));
    out.reading(cat("if (first + thread < ", count, ")"), find_target);
    out.line(cat("in_turn<", threads, ">(to, [&] { ", source::function_for(sink->update()),
                 "(to, x); });"));
  });
}

}  // namespace tilewright::cuda
