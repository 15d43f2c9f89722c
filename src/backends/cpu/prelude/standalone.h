// What an exported kernel has in place of the runtime. It needs only the C library to link.

/// What the kernel was exported for.
struct Parameter {
  const char* name;
  int dtype;  ///< Or -1, if it has no tensors.
  int rank;
  bool is_list;
  bool ragged;
  bool written;
  bool unit_stride;
  int memory;  ///< Parameters that have the same one, other than -1, may be the same tensor.
};

/// A check inside the kernel: its text, around the values. A value is 'f' if it is a float.
struct Site {
  const char* const* text;
  const char* values;
  bool fatal;
};

struct Variant {
  abi::Entry entry;
  const Site* sites;
  int scratch_slots;
};

/// An argument as the caller gave it.
struct Given {
  const tw_tensor* tensors;
  i64 value;
};

class Failure {
 public:
  /// Adds to the message, and returns all of it.
  const char* say(const char* format, ...) {
    va_list values;
    va_start(values, format);
    const size_t used = strlen(text_);
    vsnprintf(text_ + used, sizeof text_ - used, format, values);
    va_end(values);
    return text_;
  }

  const char* name(const Parameter& parameter, i64 member) {
    return say(parameter.is_list ? "%s[%lld]" : "%s", parameter.name,
               static_cast<long long>(member));
  }

  void clear() { text_[0] = 0; }
  const char* text() const { return text_[0] ? text_ : nullptr; }

 private:
  char text_[2048];
};

/// Memory from calloc.
template <class T>
struct Array {
  T* at;

  explicit Array(i64 count) : at(static_cast<T*>(calloc(count + 1, sizeof(T)))) {}
  Array(const Array&) = delete;
  ~Array() { free(at); }
};

// The arguments.

constexpr const char* kTypeNames[] = {"bool",  "uint8",   "int8",     "int16",   "int32",
                                      "int64", "float16", "bfloat16", "float32", "float64"};

inline const char* problem_with(const tw_tensor& view, const tw_tensor& first,
                                const Parameter& parameter) {
  f64 count = 1;
  f64 reach = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] < 0 || view.shape[axis] > i64{1} << 48)
      return "has an axis whose length is not between 0 and 2**48";
    if (!parameter.ragged && view.shape[axis] != first.shape[axis])
      return "differs in shape from the first of its list";
    count *= view.shape[axis];
    reach += (view.shape[axis] - 1) * __builtin_fabs(view.strides[axis]);
  }
  if (count == 0) return nullptr;
  if (count >= 0x1p63) return "has more elements than an int64 can count";
  if (reach >= 0x1p56) return "has strides that reach beyond any memory";
  if (!view.data) return "has elements but no memory";
  if (reinterpret_cast<u64>(view.data) % views::element_size(view))
    return "starts at an address that is not aligned for its type";
  return parameter.written && views::overlaps_itself(view) ? "is written, but overlaps itself"
                                                           : nullptr;
}

inline const char* check_views(const Parameter& parameter, const Given& given, Failure& failure) {
  if (!given.tensors || given.value < 1)
    return failure.say("%s is null or an empty list", parameter.name);
  for (i64 member = 0; member < given.value; ++member) {
    const tw_tensor& view = given.tensors[member];
    if (view.dtype != parameter.dtype || view.rank != parameter.rank) {
      failure.name(parameter, member);
      return failure.say(" is %s with %d axes, but the kernel was exported for %s with %d",
                         unsigned(view.dtype) < 10 ? kTypeNames[view.dtype] : "of no known type",
                         view.rank, kTypeNames[parameter.dtype], parameter.rank);
    }
    if (const char* problem = problem_with(view, given.tensors[0], parameter)) {
      failure.name(parameter, member);
      return failure.say(" %s", problem);
    }
  }
  return nullptr;
}

inline const char* check_overlap(const Parameter* parameters, const Given* given, int count,
                                 i64 tensors, Failure& failure) {
  using Placed = views::Placed<tw_tensor>;
  const Array<Placed> placed(tensors);
  if (!placed.at) return failure.say("there is not enough memory");
  Placed* end = placed.at;
  for (int i = 0; i < count; ++i) {
    for (i64 member = 0; parameters[i].dtype >= 0 && member < given[i].value; ++member) {
      const tw_tensor& view = given[i].tensors[member];
      *end++ = {views::Bytes(view), &view, parameters[i].written, i, member};
    }
  }
  views::find_overlaps(placed.at, end, [&](const Placed& output, const Placed& other) {
    const int memory = parameters[output.parameter].memory;
    const bool identical = views::same_elements(*output.view, *other.view);
    if (identical && memory >= 0 && memory == parameters[other.parameter].memory) return false;
    failure.name(parameters[output.parameter], output.member);
    failure.say(" is written, and overlaps ");
    failure.name(parameters[other.parameter], other.member);
    failure.say(identical ? "; to work in place, export the kernel with one tensor for both"
                          : " without being the same view; pass a copy of one of them");
    return true;
  });
  return failure.text();
}

// The launch.

struct Run {
  const Variant& variant;
  Failure& failure;
  bool failed = false;
  bool stopped = false;

  /// Whether this is the first failure, which is the one to be told.
  bool fail(bool fatal) {
    if (fatal) __atomic_store_n(&stopped, true, __ATOMIC_RELAXED);
    return !__atomic_exchange_n(&failed, true, __ATOMIC_RELAXED);
  }
};

class Thread : public Worker {
 public:
  explicit Thread(Run& run)
      : Worker{nullptr, on_grow, on_poll, on_parallel, on_report, nullptr},
        run_(run),
        slots_(run.variant.scratch_slots) {
    scratch = slots_.at;
    if (!scratch && run.fail(true)) run.failure.say("there is not enough memory");
  }

  ~Thread() {
    for (int slot = 0; scratch && slot < run_.variant.scratch_slots; ++slot)
      free(scratch[slot].data);
  }

  bool going() const { return !__atomic_load_n(&run_.stopped, __ATOMIC_RELAXED); }

 private:
  static Thread& self(Worker* worker) { return *static_cast<Thread*>(worker); }
  static bool on_poll(Worker* worker) { return self(worker).going(); }

  static bool on_grow(Worker* worker, int slot, i64 bytes) {
    abi::Scratch& scratch = worker->scratch[slot];
    free(scratch.data);
    const i64 size = (min(bytes, i64{1} << 60) / 64 + 1) * 64;
    scratch.data = aligned_alloc(64, size);
    scratch.bytes = scratch.data ? size : 0;
    Run& run = self(worker).run_;
    if (!scratch.data && run.fail(true))
      run.failure.say("there is not enough memory for a tile of %lld bytes",
                      static_cast<long long>(bytes));
    return scratch.data;
  }

  static void on_report(Worker* worker, int number, const i64* values) {
    Run& run = self(worker).run_;
    const Site& site = run.variant.sites[number];
    if (!run.fail(site.fatal)) return;
    run.failure.say("%s", site.text[0]);
    for (int i = 0; site.values[i]; ++i) {
      site.values[i] == 'f'
          ? run.failure.say("%g%s", as<f64>(values[i]), site.text[i + 1])
          : run.failure.say("%lld%s", static_cast<long long>(values[i]), site.text[i + 1]);
    }
  }

  static bool on_parallel(Worker* worker, i64 count, f64 work, abi::LoopBody body,
                          const void* closure) {
#ifdef _OPENMP
    if (count > 1 && work >= abi::kWorthSharing) {
      const i64 chunk = count / 256 + 1;
#pragma omp parallel
      {
        Thread own(self(worker).run_);
#pragma omp for schedule(guided)
        for (i64 begin = 0; begin < count; begin += chunk) {
          if (own.going()) body(closure, &own, begin, min(begin + chunk, count));
        }
      }
      return on_poll(worker);
    }
#endif
    if (count > 0) body(closure, worker, 0, count);
    return on_poll(worker);
  }

  Run& run_;
  Array<abi::Scratch> slots_;
};

/// No macro tells whether the compiler lets integers wrap and leaves a * b + c unfused, so try.
inline bool was_built_as_asked() {
  volatile i32 hidden_integer = __INT32_MAX__;
  volatile f32 hidden_float = 1 + 0x1p-12f;
  const i32 largest = hidden_integer;
  const f32 x = hidden_float;
  return largest + 1 < largest && x * x - (1 + 0x1p-11f) == 0;
}

/// The first variant needs the unit strides that `parameters` name; the second takes any.
inline const char* call(const Parameter* parameters, const Given* given, int count,
                        const Variant (&variants)[2]) {
  static thread_local Failure failure;
  failure.clear();
  if (!was_built_as_asked())
    return failure.say("the kernel must be compiled with -fwrapv and -ffp-contract=off");
  i64 tensors = 0;
  for (int i = 0; i < count; ++i) {
    if (parameters[i].dtype < 0) continue;
    if (check_views(parameters[i], given[i], failure)) return failure.text();
    tensors += given[i].value;
  }
  if (check_overlap(parameters, given, count, tensors, failure)) return failure.text();

  const Array<abi::View> copies(tensors);
  const Array<abi::Argument> arguments(count);
  if (!copies.at || !arguments.at) return failure.say("there is not enough memory");
  bool strided = false;
  abi::View* copy = copies.at;
  for (int i = 0; i < count; ++i) {
    arguments.at[i] = {copy, given[i].value};
    for (i64 member = 0; parameters[i].dtype >= 0 && member < given[i].value; ++member, ++copy) {
      const tw_tensor& view = given[i].tensors[member];
      copy->data = view.data;
      std::copy_n(view.shape, view.rank, copy->shape);
      std::copy_n(view.strides, view.rank, copy->strides);
      strided |= parameters[i].unit_stride && view.rank > 0 && view.strides[view.rank - 1] != 1;
    }
  }
  Run run = {variants[strided], failure};
  Thread thread(run);
  if (thread.going()) run.variant.entry(&thread, arguments.at);
  return failure.text();
}
