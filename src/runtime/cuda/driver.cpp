#include "runtime/cuda/driver.h"

#include <dlfcn.h>

#include <vector>

#include "runtime/files.h"
#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright::cuda {
namespace {

namespace fs = std::filesystem;

constexpr int major_of(int version) { return version / 1000; }

void* open_library(const fs::path& name) { return dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL); }

fs::path file_holding(const void* address) {
  Dl_info found = {};
  return dladdr(address, &found) != 0 && found.dli_fname ? found.dli_fname : "";
}

void* open_driver() {
  if (void* library = open_library("libcuda.so.1")) return library;
  throw Error(cat("there is no NVIDIA driver (", dlerror(),
                  "). Install one, or start the container with its GPUs, until nvidia-smi works"));
}

void* open_nvrtc(int major) {
  // The empty folder comes first, so that dlopen finds a loaded copy or searches the system path.
  std::vector<fs::path> folders = {""};
  const fs::path packages = file_holding(&kOldestVersion).parent_path().parent_path();
  if (packages.is_absolute()) {
    folders.push_back(packages / cat("nvidia/cu", major, "/lib"));
    folders.push_back(packages / "nvidia/cuda_nvrtc/lib");
  }
  for (const fs::path toolkit :
       {runtime::environment("CUDA_HOME"), runtime::environment("CUDA_PATH"),
        std::string("/usr/local/cuda")}) {
    if (toolkit.is_absolute()) folders.insert(folders.end(), {toolkit / "lib64", toolkit / "lib"});
  }
  for (const fs::path& folder : folders) {
    if (void* library = open_library(folder / cat("libnvrtc.so.", major))) return library;
  }
  return nullptr;
}

// Machine code runs on every driver of the compiler's major version, and on all later ones.
void* open_nvrtc_for(int driver_version) {
  const int newest = major_of(driver_version);
  for (int major = newest; major >= major_of(kOldestVersion); --major) {
    if (void* library = open_nvrtc(major)) return library;
  }
  const std::string advice =
      cat("pip install '",
          newest == 12 ? "nvidia-cuda-nvrtc-cu12" : cat("nvidia-cuda-nvrtc<", newest + 1),
          "', or set CUDA_HOME to a toolkit of CUDA ", newest);
  for (const int major : {newest + 1, newest + 2}) {
    if (!open_nvrtc(major)) continue;
    throw Error(cat("NVRTC ", major, " is newer than the NVIDIA driver, which runs CUDA ",
                    version_text(driver_version), ". Update the driver, or ", advice));
  }
  throw Error("there is no NVRTC, which compiles kernels for the GPU: " + advice);
}

}  // namespace

std::string version_text(int version) { return cat(major_of(version), ".", version % 1000 / 10); }

void* Api::find(const char* symbol) const {
  if (void* address = dlsym(library_, symbol)) return address;
  throw Error(cat(dlerror(), ". Tilewright needs an NVIDIA driver and an NVRTC for CUDA ",
                  version_text(kOldestVersion), " or later; update the one named"));
}

void Api::fail(const char* symbol, Status status) const {
  throw Error(cat(symbol, " failed: ", explain(status)));
}

Driver::Driver(void* library) : Api(library) {
  initialise(0);
  get_version(&version);
  if (version < kOldestVersion) {
    throw Error(cat("the NVIDIA driver runs CUDA ", version_text(version),
                    ", but Tilewright needs ", version_text(kOldestVersion),
                    " or later; update the driver"));
  }
}

std::string Driver::explain(Status status) const {
  const char* name = nullptr;
  const char* text = nullptr;
  const bool known = error_name.unchecked(status, &name) == kSuccess &&
                     error_text.unchecked(status, &text) == kSuccess;
  const std::string what = known ? cat(text, " (", name, ")") : cat("CUDA error ", status);
  switch (status) {
    case kOutOfMemory: return what + ". Free some, as torch.cuda.empty_cache() does";
    case kNotInitialised:
      return what + ". A forked process cannot use its parent's GPU; start workers with 'spawn'";
    case kStubLibrary: return what + ". Take the toolkit's 'stubs' folder out of LD_LIBRARY_PATH";
    case kNoDevice: return what + ". Check nvidia-smi and CUDA_VISIBLE_DEVICES";
    case kUnsupportedPtx: return what + ". NVRTC is newer than the driver; update the driver";
    case kCaptureUnsupported: return what + ". Make this call outside the capture of a CUDA graph";
    default: return what;
  }
}

Nvrtc::Nvrtc(void* library)
    : Api(library),
      path(file_holding(find("nvrtcVersion"))),
      set_flow_callback(
          reinterpret_cast<decltype(set_flow_callback)>(dlsym(library, "nvrtcSetFlowCallback"))) {
  int major = 0;
  int minor = 0;
  get_version(&major, &minor);
  version = major * 1000 + minor * 10;
  // NVRTC opens this library by name alone, and would not find it in a Python package.
  open_library(fs::path(path).replace_filename("libnvrtc-builtins.so." + version_text(version)));
}

std::string Nvrtc::explain(Status status) const {
  return reinterpret_cast<const char* (*)(Status)>(find("nvrtcGetErrorString"))(status);
}

// These two objects are never destroyed: other threads may still launch while the process exits.

const Driver& driver() {
  static const Driver& loaded = *new Driver(open_driver());
  return loaded;
}

const Nvrtc& nvrtc() {
  static const Nvrtc& loaded = *new Nvrtc(open_nvrtc_for(driver().version));
  return loaded;
}

}  // namespace tilewright::cuda
