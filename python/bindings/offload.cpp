#include "tilewright/offload.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "offload/report.h"
#include "signals.h"
#include "support/text.h"
#include "units.h"

namespace tilewright::python {
namespace {

using namespace nb::literals;
using namespace offload;

template <class Class>
nb::class_<Class> public_class(nb::module_& module, const char* name, const char* doc) {
  nb::class_<Class> type(module, name, doc);
  type.attr("__module__") = "tilewright.offload";
  return type;
}

/// As in "Decision(moved=True, wait=0.5)".
template <class... Fields>
auto repr_of(Fields... fields) {
  return [=](nb::handle self) {
    const auto show = [&](const char* field) {
      return cat(field, "=", nb::repr(self.attr(field)).c_str());
    };
    return cat(nb::str(self.type().attr("__name__")).c_str(), "(",
               join(std::vector{fields...}, ", ", show), ")");
  };
}

void bind_planner(nb::module_& module) {
  using Time = std::optional<double>;
  public_class<Activation>(
      module, "Activation",
      "A storage that forward saves for backward. Times are in seconds, in a step that never "
      "waits: forward saves it at `saved` and has finished with it at `idle`; backward asks for it "
      "at `needed` and has finished with it at `freed`. A `lead` overrules the planner: the "
      "storage is moved, and its reload starts that long before `needed`. If it can be made again, "
      "`recompute` is the time that takes, `sources` are the indices of the activations that it is "
      "made from, and `workspace` is the other memory that this takes.")
      .def(
          "__init__",
          [](Activation* self, const NumberOrText<int64_t>& bytes, double saved, double needed,
             Time freed, Time idle, Time lead, Time recompute, std::vector<int> sources,
             const NumberOrText<int64_t>& workspace) {
            new (self) Activation{to_bytes(bytes, "bytes"),
                                  saved,
                                  needed,
                                  freed,
                                  idle,
                                  lead,
                                  recompute,
                                  std::move(sources),
                                  to_bytes(workspace, "workspace")};
          },
          "bytes"_a, "saved"_a, "needed"_a, nb::kw_only(), "freed"_a = nb::none(),
          "idle"_a = nb::none(), "lead"_a = nb::none(), "recompute"_a = nb::none(),
          "sources"_a = nb::tuple(), "workspace"_a = 0)
      .def_ro("bytes", &Activation::bytes, "The storage's size.")
      .def_ro("saved", &Activation::saved, "When forward saves it.")
      .def_ro("needed", &Activation::needed, "When backward asks for it; infinite if never.")
      .def_ro("freed", &Activation::freed,
              "When backward has finished with it; None means `needed`.")
      .def_ro("idle", &Activation::idle, "When forward has finished with it; None means `saved`.")
      .def_ro("lead", &Activation::lead,
              "How long before `needed` its reload must start, if not None.")
      .def_ro("recompute", &Activation::recompute,
              "The seconds that it takes to make again; None if that is impossible.")
      .def_ro("sources", &Activation::sources,
              "The indices of the activations that it is made from.")
      .def_ro("workspace", &Activation::workspace, "The other bytes that making it takes.")
      .def("__repr__", repr_of("bytes", "saved", "needed", "freed", "idle", "lead"));

  public_class<Decision>(module, "Decision", "What a plan does with one activation.")
      .def_ro("moved", &Decision::moved, "Whether it is written out and reloaded.")
      .def_ro("recomputed", &Decision::recomputed, "Whether it is freed and made again.")
      .def_ro("needed", &Decision::needed, "When backward or a recomputation first asks for it.")
      .def_ro("reload", &Decision::reload, "When its reload starts; infinite if never.")
      .def_ro("wait", &Decision::wait, "The seconds that backward waits for the reload.")
      .def("__repr__", repr_of("moved", "reload", "wait"));

  public_class<Plan>(module, "Plan", "What to move, when to reload it, and what that will cost.")
      .def_ro("decisions", &Plan::decisions, "One for each activation.")
      .def_ro("peak_resident", &Plan::peak_resident, "The most bytes in memory at once.")
      .def_ro("bytes_moved", &Plan::bytes_moved,
              "Each storage counts once, though it goes both ways.")
      .def_ro("bytes_recomputed", &Plan::bytes_recomputed, "Freed in forward, and made again.")
      .def_ro("recompute_seconds", &Plan::recompute_seconds, "What that takes.")
      .def_ro("forward_wait", &Plan::forward_wait, "Seconds spent waiting for room.")
      .def_ro("backward_wait", &Plan::backward_wait, "Seconds spent waiting for reloads.")
      .def_ro("seconds", &Plan::seconds, "The whole step, with its waits.")
      .def("timeline", &Plan::timeline, "The predicted timeline, for a terminal.")
      .def("svg", &Plan::svg, LongCall(), "The predicted timeline, as a picture.")
      .def("trace", &Plan::trace, LongCall(), "The predicted timeline, as JSON for Perfetto.")
      .def("__repr__", &Plan::summary);

  module.def(
      "plan",
      [](const std::vector<Activation>& activations, int64_t budget, double write, double read) {
        return plan(activations, {budget, write, read});
      },
      LongCall());
}

void bind_report(nb::module_& module) {
  public_class<Report::SavedTensor>(module, "SavedTensor", "One of the largest storages of a step.")
      .def_ro("name", &Report::SavedTensor::name, "Its type, its shape and the node that made it.")
      .def_ro("bytes", &Report::SavedTensor::bytes, "The whole storage's size.")
      .def_ro("moved", &Report::SavedTensor::moved, "Whether it was written out.")
      .def_ro("recomputed", &Report::SavedTensor::recomputed,
              "Whether it was freed, to be made again.")
      .def("__repr__", repr_of("name", "bytes", "moved"));

  public_class<Report>(module, "Report",
                       "What one step did on one device. Sizes are in bytes, and times in seconds.")
      .def_ro("step", &Report::step, "Counts from 1; 0 until something has been saved.")
      .def_ro("budget", &Report::budget, "The offloader's budget.")
      .def_ro("bytes_saved", &Report::bytes_saved, "All the storages that the budget covers.")
      .def_ro("peak_resident", &Report::peak_resident, "The most of them in memory at once.")
      .def_ro("bytes_moved", &Report::bytes_moved, "The storages that were written out.")
      .def_ro("bytes_recomputed", &Report::bytes_recomputed,
              "Those that were freed, to be made again.")
      .def_ro("recompute_seconds", &Report::recompute_seconds, "Spent making and checking those.")
      .def_ro("bytes_written", &Report::bytes_written, "To the disk, or to host memory.")
      .def_ro("bytes_read", &Report::bytes_read, "From the disk, or from host memory.")
      .def_ro("write_bandwidth", &Report::write_bandwidth, "Bytes a second; None until measured.")
      .def_ro("read_bandwidth", &Report::read_bandwidth, "Bytes a second; None until measured.")
      .def_ro("prefetched", &Report::prefetched, "Reloads that started before backward asked.")
      .def_ro("misses", &Report::misses, "Reloads that started only when backward asked.")
      .def_ro("seconds", &Report::seconds, "From the first save to the last load.")
      .def_ro("forward_wait", &Report::forward_wait, "Spent waiting for room.")
      .def_ro("backward_wait", &Report::backward_wait, "Spent waiting for reloads.")
      .def_ro("predicted_forward_wait", &Report::predicted_forward_wait,
              "None unless the step followed a plan.")
      .def_ro("predicted_backward_wait", &Report::predicted_backward_wait,
              "None unless the step followed a plan.")
      .def_ro("stayed", &Report::stayed, "The bytes that stayed outside the budget, by reason.")
      .def_ro("largest", &Report::largest, "Up to five storages, from the largest down.")
      .def_ro("activations", &Report::activations, "The step as `plan` takes it.")
      .def("trace", &Report::trace, "The measured timeline, as JSON for Perfetto.")
      .def("__repr__", &Report::summary);
}

}  // namespace

void bind_offload(nb::module_ module) {
  bind_planner(module);
  bind_report(module);
  bind_offload_fit(module);
  bind_offload_engine(module);
}

}  // namespace tilewright::python
