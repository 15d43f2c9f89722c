// All that is particular to NVIDIA's compiler and hardware. The rest of a generated file is plain
// C++, and runs anywhere that defines TILEWRIGHT_DEVICE and these names, with those of <math.h>.

#ifndef TILEWRIGHT_DEVICE

#pragma nv_diag_suppress 177, 550  // unused variables

#define INLINE __device__ __forceinline__
#define COLD __device__ __noinline__
// Without the 1, the assembler spills registers to fit more blocks on a multiprocessor.
#define STAGE(threads) extern "C" __global__ void __launch_bounds__(threads, 1)

namespace device {

INLINE int thread() { return threadIdx.x; }
INLINE long long block() { return blockIdx.x; }
INLINE long long blocks() { return gridDim.x; }

/// The launch says how large it is. It is aligned to 16 bytes.
INLINE char* shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

// Every thread of a block must reach the same one of these.
INLINE void barrier() { __syncthreads(); }
INLINE bool barrier_or(bool vote) { return __syncthreads_or(vote); }

/// The value of the lane whose number differs by the bits of `flip`. A whole warp must call it.
INLINE unsigned shuffle_xor(unsigned x, int flip) { return __shfl_xor_sync(~0U, x, flip); }

template <int kBytes>
struct Bits;
// clang-format off
template <> struct Bits<1> { using Type = unsigned char; };
template <> struct Bits<2> { using Type = unsigned short; };
template <> struct Bits<4> { using Type = unsigned; };
template <> struct Bits<8> { using Type = uint2; };
template <> struct Bits<16> { using Type = uint4; };
// clang-format on

/// One access of 1, 2, 4, 8 or 16 bytes, aligned to its size. `kConstant` promises that nothing
/// writes to that memory during the launch.
template <int kBytes, bool kConstant>
INLINE void load(void* registers, const void* memory) {
  using Type = typename Bits<kBytes>::Type;
  const auto from = static_cast<const Type*>(memory);
  const Type bits = kConstant ? __ldg(from) : *from;
  memcpy(registers, &bits, kBytes);
}

template <int kBytes>
INLINE void store(void* memory, const void* registers) {
  typename Bits<kBytes>::Type bits;
  memcpy(&bits, registers, kBytes);
  // Left to itself, the compiler splits some wide stores to share code with narrow ones.
  if constexpr (kBytes == 16) {
    asm volatile("st.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(memory), "r"(bits.x), "r"(bits.y),
                 "r"(bits.z), "r"(bits.w)
                 : "memory");
  } else {
    *static_cast<decltype(bits)*>(memory) = bits;
  }
}

/// Starts a copy of 4, 8 or 16 bytes from global to shared memory, both aligned to that size.
template <int kBytes>
INLINE void copy_async(void* shared, const void* global) {
  const auto to = static_cast<unsigned>(__cvta_generic_to_shared(shared));
  const auto from = __cvta_generic_to_global(global);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(kBytes)
                 : "memory");
  }
}

/// Closes a group of this thread's copies, which may be empty.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for this thread's groups, but for the `kPending` latest.
template <int kPending>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// c += a b on a warp's tensor cores, for 16 x 16 by 16 x 8, in the fragments of PTX's m16n8k16.
template <bool kBFloat>
INLINE void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
#define MMA(type)                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kBFloat) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
}

INLINE float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// These two round to nearest, with ties to even.

INLINE unsigned short float_to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

INLINE unsigned short float_to_bfloat(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

// The compiler never fuses these, whatever its flags.
INLINE float add(float a, float b) { return __fadd_rn(a, b); }
INLINE float sub(float a, float b) { return __fsub_rn(a, b); }
INLINE float mul(float a, float b) { return __fmul_rn(a, b); }
INLINE double add(double a, double b) { return __dadd_rn(a, b); }
INLINE double sub(double a, double b) { return __dsub_rn(a, b); }
INLINE double mul(double a, double b) { return __dmul_rn(a, b); }

/// For float, double, unsigned and unsigned long long.
template <class T>
INLINE void atomic_add(T* to, T x) {
  atomicAdd(to, x);
}

/// For unsigned and unsigned long long. Returns what was there.
template <class T>
INLINE T compare_and_swap(T* at, T expected, T desired) {
  return atomicCAS(at, expected, desired);
}

template <class Work>
INLINE void holding(unsigned* lock, Work work) {
  // Working inside the loop keeps the holder from waiting for the rest of its warp.
  for (bool done = false; !done;) {
    if (atomicCAS(lock, 0U, 1U) != 0) continue;
    __threadfence();
    work();
    __threadfence();
    atomicExch(lock, 0U);
    done = true;
  }
}

__device__ unsigned module_lock = 0;

/// Calls `work`, whose accesses must be volatile, while no other thread of any kernel holds `lock`.
/// That lies in host memory, so a module's threads first queue for one in device memory.
template <class Work>
INLINE void exclusively(unsigned* lock, Work work) {
  holding(&module_lock, [&] { holding(lock, work); });
}

/// The host sees this thread's earlier writes before its later ones.
INLINE void fence_for_host() { __threadfence_system(); }

}  // namespace device

#endif
