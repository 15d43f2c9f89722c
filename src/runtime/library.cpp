#include "runtime/library.h"

#include <dlfcn.h>

#include <fstream>
#include <iterator>

#include "runtime/cache.h"
#include "runtime/compiler.h"
#include "support/text.h"

namespace tilewright::runtime {
namespace {

// The language's integers wrap, its tensors may alias, and its products are rounded before they
// are added. The code is vectorised already, so the compiler need not spend time on that.
constexpr std::string_view kLibraryFlags = "-fPIC -shared -pipe";

#ifdef __linux__
// Searching the C++ library would take longer than the rest of the link.
constexpr std::string_view kLibraries = "-nostdlib -lm -lc -lgcc";
#else
constexpr std::string_view kLibraries = "";
#endif

// Parts of -O2 take more than linear time, which dominates in a source of this many bytes.
constexpr size_t kHugeSource = 1 << 20;

constexpr uintmax_t kRoomToCompile = 4 << 20;

/// Where to put temporary files. Any one folder may be full, read-only or closed to programs.
std::vector<fs::path> temporary_places(const Cache& cache) {
  std::vector<fs::path> places = {environment("TMPDIR"), "/tmp", "/dev/shm", cache.folder()};
  std::erase(places, fs::path());
  return places;
}

bool has_room(const fs::path& folder) {
  std::error_code unknown;
  return fs::space(folder, unknown).available >= kRoomToCompile;
}

/// The bytes of a shared library.
std::string compile(const Compiler& compiler, const std::string& flags, const std::string& source,
                    const std::vector<fs::path>& places) {
  // GCC copies the file's path into its assembly, where a quote in it would be a syntax error.
  const std::string text = "#line 1 \"kernel.cpp\"\n" + source;
  for (const fs::path& place : places) {
    const TemporaryFolder folder(place);
    const fs::path input = folder.path() / "kernel.cpp";
    const fs::path output = folder.path() / "kernel.so";
    if (folder.path().empty() || !has_room(place) || !write_private_file(input, text)) continue;
    std::vector<std::string> arguments = words_of(flags);
    arguments.insert(arguments.begin(), {input, "-o", output});
    const Compiler::Result result = compiler.run(arguments, folder.path());
    std::ifstream stream(output, std::ios::binary);
    if (result.succeeded && stream) return {std::istreambuf_iterator<char>(stream), {}};
    throw Error(cat("the C++ compiler '", compiler.command(),
                    "' failed to build a kernel (CXX chooses it):\n", result.output));
  }
  throw Error(cat("cannot compile a kernel, since each of ", join(places, ", "),
                  " is full or not writable; set TMPDIR to a folder that has room"));
}

/// Loads a private copy of `binary`, which nobody can evict or truncate under it. Gives null, and
/// adds to `problems`, if it cannot.
void* load(const std::string& binary, const std::vector<fs::path>& places, std::string& problems) {
  for (const fs::path& place : places) {
    const TemporaryFolder folder(place);
    const fs::path copy = folder.path() / "kernel.so";
    if (folder.path().empty() || !write_private_file(copy, binary)) {
      problems += cat("\n  ", place.string(), " is full or not writable");
    } else if (void* handle = dlopen(copy.c_str(), RTLD_NOW | RTLD_LOCAL)) {
      return handle;
    } else {
      problems += cat("\n  ", dlerror());
    }
  }
  return nullptr;
}

}  // namespace

Library::Library(const std::string& source, const cpu::Target& target) {
  const Compiler compiler;
  const Cache cache;
  const std::vector<fs::path> places = temporary_places(cache);
  const std::string flags = cat(cpu::kLanguageFlags, source.size() > kHugeSource ? " -O1 " : " ",
                                kLibraryFlags, " ", target.flags, " ", kLibraries);
  const std::string key = cat(compiler.identity(), "\n", flags, "\n", source);

  std::string problems;
  std::optional<std::string> binary = cache.find(key);
  void* handle = binary ? load(*binary, places, problems) : nullptr;
  const bool fresh = !handle;
  if (fresh) {
    problems.clear();
    binary = compile(compiler, flags, source, places);
    handle = load(*binary, places, problems);
  }
  if (!handle) {
    throw Error(
        "cannot load a compiled kernel; set TMPDIR to a folder that has room and allows programs, "
        "and check that CXX builds for this machine:" +
        problems);
  }
  handle_.reset(handle, dlclose);
  entry_ = reinterpret_cast<cpu::abi::Entry>(dlsym(handle, cpu::kEntryName));
  if (!entry_) {
    throw Error(cat("the C++ compiler '", compiler.command(),
                    "' built a library without the kernel; check CXX"));
  }
  if (fresh) cache.insert(key, *binary);
}

}  // namespace tilewright::runtime
