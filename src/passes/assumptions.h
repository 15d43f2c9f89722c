#pragma once

// A kernel's GPU code comes in variants. While one is compiled, passes and the generator ask about
// the call at hand. The variant then serves every call that would give the same answers.

#include <map>
#include <vector>

#include "ir/launch_values.h"
#include "passes/passes.h"

namespace tilewright::passes {

class Assumptions {
 public:
  /// The widest access of a GPU's thread, in bytes.
  static constexpr int kAlignment = 16;

  /// A small call, whose time is its launch, gets the general variant: the answers are then only
  /// what holds for every call. No question may be asked once `example` has gone.
  explicit Assumptions(Layout layout, std::span<const Argument> example = {});

  bool is_general() const { return general_; }

  /// Whether every axis and every offset in a tensor is below `kNarrow`.
  bool is_narrow() const { return narrow_; }
  static constexpr int64_t kNarrow = int64_t{1} << 30;

  /// False for a condition that the arguments do not decide.
  bool holds(ir::Node* condition);

  /// The range that `classify` puts around the value of an integer, or else its own range.
  ir::Range class_of(ir::Node* value, ir::Range (*classify)(int64_t));

  /// Whether an integer is known to be a multiple of `factor`.
  bool is_multiple(ir::Node* value, int64_t factor);

  /// As `ir::tile_extent`, but the step itself if the loop's last tile is whole too.
  ir::Node* tile_extent(ir::Node* index);

  /// Whether a tensor, and each of its rows, starts at a multiple of kAlignment.
  bool is_aligned(const ir::Node* tensor);

  bool match(std::span<const Argument> arguments) const;

  /// Whether the left operands that a kernel computes will need no shared memory. They seldom do,
  /// but only the generator can tell, so it clears this and starts again if memory runs out.
  bool computed_operands_are_held = true;

 private:
  struct Guard {
    int slot;
    ir::Range range;
  };

  bool can_ask(const ir::Node* value) const;
  bool is_multiple_atom(ir::Node* atom, int64_t factor);

  Layout layout_;
  std::span<const Argument> example_;
  bool general_;
  bool narrow_;
  ir::LaunchValues values_;
  std::vector<Guard> guards_;
  std::map<int, bool> aligned_;  ///< By parameter.
  std::map<std::pair<const ir::Node*, int64_t>, bool> multiples_;
};

}  // namespace tilewright::passes
