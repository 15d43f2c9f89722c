#pragma once

// Reverses blocks, loops, branches and memory accesses.

#include "autodiff/rules.h"
#include "autodiff/schedule.h"

namespace tilewright::autodiff {

/// The backward's parameter that holds the gradient of one of the forward's tensors.
struct TensorGradient {
  int position;
  bool rounds = false;  ///< Whether it is returned in a narrower type.
};

/// A block is reversed by running it again, and then taking its statements last first. A loop or a
/// branch in it is reversed in the same way, from the buffers that it was first given.
class Sweep {
 public:
  /// `gradients` has an entry for each active tensor, by its position.
  Sweep(const Forward& forward, Replay& replay, std::unordered_map<int, TensorGradient> gradients,
        bool repeatable)
      : forward_(forward),
        replay_(replay),
        adjoints_(replay),
        rules_(forward, replay, adjoints_),
        gradients_(std::move(gradients)),
        repeatable_(repeatable) {}

  void reverse_kernel();

 private:
  /// What the reverse of a loop or a branch needs of its first run.
  struct Record {
    struct Saved {
      ir::Node* buffer;
      ir::Node* contents;  ///< At the start. A tape has a row for the start of each iteration.
      bool is_tape = false;
    };
    std::vector<Saved> saved;
    std::optional<ir::Node> index;  ///< Over the iterations that a sequential loop ran.
  };

  void reverse_block(const ir::Block& block);
  Record run_and_record(ir::Node* statement);
  ir::Node index_over_iterations(const ir::Node* loop);
  void restore(const ir::Node* statement, const Record& record, ir::Node* index);
  void reverse_compound(ir::Node* statement, const Record& record);
  void reverse_iteration(const ir::Node* loop, const Record& record, ir::Node* index);

  // In parallel_loops.cpp.
  void reverse_parallel_loop(ir::Node* loop, const Record& record);
  void build_nest(const ir::Node* loop, const Record& record, int colour);
  void build_serial_loops(const ir::Node* loop, const Record& record, size_t first);

  // In accesses.cpp.
  void reverse_load(ir::Node* load);
  void reverse_store(ir::Node* store);
  ir::Node* winning_lanes(ir::Node* store);

  const Forward& forward_;
  Replay& replay_;
  Adjoints adjoints_;
  Rules rules_;
  const std::unordered_map<int, TensorGradient> gradients_;
  const bool repeatable_;
  const Schedule* schedule_ = nullptr;  ///< Of the nest that is being built.
  ir::Node* hoisted_index_ = nullptr;
};

}  // namespace tilewright::autodiff
