#pragma once

// A stand-in for a framework's tensors, for the tests of offloading.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "offload/disk_store.h"
#include "offload/engine.h"

namespace tilewright::offload {

/// A program's reference to a block of memory.
struct Block {
  std::shared_ptr<std::byte> memory;
  size_t size = 0;

  std::span<std::byte> bytes() const { return {memory.get(), size}; }
};

class BlockStorage : public Storage {
 public:
  explicit BlockStorage(Block block) : block(std::move(block)) {}

  std::span<std::byte> bytes() const override { return block.bytes(); }
  uintptr_t identity() const override { return reinterpret_cast<uintptr_t>(block.memory.get()); }

  /// Dropping the copy orders this thread after those that have dropped theirs, as Python's lock
  /// does for PyTorch.
  bool shared() const override { return std::shared_ptr(block.memory).use_count() > 2; }

  const Block block;
};

inline std::shared_ptr<Storage> storage_of(Block block) {
  return std::make_shared<BlockStorage>(std::move(block));
}

inline Block block_of(const std::shared_ptr<Storage>& storage) {
  return static_cast<const BlockStorage&>(*storage).block;
}

/// Starts `skew` bytes into a page, and holds noise that depends on `seed`.
inline Block noisy_block(size_t size, unsigned seed, size_t skew = 0) {
  const std::shared_ptr<void> pages(std::aligned_alloc(kBlock, round_up(skew + size + 1, kBlock)),
                                    std::free);
  const Block block{{pages, static_cast<std::byte*>(pages.get()) + skew}, size};
  std::byte* const bytes = block.memory.get();
  for (size_t i = 0; i < size; ++i)
    bytes[i] = std::byte((seed = seed * 1664525 + 1013904223) >> 24);
  return block;
}

inline bool holds_noise(const Block& block, size_t size, unsigned seed) {
  const Block expected = noisy_block(size, seed);
  return block.size == size && std::memcmp(block.memory.get(), expected.memory.get(), size) == 0;
}

inline std::unique_ptr<Store> disk_store(DiskStore::Options options) {
  return std::make_unique<DiskStore>(std::move(options), [](auto memory, size_t size) {
    return storage_of({std::move(memory), size});
  });
}

}  // namespace tilewright::offload
