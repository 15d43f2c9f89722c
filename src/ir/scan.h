#pragma once

// A Scan holds its function as floating expressions, one for each component, over Element nodes.
// With n components, Elements 0 to n - 1 are the earlier ones and the next n the later ones. The
// rest are the elements of the captured tiles, which are the same all along the axis.
//
// As written, a Scan is pinned, and its inputs and captured tiles have its shape. In a nest on the
// CPU it floats, and runs along the innermost axis. It then captures only that Axis, which is also
// the operand of its Elements, since they differ from point to point.

#include "ir/graph.h"

namespace tilewright::ir {

struct ScanOperands {
  Nodes inputs;
  Nodes captured;
  Nodes combined;

  ScanOperands() = default;
  explicit ScanOperands(const Node* scan) {
    const Nodes& args = scan->args;
    const int count = scan->get<attr::Scan>().components;
    inputs.assign(args.begin(), args.begin() + count);
    captured.assign(args.begin() + count, args.end() - count);
    combined.assign(args.end() - count, args.end());
  }

  Node node(const Nodes& shape, int axis, bool reverse) const {
    Nodes args = inputs;
    args.insert(args.end(), captured.begin(), captured.end());
    args.insert(args.end(), combined.begin(), combined.end());
    return {.op = Op::Scan,
            .dtype = inputs[0]->dtype,
            .args = args,
            .shape = shape,
            .attributes = attr::Scan{static_cast<int>(inputs.size()), axis, reverse}};
  }
};

inline Node* scan_element(Graph& graph, size_t number, DType dtype, const Nodes& axis = {}) {
  return graph.intern({.op = Op::Element,
                       .dtype = dtype,
                       .args = axis,
                       .attributes = attr::Number{static_cast<int>(number)}});
}

inline Node scan_component(Node* scan, size_t number) {
  return {.op = Op::Component,
          .dtype = scan->args[number]->dtype,
          .args = {scan},
          .shape = scan->shape,
          .attributes = attr::Number{static_cast<int>(number)}};
}

}  // namespace tilewright::ir
