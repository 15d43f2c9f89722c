#pragma once

// What the generator leaves for the host to work out at each launch.

#include <memory>
#include <vector>

#include "backends/cuda/stage.h"
#include "ir/launch_values.h"

namespace tilewright::cuda {

struct Recipe {
  /// A word that comes from the arguments. The others are filled in as memory is laid out.
  struct Input {
    enum class Kind : uint8_t { Value, Data, Stride, List };

    int word;
    Kind kind;
    int parameter = 0;
    int index = 0;  ///< Into `values`, or an axis.
  };

  /// A buffer whose size or place depends on the arguments.
  struct Allocation {
    const ir::Node* buffer;
    Home home;
    std::vector<int> extents;  ///< Bounds on them, in `values`.
    bool exact;
    int offset_word;
    int stride_word;
    int capacity_word;
  };

  struct Launch {
    int tasks = -1;  ///< In `values`, unless it depends on data.
    int64_t shared_bytes = 0;
    std::vector<Allocation> allocations;
  };

  std::shared_ptr<ir::Graph> graph;
  /// Its `position` is the longest axis of any argument, the guess for an extent that has no bound.
  ir::LaunchValues values;
  int words = 0;
  std::vector<Input> inputs;
  std::vector<Allocation> lasting;
  std::vector<Launch> launches;
  int saved_values = 0;  ///< Scalars that pass between stages, a word each.
  int saved_word = 0;    ///< Says where.
};

}  // namespace tilewright::cuda
