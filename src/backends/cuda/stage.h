#pragma once

// Blocks cannot wait for each other, so a kernel becomes several launches, called *stages*: one for
// each parallel loop, and one of a single block for the statements between two of them.

#include <set>
#include <unordered_map>
#include <vector>

#include "backends/cuda/tiled_product.h"
#include "passes/passes.h"

namespace tilewright::cuda {

/// Where a buffer lives.
enum class MemorySpace : uint8_t {
  Private,    ///< Each thread has a whole copy, and computes the same values.
  Registers,  ///< Each thread has the points that its ThreadLayout gives it, and uses no others.
  Shared,     ///< In shared memory, at an offset that is fixed when compiling.
  Staged,     ///< Scratch or a queue: in shared memory, at an offset that the launch chooses.
  Spillable,  ///< In shared memory if the launch finds room, and otherwise in the workspace.
  Workspace,  ///< In global memory, since a later stage uses it.
};

constexpr bool is_per_thread(MemorySpace space) {
  return space == MemorySpace::Private || space == MemorySpace::Registers;
}

constexpr bool is_placed_at_launch(MemorySpace space) {
  return !is_per_thread(space) && space != MemorySpace::Shared;
}

struct Stage {
  ir::Node* loop = nullptr;  ///< The parallel loop, or null for the statements between two.
  ir::Block body;
  int threads = 0;             ///< In a block.
  ir::Node* thread = nullptr;  ///< An Index over them.
  bool whole_rows = false;     ///< For its tiled products.

  std::set<ThreadLayout> layouts = {};  ///< Equal layouts are one object.
  std::unordered_map<const ir::Node*, const ThreadLayout*> nest_layouts = {};

  /// The nest must have at least one axis.
  const ThreadLayout& layout_of(const ir::Node* nest) const { return *nest_layouts.at(nest); }

  TiledProduct tiled(const ir::Node* product) const {
    return {product, threads / kWarp, whole_rows};
  }

  struct Place {
    MemorySpace space;
    int64_t elements = 0;  ///< For each thread, if it is per thread.
    int64_t offset = 0;    ///< In bytes, if it is Shared.
  };
  std::unordered_map<const ir::Node*, Place> places = {};
  int64_t shared_bytes = 0;  ///< Taken by the buffers whose offsets are fixed.

  /// A tensor counts as Workspace, since it is in global memory too.
  MemorySpace space_of(const ir::Node* memory) const;
};

/// `graph` must be lowered.
std::vector<Stage> split_into_stages(ir::Graph& graph, const passes::Layout& layout);

}  // namespace tilewright::cuda
