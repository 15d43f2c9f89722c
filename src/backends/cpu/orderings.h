#pragma once

// Scans along the innermost axis of a nest, and sorts. See prelude/scan.h and prelude/sort.h.

#include "backends/cpu/vector_body.h"

namespace tilewright::cpu {

ir::Nodes scans_of(const ir::Node* nest);

/// Declares what a nest's scans carry along one run of its innermost axis.
void declare_scans(Writer& out, const ir::Node* nest, int lanes);

/// The present vector of a Component. For a Scan, it first writes the step that computes them all.
std::string spell_scan(Writer& out, VectorBody& body, ir::Node* node, int lanes);

void write_sort(Writer& out, const ir::Node* sort);

}  // namespace tilewright::cpu
