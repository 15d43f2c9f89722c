#pragma once

// Blocks cannot wait for each other, so a kernel becomes several launches: one for each parallel
// loop, and one of a single block for the statements between two of them.

#include <unordered_map>
#include <vector>

#include "backends/cuda/spread.h"

namespace tilewright::cuda {

/// Where a buffer lives.
enum class Home : uint8_t {
  Private,    ///< Each thread has all of it, and computes the same values.
  Registers,  ///< Each thread has the points that the spread gives it, and uses no others.
  Shared,     ///< At a place in shared memory that the code knows.
  Staged,     ///< Scratch or a queue: at a place in shared memory that the launch chooses.
  Spillable,  ///< In shared memory if the launch finds room, and otherwise in the workspace.
  Workspace,  ///< It outlives its stage.
};

struct Stage {
  ir::Node* loop = nullptr;  ///< The parallel loop, if it is one.
  ir::Block body;
  ir::Node* thread;
  Spreads spreads;

  struct Place {
    Home home;
    int64_t number = 0;  ///< A thread's elements, or the offset in shared memory.
  };
  std::unordered_map<const ir::Node*, Place> places = {};
  int64_t shared_bytes = 0;  ///< Of the places that the code knows.

  /// Tensors, too, are in memory that outlives the stage.
  Home home_of(const ir::Node* memory) const;
};

/// Needs a lowered kernel.
std::vector<Stage> split_into_stages(ir::Graph& graph);

}  // namespace tilewright::cuda
