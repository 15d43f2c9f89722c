#include <nanobind/stl/filesystem.h>

#include <deque>

#include "call.h"
#include "conversions.h"
#include "runtime/cuda/device_state.h"
#include "runtime/specialisation_cache.h"
#include "runtime/tuner.h"
#include "signals.h"
#include "tilewright/ops.h"
#include "tracing.h"

namespace tilewright::python {
namespace {

using Kind = ir::Parameter::Kind;
using runtime::SpecialisationCache;

void resume(PyThreadState* thread) {
  hang_on_python_exit([&] { PyEval_RestoreThread(thread); });
}

/// Runs a launch without the GIL. It lets signal handlers run, and sends prints to sys.stdout.
class PythonHost : public runtime::Host {
 public:
  /// Returns what `work` threw, if anything.
  template <class Work>
  std::exception_ptr run(Work work) {
    std::exception_ptr failure;
    thread_ = PyEval_SaveThread();
    try {
      work(*this);
    } catch (...) {
      failure = std::current_exception();
    }
    resume(thread_);
    return failure;
  }

  /// Throws what Python raised during `run`, or else what `run` returned.
  void raise(const std::exception_ptr& failure) {
    if (error) throw nb::python_error(std::move(*error));
    if (failure) std::rethrow_exception(failure);
  }

  bool interrupted() noexcept override {
    call_python(PyErr_CheckSignals);
    return error.has_value();
  }

  void print(const std::string& text) noexcept override {
    call_python([&] {
      const nb::object stream = nb::borrow(PySys_GetObject("stdout"));
      if (!stream.is_valid() || stream.is_none()) return 0;
      const nb::object lines =
          nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
      int status = -1;
      if (lines.is_valid())
        hang_on_python_exit(
            [&] { status = PyFile_WriteObject(lines.ptr(), stream.ptr(), Py_PRINT_RAW); });
      return status;
    });
  }

  std::optional<nb::python_error> error;

 private:
  /// Calls `function` with the GIL. It must return 0, or set a Python error.
  template <class Function>
  void call_python(Function function) {
    if (error) return;
    resume(thread_);
    if (function() != 0) error.emplace();
    PyEval_SaveThread();
  }

  PyThreadState* thread_ = nullptr;
};

/// Calls a kernel. For a kernel written in C++, `record_` is its definition. For a kernel written
/// in Python, this is the base of a Python class that has `_bind` and the members that
/// `find_or_trace` uses.
class Launcher {
 public:
  explicit Launcher(const Kernel& kernel)
      : specialisations_(SpecialisationCache::of(kernel)),
        record_(SpecialisationCache::definition_of(kernel)) {}

  Launcher(const std::string& name, const std::vector<std::string>& names,
           const std::vector<bool>& constants, int positional)
      : specialisations_(std::make_shared<SpecialisationCache>(name, names, constants)),
        positional_(positional) {}

  /// Finds or defines the specialisation for a call, and passes both to `use`.
  template <class Use>
  auto with_call(nb::handle self, nb::tuple objects, nb::handle keywords, Use use) {
    if (!record_) {
      const bool has_keywords = keywords.is_valid() && nb::len(keywords) > 0;
      if (has_keywords || objects.size() != positional_ ||
          positional_ != specialisations_->parameters.size()) {
        objects = nb::tuple(self.attr("_bind")(objects, has_keywords ? keywords : nb::dict()));
      }
    } else if (keywords.is_valid() && nb::len(keywords) > 0) {
      throw ArgumentError(specialisations_->name + " takes no keywords");
    }
    const auto& parameters = specialisations_->parameters;
    specialisations_->check_count(objects.size());
    Call call(objects.size());
    for (size_t i = 0; i < objects.size(); ++i) {
      if (!record_ && parameters[i].kind == Kind::Constant) {
        call.arguments.emplace_back(int64_t{0});  // guards tell the values apart
      } else {
        call.add(objects[i], parameters[i].name);
      }
    }
    const HandlingSignals handling_signals;
    if (record_) return use(specialisations_->specialise(call.arguments, record_), call);
    const auto traced = find_or_trace(self, *specialisations_, objects, call.arguments);
    return use(traced->tuned_for(call.arguments), call);
  }

 private:
  std::shared_ptr<SpecialisationCache> specialisations_;
  std::function<void()> record_;
  size_t positional_ = 0;
};

/// Calls `work`, which launches or checks a kernel, without the GIL.
template <class Work>
void run(const runtime::Specialisation& kernel, const Call& call, Work work) {
  PythonHost host;
  const std::exception_ptr failure = host.run(work);
  // A launch that failed or was interrupted half way has still changed its outputs.
  if (host.started) call.bump_versions([&](size_t parameter) { return kernel.writes(parameter); });
  host.raise(failure);
}

void launch(runtime::Specialisation& kernel, Call& call) {
  void* stream = call.stream();
  run(kernel, call, [&](runtime::Host& host) { kernel.launch(call.arguments, host, stream); });
}

void synchronize() {
  PythonHost host;
  host.raise(host.run(cuda::DeviceState::synchronize_all));
}

// This is a type slot, since a bound method would repack the arguments of every launch.
PyObject* call_slot(PyObject* self, PyObject* args, PyObject* keywords) {
  std::exception_ptr failure;
  try {
    nb::cast<Launcher&>(nb::handle(self))
        .with_call(self, nb::borrow<nb::tuple>(args), keywords, launch);
    return nb::none().release().ptr();
  } catch (...) {
    failure = std::current_exception();
  }
  // nanobind translates a C++ exception only when a bound function throws it.
  return PyObject_CallNoArgs(
      nb::cpp_function([failure] { std::rethrow_exception(failure); }).ptr());
}

CheckReport check(const runtime::Specialisation& kernel, const Call& call, const nb::dict& expect,
                  CheckOptions options) {
  Call goldens(expect.size());
  for (const auto& entry : expect) {
    const std::string name = nb::str(entry.first).c_str();
    goldens.add(entry.second, cat("expect['", name, "']"));
    options.expect[name] = goldens.arguments.back();
  }
  std::optional<CheckReport> report;
  run(kernel, call,
      [&](runtime::Host& host) { report = kernel.check(call.arguments, options, host); });
  return report.value();
}

/// `keywords_for(i)` gives the keyword arguments of choice i. The caller keeps every specialisation
/// alive meanwhile.
nb::tuple tune(nb::pointer_and_handle<Launcher> self, const nb::tuple& args, size_t choices,
               const nb::callable& keywords_for, const std::string& identity, double seconds,
               bool again, const nb::callable& progress) {
  std::deque<Call> calls;
  const auto keep = [&](runtime::Specialisation& kernel, Call& call) {
    void* stream = call.stream();
    return runtime::Candidate{&kernel, calls.emplace_back(std::move(call)).arguments, stream};
  };
  const auto candidate = [&](size_t choice) {
    try {
      return self.p->with_call(self.h, args, keywords_for(choice), keep);
    } catch (const nb::python_error& error) {
      // The front end, too, may find that a choice does not suit the arguments.
      if (!error.matches(nb::module_::import_("tilewright._errors").attr("ArgumentError"))) throw;
      throw ArgumentError(nb::str(error.value()).c_str());
    }
  };
  const auto with_host = [](const std::function<void(runtime::Host&)>& work) {
    PythonHost host;
    host.raise(host.run(work));
  };
  const HandlingSignals handling_signals;
  const TuneOptions options = {seconds, again, [&](double done) { progress(done); }};
  const Tuning best = runtime::tune({choices, candidate, identity, with_host, options});
  return nb::make_tuple(best.choice, best.tile_sizes, best.seconds, best.untuned_seconds,
                        best.trials);
}

std::vector<int> size_class(const nb::dict& arguments) {
  Call call(arguments.size());
  for (const auto& entry : arguments) call.add(entry.second, nb::str(entry.first).c_str());
  return runtime::size_class(call.arguments);
}

}  // namespace

nb::object launcher_for(const Kernel& kernel) { return nb::cast(Launcher(kernel)); }

void bind_launcher(nb::module_& module) {
  using Self = nb::pointer_and_handle<Launcher>;
  static const PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call_slot)}, {}};
  nb::class_<Launcher>(module, "Launcher", nb::type_slots(slots))
      .def(nb::init<const std::string&, const std::vector<std::string>&, const std::vector<bool>&,
                    int>())
      .def(
          "_check",
          [](Self self, const nb::tuple& args, const nb::dict& keywords, const nb::dict& expect,
             std::optional<double> rtol, std::optional<double> atol, bool finite,
             const Device& device) {
            return self.p->with_call(
                self.h, args, keywords,
                [&](const runtime::Specialisation& kernel, const Call& call) {
                  return check(kernel, call, expect, {{}, rtol, atol, finite, device});
                });
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg())
      .def("_tune", tune)
      .def("_export",
           [](Self self, const nb::tuple& args, const nb::dict& keywords,
              const std::filesystem::path& path, const std::string& target) {
             self.p->with_call(self.h, args, keywords,
                               [&](const runtime::Specialisation& kernel, const Call& call) {
                                 kernel.export_to(path, call.arguments, target);
                               });
           })
      .def("_source", [](Self self, const nb::tuple& args, const nb::dict& keywords,
                         const std::string& target) {
        return self.p->with_call(self.h, args, keywords,
                                 [&](const runtime::Specialisation& kernel, const Call& call) {
                                   return kernel.source(call.arguments, target);
                                 });
      });

  module.def("size_class", size_class);
  module.def("synchronize_gpus", synchronize);
  module.def("has_unheard_kernels", cuda::DeviceState::any_kernel_can_report);

  module.attr("gelu") = Launcher(ops::gelu());
  module.attr("gelu_backward") = Launcher(ops::gelu_backward());
  module.attr("gelu_double_backward") = Launcher(ops::gelu_double_backward());
}

}  // namespace tilewright::python
