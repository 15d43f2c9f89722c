// What generated code and the runtime know of each other.

namespace abi {

using i64 = __INT64_TYPE__;

/// Laid out as the start of a TensorView.
struct View {
  void* data;
  i64 shape[8];
  i64 strides[8];
  int rank;
  unsigned char dtype;
  bool writable;
};

struct Argument {
  const View* tensors;
  i64 value;  ///< How many tensors, or the bits of a scalar.
};

struct Scratch {
  void* data;
  i64 bytes;
};

/// The least work of a loop that is shared among threads, in units of which a core does some 30,000
/// in a microsecond.
constexpr double kWorthSharing = 100e3;

struct Worker;
using LoopBody = void (*)(const void* closure, Worker* worker, i64 begin, i64 end);

/// One thread's link to the runtime. A call that returns false means "stop now".
struct Worker {
  Scratch* scratch;
  bool (*grow)(Worker*, int slot, i64 bytes);
  bool (*poll)(Worker*);
  bool (*parallel)(Worker*, i64 count, double work, LoopBody body, const void* closure);
  void (*report)(Worker*, int site, const i64* values);
  void (*print)(Worker*, int site, const View* values);
  i64 threads;
  bool streams;  ///< The launch moves more than the caches hold.
};

using Entry = void (*)(Worker*, const Argument*);

}  // namespace abi
