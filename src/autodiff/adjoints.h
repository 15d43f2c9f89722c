#pragma once

// The gradients of a forward kernel's values and buffers, while its backward is being built.

#include <deque>

#include "autodiff/replay.h"
#include "autodiff/term.h"

namespace tilewright::autodiff {

/// A gradient is a value for as long as straight-line code adds to it. What a loop or a branch adds
/// goes to a buffer beside the value's own block, and what a parallel loop adds goes to a tensor.
class Adjoints {
 public:
  explicit Adjoints(Replay& replay) : replay_(replay) {}

  /// Runs `body`, which fills the builder's open block. For the block of a sequential loop, `runs`
  /// is the condition that it has any iterations. For other blocks it is null.
  void in_block(ir::Node* runs, const std::function<void()>& body);

  /// Runs `body`, and drops what it adds to values from outside.
  void discarding(const std::function<void()>& body);

  /// Starts a gradient of zero for a value or a buffer of the open block.
  void define(ir::Node* node);
  bool is_defined(ir::Node* node) const;

  /// Ends that, and returns the total.
  Term take(ir::Node* node);

  /// `term` may have the shape that the node was broadcast to.
  void add(ir::Node* node, const Term& term);
  Term total(ir::Node* node);
  void clear(ir::Node* node);

  /// Something to load parts of the total from, or null if it is zero.
  ir::Node* source(ir::Node* node);

  /// A buffer whose contents are part of the total. What is added to it counts.
  ir::Node* buffer(ir::Node* node);

  /// The same, after moving all that the open block knows of the total into it.
  ir::Node* spill(ir::Node* node);

  /// Must precede a loop or a branch that uses the gradient of a buffer.
  void before_nested_use(ir::Node* node, bool updates);

  /// Adds `term` to the elements of a tensor that a Load would take, by the Update that it holds.
  /// That may wait until the loops end that add to the same elements.
  void add_to_tensor(ir::Node place, const Term& term, bool rounds);

  /// Makes the waiting stores of the open block.
  void store_waiting();

  /// Must follow a parallel loop.
  void collect_shared();

  /// Whether contributions to values from outside a parallel loop count.
  bool shares = true;

 private:
  struct Slot {
    Term pending = {};
    ir::Node* buffer = nullptr;  ///< In the block that defines it, or in a parallel loop.
    bool defined = false;
    bool cleared = false;  ///< Whether `pending` replaces what the outer blocks know.
  };

  struct WaitingStore {
    ir::Node* place;  ///< A Load that is in no block. It is also the key of its Slot.
    ir::Node* condition;
    bool rounds;  ///< Whether the tensor will be narrower than the terms.
  };

  struct Frame {
    ir::Block* block;
    ir::Node* runs;
    bool is_parallel;
    std::unordered_map<ir::Node*, Slot> slots = {};
    ir::Nodes order = {};  ///< Of the slots, so that the generated code does not vary.
    std::vector<WaitingStore> waiting = {};

    Slot& operator[](ir::Node* node);
  };

  Frame& home_of(ir::Node* node);
  ir::Nodes shape_of(ir::Node* node);
  void share(ir::Node* node, const Term& term);

  Replay& replay_;
  std::deque<Frame> frames_;
  std::vector<std::pair<ir::Node*, ir::Node*>> shared_;  ///< Top-level values, and their tensors.
};

}  // namespace tilewright::autodiff
