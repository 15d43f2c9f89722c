#pragma once

#include <vector>

#include "backends/cpu/codegen.h"

namespace tilewright::runtime {

/// A thread's memory for a kernel's buffers, one slot each. It is borrowed from the thread and
/// given back, so that a launch allocates only when it needs more than the last one did.
class Scratch {
 public:
  explicit Scratch(int slots);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  cpu::abi::Scratch* slots() { return pool_.slots.data(); }

  /// Makes a slot larger than `bytes`, losing what it held. False if there is not that much memory.
  bool grow(int slot, int64_t bytes);

 private:
  struct Pool {
    std::vector<cpu::abi::Scratch> slots;
    std::vector<std::unique_ptr<char[]>> owners;
  };
  static Pool& idle_pool();

  Pool pool_;
};

}  // namespace tilewright::runtime
