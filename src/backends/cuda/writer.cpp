#include "backends/cuda/writer.h"

#include <algorithm>

#include "backends/cuda/codegen.h"
#include "passes/bounds.h"
#include "support/text.h"

namespace tilewright::cuda {
namespace {

using ir::Node;
using ir::Op;
using Kind = LaunchSpec::Input::Kind;

/// Whether the host can evaluate it. A float arrives as a double, which could change a NaN's bits.
bool is_launch_value(const Node* node) {
  if (is_float(node->dtype) && node->uses(Op::Bitcast)) return false;
  return node->uniform && node->op != Op::Tensor && !node->uses(Op::Stride);
}

bool is_count(const Node* node, int64_t least) {
  return is_integer(node->dtype) && ir::Range{least, INT32_MAX}.contains(node->range);
}

Node* bound_or_guess(Node* extent) {
  Node* bound = passes::upper_bound(extent);
  if (!bound) {
    bound = extent->graph->intern({.op = Op::Position, .dtype = DType::Int64});
  }
  return ir::min(bound, extent->range.high);
}

}  // namespace

std::string spell(Op op, DType from, DType to, const std::vector<std::string>& operands) {
  const bool needs_care = op == Op::Neg || op == Op::Add || op == Op::Sub || op == Op::Mul;
  if (!needs_care || size_of(to) < 4) return source::spell(op, from, to, operands);
  return cat(name_of(op), "(", join(operands, ", "), ")");
}

Writer::Writer(LaunchSpec& spec, bool narrow_offsets)
    : spec_(spec), narrow_offsets_(narrow_offsets) {
  spec.words = abi::kFirstFreeWord;
}

// With the high half of an offset unused, the assembler drops all that computes it.
std::string Writer::narrowed(const Node* memory, const std::string& offset) const {
  return narrow_offsets_ && memory->op == Op::Tensor ? cat("i32(", offset, ")") : offset;
}

std::string Writer::pointer(const Node* memory, Node* offset, const std::string& further) {
  const std::string data = scalar(memory);
  const std::string along = further.empty() ? "" : cat(" + (", further, ")");
  const auto* operand = memory->find<ir::attr::Operand>();
  if (!operand || !operand->swizzled)
    return cat(data, " + ", narrowed(memory, scalar(offset)), along);
  // The slot of a ring is added last, so that the rest is the same in every iteration.
  const int64_t elements =
      ir::product(*offset->graph, std::span(memory->shape).last(2))->value().integer;
  const ir::Linear sum(offset);
  Node* start = offset->graph->integer(sum.constant / elements * elements);
  for (const auto& [atom, factor] : sum.terms) {
    if (factor % elements == 0) start = ir::add(start, ir::mul(atom, factor));
  }
  const std::string slot = scalar(start);
  const std::string within = scalar(ir::sub(offset, start));
  return cat(data, " + ", slot, " + Swizzle<", storage_type(memory->dtype), ", ",
             scalar(memory->shape.back()), ">::of(", within, along, ")");
}

std::string Writer::word(int number) {
  return number < abi::kMostWords ? cat("p.word[", number, "]")
                                  : cat("p.table()[", number - abi::kMostWords, "]");
}

bool Writer::has_table() const {
  return spec_.words > abi::kMostWords ||
         std::any_of(spec_.inputs.begin(), spec_.inputs.end(),
                     [](const LaunchSpec::Input& input) { return input.kind == Kind::List; });
}

std::string Writer::input(Kind kind, int64_t parameter, int64_t index) {
  const auto [known, is_new] = words_.try_emplace({kind, parameter, index}, spec_.words);
  if (!is_new) return word(known->second);
  spec_.inputs.push_back({spec_.words, kind, static_cast<int>(parameter), static_cast<int>(index)});
  return word(spec_.words++);
}

std::string Writer::member(const Node* tensor, const std::string& position) {
  return cat("p.member(", input(Kind::List, tensor->parameter()), ", ",
             ir::parameter_of(tensor).rank, ", ", position, ")");
}

std::string Writer::allocate(const Node* buffer, MemorySpace space) {
  const auto [place, is_new] = allocations_.try_emplace(buffer);
  LaunchSpec::Allocation& allocation = place->second;
  if (is_new) {
    const int first = spec_.words;
    spec_.words += 3;
    allocation = {buffer, space, {}, true, first, first + 1, first + 2};
    for (Node* extent : buffer->shape) {
      allocation.extents.push_back(spec_.values.add(bound_or_guess(extent)));
      allocation.exact &= extent->uniform;
    }
    (space == MemorySpace::Workspace ? spec_.persistent : spec_.launches.front().allocations)
        .push_back(allocation);
  }
  const std::string arguments =
      cat("<", storage_type(buffer->dtype), ">(", word(allocation.offset_word));
  if (space == MemorySpace::Spillable)
    return cat("p.shared_or_spilled", arguments, ", ", word(allocation.stride_word), ")");
  return cat(space == MemorySpace::Staged ? "in_shared" : "p.in_workspace", arguments, ")");
}

std::string Writer::capacity_of(const Node* buffer) const {
  return word(allocations_.at(buffer).capacity_word);
}

std::string Writer::saved(const void* key, DType dtype) {
  if (saved_.empty()) spec_.saved_word = spec_.words++;
  const int slot = saved_.try_emplace(key, saved_.size()).first->second;
  spec_.saved_values = static_cast<int>(saved_.size());
  return cat("*p.in_workspace<", value_type(dtype), ">(", word(spec_.saved_word), " + ", 8 * slot,
             ")");
}

std::string Writer::report(const Node* check) {
  const std::string values = list(check->values());
  return cat("report(p.mailbox(), ", word(abi::kSender), ", ", site(check),
             values.empty() ? "" : ", ", values, ");");
}

// A Let or a Buffer that is not in scope belongs to an earlier stage.
bool Writer::is_given(const Node* node) const {
  return node->op == Op::Let || node->op == Op::Buffer || is_launch_value(node);
}

std::string Writer::expression(const Node* node, const std::vector<std::string>& operands) {
  if (is_launch_value(node)) {
    const std::string bits = input(Kind::Value, 0, spec_.values.add(node));
    return is_float(node->dtype) ? cat("as<f64>(", bits, ")") : bits;
  }
  switch (node->op) {
    case Op::Read:
      return source::Writer::expression(
          node, {operands[0], operands[1], narrowed(node->memory(), operands[2])});
    case Op::SecondRun: spec_.launches.front().runs = 2; return word(abi::kSecondRun);
    case Op::Let: return saved(node, node->dtype);
    case Op::Buffer: return allocate(node, MemorySpace::Workspace);
    case Op::Tensor:
      return cat("reinterpret_cast<", storage_type(node->dtype), "*>(",
                 operands.empty() ? input(Kind::Data, node->parameter())
                                  : member(node, operands[0]) + "[0]",
                 ")");
    case Op::Dim: return cat(member(node->memory(), operands[0]), "[", 1 + node->axis(), "]");
    case Op::Stride: {
      const Node* tensor = node->memory();
      if (operands.empty()) return input(Kind::Stride, tensor->parameter(), node->axis());
      return cat(member(tensor, operands[0]), "[", 1 + ir::parameter_of(tensor).rank + node->axis(),
                 "]");
    }
    case Op::FloorDiv:
    case Op::Mod:
      if (!is_count(node->args[0], 0) || !is_count(node->args[1], 1)) break;
      return cat("u32(", operands[0], ")", node->op == Op::Mod ? " % " : " / ", "u32(", operands[1],
                 ")");
    default: break;
  }
  const bool cannot_wrap = node->dtype == DType::Int64 && !node->range.unbounded();
  if (cannot_wrap || !is_elementwise(node->op)) return source::Writer::expression(node, operands);
  return spell(node->op, node->args.back()->dtype, node->dtype, operands);
}

}  // namespace tilewright::cuda
