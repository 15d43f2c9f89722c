#include "runtime/specialisation.h"

#include <sys/mman.h>

#include "backends/check/interpreter.h"
#include "backends/cpu/export.h"
#include "backends/cuda/codegen.h"
#include "ir/builder/builder.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "runtime/cuda/host_copies.h"
#include "runtime/overlap.h"
#include "support/replace_files.h"

namespace tilewright::runtime {
namespace {

using ir::Op;

std::shared_ptr<ir::Graph> lowered_copy(const ir::Graph& safe, const passes::Layout& layout) {
  std::shared_ptr<ir::Graph> graph = safe.clone();
  passes::lower(*graph, layout);
  return graph;
}

std::map<int, int64_t> chosen_tile_sizes(const ir::Graph& safe, Arguments arguments) {
  std::map<int, int64_t> sizes;
  for (const ir::Node* size : passes::open_tile_sizes(safe))
    sizes[size->id] = ir::launch_value(size, arguments).integer;
  return sizes;
}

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

// Page faults are most of the cost of filling a large, fresh tensor.
void ask_for_huge_pages([[maybe_unused]] const TensorView& view) {
#ifdef MADV_HUGEPAGE
  constexpr intptr_t kHugePage = 2 << 20;
  if (view.size() < 2 * kHugePage / size_of(view.dtype)) return;
  const ByteRange bytes(view);
  if (bytes.size() / size_of(view.dtype) != view.size()) return;
  const intptr_t begin = (bytes.begin + kHugePage - 1) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), (bytes.end & -kHugePage) - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

Specialisation::CpuVariant::CpuVariant(const ir::Graph& safe, const passes::Layout& layout,
                                       const cpu::Target& target)
    : layout(layout),
      lowered(lowered_copy(safe, layout)),
      code(cpu::generate(*lowered, target)),
      library(code.source, target) {
  code.source = {};
}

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
    : constants_(example.size()), read_(example.size()), written_(example.size()) {
  for (size_t i = 0; i < example.size(); ++i) {
    classify(parameters[i], example[i]);
    if (parameters[i].kind == ir::Parameter::Kind::Constant) constants_[i] = example[i];
  }
  written_as_ = std::make_shared<ir::Graph>(name, std::move(parameters));
  {
    const ir::Builder builder(*written_as_, written_as_->body, example);
    record();
    for (const ir::Assumption& assumption : builder.assumptions) {
      assumptions_.emplace_back(assumption.node, assumption.value);
      static_sizes_.expected.emplace_back(static_sizes_.values.add(assumption.node),
                                          assumption.value);
    }
  }
  ir::verify(*written_as_, "the builder");

  make_safe({});
}

Specialisation::Specialisation(const Specialisation& untuned, const passes::TileScales& scales)
    : written_as_(untuned.written_as_),
      assumptions_(untuned.assumptions_),
      read_(untuned.read_),
      written_(untuned.written_),
      untuned_(untuned.untuned_) {
  make_safe(scales);
}

void Specialisation::make_safe(const passes::TileScales& scales) {
  scales_ = scales;
  safe_ = written_as_->clone();
  preconditions_ = passes::make_safe(*safe_, scales);
  for (const passes::Precondition& precondition : preconditions_) {
    launch_checks_.expected.emplace_back(launch_checks_.values.add(precondition.holds), true);
  }
  ir::walk(safe_->body, [&](const ir::Node* node) {
    if ((node->op != Op::Load && node->op != Op::Store) || node->memory()->op != Op::Tensor) return;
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
    std::vector<std::string> values;
    for (const ir::Node* value : check->values()) {
      values.push_back(ir::to_text(ir::launch_value(value, arguments, position), value->dtype));
    }
    throw ArgumentError(
        cat(check->where.annotate(ir::fill_in(check, values)), "\n", summary(*safe_, arguments)));
  }
}

Specialisation::CheckedCall Specialisation::check_call(Arguments arguments) const {
  const int device = device_of(*safe_, arguments);
  check_preconditions(arguments);
  return {device, layout_of(*safe_, written_, arguments)};
}

void Specialisation::launch(Arguments arguments, Host& host, void* stream) {
  const auto [device, layout] = check_call(arguments);
  if (device == kCpu) return launch_on_cpu(arguments, layout, host);
  executable_for(layout, device).launch(arguments, host, stream);
}

const cuda::Executable& Specialisation::executable_for(const passes::Layout& layout, int device) {
  const GpuVariant* known = gpu_variants_.find([&](const GpuVariant& v) {
    return v.device == device && v.layout.parameters == layout.parameters;
  });
  if (known) return known->executable;
  check_sharing(*safe_, layout);
  return gpu_variants_.emplace(*safe_, layout, device).executable;
}

void Specialisation::launch_on_cpu(Arguments arguments, const passes::Layout& layout, Host& host) {
  const CpuVariant* variant = cpu_variants_.find(
      [&](const CpuVariant& v) { return v.layout.parameters == layout.parameters; });
  if (!variant) {
    check_sharing(*safe_, layout);
    variant = &cpu_variants_.emplace(*safe_, layout, cpu::chosen_target());
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!written_[i] || read_[i]) continue;
    for (const TensorView& view : ir::tensors_of(arguments[i])) ask_for_huge_pages(view);
  }
  if (const auto failure =
          runtime::launch(variant->library.entry(), variant->code, arguments, host)) {
    throw ArgumentError(cat(*failure, "\n", summary(*safe_, arguments)));
  }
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
  cuda::HostCopies host_copies;
  for (size_t i = 0; i < copies.size(); ++i) host_copies.add(copies[i], written_[i]);
  for (auto& golden : copied_options.expect) host_copies.add(golden.second, false);
  std::optional<CheckReport> report;
  host_copies.on_host(host, [&] {
    host.started = true;
    report = check::interpret({*written_as_, copies, written_, layout, copied_options,
                               chosen_tile_sizes(*safe_, copies),
                               [&](const std::string& text) { host.print(text); }});
  });
  return report.value();
}

std::string Specialisation::source(Arguments arguments, std::string_view target) const {
  if (target == "ir") return ir::to_text(*written_as_);
  if (target != "cpu" && target != "cuda" && !target.starts_with("ir:")) {
    throw ArgumentError(cat("target is '", target,
                            "', but must be 'cpu', 'cuda', 'ir', 'ir:PASS' or 'ir:cuda:PASS'"));
  }
  const passes::Layout layout = layout_of(*safe_, written_, arguments);
  if (target.starts_with("ir:")) {
    const bool for_gpu = target.starts_with("ir:cuda:");
    return passes::text_after(target.substr(for_gpu ? 8 : 3), *written_as_, scales_, layout,
                              for_gpu ? passes::Processor::Gpu : passes::Processor::Cpu);
  }
  if (target == "cuda") return cuda::generate(*safe_, layout).source;
  return cpu::generate(*lowered_copy(*safe_, layout), cpu::chosen_target()).source;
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
  untuned_->preferences_.emplace(Preference{size_class(arguments), std::move(tuned)});
}

Specialisation& Specialisation::tuned_for(Arguments arguments) {
  const Preference* latest =
      preferences_.find([&](const Preference& p) { return p.sizes == size_class(arguments); });
  return latest ? *latest->kernel : *this;
}

}  // namespace tilewright::runtime
