#pragma once

// The derivative of each operation on values.

#include "autodiff/adjoints.h"
#include "tilewright/tile.h"

namespace tilewright::autodiff {

class Rules {
 public:
  Rules(const Forward& forward, Replay& replay, Adjoints& adjoints)
      : forward_(forward), replay_(replay), adjoints_(adjoints) {}

  /// Starts the gradients of the active, floating nodes that `value` is computed from, unless they
  /// have one, and appends those to `order`.
  void define_scalars(ir::Node* value, ir::Nodes& order);

  /// Passes the gradient of a value, which is complete, on to its operands. That of a Component
  /// waits for its Scan.
  void reverse(ir::Node* node);

 private:
  void reverse_through_slope(const ir::Nodes& chain, const Term& gradient);
  void reverse_elementwise(ir::Node* node, const Term& gradient);
  void reverse_quotient(ir::Node* node, const Term& gradient);
  void reverse_extreme(ir::Node* node, const Term& gradient);
  void reverse_reduction(ir::Node* node, const Term& gradient);
  void reverse_dot(ir::Node* node, const Term& gradient);

  // In scan_rule.cpp.
  void reverse_scan(ir::Node* node);
  std::vector<Term> reverse_combination(ir::Node* scan, const ir::Nodes& elements,
                                        const std::vector<Term>& gradients);

  Tile value(ir::Node* node);
  void give(ir::Node* operand, const Term& term);

  const Forward& forward_;
  Replay& replay_;
  Adjoints& adjoints_;
  std::unordered_map<const ir::Node*, std::vector<Term>> components_;  ///< By Scan.
};

}  // namespace tilewright::autodiff
