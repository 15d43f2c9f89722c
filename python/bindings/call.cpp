#include "call.h"

#include <algorithm>
#include <unordered_map>

#include "conversions.h"
#include "dlpack.h"
#include "runtime/overlap.h"

namespace tilewright::python {
namespace {

using namespace nb::literals;

/// What is wrong with an argument, to be put after its name.
struct Refusal {
  std::string reason;
};

constexpr const char* kSupportedTypes =
    "kernels take float64, float32, float16, bfloat16, int64, int32, int16, int8, uint8 and bool";
constexpr const char* kSupportedDevices = "kernels run only on the CPU and on NVIDIA GPUs";
constexpr const char* kUseOperator = "launch the kernel from a tw.operator";

/// None unless someone else has imported it.
nb::object loaded_module(const char* name) {
  PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), name);
  return module ? nb::borrow(module) : nb::none();
}

// PyTorch applies its thread count to a new thread only when that thread first asks for it.
void adopt_torch_thread_count() {
  thread_local bool adopted = false;
  if (adopted) return;
  const nb::object torch = loaded_module("torch");
  if (torch.is_none() || !nb::hasattr(torch, "get_num_threads")) return;
  torch.attr("get_num_threads")();
  adopted = true;
}

/// The functions of tilewright._torch_private.launches.hooks().
class TorchHooks {
 public:
  static TorchHooks get() {
    // Not an initialiser: importing releases the GIL, and a thread that took it would wait here.
    static PyObject* hooks = nullptr;
    if (!hooks) {
      hooks = nb::module_::import_("tilewright._torch_private.launches")
                  .attr("hooks")()
                  .release()
                  .ptr();
    }
    return TorchHooks(hooks);
  }

  void increment_versions(nb::handle tensors) const { at(kIncrementVersions)(tensors); }

  /// False only if no tracer or transform is at work.
  bool may_be_traced() const {
    for (Py_ssize_t i = kFirstProbe; i < PyTuple_GET_SIZE(hooks_); ++i) {
      if (nb::bool_(at(i)())) return true;
    }
    return false;
  }

  void refuse_if_traced(nb::handle tensor) const {
    const nb::object reason = at(kWhyUnseen)(tensor);
    if (reason.is_none()) return;
    throw Refusal{cat(nb::str(reason).c_str(), ", which cannot see a bare launch; ", kUseOperator)};
  }

 private:
  enum Position { kIncrementVersions, kWhyUnseen, kFirstProbe };

  explicit TorchHooks(PyObject* hooks) : hooks_(hooks) {}
  nb::handle at(Py_ssize_t i) const { return PyTuple_GET_ITEM(hooks_, i); }

  PyObject* hooks_;
};

/// How to read the instances of one Python type.
struct Producer {
  enum Kind { kNone, kTorch, kNumPy, kOther } kind = kNone;
  const dlpack::Exchange* exchange = nullptr;

  explicit Producer(nb::handle type) {
    const auto derives_from = [&](const char* module, const char* name) {
      const nb::object found = loaded_module(module);
      return !found.is_none() && PyObject_IsSubclass(type.ptr(), found.attr(name).ptr()) == 1;
    };
    if (derives_from("numpy", "ndarray")) {
      kind = kNumPy;
    } else if (derives_from("torch", "Tensor")) {
      kind = kTorch;
      if (!type.attr("__torch_dispatch__")
               .is(loaded_module("torch").attr("Tensor").attr("__torch_dispatch__"))) {
        throw Refusal{cat("is a ", nb::type_name(type).c_str(),
                          ", whose memory is not its value; pass a plain tensor, or ",
                          kUseOperator)};
      }
    } else if (nb::hasattr(type, "__dlpack__")) {
      kind = kOther;
    }
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
      exchange = static_cast<dlpack::Exchange*>(
          PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
      if (exchange->version.major != 1) exchange = nullptr;
    }
  }

  /// Other types keep to __dlpack__, since the exchange cannot say that a tensor is read-only.
  bool has_quick_view() const { return kind == kTorch && exchange && exchange->view; }

  /// The stream on which its library now queues work for a GPU, if it can say.
  std::optional<void*> current_stream(int gpu) const {
    void* stream = nullptr;
    if (exchange) {
      if (exchange->current_stream(dlpack::kCuda, gpu, &stream) != 0) throw nb::python_error();
      return stream;
    }
    if (kind != kTorch) return std::nullopt;
    const nb::object current = loaded_module("torch").attr("cuda").attr("current_stream")(gpu);
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(current.attr("cuda_stream")));
  }

  static Producer of(nb::handle object) {
    static std::unordered_map<PyObject*, Producer> known;
    const nb::handle type = object.type();
    if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
    const Producer producer(type);
    return known.emplace(type.inc_ref().ptr(), producer).first->second;
  }
};

DType dtype_of(uint8_t code, int bits) {
  for (const detail::TypeInfo& type : detail::kTypes) {
    if (type.dlpack_code == code && type.bytes * 8 == bits) return type.dtype;
  }
  const std::string type = code == dlpack::kComplex    ? cat("complex", bits)
                           : code == dlpack::kUnsigned ? cat("uint", bits)
                           : code == dlpack::kInt      ? cat("int", bits)
                           : code == dlpack::kFloat || bits <= 8
                               ? cat("float", bits)
                               : cat("of DLPack code ", int{code});
  throw Refusal{cat("has the type ", type, ", but ", kSupportedTypes)};
}

void check_rank(int rank) {
  if (rank > kMaxRank)
    throw Refusal{cat("has ", rank, " axes, but at most ", kMaxRank, " are supported")};
}

/// A device as a TensorView numbers it.
int16_t device_of(int type, int number) {
  if (type == dlpack::kCpu || type == dlpack::kPinnedHost) return kCpu;
  if (type != dlpack::kCuda && type != dlpack::kCudaManaged)
    throw Refusal{cat("is on a device of DLPack type ", type, ", but ", kSupportedDevices)};
  if (number < 0 || number > INT16_MAX)
    throw Refusal{cat("is on cuda:", number, ", which is no GPU")};
  return static_cast<int16_t>(number);
}

void read(const dlpack::Tensor& tensor, TensorView& out) {
  out.device = device_of(tensor.device, tensor.device_number);
  check_rank(tensor.rank);
  if (tensor.lanes != 1)
    throw Refusal{cat("packs ", tensor.lanes, " numbers in an element, but ", kSupportedTypes)};
  out.dtype = dtype_of(tensor.code, tensor.bits);
  out.data = tensor.data ? tensor.data + tensor.byte_offset : nullptr;
  out.rank = tensor.rank;
  int64_t dense = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    out.shape[axis] = tensor.shape[axis];
    out.strides[axis] =
        tensor.strides ? tensor.strides[axis] : std::exchange(dense, dense * tensor.shape[axis]);
  }
}

/// Calls a method with no arguments. It is looked up only when the object's type changes.
class Method {
 public:
  explicit Method(const char* name) : name_(name) {}

  nb::object operator()(nb::handle self) {
    if (!self.type().is(type_)) {
      const nb::object found = self.type().attr(name_);
      std::exchange(function_, found.inc_ref()).dec_ref();
      std::exchange(type_, self.type().inc_ref()).dec_ref();
    }
    PyObject* result = PyObject_CallOneArg(nb::borrow(function_).ptr(), self.ptr());
    if (!result) throw nb::python_error();
    return nb::steal(result);
  }

 private:
  const char* name_;
  nb::handle type_;  // owned, but never released: Python may be gone by then
  nb::handle function_;
};

/// Returns the tensor's storage. DLPack describes its memory, which is not always its value.
nb::object check_torch_tensor(nb::handle tensor, const TensorView& view) {
  static Method is_neg("is_neg"), storage_of("untyped_storage"), nbytes("nbytes"),
      offset("storage_offset");
  if (is_neg(tensor).ptr() == Py_True)
    throw Refusal{"is a lazily negated view; pass its .resolve_neg()"};
  nb::object storage = storage_of(tensor);
  if (view.size() == 0) return storage;
  const int64_t needed =
      nb::cast<int64_t>(offset(tensor)) * size_of(view.dtype) + runtime::ByteRange(view).size();
  const auto held = nb::cast<int64_t>(nbytes(storage));
  if (held < needed)
    throw Refusal{cat("needs ", needed, " bytes, but its storage was freed or shrunk to ", held)};
  return storage;
}

/// Why a PyTorch tensor was refused, in PyTorch's terms where those say more than `reason`.
std::string in_torch_terms(nb::handle tensor, const std::string& reason) {
  const auto text = [&](const char* name) {
    return std::string(nb::str(nb::getattr(tensor, name)).c_str());
  };
  if (text("is_nested") == "True") return "is a nested tensor; pass its parts as a list";
  if (text("is_quantized") == "True") return "is quantized; pass its .dequantize()";
  if (text("layout") != "torch.strided")
    return cat("has the layout ", text("layout"), "; pass its .to_dense()");
  if (text("is_cpu") != "True" && text("is_cuda") != "True")
    return cat("is on the device ", text("device"), ", but ", kSupportedDevices);
  return reason;
}

std::string first_line(const nb::python_error& error) {
  const std::string text = nb::str(error.value()).c_str();
  return text.substr(0, text.find('\n'));
}

}  // namespace

Call::Call(size_t count) {
  arguments.reserve(count);
  owners_.reserve(count);
  torch_tensors_.reserve(count);
  adopt_torch_thread_count();
}

void Call::increment_versions(nb::handle tensors) { TorchHooks::get().increment_versions(tensors); }

void* Call::stream() {
  if (!stream_.value_or(nullptr)) return nullptr;
  for (const nb::object& tensor : std::exchange(ready_on_default_stream_, {}))
    export_capsule(tensor, true);
  return *stream_;
}

nb::object Call::export_capsule(nb::handle object, bool on_gpu) {
  constexpr uintptr_t kDefaultStream = 1;  // DLPack's name for it
  const nb::dict options;
  if (on_gpu) {
    const auto stream = reinterpret_cast<uintptr_t>(stream_.value_or(nullptr));
    options["stream"] = stream ? stream : kDefaultStream;
    if (!stream_) ready_on_default_stream_.push_back(nb::borrow(object));
  }
  try {
    return object.attr("__dlpack__")("max_version"_a = nb::make_tuple(1, 0), **options);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return object.attr("__dlpack__")(**options);
  }
}

void Call::view_through_capsule(nb::handle object, TensorView& out) {
  if (nb::hasattr(object, "__dlpack_device__")) {
    const nb::object device = object.attr("__dlpack_device__")();
    out.device = device_of(nb::cast<int>(nb::int_(device[0])), nb::cast<int>(nb::int_(device[1])));
  }
  if (out.device != kCpu && !stream_) stream_ = Producer::of(object).current_stream(out.device);
  const nb::object capsule = export_capsule(object, out.device != kCpu);
  // The capsule is left unconsumed, so that it frees the tensor itself.
  owners_.push_back(capsule);
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    return read(*static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor")),
                out);
  }
  const auto* managed =
      static_cast<dlpack::Versioned*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (!managed) throw nb::python_error();
  if (managed->version.major != 1)
    throw Refusal{cat("uses DLPack ", managed->version.major, ", but only 1 is supported")};
  read(managed->tensor, out);
  out.writable = (managed->flags & (dlpack::kReadOnly | dlpack::kCopied)) == 0;
}

// Before NumPy 2.1, only the buffer protocol shares a read-only array.
void Call::view_array(nb::handle array, TensorView& out) {
  const nb::object type = array.attr("dtype");
  const size_t kind = std::string_view("iuf__b").find(nb::cast<std::string>(type.attr("kind")));
  if (kind == std::string_view::npos || !nb::cast<bool>(type.attr("isnative"))) {
    throw Refusal{cat("has the type ", nb::str(type).c_str(), ", but ", kSupportedTypes,
                      ", in the machine's byte order")};
  }
  PyObject* memory = PyMemoryView_FromObject(array.ptr());
  if (!memory) throw nb::python_error();
  owners_.push_back(nb::steal(memory));
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(memory);
  check_rank(buffer.ndim);
  out.data = buffer.buf;
  out.rank = buffer.ndim;
  out.dtype =
      dtype_of(kind < 3 ? kind : size_t{dlpack::kBool}, static_cast<int>(buffer.itemsize) * 8);
  out.writable = !buffer.readonly;
  for (int axis = 0; axis < out.rank; ++axis) {
    out.shape[axis] = buffer.shape[axis];
    out.strides[axis] = buffer.strides[axis] / buffer.itemsize;
    if (out.shape[axis] > 1 && buffer.strides[axis] % buffer.itemsize != 0) {
      throw Refusal{"has strides that are not whole elements; pass a copy of it"};
    }
  }
}

bool Call::view(nb::handle object, TensorView& out) {
  const Producer producer = Producer::of(object);
  if (producer.kind == Producer::kNone) return false;
  if (producer.kind == Producer::kTorch) {
    const TorchHooks hooks = TorchHooks::get();
    if (torch_tensors_.empty()) may_be_traced_ = hooks.may_be_traced();
    if (may_be_traced_) hooks.refuse_if_traced(object);
  }
  std::string reason;
  try {
    if (producer.kind == Producer::kNumPy) {
      view_array(object, out);
    } else if (producer.has_quick_view()) {
      dlpack::Tensor tensor = {};
      if (producer.exchange->view(object.ptr(), &tensor) != 0) throw nb::python_error();
      read(tensor, out);
      if (out.device != kCpu && !stream_) stream_ = producer.current_stream(out.device);
    } else {
      view_through_capsule(producer.kind == Producer::kTorch ? object.attr("detach")() : object,
                           out);
    }
    if (producer.kind == Producer::kTorch) {
      // Another thread may point the tensor at other memory while the kernel runs.
      owners_.push_back(check_torch_tensor(object, out));
      torch_tensors_.emplace_back(arguments.size(), object);
    }
    return true;
  } catch (const Refusal& refusal) {
    reason = refusal.reason;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    reason = "cannot be read in place: " + first_line(error);
  }
  throw Refusal{producer.kind == Producer::kTorch ? in_torch_terms(object, reason) : reason};
}

Argument Call::convert(nb::handle object, const std::string& name) {
  if (object.is_none()) return {};
  if (PyBool_Check(object.ptr())) return object.ptr() == Py_True;
  if (PyLong_Check(object.ptr())) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
    if (overflow) throw Refusal{"does not fit in int64"};
    return value;
  }
  if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) {
    const nb::tuple members(object);
    owners_.push_back(members);
    std::vector<TensorView> views(members.size());
    for (size_t i = 0; i < views.size(); ++i) {
      try {
        if (!view(members[i], views[i]))
          throw Refusal{cat("is ", describe(members[i]), ", but a list may hold only tensors")};
      } catch (const Refusal& refusal) {
        throw ArgumentError(cat(name, "[", i, "] ", refusal.reason));
      }
    }
    return views;
  }
  if (TensorView tensor; view(object, tensor)) return tensor;
  if (PyFloat_Check(object.ptr())) return PyFloat_AS_DOUBLE(object.ptr());
  if (const nb::object number = plain_number(object); !number.type().is(object.type()))
    return convert(number, name);
  throw Refusal{cat("is ", describe(object),
                    ", but must be a tensor, a list of tensors, an int, a float, a bool or "
                    "None; annotate the parameter as tw.Const[...] to pass another value")};
}

void Call::add(nb::handle object, const std::string& name) {
  try {
    arguments.push_back(convert(object, name));
  } catch (const Refusal& refusal) {
    throw ArgumentError(name + " " + refusal.reason);
  }
}

}  // namespace tilewright::python
