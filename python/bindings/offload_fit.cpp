// What `tw.fit` needs besides an engine: gauges, the store for optimizer state, and its report.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "offload/fit_report.h"
#include "offload/state_store.h"
#include "torch_storage.h"

namespace tilewright::python {
namespace {

using namespace nb::literals;
using namespace offload;

void bind_gauge(nb::module_& module) {
  using Counters = std::tuple<int64_t, int64_t, int64_t>;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<MemoryGauge>(module, "Gauge")
      .def_static("of_process", ProcessGauge::create)
      .def_static("of_allocator",
                  [](std::function<Counters()> read) -> std::shared_ptr<MemoryGauge> {
                    return std::make_shared<AllocatorGauge>([read = std::move(read)] {
                      const auto [current, peak, total] = read();
                      return AllocatorGauge::Counters{current, peak, total};
                    });
                  })
      .def("usage", &MemoryGauge::usage)
      .def("take_peak", &MemoryGauge::take_peak)
      .def("trim", &MemoryGauge::trim, WithoutGil())
      .def("pause", &MemoryGauge::pause, WithoutGil());
  module.def("available_memory", [] { return available_memory(); });
}

/// Its calls keep the GIL, which is its lock.
void bind_state_store(nb::module_& module) {
  using Items = std::vector<std::shared_ptr<StateStore::Item>>;
  const nb::class_<StateStore::Item> opaque(module, "StateItem");
  nb::class_<StateStore>(module, "StateStore")
      .def_static(
          "on_disk",
          [](int64_t cap, std::shared_ptr<MemoryGauge> gauge,
             const std::optional<std::filesystem::path>& folder) {
            return StateStore::create(cap, std::move(gauge), disk_store(folder, false));
          },
          "cap"_a, "gauge"_a, "folder"_a.none())
      .def_static("in_pinned_memory",
                  [](int64_t cap, std::shared_ptr<MemoryGauge> gauge, int device,
                     std::function<nb::object(size_t)> allocate) {
                    return StateStore::create(cap, std::move(gauge),
                                              pinned_store(device, std::move(allocate)));
                  })
      .def("adopt",
           [](StateStore& store, nb::object storage) {
             return std::make_shared<StateStore::Item>(store.shared_from_this(),
                                                       storage_from(std::move(storage)));
           })
      .def("move_out", &StateStore::move_out)
      .def("prefetch",
           [](StateStore& store, const Items& needed, int64_t workspace, const Items& upcoming,
              Stream stream) { store.prefetch(needed, workspace, upcoming, stream); })
      .def("get", [](StateStore& store, StateStore::Item& item,
                     Stream stream) { return object_of(*store.get(item, stream)); })
      .def("flush", &StateStore::flush)
      .def("take_warning", &StateStore::take_warning)
      .def("take_wait", &StateStore::take_wait)
      .def_prop_ro("bytes_moved", &StateStore::bytes_moved);
  module.def("divide_step", [](const std::vector<std::pair<int64_t, int64_t>>& costs, int64_t room,
                               int64_t allowance) {
    std::vector<ParameterCost> parameters;
    parameters.reserve(costs.size());
    for (const auto& [state, workspace] : costs) parameters.push_back({state, workspace});
    StepParts parts = divide_step(parameters, room, allowance);
    return std::pair(std::move(parts.ends), std::move(parts.stays));
  });
}

void bind_fit_report(nb::module_& module) {
  nb::class_<FitReport> report(module, "FitReport",
                               "Where a step's memory went, and what it cost to keep it under the "
                               "cap. Sizes are in bytes, and times in seconds.");
  report.attr("__module__") = "tilewright.offload";
  report.def_ro("memory", &FitReport::memory, "The cap.")
      .def_ro("peak", &FitReport::peak, "The most memory that the step used.")
      .def_ro("least", &FitReport::least, "The smallest cap that would hold.")
      .def_ro("seconds", &FitReport::seconds, "Forward, backward and the optimizer's step.")
      .def_ro("predicted_seconds", &FitReport::predicted_seconds,
              "None unless the step followed a plan.")
      .def_ro("weights", &FitReport::weights, "The model's parameters and buffers.")
      .def_ro("gradients", &FitReport::gradients, "Those of all the parameters that need one.")
      .def_ro("optimizer_state", &FitReport::optimizer_state, "All of it, wherever it is.")
      .def_ro("optimizer_state_moved", &FitReport::optimizer_state_moved,
              "What is out of memory between steps.")
      .def_ro("optimizer_seconds", &FitReport::optimizer_seconds, "The optimizer's step.")
      .def_ro("optimizer_wait", &FitReport::optimizer_wait, "Spent waiting for its state.")
      .def_ro("optimizer_note", &FitReport::optimizer_note,
              "Why its state cannot move, if that is so.")
      .def_ro("other", &FitReport::other, "What else the step began with.")
      .def_ro("temporary", &FitReport::temporary, "The largest growth between two saves or loads.")
      .def_ro("temporary_module", &FitReport::temporary_module, "Where that was.")
      .def_ro("activations", &FitReport::activations,
              "The offloader's report on the saved activations.")
      .def("svg", &FitReport::svg, "Memory through the step, as a picture.")
      .def("__repr__", &FitReport::summary);

  // These complete a report, which users only read.
  module.def("describe_model", [](FitReport& to, int64_t weights, int64_t gradients, int64_t held,
                                  const std::vector<std::string>& modules) {
    to.describe_model(weights, gradients, held, modules);
  });
  module.def("describe_optimizer", &FitReport::describe_optimizer);
  module.def("add_optimizer_step", &FitReport::add_optimizer_step);
  module.def("explain_shortage", &FitReport::explain_shortage);
}

}  // namespace

void bind_offload_fit(nb::module_& module) {
  bind_gauge(module);
  bind_state_store(module);
  bind_fit_report(module);
}

}  // namespace tilewright::python
