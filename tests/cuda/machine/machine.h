#pragma once

// What the parts of the machine share. One grid runs at a time, and one of its threads.

#include <vector>

#include "fiber.h"
#include "module.h"

namespace emulation {

inline constexpr int kWarp = 32;
inline constexpr char kGarbage = '\xfb';

enum class Wait { Nothing, Shuffle, LoadMatrices, Mma, Barrier, End };

struct Copy {
  void* to;
  const void* from;
  int bytes;
  int group;
};

struct Thread {
  Fiber fiber;
  Wait wait = Wait::Nothing;
  int line = 0;

  // What it brings to the operation that it waits in.
  unsigned value = 0;
  int flip = 0;
  float* c = nullptr;
  const unsigned* a = nullptr;
  const unsigned* b = nullptr;
  bool bfloat = false;
  unsigned* matrices = nullptr;
  const void* row = nullptr;
  bool transposed = false;

  std::vector<Copy> copies;
  int committed = 0;
};

extern const Launch* running;
extern Thread* current;

/// Ends the grid. Nothing on the stack is destroyed.
[[noreturn, gnu::format(printf, 2, 3)]] void fail(int line, const char* format, ...);

/// `ldmatrix` with .m8n8.x4.b16, for a warp's threads.
void load_matrices(Thread* warp);

/// c += a b, from and to the fragments of a warp's threads.
void multiply(Thread* warp);

/// Fails if memory that was promised to be constant has changed.
void check_constants();
void forget_constants();

}  // namespace emulation
