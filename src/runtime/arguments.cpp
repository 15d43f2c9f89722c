#include "runtime/arguments.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/launch_values.h"
#include "passes/ownership.h"
#include "runtime/overlap.h"
#include "support/text.h"

namespace tilewright::runtime {
namespace {

using ir::Parameter;
using ir::tensors_of;

std::span<const int64_t> shape_of(const TensorView& view) {
  return std::span(view.shape).first(view.rank);
}

std::string describe(const TensorView& view) {
  return cat(name_of(view.dtype), " ", tuple_text(shape_of(view)));
}

/// A parameter's fields other than its name, which would cost an allocation on every call.
struct Type {
  Parameter::Kind kind;
  DType dtype = DType::Bool;
  int rank = 0;
  bool ragged = false;

  bool operator==(const Type&) const = default;
};

Type type_of(const Argument& argument) {
  if (std::holds_alternative<std::monostate>(argument)) return {Parameter::Kind::None};
  if (std::holds_alternative<bool>(argument)) return {Parameter::Kind::Scalar, DType::Bool};
  if (std::holds_alternative<int64_t>(argument)) return {Parameter::Kind::Scalar, DType::Int64};
  if (std::holds_alternative<double>(argument)) return {Parameter::Kind::Scalar, DType::Float64};
  const auto tensors = tensors_of(argument);
  const TensorView& first = tensors[0];
  const bool ragged = std::any_of(tensors.begin() + 1, tensors.end(), [&](const TensorView& view) {
    return !std::equal(first.shape, first.shape + first.rank, view.shape);
  });
  const bool single = std::holds_alternative<TensorView>(argument);
  return {single ? Parameter::Kind::Tensor : Parameter::Kind::List, first.dtype, first.rank,
          ragged};
}

/// Whether sums of a few offsets into `view` are far from overflowing.
bool is_addressable(const TensorView& view) {
  double reach = 0;
  for (int axis = 0; axis < view.rank; ++axis)
    reach += static_cast<double>(view.shape[axis] - 1) * std::abs(1.0 * view.strides[axis]);
  return reach < 0x1p56;
}

std::string problem_with(const TensorView& view) {
  if (view.rank < 0 || view.rank > kMaxRank)
    return cat("has ", view.rank, " axes, but at most ", kMaxRank, " are supported");
  for (const int64_t extent : shape_of(view)) {
    if (extent < 0 || extent > ir::kMaxExtent)
      return cat("has an axis of length ", extent, ", which is not between 0 and 2**48");
  }
  const int64_t size = view.size();
  if (size == 0) return "";
  if (size == INT64_MAX) return "has more elements than an int64 can count";
  if (!is_addressable(view)) return "has strides that reach beyond any memory";
  if (!view.data) return "has elements but no memory";
  if (reinterpret_cast<uintptr_t>(view.data) & (size_of(view.dtype) - 1)) {
    return cat("starts at an address that is not aligned for ", name_of(view.dtype),
               "; pass a copy of it");
  }
  return "";
}

bool has_unit_stride(const TensorView& view) {
  return view.rank == 0 || view.strides[view.rank - 1] == 1 || view.shape[view.rank - 1] == 1 ||
         view.size() == 0;
}

void check_output(const TensorView& view, const Parameter& parameter, size_t member) {
  if (!view.writable) {
    throw ArgumentError(cat(parameter.name_of(member),
                            " is read-only, but the kernel writes it; pass a writable copy"));
  }
  if (overlaps_itself(view)) {
    throw ArgumentError(
        cat(parameter.name_of(member), " is written, but overlaps itself (shape ",
            tuple_text(shape_of(view)), ", strides ",
            tuple_text(std::span(view.strides).first(view.rank)),
            "), as an expanded tensor does; pass one in which each element has its own memory"));
  }
}

void share(passes::Layout& layout, size_t a, size_t b) {
  const int kept = std::min(layout.parameters[a].memory, layout.parameters[b].memory);
  const int merged = std::max(layout.parameters[a].memory, layout.parameters[b].memory);
  for (auto& entry : layout.parameters) {
    if (entry.memory == merged) entry.memory = kept;
    if (entry.memory == kept) entry.shared = true;
  }
}

using PlacedView = Placed<TensorView>;

void place(std::vector<PlacedView>& placed, const Argument& argument, size_t parameter,
           bool written) {
  int64_t member = 0;
  for (const TensorView& view : tensors_of(argument))
    placed.push_back({Bytes(view), &view, written, static_cast<int>(parameter), member++});
}

}  // namespace

std::string summary(const ir::Graph& graph, Arguments arguments) {
  std::vector<std::string> parts;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& parameter = graph.parameters[i];
    const auto tensors = tensors_of(arguments[i]);
    if (parameter.kind == Parameter::Kind::Scalar) {
      parts.push_back(
          cat(parameter.name, " = ", ir::to_text(ir::scalar_of(arguments[i]), parameter.dtype)));
    } else if (parameter.kind == Parameter::Kind::List && !parameter.ragged) {
      parts.push_back(cat(parameter.name, ": ", tensors.size(), " x ", describe(tensors[0])));
    } else if (parameter.has_tensors()) {
      parts.push_back(cat(parameter.name, ": ", join(tensors, " and ", describe)));
    }
  }
  return cat("in the call ", graph.name, "(", join(parts, ", "), ")");
}

std::vector<int> size_class(Arguments arguments) {
  std::vector<int> facts;
  const auto note = [&](uint64_t size) {
    facts.push_back(size ? static_cast<int>(std::bit_width(size - 1)) : -1);
  };
  for (const Argument& argument : arguments) {
    const auto tensors = tensors_of(argument);
    note(tensors.size());
    if (tensors.empty()) continue;
    facts.insert(facts.end(),
                 {tensors[0].device, static_cast<int>(tensors[0].dtype), tensors[0].rank});
    for (const int64_t extent : shape_of(tensors[0])) note(extent);
  }
  return facts;
}

void check_views(const Parameter& parameter, const Argument& argument) {
  const auto tensors = tensors_of(argument);
  const bool is_list = std::holds_alternative<std::vector<TensorView>>(argument);
  if (is_list && tensors.empty()) {
    throw ArgumentError(
        parameter.name +
        " is an empty list, but a kernel needs a tensor to learn their type; pass None instead");
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    std::string problem = problem_with(tensors[i]);
    if (problem.empty() &&
        (tensors[i].dtype != tensors[0].dtype || tensors[i].rank != tensors[0].rank)) {
      problem =
          cat("is ", describe(tensors[i]), ", but ", parameter.name, "[0] is ",
              describe(tensors[0]), "; the tensors of a list need one type and one number of axes");
    }
    if (!problem.empty())
      throw ArgumentError(cat(parameter.name, is_list ? cat("[", i, "] ") : " ", problem));
  }
}

void classify(Parameter& parameter, const Argument& argument) {
  if (parameter.kind == Parameter::Kind::Constant) return;
  const Type type = type_of(argument);
  parameter = {parameter.name, type.kind, type.dtype, type.rank, type.ragged};
}

bool matches(const Parameter& parameter, const Argument& argument) {
  return type_of(argument) ==
         Type{parameter.kind, parameter.dtype, parameter.rank, parameter.ragged};
}

passes::Layout layout_of(const ir::Graph& graph, const std::vector<bool>& written,
                         Arguments arguments) {
  passes::Layout layout;
  std::vector<PlacedView> placed;
  layout.parameters.reserve(arguments.size());
  placed.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto tensors = tensors_of(arguments[i]);
    layout.parameters.push_back(
        {std::all_of(tensors.begin(), tensors.end(), has_unit_stride), static_cast<int>(i)});
    for (size_t member = 0; written[i] && member < tensors.size(); ++member)
      check_output(tensors[member], graph.parameters[i], member);
    place(placed, arguments[i], i, written[i]);
  }
  const auto share_or_refuse = [&](const PlacedView& output, const PlacedView& other) {
    if (!same_elements(*output.view, *other.view)) {
      throw ArgumentError(cat(graph.parameters[output.parameter].name_of(output.member),
                              " is written, and overlaps ",
                              graph.parameters[other.parameter].name_of(other.member),
                              " without being the same view; pass a copy of one of them"));
    }
    share(layout, output.parameter, other.parameter);
    return false;
  };
  find_overlaps(placed.data(), placed.data() + placed.size(), share_or_refuse);
  return layout;
}

void check_golden(const std::string& name, const Argument& golden, const std::vector<bool>& written,
                  Arguments arguments) {
  const std::string label = cat("expect['", name, "']");
  check_views({label}, golden);
  if (tensors_of(golden).empty()) throw ArgumentError(label + " must be a tensor");
  std::vector<PlacedView> placed;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (written[i]) place(placed, arguments[i], i, true);
  }
  place(placed, golden, arguments.size(), false);
  const auto is_golden = [](const PlacedView&, const PlacedView& other) { return !other.written; };
  if (find_overlaps(placed.data(), placed.data() + placed.size(), is_golden))
    throw ArgumentError(label + " overlaps an output; pass a copy of it");
}

void check_sharing(const ir::Graph& graph, const passes::Layout& layout) {
  for (int first = 0; first < std::ssize(layout.parameters); ++first) {
    if (!layout.parameters[first].shared || layout.parameters[first].memory != first) continue;
    const auto is_member = [&](int64_t i) { return layout.parameters[i].memory == first; };
    // The proof adds nodes to its graph, and other threads may be reading this one.
    if (passes::iterations_own_their_parts(*graph.clone(), is_member)) continue;
    std::vector<std::string> names;
    for (int i = 0; i < std::ssize(layout.parameters); ++i) {
      if (is_member(i)) names.push_back(graph.parameters[i].name);
    }
    throw ArgumentError(
        cat(names.size() == 1 ? "two tensors of " : "", join(names, " and "),
            " overlap, and one iteration of ", graph.name,
            " may write what another uses; pass an output that has its own memory"));
  }
}

}  // namespace tilewright::runtime
