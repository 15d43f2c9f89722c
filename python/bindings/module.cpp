#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "backends/check/interpreter.h"
#include "backends/cpu/target.h"
#include "bindings.h"
#include "ir/builder/builder.h"
#include "runtime/cache.h"
#include "runtime/compiler.h"
#include "runtime/cuda/compile.h"
#include "runtime/threads.h"
#include "support/units.h"

namespace tilewright::python {
namespace {

void raise_as(const char* name, const std::exception& error) {
  const nb::object type = nb::module_::import_("tilewright._errors").attr(name);
  const std::string_view text = error.what();
  const nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
  PyErr_SetObject(type.ptr(), message.ptr());
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ir::MismatchError& error) {
    raise_as("MismatchError", error);
  } catch (const KernelError& error) {
    raise_as("KernelError", error);
  } catch (const ArgumentError& error) {
    raise_as("ArgumentError", error);
  } catch (const check::RefusedError& error) {
    raise_as("RefusedError", error);
  } catch (const CheckError& error) {
    raise_as("CheckError", error);
  } catch (const ScheduleError& error) {
    raise_as("ScheduleError", error);
  } catch (const StaleTensorError& error) {
    raise_as("StaleTensorError", error);
  } catch (const Error& error) {
    raise_as("Error", error);
  } catch (const InternalError& error) {
    raise_as("InternalError", error);
  }
}

/// Every object is parsed from its text, so that there is one rule and one error message.
int64_t parse_size_option(nb::handle size, std::string_view name) {
  const nb::object real = nb::module_::import_("numbers").attr("Real");
  const nb::str raw = nb::isinstance<nb::str>(size) || nb::isinstance(size, real)
                          ? nb::str(size)
                          : nb::str("<{}>").format(size.type().attr("__name__"));
  const nb::object text = nb::str(" ").attr("join")(raw.attr("split")());
  const bool is_printable = nb::cast<bool>(text.attr("isprintable")());
  const nb::object shown = is_printable ? text : nb::builtins()["ascii"](text);
  return parse_bytes(nb::cast<std::string>(shown), name);
}

void bind_settings(nb::module_& module) {
  module.def("cpu_target", [] { return cpu::chosen_target().name; });
  module.def("cpu_targets", [] {
    std::vector<std::string_view> names;
    for (const cpu::Target& target : cpu::targets()) {
      if (target.is_available()) names.push_back(target.name);
    }
    return names;
  });
  module.def("compiler", [] { return runtime::Compiler().command(); });
  module.def("cache_folder", [] { return runtime::Cache::default_folder().string(); });
  module.def("gpus", cuda::describe_gpus);
  module.def("thread_count", runtime::thread_count);
  module.def("parse_bytes", parse_size_option, nb::arg().none(), nb::arg());
}

}  // namespace
}  // namespace tilewright::python

NB_MODULE(_core, module) {  // NOLINT
  using namespace tilewright::python;
  nb::set_leak_warnings(false);  // kernels are commonly globals, which outlive the module
  nb::register_exception_translator(translate);
  bind_values(module);
  bind_operations(module);
  bind_control(module);
  bind_guards(module);
  bind_staging(module);
  bind_check(module);
  bind_specialised(module);
  bind_launcher(module);
  bind_settings(module);
  bind_layers(module);
  bind_attn_res(module.def_submodule("attn_res"));
  bind_cross_entropy(module.def_submodule("cross_entropy"));
  bind_offload(module.def_submodule("offload"));
  bind_pipeline(module.def_submodule("pipeline"));
  bind_transducer(module.def_submodule("transducer"));
}
