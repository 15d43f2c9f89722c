#pragma once

#include <nanobind/nanobind.h>

#include "tilewright/kernel.h"

namespace tilewright::python {

namespace nb = nanobind;

/// Tile, Span, Tensor and TensorList.
void bind_values(nb::module_& module);

/// The functions of the kernel language.
void bind_operations(nb::module_& module);

/// What the tracer calls to record loops and branches.
void bind_control(nb::module_& module);

/// The ways in which a guard can match.
void bind_guards(nb::module_& module);

/// Scratch, queues, copies and probes.
void bind_staging(nb::module_& module);

/// Device and CheckReport.
void bind_check(nb::module_& module);

/// Launcher, and GELU's kernels.
void bind_launcher(nb::module_& module);

/// Outputs, and kernels for one set of argument types.
void bind_specialised(nb::module_& module);

/// The bodies of the operators that Python declares as kernels.
void bind_layers(nb::module_& module);

/// A kernel written in C++, as an object that Python can call.
nb::object launcher_for(const Kernel& kernel);

/// The engine that the offloader's hooks call.
void bind_offload_engine(nb::module_& module);

/// What `tw.fit` needs besides that engine.
void bind_offload_fit(nb::module_& module);

// Each of these fills a submodule of its own.
void bind_attn_res(nb::module_ module);
void bind_cross_entropy(nb::module_ module);
void bind_offload(nb::module_ module);
void bind_pipeline(nb::module_ module);
void bind_transducer(nb::module_ module);

}  // namespace tilewright::python
