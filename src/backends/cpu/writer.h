#pragma once

#include "backends/source/spelling.h"
#include "backends/source/writer.h"

namespace tilewright::cpu {

using source::literal;
using source::spell;
using source::storage_type;
using source::value_type;

/// Reaches the arguments through prelude/abi.h.
class Writer : public source::Writer {
  std::string expression(const ir::Node* node, const std::vector<std::string>& operands) override;
};

}  // namespace tilewright::cpu
