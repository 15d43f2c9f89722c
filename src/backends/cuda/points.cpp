#include "backends/cuda/points.h"

#include <algorithm>

#include "passes/bounds.h"
#include "support/text.h"

namespace tilewright::cuda {
namespace {

using ir::Node;
using ir::Op;

std::string update_of(const Node* sink, const std::string& to, const std::string& operands) {
  return cat(source::function_for(sink->update()), "(", to, ", ", operands, ");");
}

/// A swizzle keeps only 16 bytes together.
bool splits_packs(const Node* memory, int pack) {
  const auto* operand = memory->find<ir::attr::Operand>();
  return operand && operand->swizzled && pack * size_of(memory->dtype) > 16;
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
  if (fold->dtype == DType::Float32 && (fold->combiner() == Op::Min || fold->combiner() == Op::Max))
    return cat("device::", name_of(fold->combiner()), "(", a, ", ", b, ")");
  return spell(fold->combiner(), fold->dtype, fold->dtype, {a, b});
}

std::string write_of(Writer& out, const Node* sink) {
  const std::string to = out.pointer(sink->memory(), sink->offset());
  const std::string guard = out.guard(sink->mask());
  std::string operands = out.scalar(source::value_to_write(sink));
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
      threads_(context.stage.layout_of(nest)),
      size_(threads_.pack()),
      stays_in_registers_(threads_.is_fixed() && !contains(nest->blocks[0], [](const Node* sink) {
                            return sink->op == Op::Check;
                          })) {
  for (const Access& access : accesses_of(nest)) {
    const MemorySpace space = context.stage.space_of(access.memory);
    stays_in_registers_ &= space == MemorySpace::Registers ||
                           (space == MemorySpace::Private && !passes::moving_axes(access.node));
    if (space == MemorySpace::Registers) {
      access.writes ? void(writes_registers_ = true) : from_registers_.push_back(access.node);
    } else if (size_ > 1 && space != MemorySpace::Private && is_contiguous(access, nest) &&
               !splits_packs(access.memory, size_)) {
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

Node* PointWriter::row_offset(const Node* access) const {
  ir::Substitution at_start;
  at_start.bind(inner_axis(nest_), nest_->graph->integer(0));
  return at_start(access->offset());
}

std::string PointWriter::address_of(const Node* access, const Pack& pack) {
  const Node* memory = access->memory();
  if (!memory->find<ir::attr::Operand>())
    return out_.pointer(memory, ir::add(row_offset(access), threads_.axes.back().first),
                        pack.advance);
  // A swizzle repeats every eight rows, so a thread need not work it out for each of its own.
  const ThreadLayout::Axis& rows = threads_.axes[0];
  const int64_t width = memory->shape.back()->value().integer;
  if (nest_->rank() != 2 || !threads_.is_fixed() || rows.stride->value().integer % 8 != 0)
    return out_.pointer(memory, row_offset(access), pack.position);
  Node* back = ir::mul(ir::sub(rows.first, ir::nest_axis(*nest_->graph, 0)), width);
  const std::string first = out_.pointer(memory, ir::add(row_offset(access), back), pack.position);
  return cat(first, " + ", pack.steps[0], " * ", rows.stride->value().integer * width);
}

std::string PointWriter::pack_type(const Node* access) const {
  return cat("Pack<", storage_type(access->memory()->dtype), ", ", size_, ">");
}

bool PointWriter::is_known_aligned(const Access& access) const {
  passes::Assumptions& assumptions = context_.assumptions;
  const int64_t unit =
      std::min<int64_t>(size_, passes::Assumptions::kAlignment / size_of(access.memory->dtype));
  return (access.memory->op != Op::Tensor || assumptions.is_aligned(access.memory)) &&
         assumptions.is_multiple(row_offset(access.node), unit);
}

std::string PointWriter::row_is_aligned() {
  std::vector<std::string> rows;
  for (const Access& access : wide_) {
    if (!is_known_aligned(access))
      rows.push_back(out_.pointer(access.memory, row_offset(access.node)));
  }
  return rows.empty() ? "" : cat("aligned<", size_, ">(", join(rows, ", "), ")");
}

std::string PointWriter::register_of(const Node* access, const Pack& pack) {
  const unsigned axes = passes::moving_axes(access);
  std::string slot = "0";
  for (int axis = 0; axis < nest_->rank(); ++axis) {
    if (!(axes >> axis & 1)) continue;
    slot = cat("(", slot, ") * ", threads_.axes[axis].steps, " + ", pack.steps[axis]);
    if (threads_.axes[axis].pack > 1) slot = cat("(", slot, ") * ", size_, " + l");
  }
  return cat(out_.scalar(access->memory()), "[", slot, "]");
}

void PointWriter::bind_register(const Node* read, const Pack& pack) {
  out_.bind(read, out_.declare(value_type(read->dtype), "s", register_of(read, pack)));
}

void PointWriter::start_row(const Pack& pack) {
  for (const Node* read : from_registers_) {
    if (!varies_with(read, inner_axis(nest_))) bind_register(read, pack);
  }
}

void PointWriter::for_each_point(const Pack& pack, const std::string& condition,
                                 const std::function<void()>& fill) {
  const bool unrolled = condition.empty() || uses_registers() || any_fold(nest_);
  out_.block(
      cat(unrolled ? "UNROLLED" : "ROLLED", " for (int l = 0; l < ", size_, "; ++l)", condition),
      [&] {
        out_.bind(inner_axis(nest_), out_.declare("i64", "i", pack.position + " + l"));
        for (const Node* read : from_registers_) {
          if (varies_with(read, inner_axis(nest_))) bind_register(read, pack);
        }
        fill();
      });
}

/// The guard of a write to memory, which only one of the threads that share a point may make.
std::string PointWriter::once_per_point() const {
  return threads_.replicas ? cat("if ((thread & ", threads_.replicas, ") == 0) ") : "";
}

/// A number with a bit for each point, or a bool for all of them.
std::string PointWriter::mask_of(const Node* access, const Pack& pack) {
  if (!varies_with(access->mask(), inner_axis(nest_))) return out_.scalar(access->mask());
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
                       (context_.stage.space_of(first->memory()) == MemorySpace::Staged ||
                        first->memory()->find<ir::attr::Operand>()) &&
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
      out_.line(cat(name, "[u].load<",
                    context_.written.leave_constant(access.memory) ? "true" : "false", ">(",
                    address_of(access.node, pack), ", ", mask, ");"));
    });
  }
  for_each_pack([&] { write_pack(pack, loaded); });
}

void PointWriter::write_copy(const Pack& pack) {
  std::vector<std::string> operands;
  for (const Node* access : {wide_[1].node, wide_[0].node}) {
    operands.push_back(address_of(access, pack));
    operands.push_back(mask_of(access, pack));
  }
  out_.line(cat(pack_type(wide_[0].node), "::copy(", join(operands, ", "), ");"));
}

void PointWriter::bind_loaded(const Names& loaded, const Names& quotients) {
  for (const Access& access : wide_) {
    if (access.writes) continue;
    out_.bind(access.node,
              out_.declare(value_type(access.node->dtype), "s", loaded.at(access.node) + "[u][l]"));
  }
  for (const auto& [division, name] : quotients) out_.bind(division, name + "[l]");
}

/// Computes ahead of the other points' work the divisions whose divisor is one for the whole row.
PointWriter::Names PointWriter::write_divisions(const Pack& pack, const Names& loaded) {
  constexpr size_t kMostDivisions = 4;  // each writes its dividend out again
  std::map<int, const Node*> divisions;
  for (const Node* sink : nest_->blocks[0].nodes) {
    ir::walk_uses(sink->args.back(), Op::Div, [&](const Node* node) {
      const Node* along = inner_axis(nest_);
      if (node->dtype == DType::Float32 && varies_with(node, along) &&
          !varies_with(node->args[1], along))
        divisions[node->id] = node;
    });
  }
  Names quotients;
  if (divisions.size() > kMostDivisions) return quotients;
  for (const auto& entry : divisions) {
    const Node* division = entry.second;
    const std::string name = out_.fresh_name("quotients");
    out_.line(cat("f32 ", name, "[", size_, "];"));
    for_each_point(pack, "", [&] {
      bind_loaded(loaded, quotients);
      out_.line(cat(name, "[l] = ", out_.scalar(division->args[0]), ";"));
    });
    out_.line(cat("divide_all(", name, ", ", out_.scalar(division->args[1]), ");"));
    quotients[division] = name;
  }
  return quotients;
}

void PointWriter::write_pack(const Pack& pack, const Names& loaded) {
  const Names quotients = write_divisions(pack, loaded);
  Names staged;
  std::vector<std::string> stores;
  for (const Access& access : wide_) {
    if (!access.writes) continue;
    const Node* sink = access.node;
    const std::string mask = mask_of(sink, pack);
    const std::string arguments = cat("(", address_of(sink, pack), ", ", mask, ");");
    std::string& name = staged[sink];
    std::string elements;
    if (sink->update() == ir::Update::Assign && loaded.contains(sink->stored())) {
      elements = loaded.at(sink->stored()) + "[u]";
    } else if (sink->update() == ir::Update::Assign) {
      name = out_.fresh_name("stored");
      out_.line(cat(value_type(sink->dtype), " ", name, "[", size_, "];"));
      elements = cat(pack_type(sink), "::of(", name, ")");
    } else {
      elements = name = out_.fresh_name("stored");
      out_.line(cat(pack_type(sink), " ", name, " = {};"));
      out_.line(cat(once_per_point(), name, ".load<false>", arguments));
    }
    stores.push_back(cat(once_per_point(), elements, ".store", arguments));
  }
  for_each_point(pack, "", [&] {
    bind_loaded(loaded, quotients);
    write_sinks(pack, staged);
  });
  for (const std::string& store : stores) out_.line(store);
}

void PointWriter::write_singly(const Pack& pack, const std::string& end) {
  for_each_point(pack, cat(" if (", pack.position, " + l < ", end, ")"),
                 [&] { write_sinks(pack, {}); });
}

void PointWriter::write_all(const Pack& pack, unsigned kept) {
  for_each_point(pack, "", [&] {
    std::vector<std::string> inside = {"true"};
    for (int axis = 0; axis < nest_->rank() && any_fold(nest_); ++axis) {
      const ir::Nodes sides = {ir::nest_axis(*nest_->graph, axis), nest_->shape[axis]};
      if (!(kept >> axis & 1))
        inside.push_back(join(sides, " < ", [&](const Node* side) { return out_.scalar(side); }));
    }
    write_sinks(pack, {}, cat("if (", join(inside, " && "), ") "));
  });
}

/// `counts` guards the folds.
void PointWriter::write_sinks(const Pack& pack, const Names& staged, const std::string& counts) {
  // Spelling a statement reads its operands, and all reads come before all writes.
  std::vector<std::string> statements;
  for (const Node* sink : nest_->blocks[0].nodes) {
    if (sink->op == Op::Check) {
      const std::string holds = out_.scalar(sink->condition());
      statements.push_back(
          cat("if (!", holds, " && !failed) { failed = true; ", out_.report(sink), " }"));
      continue;
    }
    if (sink->op == Op::Fold) {
      const std::string value = out_.scalar(sink->stored());
      statements.push_back(
          cat(counts, totals.at(sink), " = ", combine(sink, totals.at(sink), value), ";"));
    } else if (staged.contains(sink)) {
      const std::string& name = staged.at(sink);
      if (name.empty()) continue;  // a pack is stored as it was loaded
      const std::string value = out_.scalar(source::value_to_write(sink));
      statements.push_back(sink->update() == ir::Update::Assign
                               ? cat(name, "[l] = ", value, ";")
                               : update_of(sink, name + ".at + l", value));
    } else if (context_.stage.space_of(sink->memory()) == MemorySpace::Registers) {
      // A product rounds its operand as it packs it.
      const std::string value =
          out_.scalar(sink->memory()->find<ir::attr::Operand>() ? source::value_to_write(sink)
                                                                : sink->stored());
      statements.push_back(cat(register_of(sink, pack), " = ", value, ";"));
    } else {
      statements.push_back(once_per_point() + write_of(out_, sink));
    }
  }
  for (const std::string& statement : statements) out_.line(statement);
}

}  // namespace tilewright::cuda
