#pragma once

// For front ends whose names can be rebound, as Python's can: the value that a name has after a
// branch, in a loop and after a loop.

#include "ir/builder/builder.h"

namespace tilewright::ir {

/// Pins a statement whose blocks `fill` records. If that throws, nothing is left behind.
Node* compound(Node statement, const std::function<void(Node*)>& fill);

/// As `when`, and returns the If.
Node* branch(const Tile& condition, const std::function<void()>& then,
             const std::function<void()>& otherwise);

/// The value of `name` after `branch`, given its value at the end of each side. A side that does
/// not reach its end has none.
Tile merge(Node* branch, const std::optional<Tile>& then, const std::optional<Tile>& otherwise,
           const std::string& name);

/// Makes the initial value with which to trace a loop again.
using Widening = std::function<Tile()>;

/// Nothing, if a value like `held` can be replaced by `next`. Otherwise `first` in a wider type or,
/// where it is a Python number, in the shape of `next`.
std::optional<Widening> widen(const Tile& held, const Tile& first, const Tile& next,
                              const std::string& name);

/// A value that a sequential loop carries from each iteration to the next.
class Carried {
 public:
  /// Call this before the loop.
  Carried(const Tile& initial, std::string name) : initial_(initial), name_(std::move(name)) {}

  /// The value at the start of an iteration, or after the loop. The first call must be directly in
  /// the loop's body, and makes the loop carry the value.
  Tile get();

  /// Has the iteration end with `next`. If that does not fit, it returns `widen`'s answer instead.
  std::optional<Widening> set(const Tile& first, const Tile& next) const;

 private:
  void add_to_loop();
  Tile initial_;
  std::string name_;
  Node* parameter_ = nullptr;
  Node* result_ = nullptr;
};

}  // namespace tilewright::ir
