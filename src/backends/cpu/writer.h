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
  int scratch_slots() const { return slots_; }

 private:
  std::string expression(const ir::Node* node, const std::vector<std::string>& operands) override;

  int slots_ = 0;
};

}  // namespace tilewright::cpu
