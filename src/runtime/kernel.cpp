#include "tilewright/kernel.h"

#include "ir/builder/builder.h"
#include "runtime/cuda/device_state.h"
#include "runtime/specialisation_cache.h"
#include "runtime/tuner.h"

namespace tilewright {

using ir::builder;
using ir::Op;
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

Kernel::Kernel(std::string name, const std::vector<std::string>& parameters, Definition definition)
    : record_(std::move(definition.record)),
      specialisations_(std::make_shared<runtime::SpecialisationCache>(std::move(name), parameters,
                                                                      definition.constants)) {}

void Kernel::launch(std::span<const Argument> arguments, void* stream) const {
  runtime::Host host;
  specialisations_->specialise(arguments, record_).launch(arguments, host, stream);
}

CheckReport Kernel::check(const std::vector<Argument>& arguments,
                          const CheckOptions& options) const {
  runtime::Host host;
  return specialisations_->specialise(arguments, record_).check(arguments, options, host);
}

std::string Kernel::source(const std::vector<Argument>& arguments, std::string_view target) const {
  return specialisations_->specialise(arguments, record_).source(arguments, target);
}

void Kernel::export_to(const std::string& path, const std::vector<Argument>& arguments,
                       std::string_view target) const {
  specialisations_->specialise(arguments, record_).export_to(path, arguments, target);
}

Tuning Kernel::tune(const std::vector<std::vector<Argument>>& calls,
                    const TuneOptions& options) const {
  runtime::Host host;
  const auto scalars_of = [](const std::vector<Argument>& call) {
    return join(call, " ",
                [](const Argument& argument) { return ir::scalar_of(argument).integer; });
  };
  return runtime::tune(
      {.choices = calls.size(),
       .candidate =
           [&](size_t i) {
             return runtime::Candidate{&specialisations_->specialise(calls[i], record_), calls[i]};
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
