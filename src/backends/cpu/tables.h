#pragma once

// A costly expression of one 16-bit float and constants is looked up rather than computed.
// prelude/table.h fills the table with that very expression, so no result changes.

#include "ir/graph.h"

namespace tilewright::cpu {

struct Table {
  ir::Node* memory;  ///< What the lookups read.
  ir::Node* input;   ///< A Read.
  ir::Node* result;
};

struct Tabulated {
  std::vector<Table> tables;
  ir::Nodes sinks;  ///< Copies of the nest's, with lookups.
};

/// Finds no table where vectors of `lanes` are quicker, since a lookup takes a lane at a time.
Tabulated tabulate(const ir::Node* nest, int lanes);

/// A lookup is a Read whose offset is the input itself.
inline bool is_lookup(const ir::Node* node) {
  return node->op == ir::Op::Read && is_float(node->offset()->dtype);
}

/// Whether a Read or a Write takes consecutive 16-bit floats along `axis`, and skips none.
bool is_half_row(const ir::Node* access, ir::Node* axis);

}  // namespace tilewright::cpu
