#pragma once

// The state behind the language's public functions (tile.h, operations.h, memory.h, control.h):
// where new nodes go, which values are in scope, and what is known about sizes.

#include <unordered_map>
#include <unordered_set>

#include "ir/arith.h"
#include "ir/graph.h"
#include "support/text.h"
#include "tilewright/argument.h"
#include "tilewright/control.h"
#include "tilewright/memory.h"
#include "tilewright/operations.h"

namespace tilewright::ir {

/// A size that the kernel was specialised on.
struct Assumption {
  Node* node;
  int64_t value;
};

/// A mistake that may lie in the kernel or in the call, such as indexing two axes of a vector.
class MismatchError : public KernelError {
 public:
  using KernelError::KernelError;
};

/// While a Builder exists, the language's functions append to its `block` on this thread.
class Builder {
 public:
  /// `example` is the call that the kernel is being defined for.
  Builder(Graph& graph, Block& block, std::span<const Argument> example = {});
  ~Builder();
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  static Builder& current();

  /// How many loops and branches are open. None, outside a kernel.
  static int depth();

  /// Appends `node` to the open block.
  Node* pin(Node node);

  /// Refuses a kernel that has grown past the limit.
  void count_operation();

  /// Runs `body` with `block`, which belongs to `owner`, open.
  void inside(Node* owner, Block& block, const std::function<void()>& body);

  /// Whether the block that computes `node` is still open.
  bool visible(const Node* node) const { return !closed_.contains(node->scope); }

  /// Refuses a value from another kernel, or from a loop or branch that has ended.
  Node* use(Node* node) const;

  Block& block() { return *frames_.back().block; }

  /// The loop or branch whose block is open; null at the top level.
  Node* owner() const { return frames_.back().owner; }
  Node* innermost_loop() const;
  Node* parallel_loop() const;

  /// Outermost first.
  Nodes open_loops() const;

  /// Refuses to change, in a parallel loop, local memory that all of its iterations would share.
  void refuse_if_shared(const Node* memory) const;

  /// The extents that `:` means: those of a tensor or a tile, and the valid ones of a staged
  /// buffer.
  Nodes valid_extents(Node* source);
  void note_valid_extents(Node* buffer, const Nodes& extents);

  /// From here to the end of the open block, an iteration would end with `next` in `carried`.
  void set_next(const Node* carried, Node* next) { frames_.back().next[carried] = next; }

  /// Pins a terminator of the innermost loop, with the values that the loop is to carry on.
  void end_iteration(Op terminator);

  /// Marks the open parallel loop as having an inner one, which nothing may follow.
  void seal(bool sealed) { frames_.back().sealed = sealed; }
  bool sealed() const { return frames_.back().sealed; }

  /// Records that `size` equals `same`, from here to the end of the open block.
  void learn(Node* size, Node* same) { frames_.back().facts[size] = same; }

  /// The simplest node that is known to equal a size.
  Node* resolve(Node* extent) const;

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw KernelError(where, cat(parts...));
  }

  /// For a rank or a type that other arguments could have put right.
  template <class... Parts>
  [[noreturn]] void mismatch(const Parts&... parts) const {
    throw MismatchError(where, cat(parts...));
  }

  Graph& graph;
  const std::span<const Argument> example;
  std::vector<Assumption> assumptions;
  Location where;

 private:
  struct Frame {
    Node* owner;
    Block* block;
    std::unordered_map<Node*, Node*> facts = {};
    std::unordered_map<const Node*, Node*> next = {};
    bool sealed = false;
  };
  std::vector<Frame> frames_;
  std::unordered_set<int> closed_;
  /// The valid extents that straight-line code has set or read, so that a buffer's tiles share
  /// them.
  std::unordered_map<const Node*, Nodes> valid_;
  int operations_ = 0;
  Builder* outer_;
};

inline Builder& builder() { return Builder::current(); }

/// Converts between public handles, such as Tile, and nodes.
struct Access {
  template <class T>
  static T wrap(Node* node, bool weak = false) {
    T handle;
    handle.node_ = std::shared_ptr<Node>(node->graph->shared_from_this(), node);
    handle.weak_ = weak;
    return handle;
  }
  static Node* peek(const detail::Handle& handle) { return handle.node_.get(); }
  static bool weak(const detail::Handle& handle) { return handle.weak_; }
  static Span span(const Tile& start, const Tile& size) { return {Span::Sized{}, start, size}; }
};

inline Node* node_of(const detail::Handle& handle) { return builder().use(Access::peek(handle)); }

// A weak value is a Python number, which takes the type of the tile that it meets.
inline Tile strong(Node* node) { return Access::wrap<Tile>(node); }
inline Tile weak(Node* node) { return Access::wrap<Tile>(node, true); }

/// Text with run-time values between its pieces, as Check and Print hold it.
struct Message {
  std::vector<std::string> text = {""};
  Nodes values;

  Message& operator<<(const std::string& piece);
  Message& operator<<(Node* value);
};

/// Pins a check unless `condition` is known to hold. A fatal one stops the kernel.
void check(Node* condition, const Message& message, bool fatal = true);

}  // namespace tilewright::ir
