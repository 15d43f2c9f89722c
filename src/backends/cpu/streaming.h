#pragma once

// An ordinary store first fetches the line that it overwrites. A streaming store does not, and
// leaves nothing in the cache, which pays when a launch moves more than the cache could hold.

#include <unordered_set>

#include "ir/graph.h"

namespace tilewright::cpu {

/// The outputs that a lowered kernel may stream: it never reads them, and writes them only in
/// parallel nests that compute so little that memory limits them.
class Streamable {
 public:
  explicit Streamable(const ir::Graph& graph);

  bool contains(const ir::Node* memory) const {
    return memory->op == ir::Op::Tensor && !excluded_.contains(memory->parameter());
  }

 private:
  void exclude(const ir::Node* memory);

  std::unordered_set<int64_t> excluded_;
};

}  // namespace tilewright::cpu
