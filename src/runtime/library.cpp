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
constexpr std::string_view kFlags =
    "-std=c++20 -O2 -fPIC -shared -pipe -w -fwrapv -fno-strict-aliasing -ffp-contract=off "
    "-fno-math-errno -fno-trapping-math -fno-exceptions -fno-rtti -fno-tree-vectorize";

#ifdef __linux__
// Searching the C++ library would take longer than the rest of the link.
constexpr std::string_view kLibraries = "-nostdlib -lm -lc -lgcc";
#else
constexpr std::string_view kLibraries = "";
#endif

constexpr uintmax_t kRoomToCompile = 4 << 20;

bool has_room(const fs::path& folder) {
  std::error_code unknown;
  return fs::space(folder, unknown).available >= kRoomToCompile;
}

}  // namespace

// The library is always loaded from a private copy, which nobody can evict or truncate under it.
// A folder may be full, read-only or closed to programs, so several are tried.
Library::Library(const std::string& source, const cpu::Target& target) {
  const Compiler compiler;
  const Cache cache;
  const std::string key = join(
      std::vector<std::string>{compiler.identity(), cat(kFlags, " ", target.flags), source}, "\n");
  std::optional<std::string> binary = cache.find(key);
  std::string problems;
  for (const fs::path& parent :
       {fs::path(environment("TMPDIR")), fs::path("/tmp"), fs::path("/dev/shm"), cache.folder()}) {
    if (parent.empty()) continue;
    const TemporaryFolder folder(parent);
    const fs::path input = folder.path() / "kernel.cpp";
    const fs::path output = folder.path() / "kernel.so";
    if (folder.path().empty() || !has_room(parent) ||
        !(binary ? write_private_file(output, *binary) : write_private_file(input, source))) {
      problems += cat("\n  ", parent.string(), " is full or not writable");
      continue;
    }
    const bool fresh = !binary;
    if (fresh) {
      std::vector<std::string> arguments = words_of(cat(kFlags, " ", target.flags));
      arguments.insert(arguments.end(), {input, "-o", output});
      for (const std::string& library : words_of(kLibraries)) arguments.push_back(library);
      const Compiler::Result result = compiler.run(arguments, folder.path());
      std::ifstream stream(output, std::ios::binary);
      if (!result.succeeded || !stream) {
        throw Error(cat("the C++ compiler '", compiler.command(),
                        "' failed to build a kernel (CXX chooses it):\n", result.output));
      }
      binary.emplace(std::istreambuf_iterator<char>(stream), std::istreambuf_iterator<char>());
    }
    void* handle = dlopen(output.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!handle) {
      problems += cat("\n  ", dlerror());
      binary.reset();
      continue;
    }
    handle_.reset(handle, dlclose);
    entry_ = reinterpret_cast<cpu::abi::Entry>(dlsym(handle, cpu::kEntryName));
    if (!entry_)
      throw Error(cat("the C++ compiler '", compiler.command(),
                      "' built a library without the kernel; check CXX"));
    if (fresh) cache.insert(key, *binary);
    return;
  }
  throw Error(
      "cannot load a compiled kernel; set TMPDIR to a folder that has room and allows programs, "
      "and check that CXX builds for this machine:" +
      problems);
}

}  // namespace tilewright::runtime
