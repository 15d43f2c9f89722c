#include "tilewright/kernel.h"

#include <deque>

#include "ir/builder/outputs.h"
#include "runtime/cuda/device_state.h"
#include "runtime/gradients.h"
#include "runtime/outputs.h"
#include "runtime/specialisation_cache.h"
#include "runtime/tuner.h"

namespace tilewright {

using ir::builder;
using ir::Op;
using runtime::CompletedCall;
using Kind = ir::Parameter::Kind;

namespace {

[[noreturn]] void refuse(int position, const char* needed) {
  constexpr const char* kKinds[] = {"None",    "a bool",   "an int",
                                    "a float", "a tensor", "a list of tensors"};
  throw ArgumentError(cat(builder().graph.parameters[position].name, " is ",
                          kKinds[builder().example[position].index()], ", but must be ", needed));
}

ir::Node* node_for(int position, Kind kind, Op op, const char* needed) {
  if (builder().graph.parameters[position].kind != kind) refuse(position, needed);
  return builder().graph.parameter(op, position);
}

}  // namespace

template <>
int64_t detail::parameter(int position) {
  const Argument& argument = builder().example[position];
  if (!std::holds_alternative<int64_t>(argument) && !std::holds_alternative<bool>(argument))
    refuse(position, "an int");
  return ir::scalar_of(argument).integer;
}

template <>
double detail::parameter(int position) {
  const auto* real = std::get_if<double>(&builder().example[position]);
  return real ? *real : static_cast<double>(parameter<int64_t>(position));
}

template <>
Tile detail::parameter(int position) {
  return ir::weak(node_for(position, Kind::Scalar, Op::Argument, "a number"));
}

template <>
Tensor detail::parameter(int position) {
  return ir::Access::wrap<Tensor>(node_for(position, Kind::Tensor, Op::Tensor, "a tensor"));
}

template <>
TensorList detail::parameter(int position) {
  return ir::Access::wrap<TensorList>(
      node_for(position, Kind::List, Op::Count, "a list of tensors"));
}

template <>
std::optional<Tensor> detail::parameter(int position) {
  if (builder().graph.parameters[position].kind == Kind::None) return std::nullopt;
  return parameter<Tensor>(position);
}

template <>
std::optional<TensorList> detail::parameter(int position) {
  if (builder().graph.parameters[position].kind == Kind::None) return std::nullopt;
  return parameter<TensorList>(position);
}

void detail::returns(const Tensor& result) { ir::return_outputs({result}, false); }

void detail::returns(const std::vector<Tensor>& results) {
  ir::return_outputs({results.begin(), results.end()}, true);
}

Kernel::Kernel(std::string name, const std::vector<std::string>& parameters, Definition definition)
    : record_(std::move(definition.record)),
      returns_(definition.returns),
      specialisations_(std::make_shared<runtime::SpecialisationCache>(std::move(name), parameters,
                                                                      definition.constants)) {}

runtime::Specialisation& Kernel::specialise(std::span<const Argument> arguments) const {
  const auto first = [&](size_t count) {
    return arguments.first(std::min(count, arguments.size()));
  };
  runtime::Specialisation* kernel = &specialisations_->specialise(
      returns_ ? first(specialisations_->parameters.size()) : arguments, record_);
  for (const std::vector<std::string>& wanted : derivatives_) {
    const ir::Graph& forward = kernel->signature();
    const runtime::Arguments inputs = first(forward.inputs() + forward.results.size());
    kernel = &kernel
                  ->backward(runtime::positions_of(forward, wanted),
                             inputs.subspan(forward.inputs()), false)
                  .tuned_for(inputs);
  }
  return *kernel;
}

void Kernel::launch(std::span<const Argument> arguments, void* stream) const {
  runtime::Host host;
  runtime::Specialisation& kernel = specialise(arguments);
  const ir::Graph& signature = kernel.signature();
  if (signature.outputs.empty()) return kernel.launch(arguments, host, stream);
  if (returns_ && std::ssize(arguments) == signature.inputs()) {
    throw ArgumentError(signature.name +
                        " returns tensors; pass memory for them after its arguments, or use call");
  }
  kernel.launch(CompletedCall(kernel, arguments, stream).arguments, host, stream);
}

std::vector<Array> Kernel::call(const std::vector<Argument>& arguments, void* stream) const {
  runtime::Host host;
  runtime::Specialisation& kernel = specialise(arguments);
  const CompletedCall completed(kernel, arguments, stream);
  kernel.launch(completed.arguments, host, stream);
  return completed.results();
}

Kernel Kernel::vjp(const std::vector<std::string>& wanted) const {
  if (!returns_)
    throw ArgumentError(specialisations_->name + " returns nothing, so it has no backward");
  Kernel backward = *this;
  backward.derivatives_.push_back(wanted);
  return backward;
}

CheckReport Kernel::check(const std::vector<Argument>& arguments,
                          const CheckOptions& options) const {
  runtime::Host host;
  const runtime::Specialisation& kernel = specialise(arguments);
  return kernel.check(CompletedCall(kernel, arguments, nullptr).arguments, options, host);
}

std::string Kernel::source(const std::vector<Argument>& arguments, std::string_view target) const {
  const runtime::Specialisation& kernel = specialise(arguments);
  return kernel.source(CompletedCall(kernel, arguments, nullptr).arguments, target);
}

void Kernel::export_to(const std::string& path, const std::vector<Argument>& arguments,
                       std::string_view target) const {
  const runtime::Specialisation& kernel = specialise(arguments);
  kernel.export_to(path, CompletedCall(kernel, arguments, nullptr).arguments, target);
}

Tuning Kernel::tune(const std::vector<std::vector<Argument>>& calls,
                    const TuneOptions& options) const {
  runtime::Host host;
  const auto scalars_of = [](const std::vector<Argument>& call) {
    return join(call, " ",
                [](const Argument& argument) { return ir::scalar_of(argument).integer; });
  };
  std::deque<CompletedCall> completed;
  return runtime::tune({.choices = calls.size(),
                        .candidate =
                            [&](size_t i) {
                              runtime::Specialisation& kernel = specialise(calls[i]);
                              return runtime::Candidate{
                                  &kernel,
                                  completed.emplace_back(kernel, calls[i], nullptr).arguments};
                            },
                        .identity = join(calls, "\n", scalars_of),
                        .with_host = [&](const auto& work) { work(host); },
                        .options = options});
}

void synchronize() {
  runtime::Host host;
  cuda::DeviceState::synchronize_all(host);
}

}  // namespace tilewright
