#pragma once

#include <span>
#include <string_view>

namespace tilewright::cpu {

/// An instruction set that kernels can be compiled for.
struct Target {
  std::string_view name;
  int vector_bytes;
  int registers;
  std::string_view flags;  ///< For the compiler, separated by spaces.
  bool (*is_available)();
};

/// From the widest to the baseline.
std::span<const Target> targets();

/// The one that TILEWRIGHT_CPU names, or else the host's best.
const Target& chosen_target();

}  // namespace tilewright::cpu
