#include "backends/check/golden.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/launch_values.h"

namespace tilewright::check {
namespace {

Extents shape_of(const TensorView& view) { return {view.shape, view.shape + view.rank}; }

/// rtol and atol, as in torch.testing.assert_close.
std::pair<double, double> default_tolerances(DType dtype) {
  switch (dtype) {
    case DType::Float16: return {1e-3, 1e-5};
    case DType::BFloat16: return {1.6e-2, 1e-5};
    case DType::Float32: return {1.3e-6, 1e-5};
    case DType::Float64: return {1e-7, 1e-7};
    case DType::Bool:
    case DType::UInt8:
    case DType::Int8:
    case DType::Int16:
    case DType::Int32:
    case DType::Int64: break;
  }
  return {0, 0};
}

void check_output_shapes(const std::string& name, std::span<const TensorView> golden,
                         std::span<const TensorView> outputs) {
  const auto shapes = [](std::span<const TensorView> views) {
    return join(views, " and ", [](const TensorView& view) { return tuple_text(shape_of(view)); });
  };
  if (shapes(golden) == shapes(outputs)) return;
  throw ArgumentError(cat("expect['", name, "'] has shape ", shapes(golden), ", but ", name,
                          " has shape ", shapes(outputs)));
}

/// `golden` with `rank` axes, by dropping some of extent 1 if need be.
TensorView with_rank(TensorView golden, size_t rank) {
  for (int axis = golden.rank - 1; axis >= 0 && golden.rank > static_cast<int>(rank); --axis) {
    if (golden.shape[axis] != 1) continue;
    std::copy(golden.shape + axis + 1, golden.shape + golden.rank, golden.shape + axis);
    std::copy(golden.strides + axis + 1, golden.strides + golden.rank, golden.strides + axis);
    --golden.rank;
  }
  return golden;
}

}  // namespace

Golden::Golden(const ir::Graph& graph, std::span<const Argument> arguments,
               const std::vector<bool>& written, const CheckOptions& options)
    : options_(options) {
  for (const std::optional<double>& tolerance : {options.rtol, options.atol}) {
    if (tolerance && !(*tolerance >= 0))
      throw ArgumentError(cat("rtol and atol must be at least 0, not ", *tolerance));
  }
  std::map<std::string, const Argument*> known;
  ir::walk(graph.body, [&](const ir::Node* node) {
    if (node->op == ir::Op::Probe) known[node->get<ir::attr::Probe>().name] = nullptr;
  });
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (written[i]) known[graph.parameters[i].name] = &arguments[i];
  }
  for (const auto& entry : options.expect) {
    const std::string& name = entry.first;
    const auto found = known.find(name);
    if (found == known.end()) {
      throw ArgumentError(
          cat("expect names '", name, "', but the outputs and probes of ", graph.name,
              " are: ", join(known, ", ", [](const auto& other) { return other.first; })));
    }
    if (found->second) {
      check_output_shapes(name, ir::tensors_of(entry.second), ir::tensors_of(*found->second));
    } else if (const auto* golden = std::get_if<TensorView>(&entry.second)) {
      if (golden->size() > 0) probes_.push_back(name);
    } else {
      throw ArgumentError(cat("expect['", name, "'] must be one tensor"));
    }
  }
}

Golden::Comparison& Golden::comparison_for(const std::string& name, DType dtype) {
  const auto defaults = default_tolerances(dtype);
  return comparisons_
      .try_emplace(name, Comparison{name, options_.rtol.value_or(defaults.first),
                                    options_.atol.value_or(defaults.second)})
      .first->second;
}

bool Golden::compare(Comparison& comparison, Scalar got, DType dtype, const TensorView& golden,
                     const Extents& index) {
  const char* address = static_cast<const char*>(golden.data);
  for (size_t axis = 0; axis < index.size(); ++axis)
    address += index[axis] * golden.strides[axis] * size_of(golden.dtype);
  const Scalar wanted = ir::read_element(address, golden.dtype);
  const double actual = ir::convert(got, dtype, DType::Float64).real();
  const double expected = ir::convert(wanted, golden.dtype, DType::Float64).real();
  ++comparison.compared;

  double error = std::abs(actual - expected);
  if (!is_float(dtype) && !is_float(golden.dtype)) {
    // A double has too few digits to tell large integers apart.
    error = std::abs(static_cast<double>(__int128{got.integer} - wanted.integer));
  } else if (actual == expected || (std::isnan(actual) && std::isnan(expected))) {
    return false;
  }
  const double excess = std::isfinite(error)
                            ? error - (comparison.atol + comparison.rtol * std::abs(expected))
                            : HUGE_VAL;
  if (excess <= 0) return false;
  if (comparison.wrong++ == 0) comparison.order = mismatched_++;
  if (excess <= comparison.worst_excess) return false;
  comparison.worst_excess = excess;
  comparison.worst = cat(comparison.name, index_text(index), " = ", ir::to_text(got, dtype),
                         ", where ", ir::to_text(wanted, golden.dtype), " is expected");
  return true;
}

void Golden::compare_probe(const ir::Node* probe, Inputs inputs) {
  const auto& [name, axes] = probe->get<ir::attr::Probe>();
  const auto given = options_.expect.find(name);
  if (given == options_.expect.end()) return;
  const Value& tile = *inputs[0];
  Comparison& comparison = comparison_for(name, probe->input()->dtype);

  // An axis that is always of extent 1, as keepdims leaves, need not be in the golden array.
  const TensorView& whole = std::get<TensorView>(given->second);
  const bool has_every_axis = whole.rank + 1 == std::ssize(inputs);
  Extents starts;
  Extents sizes;
  for (int axis = 0; axis + 1 < std::ssize(inputs); ++axis) {
    const auto own = std::find(axes.begin(), axes.end(), axis) - axes.begin();
    const bool spans = own < std::ssize(axes);
    if (!has_every_axis && spans && ir::is_constant(probe->input()->shape[own], 1) &&
        ir::is_constant(probe->coordinates()[axis], 0))
      continue;
    starts.push_back(inputs[axis + 1]->data[0].integer);
    sizes.push_back(spans ? tile.shape[own] : 1);
  }
  if (tile.data.empty()) return;
  const TensorView golden = with_rank(whole, starts.size());
  bool fits = golden.rank == std::ssize(starts);
  for (int axis = 0; fits && axis < golden.rank; ++axis)
    fits = starts[axis] >= 0 && starts[axis] <= golden.shape[axis] - sizes[axis];
  if (!fits) {
    throw ArgumentError(probe->where.annotate(cat(
        "expect['", name, "'] has shape ", tuple_text(shape_of(whole)),
        ", but this probe gives a part of shape ", tuple_text(sizes), " at ", index_text(starts),
        "; the golden array holds all iterations, or at= says where each belongs")));
  }
  Extents index(starts.size());
  for (Rows row(sizes); row; ++row) {
    std::transform(starts.begin(), starts.end(), row.at.begin(), index.begin(), std::plus<>());
    for (int64_t i = 0; i < row.length; ++i) {
      if (compare(comparison, tile.data[row.first + i], probe->input()->dtype, golden, index))
        comparison.site = probe;
      if (!index.empty()) ++index.back();
    }
  }
}

void Golden::compare_output(const std::string& parameter, size_t member, const Region& output,
                            const std::function<const ir::Node*(int64_t)>& writer_of) {
  const auto given = options_.expect.find(parameter);
  if (given == options_.expect.end()) return;
  const TensorView& golden = ir::tensors_of(given->second)[member];
  Comparison& comparison = comparison_for(output.name, output.dtype);
  for (Rows row(output.shape); row; ++row) {
    Extents index = row.at;
    for (int64_t i = 0; i < row.length; ++i) {
      const int64_t offset =
          std::inner_product(index.begin(), index.end(), output.strides.begin(), int64_t{0});
      const Scalar got =
          ir::read_element(output.data + offset * size_of(output.dtype), output.dtype);
      if (compare(comparison, got, output.dtype, golden, index))
        comparison.site = writer_of(row.first + i);
      if (!index.empty()) ++index.back();
    }
  }
}

void Golden::finish() const {
  std::map<int64_t, std::string> failures;
  for (const auto& entry : comparisons_) {
    const Comparison& comparison = entry.second;
    if (comparison.wrong == 0) continue;
    const std::string problem =
        cat(comparison.name, " differs from its golden value in ", comparison.wrong, " of ",
            comparison.compared, " elements (rtol ", comparison.rtol, ", atol ", comparison.atol,
            "); the worst is ", comparison.worst);
    failures[comparison.order] = comparison.site ? comparison.site->where.annotate(problem)
                                                 : problem + ", and it is never written";
  }
  for (const std::string& name : probes_) {
    if (!comparisons_.contains(name))
      failures[mismatched_ + std::ssize(failures)] = cat("the probe '", name, "' is never reached");
  }
  if (!failures.empty())
    throw CheckError(join(failures, "\n", [](const auto& failure) { return failure.second; }));
}

}  // namespace tilewright::check
