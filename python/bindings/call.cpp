#include "call.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "conversions.h"
#include "dlpack.h"
#include "runtime/overlap.h"

namespace tilewright::python {
namespace {

using namespace nb::literals;
using dlpack::dltensor;
using dlpack::dtype_code;

/// Thrown for a bad argument. Whoever knows the argument's name catches it, and adds the name.
struct Refusal {
  std::string reason;
};

constexpr const char* kSupportedTypes =
    "kernels take float64, float32, float16, bfloat16, int64, int32, int16, int8, uint8 and bool";
constexpr const char* kSupportedDevices = "kernels run only on the CPU and on NVIDIA GPUs";
constexpr const char* kUseOperator = "launch the kernel from a tw.operator";

/// The module if the program has imported it, and otherwise None.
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

/// Positions in the result of tilewright._torch_private.launches.hooks().
enum TorchHook { kIncrementVersions, kRefusalReason, kFirstProbe };

std::span<PyObject*> torch_hooks() {
  // A static initialiser could deadlock: the import releases the GIL, and another thread could
  // take the GIL and then wait for the initialiser.
  static nb::handle hooks;
  if (!hooks)
    hooks = nb::module_::import_("tilewright._torch_private.launches").attr("hooks")().release();
  return items_of(hooks.ptr());
}

/// False only if no tracer or transform of PyTorch is active.
bool may_be_traced() {
  return std::ranges::any_of(torch_hooks().subspan(kFirstProbe),
                             [](nb::handle probe) { return bool(nb::bool_(probe())); });
}

void refuse_if_traced(nb::handle tensor) {
  const nb::object reason = nb::handle(torch_hooks()[kRefusalReason])(tensor);
  if (reason.is_none()) return;
  throw Refusal{cat(nb::str(reason).c_str(), ", which cannot see a bare launch; ", kUseOperator)};
}

/// How to read tensors of one Python type. DLPack calls the library that owns them a producer.
struct Producer {
  enum Kind { kNone, kTorch, kNumPy, kOther } kind = kNone;
  const dlpack::ExchangeApi* exchange = nullptr;
  /// PyTorch's methods. Looking them up for each tensor would be a tenth of a launch.
  nb::handle is_neg, untyped_storage, storage_offset, storage_bytes;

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
      is_neg = nb::getattr(type, "is_neg").release();
      untyped_storage = nb::getattr(type, "untyped_storage").release();
      storage_offset = nb::getattr(type, "storage_offset").release();
      storage_bytes =
          nb::getattr(loaded_module("torch").attr("UntypedStorage"), "nbytes").release();
    } else if (nb::hasattr(type, "__dlpack__")) {
      kind = kOther;
    }
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
      exchange = static_cast<dlpack::ExchangeApi*>(
          PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
      if (exchange->major_version != 1) exchange = nullptr;
    }
  }

  /// Other libraries go through __dlpack__, since the exchange API cannot mark a tensor read-only.
  bool uses_exchange_api() const { return kind == kTorch && exchange && exchange->view; }

  /// The library's current stream for a GPU, if the library can report one.
  std::optional<void*> current_stream(int gpu) const {
    void* stream = nullptr;
    if (exchange) {
      if (exchange->current_stream(nb::device::cuda::value, gpu, &stream) != 0)
        throw nb::python_error();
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

DType dtype_of(dtype_code code, int bits) {
  for (const detail::TypeInfo& type : detail::kTypes) {
    if (dtype_code(type.dlpack_code) == code && type.bytes * 8 == bits) return type.dtype;
  }
  const std::string type = code == dtype_code::Complex ? cat("complex", bits)
                           : code == dtype_code::UInt  ? cat("uint", bits)
                           : code == dtype_code::Int   ? cat("int", bits)
                           : code == dtype_code::Float || bits <= 8
                               ? cat("float", bits)
                               : cat("of DLPack code ", static_cast<int>(code));
  throw Refusal{cat("has the type ", type, ", but ", kSupportedTypes)};
}

void check_rank(int rank) {
  if (rank > kMaxRank)
    throw Refusal{cat("has ", rank, " axes, but at most ", kMaxRank, " are supported")};
}

/// Converts a DLPack device to the value of `TensorView::device`.
int16_t device_of(int type, int number) {
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return kCpu;
  if (type != nb::device::cuda::value && type != nb::device::cuda_managed::value)
    throw Refusal{cat("is on a device of DLPack type ", type, ", but ", kSupportedDevices)};
  if (number < 0 || number > INT16_MAX)
    throw Refusal{cat("is on cuda:", number, ", which is no GPU")};
  return static_cast<int16_t>(number);
}

void read(const dltensor& tensor, TensorView& out) {
  out.device = device_of(tensor.device.device_type, tensor.device.device_id);
  check_rank(tensor.ndim);
  const auto [code, bits, lanes] = tensor.dtype;
  if (lanes != 1)
    throw Refusal{cat("packs ", lanes, " numbers in an element, but ", kSupportedTypes)};
  out.dtype = dtype_of(dtype_code{code}, bits);
  out.data = tensor.data ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr;
  out.rank = tensor.ndim;
  int64_t dense = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    out.shape[axis] = tensor.shape[axis];
    out.strides[axis] =
        tensor.strides ? tensor.strides[axis] : std::exchange(dense, dense * tensor.shape[axis]);
  }
}

/// Refuses a PyTorch tensor whose memory, which is all that DLPack describes, does not hold its
/// values. Returns the tensor's storage.
nb::object check_torch_tensor(const Producer& torch, nb::handle tensor, const TensorView& view) {
  if (torch.is_neg(tensor).ptr() == Py_True)
    throw Refusal{"is a lazily negated view; pass its .resolve_neg()"};
  nb::object storage = torch.untyped_storage(tensor);
  if (view.size() == 0) return storage;
  const int64_t needed = nb::cast<int64_t>(torch.storage_offset(tensor)) * size_of(view.dtype) +
                         runtime::ByteRange(view).size();
  const auto held = nb::cast<int64_t>(torch.storage_bytes(storage));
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

}  // namespace

Call::Call(size_t count) {
  arguments.reserve(count);
  owners_.reserve(count);
  torch_tensors_.reserve(count);
  adopt_torch_thread_count();
}

void Call::add_outputs(const runtime::Specialisation& kernel, nb::handle inputs) {
  const ir::Graph& signature = kernel.signature();
  if (signature.outputs.empty()) return;
  static nb::handle allocate;  // not initialised here, for the reason in torch_hooks
  if (!allocate)
    allocate = nb::object(nb::module_::import_("tilewright._outputs").attr("allocate")).release();
  const std::vector<int64_t> extents = kernel.output_extents(arguments);
  auto next = extents.begin();
  for (const ir::Output& output : signature.outputs) {
    const ir::Parameter& parameter = signature.parameters[arguments.size()];
    nb::list shape;
    for (size_t axis = 0; axis < output.shape.size(); ++axis) shape.append(*next++);
    add(outputs_.emplace_back(parameter.has_tensors()
                                  ? allocate(inputs, output.like, shape, parameter.dtype)
                                  : nb::none()),
        parameter.name);
  }
}

nb::object Call::results(const runtime::Specialisation& kernel) const {
  const ir::Graph& signature = kernel.signature();
  const auto result = [&](int position) {
    return position < 0 ? nb::none() : outputs_[position - signature.inputs()];
  };
  if (!signature.returns_tuple)
    return result(signature.results.empty() ? -1 : signature.results[0]);
  nb::list results;
  for (const int position : signature.results) results.append(result(position));
  return nb::tuple(results);
}

nb::list Call::written_by(const runtime::Specialisation& kernel) const {
  nb::list written;
  for (const auto& [parameter, tensor] : torch_tensors_) {
    if (kernel.writes(parameter)) written.append(tensor);
  }
  return written;
}

void Call::bump_versions(const runtime::Specialisation& kernel) const {
  const nb::list written = written_by(kernel);
  if (!written.empty()) nb::handle{torch_hooks()[kIncrementVersions]}(written);
}

void* Call::stream() {
  if (!stream_.value_or(nullptr)) return nullptr;
  for (const nb::object& tensor : std::exchange(ready_on_default_stream_, {}))
    export_capsule(tensor, true);
  return *stream_;
}

nb::object Call::export_capsule(nb::handle object, bool on_gpu) {
  constexpr uintptr_t kDefaultStream = 1;  // DLPack reserves 0.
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
    return read(*static_cast<dltensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor")), out);
  }
  const auto* managed = static_cast<dlpack::VersionedTensor*>(
      PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (!managed) throw nb::python_error();
  if (managed->major_version != 1)
    throw Refusal{cat("uses DLPack ", managed->major_version, ", but only 1 is supported")};
  read(managed->tensor, out);
  out.writable = (managed->flags & (dlpack::kReadOnly | dlpack::kCopied)) == 0;
}

// Before NumPy 2.1, only the buffer protocol shares a read-only array.
void Call::view_array(nb::handle array, TensorView& out) {
  constexpr std::string_view kNumPyKinds = "iuf___b";  // The letter at index i has DLPack's code i.
  const nb::object type = array.attr("dtype");
  const size_t kind = kNumPyKinds.find(nb::cast<std::string>(type.attr("kind")));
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
  out.dtype = dtype_of(static_cast<dtype_code>(kind), static_cast<int>(buffer.itemsize) * 8);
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
  if (producer.kind == Producer::kNone) return nb::try_cast(object, out, false);  // a TensorType
  if (producer.kind == Producer::kTorch) {
    if (torch_tensors_.empty()) may_be_traced_ = may_be_traced();
    if (may_be_traced_) refuse_if_traced(object);
  }
  std::string reason;
  try {
    if (producer.kind == Producer::kNumPy) {
      view_array(object, out);
    } else if (producer.uses_exchange_api()) {
      dltensor tensor = {};
      if (producer.exchange->view(object.ptr(), &tensor) != 0) throw nb::python_error();
      read(tensor, out);
      if (out.device != kCpu && !stream_) stream_ = producer.current_stream(out.device);
    } else {
      view_through_capsule(producer.kind == Producer::kTorch ? object.attr("detach")() : object,
                           out);
    }
    // An output has just been made, and nothing else knows of it.
    if (producer.kind == Producer::kTorch && outputs_.empty()) {
      // Another thread may point the tensor at other memory while the kernel runs.
      owners_.push_back(check_torch_tensor(producer, object, out));
      torch_tensors_.emplace_back(arguments.size(), object);
    }
    return true;
  } catch (const Refusal& refusal) {
    reason = refusal.reason;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string text = nb::str(error.value()).c_str();
    reason = "cannot be read in place: " + text.substr(0, text.find('\n'));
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
