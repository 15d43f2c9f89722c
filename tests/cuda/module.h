#pragma once

// An emulated module is a shared library for the host. This is what it, the machine that runs it
// and the driver's double know of each other. Kernels include it, so it includes nothing.

#pragma GCC visibility push(default)

namespace emulation {

struct Range {
  const char* begin;
  const char* end;
};

struct Launch {
  unsigned blocks;
  unsigned threads;
  unsigned shared_bytes;
  void** parameters;
  unsigned long seed;
  /// All that a kernel may address in global memory, in order and without overlaps.
  const Range* memory;
  unsigned long ranges;
};

/// A module exports one for each kernel, under the kernel's name after "emulated_".
struct Kernel {
  const char* (*run)(const Kernel& kernel, const Launch& launch);
  void (*thread)(void** parameters);
  unsigned most_threads;
  unsigned parameter_bytes;
};

/// What the double of NVRTC gives in place of a cubin. The source and the library follow it.
struct Image {
  static constexpr unsigned long kMagic = 0x646574616c756d65;  // "emulated"

  unsigned long magic;
  unsigned long source_bytes;
  unsigned long library_bytes;
};

/// Runs a whole grid. Returns null, or what went wrong.
const char* run(const Kernel& kernel, const Launch& launch);

// The rest is for the running thread. `line` tells one call in the source from another.

struct Position {
  int thread;
  long long block;
  long long blocks;
  char* shared_memory;
};
extern Position position;

enum class Access { Load, ConstantLoad, SharedLoad, Store, Atomic };
void check_access(const void* memory, int bytes, Access access, int line);

bool barrier_or(bool vote, int line);
unsigned shuffle_xor(unsigned x, int flip, int line);
void load_matrices(unsigned* x, const void* row, bool transposed, int line);
void mma(float* c, const unsigned* a, const unsigned* b, bool bfloat, int line);

void copy_async(void* shared, const void* global, int bytes, bool reads, int line);
void commit_copies();
void wait_for_copies(int pending);

float half_to_float(unsigned short bits);
unsigned short float_to_half(float x);
unsigned short float_to_bfloat(float x);
float min(float a, float b);
float max(float a, float b);
float reciprocal(float x);

}  // namespace emulation

#pragma GCC visibility pop
