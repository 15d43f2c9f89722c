#pragma once

#include "backends/cpu/streaming.h"
#include "backends/cpu/target.h"
#include "backends/cpu/writer.h"

namespace tilewright::cpu {

/// Writes a Nest as loops. The innermost runs over whole vectors, and then over a masked tail.
void write_nest(Writer& out, const ir::Node* nest, const Target& target,
                const Streamable& streamable);

}  // namespace tilewright::cpu
