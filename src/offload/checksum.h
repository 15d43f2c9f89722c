#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tilewright::offload {

/// A quick, non-cryptographic digest. A change within one 8-byte word always alters it.
uint64_t checksum(std::span<const std::byte> bytes);

}  // namespace tilewright::offload
