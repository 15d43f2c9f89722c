#include <nanobind/stl/filesystem.h>

#include <deque>

#include "call.h"
#include "conversions.h"
#include "runtime/cuda/device_state.h"
#include "runtime/specialisation_cache.h"
#include "runtime/tuner.h"
#include "signals.h"
#include "specialised.h"
#include "tilewright/ops.h"
#include "tracing.h"

namespace tilewright::python {
namespace {

using Kind = ir::Parameter::Kind;
using runtime::Specialisation;
using runtime::SpecialisationCache;

/// Runs a launch without the GIL. It lets signal handlers run, and sends prints to sys.stdout.
class PythonHost : public runtime::Host {
 public:
  /// Calls `work` without the GIL, and then `finally` with it. Throws what Python raised meanwhile,
  /// or else what `work` threw.
  void run(const auto& work, const auto& finally) {
    std::exception_ptr failure;
    thread_ = PyEval_SaveThread();
    try {
      work(*this);
    } catch (...) {
      failure = std::current_exception();
    }
    resume();
    finally();
    if (error_) throw nb::python_error(std::move(*error_));
    if (failure) std::rethrow_exception(failure);
  }

  bool interrupted() noexcept override {
    call_python(PyErr_CheckSignals);
    return error_.has_value();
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

 private:
  void resume() {
    hang_on_python_exit([&] { PyEval_RestoreThread(thread_); });
  }

  /// Calls `function` with the GIL. It must return 0, or set a Python error.
  void call_python(const auto& function) {
    if (error_) return;
    resume();
    if (function() != 0) error_.emplace();
    PyEval_SaveThread();
  }

  PyThreadState* thread_ = nullptr;
  std::optional<nb::python_error> error_;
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

  /// Takes exactly the inputs of `kernel`.
  explicit Launcher(Specialised kernel) : fixed_(std::move(kernel)) {}

  /// Passes `use` the specialisation for a call, and the call with its outputs.
  auto with_call(nb::handle self, const nb::tuple& objects, nb::handle keywords, const auto& use) {
    return with_inputs(self, objects, keywords,
                       [&](const Specialised& found, Call& call, nb::handle inputs) {
                         call.add_outputs(*found.kernel, inputs);
                         return use(*found.kernel, call);
                       });
  }

  /// Finds or defines the specialisation for a call. `use` also gets the inputs, in order.
  auto with_inputs(nb::handle self, nb::tuple objects, nb::handle keywords, const auto& use) {
    if (fixed_.kernel) {
      Call call = fixed_.convert(objects);
      const HandlingSignals handling_signals;
      return use(fixed_.part(fixed_.kernel->tuned_for(call.arguments)), call, objects);
    }
    const auto& parameters = specialisations_->parameters;
    const bool has_keywords = keywords.is_valid() && nb::len(keywords) > 0;
    const bool is_bound =
        !has_keywords && objects.size() == positional_ && positional_ == parameters.size();
    if (record_ && has_keywords) throw ArgumentError(specialisations_->name + " takes no keywords");
    if (!record_ && !is_bound)
      objects = nb::tuple(self.attr("_bind")(objects, has_keywords ? keywords : nb::dict()));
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
    if (record_) {
      return use(
          Specialised{{specialisations_, &specialisations_->specialise(call.arguments, record_)}},
          call, objects);
    }
    const Specialised traced = {find_or_trace(self, *specialisations_, objects, call.arguments)};
    return use(traced.part(traced.kernel->tuned_for(call.arguments)), call, objects);
  }

  bool is_written_in_python() const { return !record_ && !fixed_.kernel; }

 private:
  std::shared_ptr<SpecialisationCache> specialisations_;
  Specialised fixed_;
  std::function<void()> record_;
  size_t positional_ = 0;
};

/// Calls `work`, which launches or checks a kernel, without the GIL.
void run(const Specialisation& kernel, const Call& call, const auto& work) {
  PythonHost host;
  host.run(work, [&] {
    // A launch that failed or was interrupted half way has still changed its outputs.
    if (host.started) call.bump_versions(kernel);
  });
}

void with_host(const std::function<void(runtime::Host&)>& work) {
  PythonHost().run(work, [] {});
}

// This is a type slot, since a bound method would repack the arguments of every launch.
PyObject* call_slot(PyObject* self, PyObject* args, PyObject* keywords) {
  std::exception_ptr failure;
  try {
    auto& launcher = nb::cast<Launcher&>(nb::handle(self));
    const auto use = [&](const Specialised& found, Call& call, nb::handle inputs) -> nb::object {
      // What it returns may have to be recorded by autograd.
      if (!found.kernel->signature().results.empty() && launcher.is_written_in_python()) {
        return nb::handle(self).attr("_call_returning")(
            nb::handle(args), keywords ? nb::borrow<nb::dict>(keywords) : nb::dict());
      }
      call.add_outputs(*found.kernel, inputs);
      return launch(*found.kernel, call);
    };
    return launcher.with_inputs(self, nb::borrow<nb::tuple>(args), keywords, use).release().ptr();
  } catch (...) {
    failure = std::current_exception();
  }
  // nanobind translates a C++ exception only when a bound function throws it.
  return PyObject_CallNoArgs(
      nb::cpp_function([failure] { std::rethrow_exception(failure); }).ptr());
}

using Self = nb::pointer_and_handle<Launcher>;

/// The specialisation for a call, and its inputs in order.
nb::tuple specialise(Self self, const nb::tuple& args, const nb::dict& keywords) {
  return self.p->with_inputs(self.h, args, keywords,
                             [](const Specialised& found, Call& /*call*/, nb::handle inputs) {
                               return nb::make_tuple(found, inputs);
                             });
}

/// Launches, unless `refuse` raises. It is given the PyTorch tensors that the kernel would write.
void launch_unless(Self self, const nb::tuple& args, const nb::dict& keywords,
                   const nb::callable& refuse) {
  self.p->with_call(self.h, args, keywords, [&](Specialisation& kernel, Call& call) {
    refuse(call.written_by(kernel));
    launch(kernel, call);
  });
}

nb::object check(Self self, const nb::tuple& args, const nb::dict& keywords, const nb::dict& expect,
                 std::optional<double> rtol, std::optional<double> atol, bool finite,
                 const Device& device) {
  return self.p->with_call(self.h, args, keywords, [&](Specialisation& kernel, Call& call) {
    CheckOptions options = {{}, rtol, atol, finite, device};
    Call goldens(expect.size());
    for (const auto& entry : expect) {
      const std::string name = nb::str(entry.first).c_str();
      goldens.add(entry.second, cat("expect['", name, "']"));
      options.expect[name] = goldens.arguments.back();
    }
    std::optional<CheckReport> report;
    run(kernel, call,
        [&](runtime::Host& host) { report = kernel.check(call.arguments, options, host); });
    nb::object found = nb::cast(std::move(report.value()));
    found.attr("_results") = call.results(kernel);
    return found;
  });
}

void export_to(Self self, const nb::tuple& args, const nb::dict& keywords,
               const std::filesystem::path& path, const std::string& target) {
  self.p->with_call(self.h, args, keywords, [&](Specialisation& kernel, Call& call) {
    kernel.export_to(path, call.arguments, target);
  });
}

std::string source_for(Self self, const nb::tuple& args, const nb::dict& keywords,
                       const std::string& target) {
  return self.p->with_call(self.h, args, keywords, [&](Specialisation& kernel, Call& call) {
    return kernel.source(call.arguments, target);
  });
}

/// `keywords_for(i)` gives the keyword arguments of choice i. The caller keeps every specialisation
/// alive meanwhile.
nb::tuple tune(Self self, const nb::tuple& args, size_t choices, const nb::callable& keywords_for,
               const std::string& identity, double seconds, bool again,
               const nb::callable& progress) {
  std::deque<Call> calls;
  const auto keep = [&](Specialisation& kernel, Call& call) {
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

nb::object launch(Specialisation& kernel, Call& call) {
  void* stream = call.stream();
  run(kernel, call, [&](runtime::Host& host) { kernel.launch(call.arguments, host, stream); });
  return call.results(kernel);
}

nb::object launcher_for(const Kernel& kernel) { return nb::cast(Launcher(kernel)); }

void bind_launcher(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call_slot)}, {}};
  nb::class_<Launcher>(module, "Launcher", nb::type_slots(slots))
      .def(nb::init<const std::string&, const std::vector<std::string>&, const std::vector<bool>&,
                    int>())
      .def(nb::init<Specialised>())
      .def("_specialise", specialise)
      .def("_launch_unless", launch_unless)
      .def("_check", check, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg(), nb::arg())
      .def("_tune", tune)
      .def("_export", export_to)
      .def("_source", source_for);

  module.def("size_class", size_class);
  module.def("synchronize_gpus", [] { with_host(cuda::DeviceState::synchronize_all); });
  module.def("any_kernel_can_report", cuda::DeviceState::any_kernel_can_report);

  module.attr("gelu") = Launcher(ops::gelu());
  module.attr("gelu_backward") = Launcher(ops::gelu_backward());
  module.attr("gelu_double_backward") = Launcher(ops::gelu_double_backward());
}

}  // namespace tilewright::python
