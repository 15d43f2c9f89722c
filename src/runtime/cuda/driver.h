#pragma once

// All that Tilewright uses of the CUDA driver and of NVRTC. Both are loaded on first use, so that
// it builds and runs where they are absent. tests/python/runtime/test_cuda_headers.py compares each
// signature, symbol and constant here with NVIDIA's headers.

#include <cstddef>
#include <string>

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmemPoolHandle_st;
struct CUmod_st;
struct CUstream_st;
struct _nvrtcProgram;

namespace tilewright::cuda {

using Status = int;
using Address = unsigned long long;  ///< Of device memory.
using Context = CUctx_st*;
using Event = CUevent_st*;
using Function = CUfunc_st*;
using Module = CUmod_st*;
using Pool = CUmemPoolHandle_st*;
using Program = _nvrtcProgram*;
using Stream = CUstream_st*;

inline constexpr Status kSuccess = 0;               // CUDA_SUCCESS
inline constexpr Status kOutOfMemory = 2;           // CUDA_ERROR_OUT_OF_MEMORY
inline constexpr Status kNotInitialised = 3;        // CUDA_ERROR_NOT_INITIALIZED
inline constexpr Status kStubLibrary = 34;          // CUDA_ERROR_STUB_LIBRARY
inline constexpr Status kNoDevice = 100;            // CUDA_ERROR_NO_DEVICE
inline constexpr Status kUnsupportedPtx = 222;      // CUDA_ERROR_UNSUPPORTED_PTX_VERSION
inline constexpr Status kNotReady = 600;            // CUDA_ERROR_NOT_READY
inline constexpr Status kCaptureUnsupported = 900;  // CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
inline constexpr Status kCompilationFailed = 6;     // NVRTC_ERROR_COMPILATION

inline constexpr int kMultiprocessors = 16;  // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
inline constexpr int kCapabilityMajor = 75;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
inline constexpr int kCapabilityMinor = 76;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
inline constexpr int kSharedOptIn = 97;  // CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
inline constexpr int kDynamicSharedLimit = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

inline constexpr int kStreamNonBlocking = 1;   // CU_STREAM_NON_BLOCKING
inline constexpr int kEventBlockingSync = 1;   // CU_EVENT_BLOCKING_SYNC
inline constexpr int kEventWithoutTiming = 2;  // CU_EVENT_DISABLE_TIMING
inline constexpr int kHostPortable = 1;        // CU_MEMHOSTALLOC_PORTABLE
inline constexpr int kHostMapped = 2;          // CU_MEMHOSTALLOC_DEVICEMAP
inline constexpr int kCaptureRelaxed = 2;      // CU_STREAM_CAPTURE_MODE_RELAXED
inline constexpr int kAllocationPinned = 1;    // CU_MEM_ALLOCATION_TYPE_PINNED
inline constexpr int kLocationDevice = 1;      // CU_MEM_LOCATION_TYPE_DEVICE
inline constexpr int kReleaseThreshold = 4;    // CU_MEMPOOL_ATTR_RELEASE_THRESHOLD

/// Laid out as CUmemPoolProps.
struct PoolProperties {
  int allocation = kAllocationPinned;
  int handles = 0;
  int location = kLocationDevice;
  int device = 0;
  void* unused[9] = {};
};

/// Versions are numbered as the driver does it: 12040 is 12.4.
inline constexpr int kOldestVersion = 12000;
std::string version_text(int version);

/// The base of Driver and Nvrtc: a shared library that is never unloaded.
class Api {
 public:
  Api(const Api&) = delete;
  Api& operator=(const Api&) = delete;

  /// A function of the library. A call throws an Error if the function returns a failure.
  template <class... Parameters>
  class Symbol {
   public:
    Symbol(const Api* api, const char* symbol)
        : unchecked(reinterpret_cast<Status (*)(Parameters...)>(api->find(symbol))),
          api_(api),
          symbol_(symbol) {}

    void operator()(Parameters... arguments) const { check(unchecked(arguments...)); }

    void check(Status status) const {
      if (status != kSuccess) api_->fail(symbol_, status);
    }

    Status (*const unchecked)(Parameters...);

   private:
    const Api* api_;
    const char* symbol_;
  };

 protected:
  explicit Api(void* library) : library_(library) {}
  ~Api() = default;

  void* find(const char* symbol) const;

  /// What went wrong, and what to do about it.
  virtual std::string explain(Status status) const = 0;

 private:
  [[noreturn]] void fail(const char* symbol, Status status) const;

  void* library_;
};

class Driver final : public Api {
 public:
  explicit Driver(void* library);

  int version = 0;

  Symbol<unsigned> initialise{this, "cuInit"};
  Symbol<int*> get_version{this, "cuDriverGetVersion"};
  Symbol<Status, const char**> error_name{this, "cuGetErrorName"};
  Symbol<Status, const char**> error_text{this, "cuGetErrorString"};

  Symbol<int*> device_count{this, "cuDeviceGetCount"};
  Symbol<int*, int> device{this, "cuDeviceGet"};
  Symbol<char*, int, int> device_name{this, "cuDeviceGetName"};
  Symbol<int*, int, int> device_attribute{this, "cuDeviceGetAttribute"};

  Symbol<Context*, int> retain_primary_context{this, "cuDevicePrimaryCtxRetain"};
  Symbol<Context*> current_context{this, "cuCtxGetCurrent"};
  Symbol<Context> push_context{this, "cuCtxPushCurrent_v2"};
  Symbol<Context*> pop_context{this, "cuCtxPopCurrent_v2"};
  Symbol<> synchronize_context{this, "cuCtxSynchronize"};

  Symbol<Module*, const void*> load_module{this, "cuModuleLoadData"};
  Symbol<Function*, Module, const char*> find_function{this, "cuModuleGetFunction"};
  Symbol<Function, int, int> set_function_attribute{this, "cuFuncSetAttribute"};
  Symbol<int*, Function, int, size_t> occupancy{this,
                                                "cuOccupancyMaxActiveBlocksPerMultiprocessor"};
  Symbol<Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream,
         void**, void**>
      launch{this, "cuLaunchKernel"};

  Symbol<Stream*, unsigned> create_stream{this, "cuStreamCreate"};
  Symbol<Stream> destroy_stream{this, "cuStreamDestroy_v2"};
  Symbol<Stream> synchronize_stream{this, "cuStreamSynchronize"};
  Symbol<Stream, Event, unsigned> wait_for_event{this, "cuStreamWaitEvent"};
  Symbol<int*> exchange_capture_mode{this, "cuThreadExchangeStreamCaptureMode"};

  Symbol<Event*, unsigned> create_event{this, "cuEventCreate"};
  Symbol<Event> destroy_event{this, "cuEventDestroy_v2"};
  Symbol<Event, Stream> record_event{this, "cuEventRecord"};
  Symbol<Event> query_event{this, "cuEventQuery"};
  Symbol<Event> synchronize_event{this, "cuEventSynchronize"};
  // Drivers before 12.8 lack the second version, which differs only in which errors it reports.
  Symbol<float*, Event, Event> elapsed_milliseconds{this, "cuEventElapsedTime"};

  Symbol<Pool*, const PoolProperties*> create_pool{this, "cuMemPoolCreate"};
  Symbol<Pool, int, void*> set_pool_attribute{this, "cuMemPoolSetAttribute"};
  Symbol<Address*, size_t, Pool, Stream> allocate{this, "cuMemAllocFromPoolAsync"};
  Symbol<Address, Stream> free{this, "cuMemFreeAsync"};
  Symbol<void**, size_t, unsigned> allocate_host{this, "cuMemHostAlloc"};
  Symbol<void*> free_host{this, "cuMemFreeHost"};
  Symbol<Address*, void*, unsigned> address_of_host{this, "cuMemHostGetDevicePointer_v2"};
  Symbol<Address, unsigned char, size_t, Stream> fill{this, "cuMemsetD8Async"};
  Symbol<void*, Address, size_t, Stream> copy_to_host{this, "cuMemcpyDtoHAsync_v2"};
  Symbol<Address, const void*, size_t, Stream> copy_to_device{this, "cuMemcpyHtoDAsync_v2"};

 private:
  std::string explain(Status status) const override;
};

class Nvrtc final : public Api {
 public:
  explicit Nvrtc(void* library);

  int version = 0;
  std::string path;

  /// nvrtcSetFlowCallback, or null before NVRTC 12.8. The callback cancels by returning 1.
  Status (*set_flow_callback)(Program, int (*callback)(void*, void*), void* payload);

  Symbol<int*, int*> get_version{this, "nvrtcVersion"};
  Symbol<int*> architecture_count{this, "nvrtcGetNumSupportedArchs"};
  Symbol<int*> architectures{this, "nvrtcGetSupportedArchs"};
  Symbol<Program*, const char*, const char*, int, const char* const*, const char* const*> create{
      this, "nvrtcCreateProgram"};
  Symbol<Program*> destroy{this, "nvrtcDestroyProgram"};
  Symbol<Program, int, const char* const*> compile{this, "nvrtcCompileProgram"};
  Symbol<Program, size_t*> log_size{this, "nvrtcGetProgramLogSize"};
  Symbol<Program, char*> log{this, "nvrtcGetProgramLog"};
  Symbol<Program, size_t*> cubin_size{this, "nvrtcGetCUBINSize"};
  Symbol<Program, char*> cubin{this, "nvrtcGetCUBIN"};
  Symbol<Program, size_t*> ptx_size{this, "nvrtcGetPTXSize"};
  Symbol<Program, char*> ptx{this, "nvrtcGetPTX"};

 private:
  std::string explain(Status status) const override;
};

/// The driver, initialised. Throws an Error that says what to install if there is none.
const Driver& driver();

/// The newest NVRTC whose code the driver can run. Throws such an Error too.
const Nvrtc& nvrtc();

}  // namespace tilewright::cuda
