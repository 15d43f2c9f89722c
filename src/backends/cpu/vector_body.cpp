#include "backends/cpu/vector_body.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "backends/cpu/orderings.h"
#include "backends/cpu/tables.h"
#include "ir/arith.h"
#include "ir/scan.h"
#include "support/stack.h"
#include "support/text.h"

namespace tilewright::cpu {
namespace {

using ir::has_slope;
using ir::is_constant;
using ir::Node;
using ir::Nodes;
using ir::Op;

/// Whether `node` compares consecutive integers with one that is the same in every lane.
bool is_ramp_comparison(const Node* node, Node* axis) {
  if (!is_comparison(node->op)) return false;
  Node* a = node->args[0];
  Node* b = node->args[1];
  return (has_slope(a, axis, 1) && has_slope(b, axis, 0)) ||
         (has_slope(a, axis, 0) && has_slope(b, axis, 1));
}

bool is_narrowed_ramp(const Node* node, Node* axis) {
  return node->op == Op::Cast && node->dtype == DType::Int32 && ir::slope(node->args[0], axis);
}

/// The operands of a node or a sink that have to be whole vectors.
Nodes vector_operands(const Node* node, Node* axis) {
  if (is_ramp_comparison(node, axis) || is_narrowed_ramp(node, axis) || is_lookup(node)) return {};
  if (is_elementwise(node->op)) return node->args;
  if (node->op == Op::Component) return ir::ScanOperands(node->input()).inputs;
  Nodes operands(node->args.begin() + (node->op == Op::Check ? 0 : 1), node->args.end());
  const bool stores = node->op == Op::Write || node->op == Op::Fold;
  if (stores) operands.pop_back();
  std::erase_if(operands, [&](Node* operand) { return ir::slope(operand, axis); });
  if (stores)
    operands.push_back(node->op == Op::Write ? source::value_to_write(node) : node->stored());
  return operands;
}

}  // namespace

bool is_shuffled(const Node* access, Node* axis) {
  const Node* step = ir::slope(access->offset(), axis);
  const int64_t stride = step ? ir::constant_value(step).value_or(0) : 0;
  return stride == -1 || (stride >= 2 && stride <= (access->op == Op::Read ? 4 : 2));
}

bool needs_wide_lanes(const Node* nest, Node* axis) {
  std::unordered_set<const Node*> seen;
  Nodes pending = nest->blocks[0].nodes;
  while (!pending.empty()) {
    const Node* node = pending.back();
    pending.pop_back();
    if (node->update() == ir::Update::Accumulate) return true;
    for (Node* operand : vector_operands(node, axis)) {
      if (size_of(operand->dtype) == 8) return true;
      if (!ir::slope(operand, axis) && seen.insert(operand).second) pending.push_back(operand);
    }
  }
  return false;
}

VectorBody::VectorBody(Writer& out, Node* axis, int lanes, const std::string& count,
                       Streaming streaming)
    : out_(out),
      axis_(axis),
      lanes_(lanes),
      count_(count),
      inside_(cat("kAllLanes<", lanes, ">")),
      streaming_(std::move(streaming)) {
  if (!count.empty()) inside_ = out.declare("u32", "live", cat("(1u << ", count, ") - 1"));
}

std::string VectorBody::vector(Node* node) {
  if (const auto known = vectors_.find(node); known != vectors_.end()) return known->second;
  if (has_slope(node, axis_, 0)) {
    return cat(node->dtype == DType::Bool ? "mask_of<" : "splat<", lanes_, ">(", out_.scalar(node),
               ")");
  }
  const std::string value = spell_vector(node);
  return vectors_[node] = out_.declare(value_type(node->dtype, lanes_), "v", value);
}

std::string VectorBody::spell_vector(Node* node) {
  if (stack_is_low()) return on_new_stack([&] { return spell_vector(node); });
  const bool narrowed = is_narrowed_ramp(node, axis_);
  Node* ramp = narrowed ? node->args[0] : node;
  if (const Node* step = ir::slope(ramp, axis_)) {
    const std::string type = value_type(node->dtype);
    return cat(type, "(", out_.scalar(ramp), ") + iota<", type, ", ", lanes_, ">() * ", type, "(",
               out_.scalar(step), ")");
  }
  if (node->op == Op::Read) return spell_read(node);
  if (node->op == Op::Scan || node->op == Op::Component)
    return spell_scan(out_, *this, node, lanes_);
  if (is_ramp_comparison(node, axis_)) return spell_ramp_comparison(node);
  std::vector<std::string> operands;
  for (Node* arg : node->args) operands.push_back(vector(arg));
  return spell(node->op, node->args.back()->dtype, node->dtype, operands, lanes_);
}

std::string VectorBody::spell_ramp_comparison(const Node* comparison) {
  const bool ramp_first = has_slope(comparison->args[0], axis_, 1);
  const char* test = "lanes_at";
  if (comparison->op == Op::Ne) test = "~lanes_at";
  if (comparison->op == Op::Lt) test = ramp_first ? "lanes_below" : "lanes_above";
  if (comparison->op == Op::Le) test = ramp_first ? "~lanes_above" : "~lanes_below";
  const std::string ramp = out_.scalar(comparison->args[ramp_first ? 0 : 1]);
  return cat(test, "<", lanes_, ">(", ramp, ", ", out_.scalar(comparison->args[ramp_first ? 1 : 0]),
             ")");
}

std::string VectorBody::in_lane(Node* node) {
  const Node* step = ir::slope(node, axis_);
  if (!step) return vector(node) + "[lane]";
  const std::string first = out_.scalar(node);
  return is_constant(step, 0) ? first : cat(first, " + lane * ", out_.scalar(step));
}

std::string VectorBody::live(Node* mask) {
  if (is_constant(mask, true)) return inside_;
  if (has_slope(mask, axis_, 0)) return cat("(", out_.scalar(mask), " ? ", inside_, " : 0)");
  return cat("(bits_of(", vector(mask), ") & ", inside_, ")");
}

std::string VectorBody::address(const Node* access) {
  return ir::slope(access->offset(), axis_) ? out_.address(access) : out_.scalar(access->memory());
}

void VectorBody::find_pairs(const Nodes& sinks) {
  std::set<Node*> written_otherwise;
  const auto note = [&](const Node* access) {
    const bool alternates = is_full(access->mask()) && access->update() == ir::Update::Assign &&
                            has_slope(access->offset(), axis_, 2);
    const bool is_new =
        alternates &&
        alternating_.try_emplace({access->op, access->memory(), access->offset()}, access).second;
    if (!is_new && access->op == Op::Write) written_otherwise.insert(access->memory());
  };
  for (const Node* sink : sinks) {
    if (sink->op == Op::Write) note(sink);
    for (Node* operand : sink->args) ir::walk_uses(operand, Op::Read, note);
  }
  // A pair is written in the place of its even half, which is right only if the order is free.
  std::erase_if(alternating_, [&](const auto& entry) {
    return entry.second->op == Op::Write && written_otherwise.contains(entry.second->memory());
  });
}

const Node* VectorBody::neighbour(const Node* access, int64_t distance) const {
  const auto at = [&](Node* offset) {
    const auto found = alternating_.find({access->op, access->memory(), offset});
    return found == alternating_.end() ? nullptr : found->second;
  };
  return at(access->offset()) == access ? at(ir::add(access->offset(), distance)) : nullptr;
}

std::string VectorBody::spell_raw(const Node* read) {
  if (is_lookup(read))
    return cat(out_.scalar(read->memory()), ".at(", address(read->offset()), ")");
  return cat("load_raw<", lanes_, ">(", address(read), ")");
}

std::string VectorBody::spell_read(const Node* read) {
  if (is_lookup(read))
    return cat("widen<", storage_type(read->dtype), ", ", lanes_, ">(", spell_raw(read), ")");
  const Node* step = ir::slope(read->offset(), axis_);
  const std::string start = cat("<", lanes_, ">(", address(read));
  const std::string lanes = live(read->mask());
  if (!step)
    return cat("gather", start, ", ", lanes, ", [&](int lane) { return ", in_lane(read->offset()),
               "; })");
  if (neighbour(read, 1)) return cat("load_of_pairs<", lanes_, ", 0>(", address(read), ")");
  if (const Node* even = neighbour(read, -1))
    return cat("load_of_pairs<", lanes_, ", 1>(", address(even), ")");
  if (is_shuffled(read, axis_))
    return cat("load_every<", lanes_, ", ", step->value().integer, ">(", address(read), ", ", lanes,
               ")");
  if (!is_constant(step, 1))
    return cat("load_strided", start, ", ", out_.scalar(step), ", ", lanes, ")");
  return cat("load", start, is_full(read->mask()) ? "" : ", " + lanes, ")");
}

void VectorBody::interleave(const Node* node, std::span<ir::Substitution> shifts) {
  if (stack_is_low()) return on_new_stack([&] { return interleave(node, shifts); });
  for (Node* operand : vector_operands(node, axis_)) {
    if (vectors_.contains(operand) || ir::slope(operand, axis_)) continue;
    interleave(operand, shifts);
    for (ir::Substitution& shift : shifts) vector(shift(operand));
  }
}

/// Whether `sink` writes a whole vector of 16-bit floats just as they were read.
bool VectorBody::moves_bits(const Node* sink) const {
  if (sink->op != Op::Write || sink->update() != ir::Update::Assign) return false;
  const Node* value = sink->stored();
  return count_.empty() && is_half_row(sink, axis_) && value->op == Op::Read &&
         value->dtype == sink->memory()->dtype && (is_lookup(value) || is_half_row(value, axis_));
}

void VectorBody::prepare(const Node* sink) {
  if (moves_bits(sink)) moved_[sink] = out_.declare("auto", "bits", spell_raw(sink->stored()));
  for (Node* operand : vector_operands(sink, axis_)) vector(operand);
  for (Node* operand : sink->args) {
    if (ir::slope(operand, axis_)) out_.scalar(operand);
  }
}

void VectorBody::write(const Node* sink) {
  const Node* step = ir::slope(sink->offset(), axis_);
  const bool contiguous = step && is_constant(step, 1);
  const std::string to = address(sink);
  const std::string lanes = live(sink->mask());
  const std::string mask = is_full(sink->mask()) ? "" : ", " + lanes;
  const std::string value =
      moved_.contains(sink) ? moved_[sink] : vector(source::value_to_write(sink));
  const std::string offset = in_lane(sink->offset());
  if (is_private(sink->update())) {
    const std::string add = out_.private_sums.at(sink->memory()) + "->add(";
    out_.line(contiguous ? cat(add, out_.scalar(sink->offset()), ", ", value, ", ", lanes, ");")
                         : cat("for_lanes(", lanes, ", [&](int lane) { ", add, offset, ", ", value,
                               "[lane]); });"));
  } else if (sink->update() == ir::Update::AtomicAdd && contiguous) {
    out_.line(cat("atomic_add_to(", to, ", ", value, ", ", lanes, ");"));
  } else if (sink->update() == ir::Update::Add && contiguous) {
    out_.line(cat("store(", to, ", load<", lanes_, ">(", to, mask, ") + ", value, mask, ");"));
  } else if (sink->update() != ir::Update::Assign) {
    // Two lanes may meet at one address.
    out_.line(cat("for_lanes(", lanes, ", [&](int lane) { ",
                  sink->update() == ir::Update::Add ? "" : "atomic_", "add_to(",
                  out_.scalar(sink->memory()), " + ", offset, ", ", value, "[lane]); });"));
  } else if (contiguous && mask.empty() && streaming_.outputs.contains(sink->memory())) {
    out_.line(cat(streaming_.name, ".put(", to, ", ", value, ");"));
  } else if (contiguous) {
    out_.line(cat("store(", to, ", ", value, mask, ");"));
  } else if (const Node* odd = neighbour(sink, 1)) {
    out_.line(
        cat("store_pairs(", to, ", ", value, ", ", vector(source::value_to_write(odd)), ");"));
  } else if (is_shuffled(sink, axis_)) {
    if (neighbour(sink, -1)) return;
    out_.line(cat("store_every<", step->value().integer, ">(", to, ", ", value, ", ", lanes, ");"));
  } else if (step) {
    out_.line(cat("store_strided(", to, ", ", value, ", ", out_.scalar(step), ", ", lanes, ");"));
  } else {
    out_.line(cat("scatter(", to, ", ", value, ", ", lanes, ", [&](int lane) { return ", offset,
                  "; });"));
  }
}

void VectorBody::check(const Node* sink) {
  std::string values;
  for (Node* value : sink->values()) values += ", " + in_lane(value);
  out_.block(cat("if (const u32 failed = ", inside_, " & ~", live(sink->condition()), ")"), [&] {
    out_.line("const int lane = __builtin_ctz(failed);");
    out_.line(cat("report(worker, ", out_.site(sink), values, ");"));
    if (sink->is_fatal()) out_.line("return;");
  });
}

void VectorBody::perform(const Node* sink) {
  if (sink->op == Op::Write) return write(sink);
  if (sink->op == Op::Check) return check(sink);
  const std::string to = address(sink);
  if (sink->op == Op::Prefetch) {
    const bool may_stream = streaming_.outputs.contains(sink->memory());
    return out_.line(
        cat(may_stream ? cat(streaming_.name, ".prepare<", lanes_, ">") : "__builtin_prefetch", "(",
            to, ");"));
  }
  const std::string mask = count_.empty() ? "" : ", " + inside_;
  const std::string old = cat("load<", lanes_, ">(", to, mask, ")");
  out_.line(
      cat("store(", to, ", ",
          spell(sink->combiner(), sink->dtype, sink->dtype, {old, vector(sink->stored())}, lanes_),
          mask, ");"));
}

void VectorBody::accumulate(const Node* fold, const std::string& accumulator) {
  std::string next = spell(fold->combiner(), fold->dtype, fold->dtype,
                           {accumulator, vector(fold->stored())}, lanes_);
  if (!count_.empty())
    next = cat("select(iota<i32, ", lanes_, ">() < ", count_, ", ", next, ", ", accumulator, ")");
  out_.line(cat(accumulator, " = ", next, ";"));
}

}  // namespace tilewright::cpu
