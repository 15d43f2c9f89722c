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
  std::string_view macro;  ///< The compiler defines this only when it has the flags.
  bool (*is_available)();
};

/// What generated code needs of the compiler on every target. The language's integers wrap, its
/// tensors may alias, its products are rounded before they are added, and the code is vectorised
/// already. -fno-trapping-math is no option: with it GCC 12 turns float(int(-0.5)) into -0.0.
inline constexpr std::string_view kLanguageFlags =
    "-std=c++20 -O2 -w -fwrapv -fno-strict-aliasing -ffp-contract=off -fno-math-errno "
    "-fno-exceptions -fno-rtti -fno-tree-vectorize";

/// From the widest to the baseline.
std::span<const Target> targets();

/// The target that TILEWRIGHT_CPU names, or else the host's best.
const Target& chosen_target();

/// It need not be one that this processor runs.
const Target& target_named(std::string_view name);

}  // namespace tilewright::cpu
