#pragma once

// The parts of the DLPack 1.x ABI that Tilewright reads (https://dmlc.github.io/dlpack).

#include <cstdint>

namespace tilewright::dlpack {

enum Device : int32_t { kCpu = 1, kCuda = 2, kPinnedHost = 3, kCudaManaged = 13 };
enum Code : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };

inline constexpr uint64_t kReadOnly = 1;
inline constexpr uint64_t kCopied = 2;

struct Tensor {
  char* data;
  int32_t device;
  int32_t device_number;
  int32_t rank;
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;  ///< Null means row-major.
  uint64_t byte_offset;
};

struct Version {
  uint32_t major;
  uint32_t minor;
};

/// In a capsule named "dltensor_versioned". One named "dltensor" starts with a Tensor.
struct Versioned {
  Version version;
  void* context;
  void* deleter;
  uint64_t flags;
  Tensor tensor;
};

/// In the capsule `type.__dlpack_c_exchange_api__`.
struct Exchange {
  Version version;
  const Exchange* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*view)(void* object, Tensor* out);  ///< May be null. Sets a Python error unless it gives 0.
  int (*current_stream)(int32_t device, int32_t number, void** out);  ///< Fails as `view` does.
};

}  // namespace tilewright::dlpack
