#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"
#include "tilewright/argument.h"

namespace tilewright::ir {

/// The tensors of an argument: none, one, or a list's.
std::span<const TensorView> tensors_of(const Argument& argument);

/// The value of a scalar argument.
Scalar scalar_of(const Argument& argument);

/// A straight-line program that computes uniform nodes, those that depend only on a launch's
/// arguments, on the host.
class LaunchValues {
 public:
  /// Adds `node` to the program, and returns the index at which `evaluate` will put its value.
  int add(const Node* node);

  int size() const { return static_cast<int>(steps_.size()); }
  bool uses_position() const { return uses_position_; }

  /// Fills `size()` values. A Position node has the value `position`.
  void evaluate(std::span<const Argument> arguments, Scalar* values, int64_t position = 0) const;

 private:
  struct Step {
    Op op;
    DType from;
    DType to;
    int operands[3] = {};
    int parameter = 0;
    int axis = 0;
    Scalar constant = {};
  };
  std::vector<Step> steps_;
  std::unordered_map<const Node*, int> slots_;
  bool uses_position_ = false;
};

/// The value of one uniform node.
Scalar launch_value(const Node* node, std::span<const Argument> arguments, int64_t position = 0);

}  // namespace tilewright::ir
