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

Scalar element_at(const void* data, DType dtype, const int64_t* strides, const Extents& index) {
  const int64_t offset = std::inner_product(index.begin(), index.end(), strides, int64_t{0});
  return ir::read_element(static_cast<const char*>(data) + offset * size_of(dtype), dtype);
}

/// By how much the error exceeds the tolerance. It is not positive if the values match.
double excess_error(Scalar got, DType dtype, Scalar wanted, DType wanted_dtype, double rtol,
                    double atol) {
  const double actual = ir::convert(got, dtype, DType::Float64).real();
  const double expected = ir::convert(wanted, wanted_dtype, DType::Float64).real();
  double error = std::abs(actual - expected);
  if (!is_float(dtype) && !is_float(wanted_dtype)) {
    // A double has too few digits to tell large integers apart.
    error = std::abs(static_cast<double>(__int128{got.integer} - wanted.integer));
  } else if (actual == expected || (std::isnan(actual) && std::isnan(expected))) {
    return 0;
  }
  return std::isfinite(error) ? error - (atol + rtol * std::abs(expected)) : HUGE_VAL;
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

Golden::Golden(const Job& job) : options_(job.options) {
  for (const std::optional<double>& tolerance : {options_.rtol, options_.atol}) {
    if (tolerance && !(*tolerance >= 0))
      throw ArgumentError(cat("rtol and atol must be at least 0, not ", *tolerance));
  }
  std::map<std::string, const Argument*> known;
  ir::walk(job.graph.body, [&](const ir::Node* node) {
    if (node->op == ir::Op::Probe) known[node->get<ir::attr::Probe>().name] = nullptr;
  });
  for (size_t i = 0; i < job.arguments.size(); ++i) {
    if (job.written[i]) known[job.graph.parameters[i].name] = &job.arguments[i];
  }
  for (const auto& [name, expected] : options_.expect) {
    const auto found = known.find(name);
    if (found == known.end()) {
      throw ArgumentError(
          cat("expect names '", name, "', but the outputs and probes of ", job.graph.name,
              " are: ", join(known, ", ", [](const auto& other) { return other.first; })));
    }
    if (found->second) {
      check_output_shapes(name, ir::tensors_of(expected), ir::tensors_of(*found->second));
    } else if (const auto* golden = std::get_if<TensorView>(&expected)) {
      if (golden->size() > 0) probes_.push_back(name);
    } else {
      throw ArgumentError(cat("expect['", name, "'] must be one tensor"));
    }
  }
}

void Golden::compare(const std::string& name, DType dtype, const TensorView& golden,
                     const Extents& starts, const Extents& sizes, const auto& got,
                     const auto& site_of) {
  Comparison& comparison = comparisons_[name];
  if (comparison.compared == 0) {
    comparison.rtol = options_.rtol.value_or(default_tolerances(dtype).first);
    comparison.atol = options_.atol.value_or(default_tolerances(dtype).second);
  }
  comparison.compared += volume(sizes);
  Extents index(starts.size());
  for (Rows row(sizes); row; ++row) {
    std::transform(starts.begin(), starts.end(), row.at.begin(), index.begin(), std::plus<>());
    for (int64_t i = 0; i < row.length; ++i) {
      if (i > 0) ++index.back();
      const Scalar actual = got(row.first + i, index);
      const Scalar wanted = element_at(golden.data, golden.dtype, golden.strides, index);
      const double excess =
          excess_error(actual, dtype, wanted, golden.dtype, comparison.rtol, comparison.atol);
      if (excess <= 0) continue;
      if (comparison.wrong++ == 0) comparison.order = mismatched_++;
      if (excess <= comparison.worst_excess) continue;
      comparison.worst_excess = excess;
      comparison.worst = cat(index_text(index), " = ", ir::to_text(actual, dtype), ", where ",
                             ir::to_text(wanted, golden.dtype), " is expected");
      comparison.site = site_of(row.first + i);
    }
  }
}

void Golden::compare_probe(const ir::Node* probe, Inputs inputs) {
  const auto& [name, axes] = probe->get<ir::attr::Probe>();
  const auto given = options_.expect.find(name);
  if (given == options_.expect.end()) return;
  const Value& tile = *inputs[0];
  comparisons_.try_emplace(name);  // the probe has been reached, even if its tile is empty

  // An axis that is always of extent 1, as keepdims leaves, need not be in the golden array.
  const TensorView& whole = std::get<TensorView>(given->second);
  const bool has_every_axis = whole.rank + 1 == std::ssize(inputs);
  Extents starts;
  Extents sizes;
  for (int axis = 0; axis + 1 < std::ssize(inputs); ++axis) {
    const auto own = std::ranges::find(axes, axis) - axes.begin();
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
  const auto got = [&](int64_t number, const Extents&) { return tile.data[number]; };
  compare(name, probe->input()->dtype, golden, starts, sizes, got, [&](int64_t) { return probe; });
}

void Golden::compare_output(const std::string& parameter, size_t member, const Region& output,
                            const std::function<const ir::Node*(int64_t)>& writer_of) {
  const auto given = options_.expect.find(parameter);
  if (given == options_.expect.end()) return;
  const auto got = [&](int64_t, const Extents& index) {
    return element_at(output.data, output.dtype, output.strides.data(), index);
  };
  compare(output.name, output.dtype, ir::tensors_of(given->second)[member],
          Extents(output.shape.size()), output.shape, got, writer_of);
}

void Golden::finish() const {
  std::map<int64_t, std::string> failures;
  for (const auto& [name, comparison] : comparisons_) {
    if (comparison.wrong == 0) continue;
    const std::string problem =
        cat(name, " differs from its golden value in ", comparison.wrong, " of ",
            comparison.compared, " elements (rtol ", comparison.rtol, ", atol ", comparison.atol,
            "); the worst is ", name, comparison.worst);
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
