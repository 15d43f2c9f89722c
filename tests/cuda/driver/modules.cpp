// The driver's double: modules and launches. An emulated module runs. Of a real cubin or PTX, only
// the launches are checked.

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string_view>

#include "state.h"

struct CUfunc_st {
  CUmod_st* module;
  std::string name;
  unsigned shared_limit = 48 << 10;
};

struct CUmod_st {
  CUctx_st* context;
  std::string text;  ///< The source of an emulated module, or the bytes of a real one.
  void* library = nullptr;
  std::map<std::string, CUfunc_st> functions = {};
};

namespace emulation {
namespace {

constexpr unsigned kMostThreads = 1024;
constexpr unsigned kMostParameterBytes = 4096;

/// Gives the image to run in place of the one that has this source, or null.
using Substitute = const Image* (*)(const char* source);
Substitute substitute = nullptr;

void* load(const Image& image) {
  const char* bytes = reinterpret_cast<const char*>(&image + 1) + image.source_bytes;
  std::string path = std::filesystem::temp_directory_path() / "emulated-XXXXXX";
  const int file = mkstemp(path.data());
  const bool written = write(file, bytes, image.library_bytes) == ssize_t(image.library_bytes);
  close(file);
  void* library = written ? dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
  unlink(path.c_str());
  if (!library) throw Misuse{kInvalidImage, written ? dlerror() : "cannot write " + path};
  return library;
}

const Kernel* kernel_in(void* library, const std::string& name) {
  return static_cast<const Kernel*>(dlsym(library, ("emulated_" + name).c_str()));
}

template <class T>
T field(const char* bytes, size_t offset) {
  T value;
  std::memcpy(&value, bytes + offset, sizeof(T));
  return value;
}

/// A cubin is an ELF file, whose flags hold its architecture.
std::string checked_cubin(const char* bytes) {
  constexpr int kCudaMachine = 190;
  require(field<uint16_t>(bytes, 18) == kCudaMachine, "this is no cubin", kInvalidImage);
  const int shift = bytes[8] >= 8 ? 8 : 0;  // by the version of the format
  require((field<uint32_t>(bytes, 48) >> shift & 255) == state().settings["architecture"],
          "the cubin is for another card", kWrongCard);
  return {bytes, field<uint64_t>(bytes, 40)};
}

std::string checked_ptx(const char* text) {
  const char* target = std::strstr(text, ".target sm_");
  require(target, "this is neither a cubin nor PTX", kInvalidImage);
  require(std::atoi(target + 11) <= state().settings["architecture"], "the PTX is for a newer card",
          kWrongCard);
  return text;
}

struct Dimensions {
  unsigned x, y, z;
};

void check_limits(Dimensions grid, Dimensions block) {
  require(grid.x && grid.y && grid.z && block.x && block.y && block.z, "a dimension is 0");
  require(grid.x < 1U << 31 && grid.y <= 65535 && grid.z <= 65535, "the grid is too large");
  require(1.0 * block.x * block.y * block.z <= kMostThreads && block.z <= 64,
          "the block is too large");
  require(grid.y * grid.z * block.y * block.z == 1, "the double runs one dimension only");
}

/// The parameter is copied at once, as the caller may then reuse its memory.
Work deferred(const Kernel& kernel, const Launch& launch) {
  require(launch.threads <= kernel.most_threads, "more threads than __launch_bounds__ allows");
  require(kernel.parameter_bytes <= kMostParameterBytes, "more than 4096 bytes of parameters");
  require(launch.parameters && launch.parameters[0], "the parameter is missing");
  std::vector<std::max_align_t> copy(kernel.parameter_bytes / sizeof(std::max_align_t) + 1);
  std::memcpy(copy.data(), launch.parameters[0], kernel.parameter_bytes);
  return [&kernel, launch = launch, copy, memory = global_memory()]() mutable {
    if (state().faulted) return;
    void* parameter = copy.data();
    launch.parameters = &parameter;
    launch.memory = memory.data();
    launch.ranges = memory.size();
    const char* fault = kernel.run(kernel, launch);
    if (fault) complain(fault);
    state().faulted = fault != nullptr;
  };
}

}  // namespace

DOUBLE_API void double_substitute(Substitute function) { substitute = function; }

DOUBLE_API Status cuModuleLoadData(Module* module, const void* data) {
  return serve([&] {
    require_no_capture();
    CUmod_st loaded = {current_context()};
    const auto* bytes = static_cast<const char*>(data);
    if (const auto* image = static_cast<const Image*>(data); image->magic == Image::kMagic) {
      loaded.text.assign(bytes + sizeof(Image), image->source_bytes);
      loaded.library = load(*image);
    } else {
      loaded.text = bytes[0] == '\x7f' ? checked_cubin(bytes) : checked_ptx(bytes);
    }
    static auto& modules = *new std::vector<Module>;
    *module = modules.emplace_back(new CUmod_st(std::move(loaded)));
  });
}

DOUBLE_API Status cuModuleGetFunction(Function* function, Module module, const char* name) {
  return serve([&] {
    require(module->context == current_context(), "another context's module", kInvalidHandle);
    require(module->library ? kernel_in(module->library, name) != nullptr
                            : module->text.find(name) != std::string::npos,
            "no such function", kNotFound);
    *function = &module->functions.try_emplace(name, CUfunc_st{module, name}).first->second;
  });
}

DOUBLE_API Status cuFuncSetAttribute(Function function, int attribute, int value) {
  return serve([&] {
    require(attribute == kDynamicSharedLimit, "the double does not know this attribute");
    require(value >= 0 && value <= state().settings["shared_bytes"], "more than the card has");
    function->shared_limit = value;
  });
}

DOUBLE_API Status cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function function,
                                                              int threads, size_t shared_bytes) {
  return serve([&] {
    require(function && threads > 0 && threads <= int{kMostThreads}, "bad block");
    *blocks = shared_bytes > function->shared_limit ? 0 : 2;
  });
}

DOUBLE_API Status cuLaunchKernel(Function function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, Stream stream,
                                 void** parameters, void** extra) {
  return serve([&] {
    const CUmod_st& module = *function->module;
    require(module.context == current_context(), "another context's function", kInvalidHandle);
    require(!extra, "the double takes no `extra`");
    check_limits({grid_x, grid_y, grid_z}, {block_x, block_y, block_z});
    require(shared_bytes <= function->shared_limit,
            "more shared memory than cuFuncSetAttribute has allowed");
    const auto seed = static_cast<unsigned long>(state().settings["seed"]++);
    const Launch launch = {grid_x, block_x, shared_bytes, parameters, seed};
    state().counts["last blocks"] = grid_x;
    state().counts["last shared bytes"] = shared_bytes;
    if (!module.library) return enqueue(stream, {});
    const Image* other = substitute ? substitute(module.text.c_str()) : nullptr;
    const Kernel* kernel = kernel_in(other ? load(*other) : module.library, function->name);
    require(kernel, "the substitute lacks this function", kNotFound);
    enqueue(stream, deferred(*kernel, launch));
  });
}

}  // namespace emulation
