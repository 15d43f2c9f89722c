#pragma once

// A MatMul whose result is spread over the registers of a block. See prelude/fragments.h.

#include "backends/cuda/thread_layout.h"

namespace tilewright::cuda {

struct Context;

inline bool is_tiled(const ir::Node* product) {
  return product->op == ir::Op::MatMul && product->left()->memory()->find<ir::attr::Operand>();
}

/// Whether a stage does more with a product's result than store it. Each warp then gets whole rows,
/// which it can reduce, and multiply again, without waiting for the others.
bool wants_whole_rows(const ir::Block& stage);

class TiledProduct {
 public:
  /// The warps form a grid over the result. Any that are left over stay idle.
  TiledProduct(const ir::Node* product, int warps, bool whole_rows);

  static int best_warps(const ir::Node* product, bool whole_rows);

  /// The layout in which the product can take one of its matrices from registers, or leave it
  /// there.
  std::optional<ThreadLayout> layout_of(const ir::Node* matrix, ir::Node* thread) const;

  void write(const Context& context) const;

 private:
  std::string operand(const Context& context, const ir::Node* matrix) const;

  const ir::Node* product_;
  int64_t rows_;  ///< Padded, as are the next two.
  int64_t columns_;
  int64_t depth_;
  int warps_down_ = 1;
  int warps_across_ = 1;
};

}  // namespace tilewright::cuda
