#pragma once

// The two DLPack 1.x structures (https://dmlc.github.io/dlpack) that nanobind's header lacks.
// DLPack's own header is no help: its makers publish no current copy on PyPI, and Debian 12 has
// version 0.6, which predates both structures.

#include <nanobind/ndarray.h>

namespace tilewright::dlpack {

using nanobind::dlpack::dltensor;
using nanobind::dlpack::dtype_code;

inline constexpr uint64_t kReadOnly = 1;
inline constexpr uint64_t kCopied = 2;

/// DLManagedTensorVersioned, in a capsule named "dltensor_versioned".
struct VersionedTensor {
  uint32_t major_version;
  uint32_t minor_version;
  void* context;
  void* deleter;
  uint64_t flags;
  dltensor tensor;
};

/// DLPackExchangeAPI, in the capsule `type.__dlpack_c_exchange_api__`. Its functions return 0, or
/// set a Python error.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  void* unused[4];
  int (*view)(void* object, dltensor* out);  ///< May be null.
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

}  // namespace tilewright::dlpack
