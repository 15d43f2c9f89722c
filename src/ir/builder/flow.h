#pragma once

// For front ends whose names can be rebound: what a name holds after a branch, or around a loop.

#include "ir/builder/builder.h"

namespace tilewright::ir {

/// As `when`, and returns the If.
Node* branch(const Tile& condition, const std::function<void()>& then,
             const std::function<void()>& otherwise);

/// The value of `name` after `branch`, given its value at the end of each side. A side that does
/// not reach its end has none.
Tile merge(Node* branch, const std::optional<Tile>& then, const std::optional<Tile>& otherwise,
           const std::string& name);

/// Makes the first value with which to define a loop again.
using Widening = std::function<Tile()>;

/// Nothing, if a variable like `held` can hold `next`. Otherwise `first` in a wider type or, where
/// it is a Python number, in the shape of `next`.
std::optional<Widening> widen(const detail::Handle& held, const Tile& first, const Tile& next,
                              const std::string& name);

/// Assigns `next` to the variable of a loop, unless the variable must be widened.
std::optional<Widening> carry(Variable& variable, const Tile& first, const Tile& next,
                              const std::string& name);

}  // namespace tilewright::ir
