#pragma once

// A buffer can live in registers if every statement that uses it gives each element to the same
// threads. So layouts spread from statement to statement through the buffers, starting with those
// that tiled products dictate.

#include "backends/cuda/accesses.h"
#include "backends/cuda/stage.h"
#include "passes/passes.h"

namespace tilewright::cuda {

struct Use {
  const ir::Node* statement;
  Access access;
};
using Uses = std::unordered_map<const ir::Node*, std::vector<Use>>;  ///< By memory.

/// Gives each nest of the stage a layout, and places in registers those `buffers` that it can.
void allocate_registers(Stage& stage, const ir::Nodes& buffers, const Uses& uses,
                        const passes::Layout& layout);

}  // namespace tilewright::cuda
