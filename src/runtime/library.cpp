#include "runtime/library.h"

#include <dlfcn.h>

#include "runtime/cache.h"
#include "runtime/compiler.h"
#include "support/text.h"

namespace tilewright::runtime {
namespace {

#ifdef __linux__
// Searching the C++ library would take longer than the rest of the link.
constexpr std::string_view kLibraries = "-nostdlib -lm -lc -lgcc";
#else
constexpr std::string_view kLibraries = "";
#endif

// Parts of -O2 take more than linear time, which dominates in a source of this many bytes.
constexpr size_t kHugeSource = 1 << 20;

constexpr uintmax_t kRoomToCompile = 4 << 20;

/// The bytes of a shared library, or nothing if `folder` has no room to compile in.
std::optional<std::string> compile_in(const fs::path& folder, const Compiler& compiler,
                                      const std::string& flags, const std::string& source) {
  std::error_code unknown;
  if (fs::space(folder, unknown).available < kRoomToCompile) return std::nullopt;
  // GCC copies the file's path into its assembly, where a quote in it would be a syntax error.
  const fs::path file = folder / "kernel.cpp";
  if (!write_private_file(file, "#line 1 \"kernel.cpp\"\n" + source)) return std::nullopt;
  return compiler.compile(file, flags);
}

}  // namespace

Library::Library(const std::string& source, const cpu::Target& target) {
  const Compiler compiler;
  const Cache cache;
  const std::string flags = cat(cpu::kLanguageFlags, source.size() > kHugeSource ? " -O1" : "",
                                " -fPIC -shared -pipe ", target.flags, " ", kLibraries);
  const std::string key = cat(compiler.identity(), "\n", flags, "\n", source);
  std::optional<std::string> binary = cache.find(key);
  const bool fresh = !binary;

  // Any one of these folders may be full, read-only or mounted noexec.
  std::string problems;
  const fs::path places[] = {environment("TMPDIR"), "/tmp", "/dev/shm", cache.folder()};
  for (const fs::path& place : places) {
    if (place.empty()) continue;
    const TemporaryFolder folder(place);
    if (!binary && !folder.path().empty())
      binary = compile_in(folder.path(), compiler, flags, source);
    // A private copy is loaded, since another process may evict or truncate the cache's file.
    const fs::path copy = folder.path() / "kernel.so";
    if (!binary || folder.path().empty() || !write_private_file(copy, *binary)) {
      problems += cat(place.string(), " is full or not writable; ");
    } else if (void* handle = dlopen(copy.c_str(), RTLD_NOW | RTLD_LOCAL)) {
      handle_.reset(handle, dlclose);
      entry_ = reinterpret_cast<cpu::abi::Entry>(dlsym(handle, cpu::kEntryName));
      if (!entry_) {
        throw Error(cat("the C++ compiler '", compiler.command(),
                        "' built a library without the kernel; check CXX"));
      }
      if (fresh) cache.insert(key, *binary);
      return;
    } else {
      problems += cat(dlerror(), "; ");
    }
  }
  throw Error(cat("cannot ", binary ? "load" : "compile", " a kernel: ", problems,
                  "set TMPDIR to a folder that has room and allows programs",
                  binary ? ", and check that CXX builds for this machine" : ""));
}

}  // namespace tilewright::runtime
