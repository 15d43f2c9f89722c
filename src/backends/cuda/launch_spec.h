#pragma once

// What the generator leaves for the host to work out at each launch. A stage takes one parameter,
// an array of 64-bit *words*, which holds pointers, sizes and offsets.

#include <memory>
#include <vector>

#include "backends/cuda/stage.h"
#include "ir/launch_values.h"

namespace tilewright::cuda {

struct LaunchSpec {
  /// A word that comes from the arguments. Other words are filled in as memory is laid out.
  struct Input {
    enum class Kind : uint8_t { Value, Data, Stride, List };

    int word;
    Kind kind;
    int parameter = 0;
    int index = 0;  ///< A slot of `values`, or the axis of a stride.
  };

  /// A buffer whose size or place depends on the arguments.
  struct Allocation {
    const ir::Node* buffer;
    MemorySpace space;
    std::vector<int> extents;  ///< Slots of `values` that hold upper bounds.
    bool exact;
    int offset_word;
    int stride_word;
    int capacity_word;
  };

  struct Launch {
    int tasks = -1;  ///< The slot of `values` that counts its blocks, or -1 if data decides.
    int threads = 0;
    int runs = 1;
    int64_t shared_bytes = 0;
    std::vector<Allocation> allocations;
  };

  std::shared_ptr<ir::Graph> graph;
  /// Its `position` is the longest axis of any argument, the guess for an extent that has no bound.
  ir::LaunchValues values;
  int words = 0;
  std::vector<Input> inputs;
  std::vector<Allocation> persistent;
  std::vector<Launch> launches;
  int saved_values = 0;  ///< Scalars that pass between stages, a word each.
  int saved_word = 0;    ///< The word that holds their offset in the workspace.
};

}  // namespace tilewright::cuda
