// An exported kernel's replacement for the runtime. It links only the C library.

using checks::ErrorText;

/// A parameter, as it was when the kernel was exported.
struct ExportedParameter {
  const char* name;
  int dtype;  ///< Or -1, if it has no tensors.
  int rank;
  bool is_list;
  bool ragged;
  bool written;
  int unit_axis;
  int memory;  ///< Parameters with an equal number here, other than -1, may be the same tensor.
};

/// A check inside the kernel. Its message is the pieces of `text` with the values between them.
struct Site {
  const char* const* text;
  const char* values;  ///< 'f' for each float, and 'i' for each integer.
  bool fatal;
};

/// The kernel, compiled for one layout.
struct Variant {
  abi::Entry entry;
  const Site* sites;
  int scratch_slots;
};

/// An argument as the C caller passed it.
struct CArgument {
  const tw_tensor* tensors;
  i64 value;  ///< How many tensors, or the bits of a scalar.
};

constexpr const char* kOutOfMemory = "there is not enough memory";

/// Memory from calloc.
template <class T>
struct Array {
  T* at;

  explicit Array(i64 count) : at(static_cast<T*>(calloc(count + 1, sizeof(T)))) {}
  Array(const Array&) = delete;
  ~Array() { free(at); }
};

// The arguments.

/// Checks that an argument has the type and the rank that the kernel was exported for.
inline const char* check_type(const ExportedParameter& parameter, const CArgument& given,
                              ErrorText& error) {
  if (!given.tensors || given.value < 1)
    return error.add(parameter.name, " is null or an empty list");
  for (i64 member = 0; member < given.value; ++member) {
    const tw_tensor& tensor = given.tensors[member];
    if (tensor.dtype == parameter.dtype && tensor.rank == parameter.rank) continue;
    return error.about(checks::ArgumentViews<tw_tensor>{parameter.name, parameter.is_list}, member,
                       " is ", checks::name_of(tensor.dtype), " with ", tensor.rank,
                       " axes, but the kernel was exported for ", checks::name_of(parameter.dtype),
                       " with ", parameter.rank);
  }
  return nullptr;
}

inline abi::View view_of(const tw_tensor& tensor) {
  abi::View view = {tensor.data, {}, {}, tensor.rank, static_cast<u8>(tensor.dtype), true};
  std::copy_n(tensor.shape, tensor.rank, view.shape);
  std::copy_n(tensor.strides, tensor.rank, view.strides);
  return view;
}

/// Makes the runtime's checks on the `tensors` views of a call.
inline const char* check_call(const ExportedParameter* parameters, const abi::Argument* arguments,
                              int count, i64 tensors, ErrorText& error) {
  const auto argument_at = [&](int i) -> checks::ArgumentViews<abi::View> {
    return {parameters[i].name, parameters[i].is_list, arguments[i].tensors,
            parameters[i].dtype < 0 ? 0 : arguments[i].value};
  };
  const Array<checks::LocatedView<abi::View>> located(tensors);
  if (!located.at) return error.add(kOutOfMemory);
  auto* end = located.at;
  for (int i = 0; i < count; ++i) {
    const auto argument = argument_at(i);
    if (checks::check_views(argument, error)) return error.text();
    const i64 ragged = checks::first_ragged_member(argument.views, argument.count);
    if (ragged && !parameters[i].ragged)
      return error.about(argument, ragged, " differs in shape from the first of its list");
    if (parameters[i].written && checks::check_output(argument, error)) return error.text();
    end = checks::locate(argument.views, argument.count, parameters[i].written, i, end);
  }
  const auto share = [&](int a, int b) {
    const bool allowed = parameters[a].memory >= 0 && parameters[a].memory == parameters[b].memory;
    return allowed ? nullptr : "; to work in place, export the kernel with one tensor for both";
  };
  return checks::check_aliasing(located.at, end, argument_at, share, error);
}

// The launch.

#ifdef _OPENMP
inline int thread_count() { return omp_get_max_threads(); }
#else
inline int thread_count() { return 1; }
#endif

/// The state that the threads of one launch share.
struct LaunchState {
  const Variant& variant;
  ErrorText& error;
  bool failed = false;
  bool stopped = false;

  /// Records a failure. Returns true for the first one, which alone is reported.
  bool fail(bool fatal) {
    if (fatal) __atomic_store_n(&stopped, true, __ATOMIC_RELAXED);
    return !__atomic_exchange_n(&failed, true, __ATOMIC_RELAXED);
  }
};

/// The callbacks through which one thread of the kernel reaches memory, threads and errors.
class LaunchThread : public Worker {
 public:
  explicit LaunchThread(LaunchState& launch)
      : Worker{nullptr, on_grow, on_poll, on_parallel, on_report, nullptr, thread_count()},
        launch_(launch),
        slots_(launch.variant.scratch_slots) {
    scratch = slots_.at;
    if (!scratch && launch.fail(true)) launch.error.add(kOutOfMemory);
  }

  ~LaunchThread() {
    for (int slot = 0; scratch && slot < launch_.variant.scratch_slots; ++slot)
      free(scratch[slot].data);
  }

  bool is_running() const { return !__atomic_load_n(&launch_.stopped, __ATOMIC_RELAXED); }

 private:
  static LaunchThread& self(Worker* worker) { return *static_cast<LaunchThread*>(worker); }
  static bool on_poll(Worker* worker) { return self(worker).is_running(); }

  static bool on_grow(Worker* worker, int slot, i64 bytes) {
    abi::Scratch& scratch = worker->scratch[slot];
    free(scratch.data);
    const i64 size = (min(bytes, i64{1} << 60) / 64 + 1) * 64;
    scratch.data = aligned_alloc(64, size);
    scratch.bytes = scratch.data ? size : 0;
    LaunchState& launch = self(worker).launch_;
    if (!scratch.data && launch.fail(true))
      launch.error.add(kOutOfMemory, " for a tile of ", bytes, " bytes");
    return scratch.data;
  }

  static void on_report(Worker* worker, int number, const i64* values) {
    LaunchState& launch = self(worker).launch_;
    const Site& site = launch.variant.sites[number];
    if (!launch.fail(site.fatal)) return;
    launch.error.add(site.text[0]);
    for (int i = 0; site.values[i]; ++i) {
      if (site.values[i] == 'f') {
        char digits[32];
        snprintf(digits, sizeof digits, "%g", as<f64>(values[i]));
        launch.error.add(digits, site.text[i + 1]);
      } else {
        launch.error.add(values[i], site.text[i + 1]);
      }
    }
  }

  static bool on_parallel(Worker* worker, i64 count, f64 work, abi::LoopBody body,
                          const void* closure) {
#ifdef _OPENMP
    if (count > 1 && work >= abi::kWorthSharing) {
      const i64 chunk = count / 256 + 1;
#pragma omp parallel
      {
        LaunchThread own(self(worker).launch_);
#pragma omp for schedule(guided)
        for (i64 begin = 0; begin < count; begin += chunk) {
          if (own.is_running()) body(closure, &own, begin, min(begin + chunk, count));
        }
      }
      return on_poll(worker);
    }
#endif
    if (count > 0) body(closure, worker, 0, count);
    return on_poll(worker);
  }

  LaunchState& launch_;
  Array<abi::Scratch> slots_;
};

/// No macro tells whether the compiler lets integers wrap and leaves a * b + c unfused, so this
/// function tests both.
inline bool was_built_as_asked() {
  volatile i32 hidden_integer = __INT32_MAX__;
  volatile f32 hidden_float = 1 + 0x1p-12f;
  const i32 largest = hidden_integer;
  const f32 x = hidden_float;
  return largest + 1 < largest && x * x - (1 + 0x1p-11f) == 0;
}

/// The first variant needs the unit strides that `parameters` name; the second takes any strides.
inline const char* call(const ExportedParameter* parameters, const CArgument* given, int count,
                        const Variant (&variants)[2]) {
  static thread_local ErrorText error;
  error.clear();
  if (!was_built_as_asked())
    return error.add("the kernel must be compiled with -fwrapv and -ffp-contract=off");
  i64 tensors = 0;
  for (int i = 0; i < count; ++i) {
    if (parameters[i].dtype < 0) continue;
    if (check_type(parameters[i], given[i], error)) return error.text();
    tensors += given[i].value;
  }

  const Array<abi::View> views(tensors);
  const Array<abi::Argument> arguments(count);
  if (!views.at || !arguments.at) return error.add(kOutOfMemory);
  bool strided = false;
  abi::View* next = views.at;
  for (int i = 0; i < count; ++i) {
    arguments.at[i] = {next, given[i].value};
    if (parameters[i].dtype < 0) continue;
    std::transform(given[i].tensors, given[i].tensors + given[i].value, next, view_of);
    strided |= !checks::have_unit_stride(next, given[i].value, parameters[i].unit_axis);
    next += given[i].value;
  }
  if (check_call(parameters, arguments.at, count, tensors, error)) return error.text();

  LaunchState launch = {variants[strided], error};
  LaunchThread thread(launch);
  if (thread.is_running()) launch.variant.entry(&thread, arguments.at);
  return error.text();
}
