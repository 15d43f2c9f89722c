// All that is particular to NVIDIA's compiler and hardware. The rest of a generated file is plain
// C++, and runs anywhere that defines TILEWRIGHT_DEVICE and these names, with those of <math.h>.

#ifndef TILEWRIGHT_DEVICE

#pragma nv_diag_suppress 177, 550  // unused variables

#define INLINE __device__ __forceinline__
#define COLD __device__ __noinline__
// Left alone, the assembler saves registers to fit more blocks on a multiprocessor, even by
// spilling some. A second number, 1, stops that.
#define STAGE(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

namespace device {

INLINE int thread() { return threadIdx.x; }
INLINE long long block() { return blockIdx.x; }
INLINE long long blocks() { return gridDim.x; }

/// The launch says how large it is. It is aligned to 16 bytes.
INLINE char* shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

INLINE unsigned shared_address(const void* memory) { return __cvta_generic_to_shared(memory); }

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
    if (__isShared(memory)) {
      asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(memory)),
                   "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
                   : "memory");
    } else {
      asm volatile("st.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_global(memory)),
                   "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
                   : "memory");
    }
  } else {
    *static_cast<decltype(bits)*>(memory) = bits;
  }
}

/// Starts a copy of 4, 8 or 16 bytes from global to shared memory, both aligned to that size.
/// Unless it `reads`, it writes zeros.
template <int kBytes>
INLINE void copy_async(void* shared, const void* global, bool reads = true) {
  const auto from = __cvta_generic_to_global(global);
  const int bytes = reads ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(shared)),
                 "l"(from), "n"(kBytes), "r"(bytes)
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

/// Loads four 8 x 8 matrices of 16-bit elements from shared memory. Lane 8 i + r gives the address
/// of row r of matrix i. A whole warp must call it.
template <bool kTransposed>
INLINE void load_matrices(unsigned (&x)[4], const void* row) {
#define LDMATRIX(option)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                          \
               : "r"(shared_address(row))                                                \
               : "memory")
  if constexpr (kTransposed) {
    LDMATRIX(".trans");
  } else {
    LDMATRIX("");
  }
#undef LDMATRIX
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

// These three round to nearest, with ties to even.

template <bool kBFloat>
INLINE unsigned to_pair(float low, float high) {
  unsigned bits;
  if constexpr (kBFloat) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

// For a single bfloat16 the assembler would pick an instruction of the slow conversion unit.
INLINE unsigned short float_to_half(float x) { return to_pair<false>(x, 0); }
INLINE unsigned short float_to_bfloat(float x) { return to_pair<true>(x, 0); }

// The compiler never fuses these, whatever its flags.
INLINE float add(float a, float b) { return __fadd_rn(a, b); }
INLINE float sub(float a, float b) { return __fsub_rn(a, b); }
INLINE float mul(float a, float b) { return __fmul_rn(a, b); }
INLINE double add(double a, double b) { return __dadd_rn(a, b); }
INLINE double sub(double a, double b) { return __dsub_rn(a, b); }
INLINE double mul(double a, double b) { return __dmul_rn(a, b); }

// These two give NaN if either operand is one, and take -0.0 for less than 0.0.

INLINE float min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE float max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// 1 / x within one unit of the last place, where both are normal numbers.
INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE void atomic_max(int* to, int x) { atomicMax(to, x); }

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
