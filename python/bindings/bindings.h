#pragma once

#include <nanobind/nanobind.h>

namespace tilewright::python {

namespace nb = nanobind;

/// Tile, Span, Tensor and TensorList.
void bind_values(nb::module_& module);

/// The functions of the kernel language.
void bind_operations(nb::module_& module);

/// What the tracer calls to record loops and branches.
void bind_control(nb::module_& module);

/// Scratch, queues, copies and probes.
void bind_staging(nb::module_& module);

/// Device and CheckReport.
void bind_check(nb::module_& module);

/// Launcher, and the operators' kernels.
void bind_launcher(nb::module_& module);

}  // namespace tilewright::python
