#pragma once

// Copies the statements of a forward kernel into its backward, where the builder is open.

#include <functional>
#include <unordered_map>

#include "autodiff/forward.h"

namespace tilewright::autodiff {

/// Builds a For or a Parallel over `indices`, which have only their bounds and attributes.
void build_loop(ir::Op op, const std::vector<ir::Node>& indices,
                const std::function<void(const ir::Nodes&)>& body);

/// The Index of such a loop.
ir::Node index_over(ir::Node* start, ir::Node* stop, ir::Node* step);

/// Appends an output to the open builder's kernel, and returns it as a Tensor node.
ir::Node* new_tensor(const std::string& name, DType dtype, const ir::Nodes& shape, bool zeroed);

ir::Node* new_buffer(DType dtype, const ir::Nodes& shape);
ir::Node* load_whole(ir::Node* memory);
void store_whole(ir::Node* buffer, ir::Node* value);

/// The `wanted` nodes that `root` reaches through wanted, floating ones, each after its operands.
ir::Nodes in_order(ir::Node* root, const std::function<bool(ir::Node*)>& wanted);

/// A Load, or a Store without its value, of the tile that one row of a tape holds.
ir::Node slot_of(ir::Op op, ir::Node* tape, ir::Node* row, const ir::Nodes& shape);

/// Whether an access takes each element of a buffer or a tile, in order.
bool is_whole(const ir::Node* access);

/// The backward first runs the whole kernel again, to fill the tensors that its loops pass to each
/// other. After that it replays one block at a time, without storing to tensors. Whatever the
/// gradients do not need is removed at the end, which is usually all of the first run.
class Replay {
 public:
  explicit Replay(const Forward& forward) : forward_(forward) {}

  /// The backward's value for a node of the forward kernel.
  ir::Node* operator()(ir::Node* node);
  ir::Nodes operator()(ir::NodeSpan nodes);

  /// Holds to the end of the innermost `scoped`.
  void bind(const ir::Node* node, ir::Node* value) { scopes_.back().values[node] = value; }
  void scoped(const std::function<void()>& body);

  /// Has loads of a buffer read `contents`, and drops the stores to it.
  void freeze(const ir::Node* buffer, ir::Node* contents);

  /// Has a buffer's loads and stores use a new one, which starts as `contents`.
  void fork(ir::Node* buffer, ir::Node* contents);

  bool is_frozen(const ir::Node* buffer) const;

  /// What a buffer holds now.
  ir::Node* contents(ir::Node* buffer);

  /// The same member of the backward's tensor or list at `position`.
  ir::Node* tensor_at(int position, const ir::Node* tensor);

  /// A Load or a Store, without its value, at the place of `access` in other memory.
  ir::Node access_like(const ir::Node* access, ir::Op op, ir::Node* memory);

  ir::Node index_like(const ir::Node* index);

  void run_first_time();
  void run(ir::Node* statement);

  /// Runs a sequential loop over `index`, or without one until it breaks. Each iteration starts
  /// with a call of `begin`, which gets the index.
  void run_loop(const ir::Node* loop, const std::optional<ir::Node>& index,
                const std::function<void(ir::Node*)>& begin = {});

  /// The backward's loads whose values are gone by the time it runs, with the reason. It is an
  /// error if it needs one.
  std::unordered_map<const ir::Node*, std::string> lost;

 private:
  struct Scope {
    std::unordered_map<const ir::Node*, ir::Node*> values = {};
    std::unordered_map<const ir::Node*, bool> frozen = {};
    /// What straight-line code last stored to the whole of a buffer of the backward.
    std::unordered_map<const ir::Node*, ir::Node*> stored = {};
  };

  ir::Node* find(const ir::Node* node) const;
  ir::Node* translate(ir::Node* node);
  ir::Node* copy(const ir::Node* node);
  void run_block(const ir::Block& block);
  void run_parallel_loop(const ir::Node* loop);
  void forget_stores(const ir::Node* statement);
  ir::Node* load(ir::Node* node);
  ir::Node* load_overwritten(ir::Node* node);
  std::optional<ir::Node> place_on_tape(ir::Node* load);
  void store(const ir::Node* node);
  int output_for(int position);

  const Forward& forward_;
  std::vector<Scope> scopes_ = {{}};
  bool is_first_run_ = false;
  int loops_being_run_ = 0;
  std::unordered_map<int, int> outputs_;                  ///< From the forward's positions to ours.
  std::unordered_map<const ir::Node*, ir::Node*> tapes_;  ///< By the Load that each one records.
};

}  // namespace tilewright::autodiff
