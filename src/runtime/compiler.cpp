#include "runtime/compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <iterator>
#include <sstream>
#include <thread>

#include "runtime/cache.h"
#include "support/interrupt.h"
#include "support/text.h"
#include "tilewright/error.h"

extern char** environ;

namespace tilewright::runtime {
namespace {

constexpr const char* kAdvice =
    "Tilewright compiles kernels with GCC 11 or Clang 14, or later. Install one "
    "(apt install g++, or xcode-select --install), or set CXX to its path";

/// Empty if there is no such program. The working folder is never searched.
fs::path find_program(const std::string& name) {
  const auto is_program = [](const fs::path& path) {
    std::error_code ignored;
    return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
  };
  if (name.find('/') != std::string::npos) return is_program(name) ? name : "";
  std::istringstream folders(environment("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (!folder.empty() && is_program(fs::path(folder) / name)) return fs::path(folder) / name;
  }
  return {};
}

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  for (std::string& text : texts) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

/// The exit status of a child that leads a process group. An interrupt kills the whole group.
int wait_for(pid_t child) {
  int status = 0;
  try {
    while (waitpid(child, &status, WNOHANG) == 0) {
      poll_interrupt();
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  } catch (...) {
    kill(-child, SIGKILL);
    waitpid(child, nullptr, 0);
    throw;
  }
  return status;
}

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

Compiler::Compiler() {
  const std::string chosen = environment("CXX");
  // CXX may be a path with spaces in it, or a command with arguments, such as "ccache g++".
  command_ = find_program(chosen).empty() ? words_of(chosen) : std::vector{chosen};
  if (!command_.empty()) {
    command_[0] = find_program(command_[0]);
    if (command_[0].empty())
      throw Error(cat("CXX is '", chosen, "', which is not a program. ", kAdvice));
    return;
  }
  for (const char* name : {"c++", "g++", "clang++"}) {
    command_ = {find_program(name)};
    if (!command_[0].empty()) return;
  }
  throw Error(cat("there is no C++ compiler on the PATH. ", kAdvice));
}

std::string Compiler::command() const { return join(command_, " "); }

std::string Compiler::identity() const {
  return join(command_, "\n",
              [](const std::string& word) { return word + " " + identity_of(find_program(word)); });
}

std::string Compiler::compile(const fs::path& source, const std::string& flags) const {
  const auto failure = [&](const auto&... details) {
    return Error(cat("the C++ compiler '", command(),
                     "' failed to build a kernel (CXX chooses it):\n", details..., ". ", kAdvice));
  };
  const fs::path folder = source.parent_path();
  const fs::path output = folder / "output";
  std::vector<std::string> words = command_;
  words.insert(words.end(), {source, "-o", output});
  for (const std::string& flag : words_of(flags)) words.push_back(flag);
  std::vector<std::string> settings = {"TMPDIR=" + folder.string(), "LC_ALL=C"};
  for (char** entry = environ; *entry; ++entry) {
    const std::string_view setting = *entry;
    if (!setting.starts_with("TMPDIR=") && !setting.starts_with("LC_ALL="))
      settings.emplace_back(setting);
  }

  // Output goes to a file: a pipe would be held open by any process that another thread forks.
  const fs::path log = folder / "compiler.log";
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_TRUNC,
                                   0600);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  // In a group of its own, the compiler can be killed with all the programs that it starts.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t child = 0;
  const int error = posix_spawn(&child, words[0].c_str(), &files, &attributes,
                                pointers_to(words).data(), pointers_to(settings).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw failure("it could not be started: ", std::strerror(error));

  const int status = wait_for(child);
  if (std::ifstream stream(output, std::ios::binary); status == 0 && stream)
    return {std::istreambuf_iterator<char>(stream), {}};
  constexpr size_t kMostShown = 3000;
  std::ifstream stream(log);
  throw failure(std::string(std::istreambuf_iterator<char>(stream), {}).substr(0, kMostShown),
                WIFSIGNALED(status) ? cat("\nit was killed by signal ", WTERMSIG(status))
                                    : cat("\nit exited with ", WEXITSTATUS(status)));
}

std::shared_ptr<void> load_entry(const std::string& source, const cpu::Target& target) {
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
      const std::shared_ptr<void> library(handle, dlclose);
      void* entry = dlsym(handle, cpu::kEntryName);
      if (!entry) {
        throw Error(cat("the C++ compiler '", compiler.command(),
                        "' built a library without the kernel; check CXX"));
      }
      if (fresh) cache.insert(key, *binary);
      return {library, entry};
    } else {
      problems += cat(dlerror(), "; ");
    }
  }
  throw Error(cat("cannot ", binary ? "load" : "compile", " a kernel: ", problems,
                  "set TMPDIR to a folder that has room and allows programs",
                  binary ? ", and check that CXX builds for this machine" : ""));
}

}  // namespace tilewright::runtime
