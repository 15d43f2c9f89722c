#pragma once

// How a GPU multiplies. Each operand is first copied to a buffer, which fetches it once for all
// warps. A *tiled* product keeps its sums in registers: it takes a large result in blocks, and a
// long depth in steps. Integers, float64 and whatever finds no shared memory take a slower way.

#include <map>
#include <tuple>

#include "passes/nest_builder.h"
#include "passes/passes.h"

namespace tilewright::passes {

inline constexpr int64_t kDeepestTile = 256;
inline constexpr int64_t kOperandBytes = 96 << 10;  // in a stage; every card gives a block 99 KiB

constexpr int64_t depth_of_a_step(bool on_tensor_cores) { return on_tensor_cores ? 64 : 32; }

/// Whether a nest only copies part of a tensor to an operand of a tiled product.
bool copies_an_operand(const ir::Node* nest);

class GpuProducts {
 public:
  GpuProducts(const ir::Graph& graph, const Layout& layout, Assumptions& assumptions,
              ElementOf element);

  /// The statements that follow are another launch, with shared memory of its own.
  void start_stage();

  /// Appends the product of one pair of a Dot's matrices. `output` is a Matrix.
  void multiply(ir::Node* dot, const ir::Nodes& batch, ir::Node* output, ir::Update update,
                ir::Block& block);

 private:
  class Product;

  Assumptions& assumptions_;
  const ElementOf element_;
  const WrittenTensors written_;
  const bool has_staging_;  ///< Scratch and queues are promised all of shared memory.
  int64_t bytes_ = 0;       ///< Of this stage's tiled operands.

  /// The operands that have been copied, by the block's scope, the tile if memory may change, the
  /// value of an element, the extents and the padded extents, and whether it is swizzled.
  std::map<std::tuple<int, const ir::Node*, ir::Node*, ir::Nodes, bool>, ir::Node*> copies_;
};

}  // namespace tilewright::passes
