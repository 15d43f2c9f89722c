#pragma once

// What the parts of the driver's double share.

#include <map>
#include <mutex>
#include <set>
#include <string>

#include "double.h"
#include "module.h"
#include "order.h"
#include "runtime/cuda/driver.h"

struct CUctx_st {
  int card;
};

struct CUgraph_st {
  std::vector<emulation::Work> nodes;
};

struct CUstream_st {
  CUctx_st* context;
  bool blocking;  ///< It and the default stream wait for each other.
  bool destroyed = false;
  emulation::Task::Pointer last = nullptr;
  CUgraph_st* capture = nullptr;
};

namespace emulation {

using namespace tilewright::cuda;

inline constexpr Status kInvalidValue = 1;       // CUDA_ERROR_INVALID_VALUE
inline constexpr Status kInvalidDevice = 101;    // CUDA_ERROR_INVALID_DEVICE
inline constexpr Status kInvalidImage = 200;     // CUDA_ERROR_INVALID_IMAGE
inline constexpr Status kInvalidContext = 201;   // CUDA_ERROR_INVALID_CONTEXT
inline constexpr Status kWrongCard = 209;        // CUDA_ERROR_NO_BINARY_FOR_GPU
inline constexpr Status kInvalidHandle = 400;    // CUDA_ERROR_INVALID_HANDLE
inline constexpr Status kNotFound = 500;         // CUDA_ERROR_NOT_FOUND
inline constexpr Status kLaunchFailed = 719;     // CUDA_ERROR_LAUNCH_FAILED
inline constexpr Status kCaptureImplicit = 906;  // CUDA_ERROR_STREAM_CAPTURE_IMPLICIT

struct State {
  std::recursive_mutex mutex;
  std::map<std::string, long> settings = {{"version", 99000},       {"cards", 2},
                                          {"architecture", 90},     {"multiprocessors", 2},
                                          {"shared_bytes", 232448}, {"seed", 0}};
  std::map<std::string, long> counts;
  std::string complaint;
  bool initialised = false;
  bool faulted = false;  ///< A kernel has failed, and nobody has waited since.
  std::map<int, CUctx_st> contexts;
  std::vector<std::unique_ptr<CUstream_st>> streams;
};

State& state();

/// A call that the real driver would refuse, or that would do harm there.
struct Misuse {
  Status status;
  std::string reason;
};

inline void require(bool holds, const char* reason, Status status = kInvalidValue) {
  if (!holds) throw Misuse{status, reason};
}

void complain(const std::string& text);

/// The body of a driver function: counts the call, and turns a Misuse into a status.
Status serve(const std::function<void()>& body, const char* symbol = __builtin_FUNCTION());

/// The calling thread's context, which it must have.
Context current_context();

/// The stream that a handle stands for, which must belong to the current context.
CUstream_st& stream_of(Stream handle);

/// Puts work at the end of a stream, or into the graph that the stream is capturing.
void enqueue(Stream handle, Work work, Task::Pointer after = nullptr);

/// For calls that a capture forbids unless the thread has relaxed its mode.
void require_no_capture();

void finish_context();

/// All allocations, and the tensors that tests have declared.
std::vector<Range> global_memory();

}  // namespace emulation
