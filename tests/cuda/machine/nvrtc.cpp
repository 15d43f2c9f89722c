// The double of NVRTC. It hands each source to tests/python/emulation, which builds it for the
// host.

#include <cstring>
#include <string>
#include <vector>

#include "double.h"
#include "runtime/cuda/driver.h"

struct _nvrtcProgram {
  std::string source;
  std::string image = {};
  std::string log = {};
};

namespace emulation {
namespace {

using namespace tilewright::cuda;

constexpr int kArchitectures[] = {75, 80, 86, 89, 90};

/// Calls `double_answer` before it returns.
using Build = void (*)(Program program, const char* source, const char* options);
Build build = nullptr;

template <class T>
Status give(T* out, T value) {
  *out = value;
  return kSuccess;
}

Status give(char* out, const std::string& bytes, size_t size) {
  std::memcpy(out, bytes.c_str(), size);
  return kSuccess;
}

}  // namespace

DOUBLE_API void double_build_with(Build function) { build = function; }

DOUBLE_API void double_answer(Program program, const char* image, size_t bytes, const char* log) {
  program->image.assign(image, bytes);
  program->log = log;
}

// No real NVRTC has this version, so neither is taken for the other, by its name or in the cache.
DOUBLE_API Status nvrtcVersion(int* major, int* minor) { return give(major, 99) | give(minor, 0); }

DOUBLE_API const char* nvrtcGetErrorString(Status) { return "NVRTC_ERROR_OF_THE_DOUBLE"; }

DOUBLE_API Status nvrtcGetNumSupportedArchs(int* count) {
  return give<int>(count, std::size(kArchitectures));
}

DOUBLE_API Status nvrtcGetSupportedArchs(int* architectures) {
  std::memcpy(architectures, kArchitectures, sizeof(kArchitectures));
  return kSuccess;
}

DOUBLE_API Status nvrtcCreateProgram(Program* program, const char* source, const char*, int,
                                     const char* const*, const char* const*) {
  return give(program, new _nvrtcProgram{source});
}

DOUBLE_API Status nvrtcDestroyProgram(Program* program) {
  delete *program;
  return give<Program>(program, nullptr);
}

DOUBLE_API Status nvrtcCompileProgram(Program program, int count, const char* const* options) {
  std::string words;
  for (int i = 0; i < count; ++i) words += options[i] + std::string(" ");
  build(program, program->source.c_str(), words.c_str());
  return program->image.empty() ? kCompilationFailed : kSuccess;
}

DOUBLE_API Status nvrtcGetProgramLogSize(Program p, size_t* n) {
  return give(n, p->log.size() + 1);
}
DOUBLE_API Status nvrtcGetProgramLog(Program p, char* out) {
  return give(out, p->log, p->log.size() + 1);
}

DOUBLE_API Status nvrtcGetCUBINSize(Program p, size_t* n) { return give(n, p->image.size()); }
DOUBLE_API Status nvrtcGetCUBIN(Program p, char* out) {
  return give(out, p->image, p->image.size());
}

DOUBLE_API Status nvrtcGetPTXSize(Program p, size_t* n) { return nvrtcGetCUBINSize(p, n); }
DOUBLE_API Status nvrtcGetPTX(Program p, char* out) { return nvrtcGetCUBIN(p, out); }

}  // namespace emulation
