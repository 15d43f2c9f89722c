#include "runtime/specialisation.h"

#include "backends/check/interpreter.h"
#include "backends/cpu/codegen.h"
#include "backends/cpu/export.h"
#include "backends/cuda/codegen.h"
#include "ir/builder/builder.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "passes/outputs.h"
#include "runtime/cuda/compile.h"
#include "runtime/cuda/host_copies.h"
#include "runtime/gradients.h"
#include "runtime/overlap.h"
#include "runtime/scratch.h"
#include "support/replace_files.h"

namespace tilewright::runtime {
namespace {

using ir::Op;

std::string device_name(int device) { return device == kCpu ? "the CPU" : cat("cuda:", device); }

/// The one device that holds all of a call's tensors.
int device_of(const ir::Graph& graph, Arguments arguments) {
  std::optional<int> device;
  size_t first = 0;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto tensors = ir::tensors_of(arguments[i]);
    for (size_t member = 0; member < tensors.size(); ++member) {
      if (!device) std::tie(device, first) = std::pair(tensors[member].device, i);
      if (tensors[member].device == *device) continue;
      throw ArgumentError(cat(graph.parameters[i].name_of(member), " is on ",
                              device_name(tensors[member].device), ", but ",
                              graph.parameters[first].name_of(0), " is on ", device_name(*device),
                              "; move the tensors of a call to one device"));
    }
  }
  return device.value_or(kCpu);
}

void prepare_output(const TensorView& view) {
  const ByteRange bytes(view);
  if (bytes.size() == view.size() * size_of(view.dtype)) ask_for_huge_pages(bytes.begin, bytes.end);
}

}  // namespace

int Specialisation::ExpectedValues::first_unmet(Arguments arguments, int64_t position) const {
  if (expected.empty()) return -1;
  std::vector<ir::Scalar> results(values.size());
  values.evaluate(arguments, results.data(), position);
  for (int i = 0; i < std::ssize(expected); ++i) {
    if (results[expected[i].first].integer != expected[i].second) return i;
  }
  return -1;
}

Specialisation::Specialisation(const std::string& name, std::vector<ir::Parameter> parameters,
                               Arguments example, const std::function<void()>& record)
    : constants_(example.size()) {
  for (size_t i = 0; i < example.size(); ++i) {
    classify(parameters[i], example[i]);
    if (parameters[i].kind == ir::Parameter::Kind::Constant) constants_[i] = example[i];
  }
  recorded_ = std::make_shared<ir::Graph>(name, std::move(parameters));
  {
    const ir::Builder builder(*recorded_, recorded_->body, example);
    record();
    for (const ir::Assumption& assumption : builder.assumptions) {
      assumptions_.emplace_back(assumption.node, assumption.value);
      static_sizes_.expected.emplace_back(static_sizes_.values.add(assumption.node),
                                          assumption.value);
    }
  }
  ir::verify(*recorded_, "the builder");
  finish_recording();
}

// The sizes that `forward` was specialised on stay nodes of its graph, which outlives this one.
Specialisation::Specialisation(const Specialisation& forward, const autodiff::Request& request)
    : recorded_(autodiff::reverse(*forward.recorded_, forward.scales_, request)),
      constants_(forward.constants_),
      assumptions_(forward.assumptions_) {
  for (const auto& [size, value] : assumptions_)
    static_sizes_.expected.emplace_back(static_sizes_.values.add(size), value);
  ir::verify(*recorded_, "reversing");
  finish_recording();
}

Specialisation::Specialisation(const Specialisation& untuned, const passes::TileScales& scales)
    : recorded_(untuned.recorded_),
      source_graph_(untuned.source_graph_),
      constants_(untuned.constants_),
      assumptions_(untuned.assumptions_),
      untuned_(untuned.untuned_) {
  make_safe(scales);
}

void Specialisation::finish_recording() {
  source_graph_ = recorded_->outputs.empty() ? recorded_ : recorded_->clone();
  passes::initialise_outputs(*source_graph_);
  make_safe({});
}

void Specialisation::make_safe(const passes::TileScales& scales) {
  read_ = written_ = std::vector<bool>(source_graph_->parameters.size());
  for (const ir::Output& output : source_graph_->outputs) {
    for (const ir::Node* extent : output.shape)
      extent_slots_.push_back(output_extents_.add(extent));
  }
  scales_ = scales;
  safe_ = source_graph_->clone();
  preconditions_ = passes::make_safe(*safe_, scales);
  for (const passes::Precondition& precondition : preconditions_)
    launch_checks_.expected.emplace_back(launch_checks_.values.add(precondition.holds), true);
  ir::walk(safe_->body, [&](const ir::Node* node) {
    if ((node->op != Op::Load && node->op != Op::Store) || node->memory()->op != Op::Tensor) return;
    uses_atomics_ |= is_atomic(node->update()) && is_float(node->dtype);
    if (node->op == Op::Store) written_[node->memory()->parameter()] = true;
    if (node->op == Op::Load || node->update() != ir::Update::Assign)
      read_[node->memory()->parameter()] = true;
  });
}

bool Specialisation::accepts(Arguments arguments) const {
  return accepts_types(arguments) && static_sizes_.first_unmet(arguments) < 0;
}

bool Specialisation::accepts_types(Arguments arguments) const {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const ir::Parameter& parameter = safe_->parameters[i];
    const bool same =
        parameter.kind == ir::Parameter::Kind::Constant
            ? arguments[i].index() == constants_[i].index() &&
                  ir::scalar_of(arguments[i]).integer == ir::scalar_of(constants_[i]).integer
            : matches(parameter, arguments[i]);
    if (!same) return false;
  }
  return true;
}

std::optional<std::string> Specialisation::changed_size(Arguments arguments) const {
  const int unmet = static_sizes_.first_unmet(arguments);
  if (unmet < 0) return std::nullopt;
  return ir::describe(assumptions_[unmet].first);
}

std::vector<int64_t> Specialisation::output_extents(Arguments inputs) const {
  std::vector<ir::Scalar> values(output_extents_.size());
  output_extents_.evaluate(inputs, values.data());
  std::vector<int64_t> extents;
  extents.reserve(extent_slots_.size());
  for (const int slot : extent_slots_) extents.push_back(values[slot].integer);
  return extents;
}

Specialisation& Specialisation::backward(const std::vector<int>& wanted, Arguments gradients,
                                         bool repeatable) {
  return backward(
      {checked_wanted(*recorded_, wanted), gradient_types(*recorded_, gradients), repeatable});
}

Specialisation& Specialisation::backward(const std::vector<int>& wanted) {
  return backward({checked_wanted(*recorded_, wanted), gradient_types(*recorded_)});
}

Specialisation& Specialisation::backward(const autodiff::Request& request) {
  const Backward* known = backwards_.find([&](const Backward& b) { return b.request == request; });
  if (!known) {
    std::unique_ptr<Specialisation> kernel(new Specialisation(*this, request));
    known = &backwards_.emplace(Backward{request, std::move(kernel)});
  }
  return *known->kernel;
}

void Specialisation::check_preconditions(Arguments arguments) const {
  int64_t positions = 1;
  if (launch_checks_.values.uses_position()) {
    for (const Argument& argument : arguments)
      positions = std::max(positions, std::ssize(ir::tensors_of(argument)));
  }
  for (int64_t position = 0; position < positions; ++position) {
    const int unmet = launch_checks_.first_unmet(arguments, position);
    if (unmet < 0) continue;
    const ir::Node* check = preconditions_[unmet].check;
    const std::string message = check_message(
        check, [&](size_t i) { return ir::launch_value(check->values()[i], arguments, position); });
    throw ArgumentError(cat(message, "\n", summary(*safe_, arguments)));
  }
}

Specialisation::CheckedCall Specialisation::check_call(Arguments arguments) const {
  const int device = device_of(*safe_, arguments);
  check_preconditions(arguments);
  return {device, layout_of(*safe_, written_, arguments)};
}

void Specialisation::launch(Arguments arguments, Host& host, void* stream) {
  const CheckedCall call = check_call(arguments);
  const Variant* variant = variants_.find([&](const Variant& known) {
    return known.call.device == call.device &&
           known.call.layout.parameters == call.layout.parameters;
  });
  if (!variant) {
    check_sharing(*safe_, call.layout);
    variant = &variants_.emplace(Variant{
        call, call.device == kCpu ? compile_for_cpu(*safe_, call.layout)
                                  : cuda::compile_for_gpu(*safe_, call.layout, call.device)});
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (call.device != kCpu || !written_[i] || read_[i]) continue;
    for (const TensorView& view : ir::tensors_of(arguments[i])) prepare_output(view);
  }
  variant->launch(arguments, host, stream);
}

CheckReport Specialisation::check(Arguments arguments, const CheckOptions& options,
                                  Host& host) const {
  device_of(*safe_, arguments);
  const passes::Layout layout = layout_of(*safe_, written_, arguments);
  check_sharing(*safe_, layout);
  for (const auto& golden : options.expect)
    check_golden(golden.first, golden.second, written_, arguments);

  std::vector<Argument> copies(arguments.begin(), arguments.end());
  CheckOptions copied_options = options;
  std::vector<cuda::CopiedArgument> copied;
  for (size_t i = 0; i < copies.size(); ++i) copied.push_back({&copies[i], written_[i]});
  for (auto& golden : copied_options.expect) copied.push_back({&golden.second, false});
  std::optional<CheckReport> report;
  cuda::with_host_copies(copied, host, [&] {
    host.started = true;
    std::map<int, int64_t> tile_sizes;
    for (const ir::Node* size : passes::open_tile_sizes(*safe_))
      tile_sizes[size->id] = ir::launch_value(size, copies).integer;
    report = check::interpret({*source_graph_, copies, written_, layout, copied_options, tile_sizes,
                               [&](const std::string& text) { host.print(text); }});
  });
  return report.value();
}

std::string Specialisation::source(Arguments arguments, std::string_view target) const {
  if (target == "ir") return ir::to_text(*source_graph_);
  if (target != "cpu" && target != "cuda" && !target.starts_with("ir:")) {
    throw ArgumentError(cat("target is '", target,
                            "', but must be 'cpu', 'cuda', 'ir', 'ir:PASS' or 'ir:cuda:PASS'"));
  }
  const passes::Layout layout = layout_of(*safe_, written_, arguments);
  if (target.starts_with("ir:")) {
    const bool for_gpu = target.starts_with("ir:cuda:");
    passes::Assumptions assumptions(layout, arguments);
    return passes::text_after(target.substr(for_gpu ? 8 : 3), *source_graph_, scales_, layout,
                              for_gpu ? &assumptions : nullptr);
  }
  if (target == "cuda") return cuda::generate(*safe_, layout, arguments).source;
  const std::shared_ptr<ir::Graph> lowered = safe_->clone();
  passes::lower(*lowered, layout);
  return cpu::generate(*lowered, cpu::chosen_target()).source;
}

void Specialisation::export_to(const std::filesystem::path& path, Arguments arguments,
                               std::string_view target) const {
  const passes::Layout layout = check_call(arguments).layout;
  check_sharing(*safe_, layout);
  const cpu::Exported kernel = {path.filename(),
                                *safe_,
                                assumptions_,
                                preconditions_,
                                written_,
                                layout,
                                target.empty() ? cpu::chosen_target() : cpu::target_named(target)};
  const std::string header = cpu::c_header(kernel);
  replace_files(
      {{path.string() + ".h", header}, {path.string() + ".cpp", cpu::standalone_source(kernel)}});
}

std::vector<int64_t> Specialisation::open_tile_sizes(Arguments arguments) const {
  std::vector<int64_t> sizes;
  for (const ir::Node* size : passes::open_tile_sizes(*safe_))
    sizes.push_back(ir::launch_value(size, arguments).integer);
  return sizes;
}

std::shared_ptr<Specialisation> Specialisation::rescaled(const passes::TileScales& scales) const {
  return std::shared_ptr<Specialisation>(new Specialisation(*this, scales));
}

void Specialisation::prefer(std::shared_ptr<Specialisation> tuned, Arguments arguments) {
  untuned_->preferences_.emplace(
      Preference{size_class(arguments.first(safe_->inputs())), std::move(tuned)});
}

Specialisation& Specialisation::tuned_for(Arguments arguments) {
  const Preference* latest =
      preferences_.find([&](const Preference& p) { return p.sizes == size_class(arguments); });
  return latest ? *latest->kernel : *this;
}

}  // namespace tilewright::runtime
