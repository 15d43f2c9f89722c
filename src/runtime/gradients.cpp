#include "runtime/gradients.h"

#include <algorithm>

#include "support/text.h"

namespace tilewright::runtime {
namespace {

bool has_gradient(const ir::Parameter& parameter) {
  return parameter.has_tensors() && is_float(parameter.dtype);
}

}  // namespace

std::vector<int> positions_of(const ir::Graph& kernel, const std::vector<std::string>& names) {
  const std::span inputs = std::span(kernel.parameters).first(kernel.inputs());
  std::vector<int> positions;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(inputs, name, &ir::Parameter::name);
    if (found == inputs.end()) {
      throw ArgumentError(cat(kernel.name, " has no parameter '", name, "', only ",
                              join(inputs, ", ", [](const auto& each) { return each.name; })));
    }
    positions.push_back(static_cast<int>(found - inputs.begin()));
  }
  for (int i = 0; i < kernel.inputs() && names.empty(); ++i) {
    if (has_gradient(inputs[i])) positions.push_back(i);
  }
  return positions;
}

const std::vector<int>& checked_wanted(const ir::Graph& kernel, const std::vector<int>& wanted) {
  if (kernel.results.empty())
    throw ArgumentError(kernel.name + " returns nothing, so it has no backward");
  if (wanted.empty())
    throw ArgumentError(kernel.name + " is given no tensor of floats, so it has no gradient");
  for (const int position : wanted) {
    const ir::Parameter& input = kernel.parameters.at(position);
    if (!has_gradient(input))
      throw ArgumentError(input.name + " is not a tensor of floats, so it has no gradient");
    if (std::ranges::count(wanted, position) > 1)
      throw ArgumentError(cat("the gradient of ", input.name, " is asked for twice"));
  }
  return wanted;
}

std::vector<ir::Parameter> gradient_types(const ir::Graph& kernel) {
  std::vector<ir::Parameter> types;
  for (const int position : kernel.results) {
    const ir::Parameter result = position < 0 ? ir::Parameter{"None"} : kernel.parameters[position];
    types.push_back(has_gradient(result) ? result : ir::Parameter{});
    types.back().name = "grad_" + result.name;
  }
  return types;
}

std::vector<ir::Parameter> gradient_types(const ir::Graph& kernel, Arguments gradients) {
  std::vector<ir::Parameter> types = gradient_types(kernel);
  if (gradients.size() != types.size()) {
    throw ArgumentError(cat(kernel.name, " returns ", types.size(),
                            " result(s), so its backward takes as many gradients, not ",
                            gradients.size()));
  }
  for (size_t i = 0; i < types.size(); ++i) {
    const ir::Parameter result = types[i];
    ir::Parameter& given = types[i];
    check_argument(given.name, gradients[i]);
    classify(given, gradients[i]);
    if (given.kind == ir::Parameter::Kind::None) continue;
    if (!result.has_tensors())
      throw ArgumentError(given.name + " must be None, since only floats have gradients");
    if (given.kind != result.kind || given.rank != result.rank || !is_float(given.dtype)) {
      throw ArgumentError(
          cat(given.name, " must be ",
              result.kind == ir::Parameter::Kind::List ? "a list of tensors" : "a tensor",
              " of floats with ", result.rank, " axes, as its result is"));
    }
  }
  return types;
}

}  // namespace tilewright::runtime
