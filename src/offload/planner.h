#pragma once

#include <span>

#include "tilewright/offload.h"

namespace tilewright::offload {

/// The bytes that activations may take, from `time` until the next such step.
struct Room {
  double time;
  int64_t bytes;
};

/// As the public `plan`, where other uses of memory make the budget vary. `rooms` are in the order
/// of their times, and never exceed `limits.budget`, which holds before the first of them.
Plan plan(std::span<const Activation> activations, const Limits& limits,
          std::span<const Room> rooms);

}  // namespace tilewright::offload
