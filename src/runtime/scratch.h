#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/codegen.h"

namespace tilewright::runtime {

/// For a range of addresses that is about to be filled, which page faults would slow down most.
void ask_for_huge_pages(intptr_t begin, intptr_t end);

/// A thread's memory for a kernel's buffers, one slot each. The memory stays with the thread
/// between launches, so a launch allocates only when it needs more than the last one did.
class ScratchMemory {
 public:
  explicit ScratchMemory(int slots);
  ~ScratchMemory();
  ScratchMemory(const ScratchMemory&) = delete;
  ScratchMemory& operator=(const ScratchMemory&) = delete;

  cpu::abi::Scratch* slots() { return buffers_.slots.data(); }

  /// Makes a slot larger than `bytes`, and discards its contents. False if memory has run out.
  bool grow(int slot, int64_t bytes);

 private:
  struct Buffers {
    std::vector<cpu::abi::Scratch> slots;
    std::vector<std::unique_ptr<char[]>> owners;
  };
  static Buffers& idle_buffers();

  Buffers buffers_;
};

}  // namespace tilewright::runtime
