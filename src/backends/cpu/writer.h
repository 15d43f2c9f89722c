#pragma once

#include "backends/source/spelling.h"
#include "backends/source/writer.h"

namespace tilewright::cpu {

using source::identity_of;
using source::literal;
using source::spell;
using source::storage_type;
using source::value_type;

/// Reaches the arguments through prelude/abi.h.
class Writer : public source::Writer {
 public:
  /// An expression for memory of the running thread, in a new slot. It may be null.
  std::string scratch(DType dtype, const ir::Nodes& shape);
  int new_slot() { return slots_++; }
  int scratch_slots() const { return slots_; }

  /// All products share one slot, which therefore stays in the cache.
  int product_slot() { return product_slot_ < 0 ? product_slot_ = new_slot() : product_slot_; }

  /// By target, the name of the running group's sums for `accumulate`.
  std::unordered_map<const ir::Node*, std::string> private_sums;

 private:
  std::string expression(const ir::Node* node, const std::vector<std::string>& operands) override;

  int slots_ = 0;
  int product_slot_ = -1;
};

}  // namespace tilewright::cpu
