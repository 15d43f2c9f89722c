#include "runtime/arguments.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <iterator>
#include <string_view>

#include "ir/launch_values.h"
#include "passes/passes.h"
#include "runtime/overlap.h"
#include "support/text.h"

namespace tilewright::runtime {
namespace {

#include "backends/cpu/prelude/argument_checks.h"

static_assert(kMostAxes == kMaxRank && ir::kMaxExtent == int64_t{1} << 48);

using ir::Parameter;
using ir::tensors_of;
using Located = LocatedView<TensorView>;

std::span<const int64_t> shape_of(const TensorView& view) {
  return std::span(view.shape).first(view.rank);
}

std::string describe(const TensorView& view) {
  return cat(name_of(view.dtype), " ", tuple_text(shape_of(view)));
}

/// The name is left empty, since it would cost an allocation on every call.
Parameter type_of(const Argument& argument) {
  using Kind = Parameter::Kind;
  if (std::holds_alternative<std::monostate>(argument)) return {};
  if (std::holds_alternative<bool>(argument)) return {{}, Kind::Scalar, DType::Bool};
  if (std::holds_alternative<int64_t>(argument)) return {{}, Kind::Scalar, DType::Int64};
  if (std::holds_alternative<double>(argument)) return {{}, Kind::Scalar, DType::Float64};
  const auto tensors = tensors_of(argument);
  const Kind kind = std::holds_alternative<TensorView>(argument) ? Kind::Tensor : Kind::List;
  const bool ragged = first_ragged_member(tensors.data(), std::ssize(tensors)) != 0;
  return {{}, kind, tensors[0].dtype, tensors[0].rank, ragged};
}

ArgumentViews<TensorView> views_of(const std::string& name, const Argument& argument) {
  const auto tensors = tensors_of(argument);
  return {name.c_str(), std::holds_alternative<std::vector<TensorView>>(argument), tensors.data(),
          std::ssize(tensors)};
}

int unit_axis_of(const ArgumentViews<TensorView>& argument) {
  if (have_unit_stride(argument.views, argument.count, -1)) return -1;
  const TensorView& first = argument.views[0];
  for (int axis = -2; axis >= -first.rank; --axis) {
    if (first.shape[first.rank + axis] > 1 &&
        have_unit_stride(argument.views, argument.count, axis))
      return axis;
  }
  return 0;
}

/// Records that parameters `a` and `b`, and all that share memory with either, are one tensor.
void share(passes::Layout& layout, size_t a, size_t b) {
  const int kept = std::min(layout.parameters[a].memory, layout.parameters[b].memory);
  const int merged = std::max(layout.parameters[a].memory, layout.parameters[b].memory);
  for (auto& entry : layout.parameters) {
    if (entry.memory == merged) entry.memory = kept;
    if (entry.memory == kept) entry.shared = true;
  }
}

void append_views(std::vector<Located>& located, const Argument& argument, size_t parameter,
                  bool written) {
  const auto tensors = tensors_of(argument);
  locate(tensors.data(), std::ssize(tensors), written, static_cast<int>(parameter),
         std::back_inserter(located));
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

void check_argument(const std::string& name, const Argument& argument) {
  const ArgumentViews<TensorView> views = views_of(name, argument);
  if (views.is_list && views.count == 0) {
    throw ArgumentError(
        name +
        " is an empty list, but a kernel needs a tensor to learn their type; pass None instead");
  }
  if (ErrorText error; check_views(views, error)) throw ArgumentError(error.text());
}

void classify(Parameter& parameter, const Argument& argument) {
  if (parameter.kind == Parameter::Kind::Constant) return;
  const Parameter type = type_of(argument);
  parameter = {parameter.name, type.kind, type.dtype, type.rank, type.ragged};
}

bool matches(const Parameter& parameter, const Argument& argument) {
  const Parameter type = type_of(argument);
  return type.kind == parameter.kind && type.dtype == parameter.dtype &&
         type.rank == parameter.rank && type.ragged == parameter.ragged;
}

passes::Layout layout_of(const ir::Graph& graph, const std::vector<bool>& written,
                         Arguments arguments) {
  const auto argument_at = [&](size_t i) {
    return views_of(graph.parameters[i].name, arguments[i]);
  };
  passes::Layout layout;
  std::vector<Located> located;
  ErrorText error;
  layout.parameters.reserve(arguments.size());
  located.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const ArgumentViews<TensorView> argument = argument_at(i);
    layout.parameters.push_back({unit_axis_of(argument), static_cast<int>(i)});
    if (written[i] && check_output(argument, error)) throw ArgumentError(error.text());
    append_views(located, arguments[i], i, written[i]);
  }
  // Whether the kernel is right with these tensors shared is for `check_sharing` to decide.
  const auto allow = [&](int a, int b) -> const char* {
    share(layout, a, b);
    return nullptr;
  };
  if (check_aliasing(located.data(), located.data() + located.size(), argument_at, allow, error))
    throw ArgumentError(error.text());
  return layout;
}

void check_golden(const std::string& name, const Argument& golden, const std::vector<bool>& written,
                  Arguments arguments) {
  const std::string label = cat("expect['", name, "']");
  check_argument(label, golden);
  if (tensors_of(golden).empty()) throw ArgumentError(label + " must be a tensor");
  std::vector<Located> located;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (written[i]) append_views(located, arguments[i], i, true);
  }
  append_views(located, golden, arguments.size(), false);
  const auto is_golden = [](const Located&, const Located& other) { return !other.written; };
  if (find_overlaps(located.data(), located.data() + located.size(), is_golden))
    throw ArgumentError(label + " overlaps an output; pass a copy of it");
}

void check_sharing(const ir::Graph& graph, const passes::Layout& layout) {
  for (int first = 0; first < std::ssize(layout.parameters); ++first) {
    if (!layout.parameters[first].shared || layout.parameters[first].memory != first) continue;
    const auto is_member = [&](int64_t i) { return layout.parameters[i].memory == first; };
    // The proof adds nodes to its graph, and other threads may be reading this one.
    if (graph.results.empty() && passes::iterations_own_their_parts(*graph.clone(), is_member))
      continue;
    std::vector<std::string> names;
    for (int i = 0; i < std::ssize(layout.parameters); ++i) {
      if (is_member(i)) names.push_back(graph.parameters[i].name);
    }
    // Its zeros and its backward both take each name for a tensor of its own.
    if (!graph.results.empty()) {
      throw ArgumentError(cat(join(names, " and "), " overlap, but ", graph.name,
                              " returns tensors, so what it writes must have its own memory"));
    }
    throw ArgumentError(
        cat(names.size() == 1 ? "two tensors of " : "", join(names, " and "),
            " overlap, and one iteration of ", graph.name,
            " may write what another uses; pass an output that has its own memory"));
  }
}

}  // namespace tilewright::runtime
