#pragma once

// Stands in for src/backends/cuda/prelude/device.h, so that the host's compiler can build a
// generated file. It includes no standard header, which would take longer than the kernel.

#include "module.h"

#define TILEWRIGHT_DEVICE
#define INLINE inline
#define COLD
#define STAGE(...) static void

#define MATH(name, ...)                         \
  extern "C" float name##f(__VA_ARGS__(float)); \
  extern "C" double name(__VA_ARGS__(double));
#define ONE(type) type
#define TWO(type) type, type
#define THREE(type) type, type, type
// clang-format off
MATH(exp, ONE) MATH(exp2, ONE) MATH(expm1, ONE) MATH(log, ONE) MATH(log2, ONE) MATH(log1p, ONE)
MATH(sin, ONE) MATH(cos, ONE) MATH(tanh, ONE) MATH(erf, ONE) MATH(erfc, ONE) MATH(sqrt, ONE)
MATH(fabs, ONE) MATH(floor, ONE) MATH(ceil, ONE) MATH(trunc, ONE) MATH(rint, ONE)
MATH(pow, TWO) MATH(fmod, TWO) MATH(copysign, TWO) MATH(fmax, TWO) MATH(fmin, TWO)
MATH(fma, THREE)
// clang-format on
#undef MATH
#undef ONE
#undef TWO
#undef THREE

                extern "C" void* memcpy(void* to, const void* from, __SIZE_TYPE__ bytes);

#define LINE int line = __builtin_LINE()

namespace device {

INLINE int thread() { return emulation::position.thread; }
INLINE long long block() { return emulation::position.block; }
INLINE long long blocks() { return emulation::position.blocks; }
INLINE char* shared_memory() { return emulation::position.shared_memory; }

INLINE void barrier(LINE) { emulation::barrier_or(false, line); }
INLINE bool barrier_or(bool vote, LINE) { return emulation::barrier_or(vote, line); }

INLINE unsigned shuffle_xor(unsigned x, int flip, LINE) {
  return emulation::shuffle_xor(x, flip, line);
}

template <int kBytes, bool kConstant>
INLINE void load(void* registers, const void* memory, LINE) {
  using emulation::Access;
  emulation::check_access(memory, kBytes, kConstant ? Access::ConstantLoad : Access::Load, line);
  __builtin_memcpy(registers, memory, kBytes);
}

template <int kBytes>
INLINE void store(void* memory, const void* registers, LINE) {
  emulation::check_access(memory, kBytes, emulation::Access::Store, line);
  __builtin_memcpy(memory, registers, kBytes);
}

template <int kBytes>
INLINE void copy_async(void* shared, const void* global, bool reads = true, LINE) {
  emulation::copy_async(shared, global, kBytes, reads, line);
}

using emulation::commit_copies;

template <int kPending>
INLINE void wait_for_copies() {
  emulation::wait_for_copies(kPending);
}

template <bool kTransposed>
INLINE void load_matrices(unsigned (&x)[4], const void* row, LINE) {
  emulation::load_matrices(x, row, kTransposed, line);
}

template <bool kBFloat>
INLINE void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2], LINE) {
  emulation::mma(c, a, b, kBFloat, line);
}

using emulation::float_to_bfloat;
using emulation::float_to_half;
using emulation::half_to_float;
using emulation::max;
using emulation::min;
using emulation::reciprocal;

template <bool kBFloat>
INLINE unsigned to_pair(float low, float high) {
  const auto convert = kBFloat ? float_to_bfloat : float_to_half;
  return convert(low) | unsigned{convert(high)} << 16;
}

INLINE float add(float a, float b) { return a + b; }
INLINE float sub(float a, float b) { return a - b; }
INLINE float mul(float a, float b) { return a * b; }
INLINE double add(double a, double b) { return a + b; }
INLINE double sub(double a, double b) { return a - b; }
INLINE double mul(double a, double b) { return a * b; }

// One thread runs at a time.

template <class T>
INLINE void atomic_add(T* to, T x, LINE) {
  emulation::check_access(to, sizeof x, emulation::Access::Atomic, line);
  *to += x;
}

INLINE void atomic_max(int* to, int x, LINE) {
  emulation::check_access(to, sizeof x, emulation::Access::Atomic, line);
  if (x > *to) *to = x;
}

template <class T>
INLINE T compare_and_swap(T* at, T expected, T desired, LINE) {
  static_assert(sizeof(T) >= 4, "a narrower atomic would touch the whole word around it");
  emulation::check_access(at, sizeof(T), emulation::Access::Atomic, line);
  const T found = *at;
  if (found == expected) *at = desired;
  return found;
}

template <class Work>
INLINE void exclusively(unsigned* lock, Work work, LINE) {
  emulation::check_access(lock, sizeof *lock, emulation::Access::Atomic, line);
  work();
}

INLINE void fence_for_host() {}

}  // namespace device

#undef LINE

namespace emulation {

template <auto kFunction>
struct Entry;

template <class Parameter, void (*kFunction)(Parameter)>
struct Entry<kFunction> {
  static void thread(void** parameters) { kFunction(*static_cast<Parameter*>(parameters[0])); }
  static constexpr unsigned kParameterBytes = sizeof(Parameter);
};

}  // namespace emulation

namespace tw {}

/// The double of NVRTC adds one of these for each STAGE.
#define EMULATE(name, threads)                                                               \
  using namespace tw;                                                                        \
  extern "C" __attribute__((visibility("default")))                                          \
  const emulation::Kernel emulated_##name = {emulation::run, emulation::Entry<name>::thread, \
                                             threads, emulation::Entry<name>::kParameterBytes};
