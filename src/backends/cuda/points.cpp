#include "backends/cuda/points.h"

#include "ir/arith.h"
#include "support/text.h"

namespace tilewright::cuda {
namespace {

using ir::Node;
using ir::Op;

std::string update_of(const Node* sink, const std::string& to, const std::string& operands) {
  return cat(source::function_for(sink->update()), "(", to, ", ", operands, ");");
}

/// The address of a tensor's lowest element with Min, and that of its highest with Max.
std::string end_of(Writer& out, Node* tensor, Op extreme) {
  ir::Graph& graph = *tensor->graph;
  Node* offset = graph.integer(0);
  const ir::Nodes shape = ir::extents(tensor);
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    Node* stride = graph.along_axis(Op::Stride, tensor, axis);
    Node* last = ir::mul(ir::add(shape[axis], -1), stride);
    offset = ir::add(offset, ir::compute(extreme, {last, graph.integer(0)}));
  }
  const std::string memory = out.scalar(tensor);
  return cat(memory, " + ", out.scalar(offset));
}

}  // namespace

std::string combine(const Node* fold, const std::string& a, const std::string& b) {
  return spell(fold->combiner(), fold->dtype, fold->dtype, {a, b});
}

std::string write_of(Writer& out, const Node* sink) {
  const std::string to = out.address(sink);
  const std::string guard = out.guard(sink->mask());
  std::string operands = out.scalar(sink->stored());
  if (sink->update() == ir::Update::AtomicAdd && sink->memory()->op == Op::Tensor &&
      size_of(sink->memory()->dtype) < 4) {
    for (const Op extreme : {Op::Min, Op::Max})
      operands += ", " + end_of(out, sink->memory(), extreme);
    operands += ", p.mailbox()";
    out.may_lock = true;
  }
  return guard + update_of(sink, to, operands);
}

PointWriter::PointWriter(const Context& context, const Node* nest)
    : context_(context),
      out_(context.out),
      nest_(nest),
      size_(context.stage.thread_layouts.of(nest).pack) {
  for (const Access& access : accesses_of(nest)) {
    const MemorySpace space = context.stage.space_of(access.memory);
    if (space == MemorySpace::Registers) {
      access.writes ? void(writes_registers_ = true) : from_registers_.push_back(access.node);
    } else if (size_ > 1 && space != MemorySpace::Private && is_contiguous(access, nest)) {
      wide_.push_back(access);
    }
  }
}

int64_t PointWriter::bytes_loaded() const {
  int64_t bytes = 0;
  for (const Access& access : wide_)
    bytes += access.writes ? 0 : size_ * size_of(access.memory->dtype);
  return bytes;
}

std::string PointWriter::row_of(const Node* access) {
  ir::Substitution at_start;
  at_start.bind(inner_axis(nest_), nest_->graph->integer(0));
  const std::string memory = out_.scalar(access->memory());
  return cat(memory, " + ", out_.scalar(at_start(access->offset())));
}

std::string PointWriter::pack_type(const Node* access) const {
  return cat("Pack<", storage_type(access->memory()->dtype), ", ", size_, ">");
}

std::string PointWriter::row_is_aligned() {
  return cat("aligned<", size_, ">(",
             join(wide_, ", ", [&](const Access& access) { return row_of(access.node); }), ")");
}

void PointWriter::for_each_point(const Pack& pack, const std::string& condition,
                                 const std::function<void()>& fill) {
  const bool unrolled = condition.empty() || uses_registers() || any_fold(nest_);
  out_.block(
      cat(unrolled ? "UNROLLED" : "ROLLED", " for (int l = 0; l < ", size_, "; ++l)", condition),
      [&] {
        out_.bind(inner_axis(nest_), out_.declare("i64", "i", pack.position + " + l"));
        for (const Node* read : from_registers_) {
          out_.bind(read, out_.declare(value_type(read->dtype), "s",
                                       cat(out_.scalar(read->memory()), "[", pack.slot, " + l]")));
        }
        fill();
      });
}

std::string PointWriter::mask_of(const Node* access, const Pack& pack) {
  if (ir::is_constant(access->mask(), true)) return cat((1 << size_) - 1);
  std::string bits = out_.fresh_name("mask");
  out_.line(cat("u32 ", bits, " = 0;"));
  for_each_point(pack, "",
                 [&] { out_.line(cat(bits, " |= u32(", out_.scalar(access->mask()), ") << l;")); });
  return bits;
}

void PointWriter::write_packs(const Pack& pack, int count, const std::string& end) {
  const auto for_each_pack = [&](const std::function<void()>& fill) {
    out_.block(
        cat("UNROLLED for (int u = 0; u < ", count, "; ++u) if (", pack.position, " < ", end, ")"),
        fill);
  };
  const Node* first = nest_->blocks[0].nodes[0];
  const bool is_copy = nest_->is_copy() &&
                       context_.stage.space_of(first->memory()) == MemorySpace::Staged &&
                       wide_.size() == 2 && wide_[0].node == first->stored() &&
                       wide_[1].node == first && wide_[0].memory->op == Op::Tensor;
  if (is_copy) return for_each_pack([&] { write_copy(pack); });

  Names loaded;
  for (const Access& access : wide_) {
    if (access.writes) continue;
    const std::string& name = loaded[access.node] = out_.fresh_name("loaded");
    // An uninitialised pack would hold its registers throughout the loops around it.
    out_.line(cat(pack_type(access.node), " ", name, "[", count, "] = {};"));
    for_each_pack([&] {
      const std::string mask = mask_of(access.node, pack);
      out_.line(cat(name, "[u].load<", context_.is_constant(access.memory) ? "true" : "false", ">(",
                    row_of(access.node), " + ", pack.position, ", ", mask, ");"));
    });
  }
  for_each_pack([&] { write_pack(pack, loaded); });
}

void PointWriter::write_copy(const Pack& pack) {
  std::vector<std::string> operands;
  for (const Node* access : {wide_[1].node, wide_[0].node}) {
    operands.push_back(cat(row_of(access), " + ", pack.position));
    operands.push_back(mask_of(access, pack));
  }
  out_.line(cat(pack_type(wide_[0].node), "::copy(", join(operands, ", "), ");"));
}

void PointWriter::write_pack(const Pack& pack, const Names& loaded) {
  Names staged;
  std::vector<std::string> stores;
  for (const Access& access : wide_) {
    if (!access.writes) continue;
    const std::string& name = staged[access.node] = out_.fresh_name("stored");
    const std::string mask = mask_of(access.node, pack);
    const std::string arguments =
        cat("(", row_of(access.node), " + ", pack.position, ", ", mask, ");");
    out_.line(cat(pack_type(access.node), " ", name, ";"));
    if (access.node->update() == ir::Update::Add) out_.line(cat(name, ".load<false>", arguments));
    stores.push_back(cat(name, ".store", arguments));
  }
  for_each_point(pack, "", [&] {
    for (const Access& access : wide_) {
      if (access.writes) continue;
      out_.bind(access.node, out_.declare(value_type(access.node->dtype), "s",
                                          cat("read(", loaded.at(access.node), "[u].at + l)")));
    }
    write_sinks(pack, staged);
  });
  for (const std::string& store : stores) out_.line(store);
}

void PointWriter::write_singly(const Pack& pack, const std::string& end) {
  for_each_point(pack, cat(" if (", pack.position, " + l < ", end, ")"),
                 [&] { write_sinks(pack, {}); });
}

void PointWriter::write_sinks(const Pack& pack, const Names& staged) {
  // Spelling a statement reads its operands, and all reads come before all writes.
  std::vector<std::string> statements;
  for (const Node* sink : nest_->blocks[0].nodes) {
    if (sink->op == Op::Check) {
      const std::string holds = out_.scalar(sink->condition());
      statements.push_back(
          cat("if (!", holds, " && !failed) { failed = true; ", out_.report(sink), " }"));
      continue;
    }
    const std::string value = out_.scalar(sink->stored());
    if (sink->op == Op::Fold) {
      statements.push_back(cat(totals.at(sink), " = ", combine(sink, totals.at(sink), value), ";"));
    } else if (staged.contains(sink)) {
      statements.push_back(update_of(sink, staged.at(sink) + ".at + l", value));
    } else if (context_.stage.space_of(sink->memory()) == MemorySpace::Registers) {
      statements.push_back(
          cat(out_.scalar(sink->memory()), "[", pack.slot, " + l] = ", value, ";"));
    } else {
      statements.push_back(write_of(out_, sink));
    }
  }
  for (const std::string& statement : statements) out_.line(statement);
}

}  // namespace tilewright::cuda
