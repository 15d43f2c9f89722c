#include "offload/checksum.h"

#include <array>
#include <bit>
#include <cstring>

namespace tilewright::offload {
namespace {

/// A bijection in each argument. It multiplies twice, or a flipped sign bit would stay a single
/// bit, which a later flip could cancel.
uint64_t mix(uint64_t state, uint64_t word) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15U;
  return std::rotl((state ^ word) * kOdd, 31) * kOdd;
}

}  // namespace

uint64_t checksum(std::span<const std::byte> bytes) {
  using Lanes = std::array<uint64_t, 4>;  // independent, so that their multiplications overlap
  Lanes state = {1, 2, 3, 4};
  const auto absorb = [&](const std::byte* from, size_t count) {
    Lanes words = {};
    std::memcpy(words.data(), from, count);
    state = {mix(state[0], words[0]), mix(state[1], words[1]), mix(state[2], words[2]),
             mix(state[3], words[3])};
  };
  size_t done = 0;
  for (; done + sizeof(Lanes) <= bytes.size(); done += sizeof(Lanes)) {
    absorb(&bytes[done], sizeof(Lanes));
  }
  if (done < bytes.size()) absorb(&bytes[done], bytes.size() - done);

  uint64_t digest = bytes.size();
  for (const uint64_t lane : state) digest = mix(digest, lane);
  return digest;
}

}  // namespace tilewright::offload
