#pragma once

// An emulated module is a shared library for the host. This is what it and the driver's double
// know of each other. Kernels include it, so it includes nothing.

namespace emulation {

struct Dimensions {
  unsigned x, y, z;
};

struct Launch {
  Dimensions grid;
  Dimensions block;
  unsigned shared_bytes;
  void** parameters;
  unsigned long seed;
};

/// A module exports one for each kernel, under the kernel's name after "emulated_".
struct Kernel {
  /// Runs the whole grid. Returns null, or what went wrong.
  const char* (*run)(const Kernel& kernel, const Launch& launch);
  void (*thread)(void** parameters);
  unsigned most_threads;
  const unsigned* parameter_sizes;  ///< Ends with 0.
};

/// What the double of NVRTC gives in place of a cubin. The source and the library follow it.
struct Image {
  static constexpr unsigned long kMagic = 0x646574616c756d65;  // "emulated"

  unsigned long magic;
  unsigned long source_bytes;
  unsigned long library_bytes;
};

}  // namespace emulation
