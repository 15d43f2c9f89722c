#include "tilewright/check.h"

#include <nanobind/stl/map.h>

#include "conversions.h"
#include "units.h"

namespace tilewright::python {

using namespace nb::literals;

void bind_check(nb::module_& module) {
  using Size = NumberOrText<int64_t>;
  const Device defaults;
  nb::class_<Device>(
      module, "Device",
      "The device that `check` models. Each core has local memory, and copy-in, compute and "
      "copy-out engines that work at the same time. Times are in seconds, and rates are for one "
      "core.")
      .def(
          "__init__",
          [](Device* self, int64_t cores, const Size& local_bytes, const Size& alignment,
             const Size& preferred, double latency, const NumberOrText<double>& bandwidth,
             double rate) {
            (new (self) Device{cores, to_bytes(local_bytes, "local_bytes"),
                               to_bytes(alignment, "copy_alignment"),
                               to_bytes(preferred, "preferred_copy_bytes"), latency,
                               to_bandwidth(bandwidth, "copy_bandwidth"), rate})
                ->validate();
          },
          "cores"_a = defaults.cores, nb::kw_only(), "local_bytes"_a = defaults.local_bytes,
          "copy_alignment"_a = defaults.copy_alignment,
          "preferred_copy_bytes"_a = defaults.preferred_copy_bytes,
          "copy_latency"_a = defaults.copy_latency, "copy_bandwidth"_a = defaults.copy_bandwidth,
          "vector_rate"_a = defaults.vector_rate)
      .def_ro("cores", &Device::cores)
      .def_ro("local_bytes", &Device::local_bytes)
      .def_ro("copy_alignment", &Device::copy_alignment)
      .def_ro("preferred_copy_bytes", &Device::preferred_copy_bytes)
      .def_ro("copy_latency", &Device::copy_latency)
      .def_ro("copy_bandwidth", &Device::copy_bandwidth)
      .def_ro("vector_rate", &Device::vector_rate)
      .def("__repr__", [](const Device& d) {
        return cat("Device(cores=", d.cores, ", local_bytes=", d.local_bytes,
                   ", copy_alignment=", d.copy_alignment,
                   ", preferred_copy_bytes=", d.preferred_copy_bytes,
                   ", copy_latency=", d.copy_latency, ", copy_bandwidth=", d.copy_bandwidth,
                   ", vector_rate=", d.vector_rate, ")");
      });

  nb::class_<CheckReport>(
      module, "CheckReport", nb::dynamic_attr(),
      "What a checked kernel did. Counts are exact; times are modelled, not measured.")
      .def_prop_ro(
          "results", [](nb::handle self) { return nb::getattr(self, "_results"); },
          "What the kernel returned.")
      .def_ro("bytes_read", &CheckReport::bytes_read)
      .def_ro("bytes_written", &CheckReport::bytes_written)
      .def_prop_ro(
          "bytes_moved",
          [](const CheckReport& report) { return report.bytes_read + report.bytes_written; })
      .def_ro("operations", &CheckReport::operations)
      .def_ro("scratch_bytes", &CheckReport::scratch_bytes)
      .def_prop_ro("unwritten",
                   [](const CheckReport& report) {
                     std::map<std::string, int64_t> counts;
                     for (const auto& output : report.unwritten) counts[output.name] = output.count;
                     return counts;
                   })
      .def_prop_ro("modelled_seconds", &CheckReport::modelled_seconds)
      .def_prop_ro("modelled_busy_seconds", &CheckReport::modelled_busy_seconds)
      .def("timeline", &CheckReport::timeline, "The modelled timeline, for a terminal.")
      .def("svg", &CheckReport::svg, "The modelled timeline, as a picture.")
      .def("trace", &CheckReport::trace, "The modelled timeline, as JSON for Perfetto.")
      .def("__repr__", &CheckReport::summary);
}

}  // namespace tilewright::python
