#include "backends/cpu/target.h"

#include <algorithm>
#include <cstdlib>

#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright::cpu {
namespace {

#ifdef __x86_64__
// Every processor with AVX2 also has F16C, which older compilers cannot ask about.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}
#else
bool has_avx2() { return false; }
bool has_avx512() { return false; }
#endif

constexpr Target kTargets[] = {
    {"avx512", 64, 32,
     "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprefer-vector-width=512",
     "__AVX512BW__", has_avx512},
    {"avx2", 32, 16, "-mavx2 -mfma -mf16c", "__AVX2__", has_avx2},
    {"baseline", 16, 16, "", "", [] { return true; }},
};

}  // namespace

std::span<const Target> targets() { return kTargets; }

const Target& target_named(std::string_view name) {
  for (const Target& target : kTargets) {
    if (target.name == name) return target;
  }
  throw ArgumentError(cat("target is '", name, "', but must be one of ",
                          join(kTargets, ", ", [](const Target& target) { return target.name; })));
}

const Target& chosen_target() {
  const char* setting = std::getenv("TILEWRIGHT_CPU");
  const std::string_view wanted = setting ? setting : "";
  std::string available;
  for (const Target& target : kTargets) {
    if (!target.is_available()) continue;
    if (wanted.empty() || wanted == target.name) return target;
    available += cat(available.empty() ? "" : ", ", target.name);
  }
  throw Error(cat("TILEWRIGHT_CPU is '", wanted, "', but this processor runs only: ", available));
}

}  // namespace tilewright::cpu
