#pragma once

// The IR has one type of node. op.h says what each operation means, and names its operands.

#include <bitset>
#include <span>
#include <vector>

#include "ir/attributes.h"
#include "tilewright/error.h"

namespace tilewright::ir {

class Graph;
struct Node;
using Nodes = std::vector<Node*>;
using NodeSpan = std::span<Node* const>;

/// Statements in the order in which they run. If its owner has results, a block ends by passing
/// their values to a Yield, a Break or a Continue.
struct Block {
  Nodes nodes;
  int scope = 0;
  Nodes parameters = {};  ///< In a loop, a Carried node for each value that the loop carries.
};

struct Node {
  Op op = Op::Const;
  DType dtype = DType::Bool;
  Nodes args = {};
  Nodes shape = {};  ///< An int64 scalar for each axis, never negative.
  Attributes attributes = {};
  std::vector<Block> blocks = {};
  Nodes results = {};  ///< A Result node for each value, if this node may have several.
  Location where = {};

  // Filled in by the graph.
  Graph* graph = nullptr;
  int id = 0;
  int scope = 0;  ///< The innermost block that it depends on. Inner blocks have higher numbers.
  bool floats = false;
  bool uniform = false;  ///< Known from the arguments before the launch.
  Range range = {};
  std::bitset<kOpCount> operations = {};  ///< Its own, and those reached through floating nodes.

  bool uses(Op wanted) const { return operations[static_cast<size_t>(wanted)]; }
  int rank() const { return static_cast<int>(shape.size()); }
  bool is_staged() const { return op == Op::Scratch || op == Op::Acquire || op == Op::Pop; }
  bool is_memory() const { return op == Op::Tensor || op == Op::Buffer || is_staged(); }

  // Operands by role. Element-wise operations have no roles, and use `args` by position.

  /// All that have the role, which may be none.
  NodeSpan operands(Role role) const;

  /// The only one that has the role. It is an InternalError if there is none.
  Node* operand(Role role) const { return args[position_of(role)]; }
  void set(Role role, Node* value) { args[position_of(role)] = value; }

  /// Makes `value` the first of the operands that have the role.
  void prepend(Role role, Node* value);

  Node* input() const { return operand(Role::Input); }
  Node* left() const { return operand(Role::Left); }
  Node* right() const { return operand(Role::Right); }
  Node* memory() const { return operand(Role::Memory); }
  Node* mask() const { return operand(Role::Mask); }
  Node* offset() const { return operand(Role::Offset); }
  Node* stored() const { return operand(Role::Stored); }
  Node* condition() const { return operand(Role::Condition); }
  Node* index() const { return operand(Role::Index); }
  Node* start() const { return operand(Role::Start); }
  Node* stop() const { return operand(Role::Stop); }
  Node* step() const { return operand(Role::Step); }
  Node* groups() const { return operand(Role::Groups); }
  Node* queue() const { return operand(Role::Queue); }
  Node* member() const { return operand(Role::Member); }
  NodeSpan coordinates() const { return operands(Role::Coordinate); }
  NodeSpan indices() const { return operands(Role::Index); }
  NodeSpan initial_values() const { return operands(Role::Initial); }
  NodeSpan values() const { return operands(Role::Value); }

  // Attributes. `get` throws if the node has another kind, and `find` gives null.

  template <class T>
  const T* find() const {
    return std::get_if<T>(&attributes);
  }
  template <class T>
  const T& get() const {
    return std::get<T>(attributes);
  }
  template <class T>
  T& get() {
    return std::get<T>(attributes);
  }

  const Scalar& value() const { return get<attr::Constant>().value; }
  int parameter() const { return get<attr::Parameter>().position; }
  int axis() const { return get<attr::Axis>().axis; }
  int number() const { return get<attr::Number>().number; }
  Op combiner() const { return get<attr::Reduction>().combiner; }

  // Any node may be asked these.

  /// Assign, unless it is a Store, a Write or a MatMul that adds.
  Update update() const;

  /// Whether it is a Load, a Store or a Nest of `copy_async`.
  bool is_copy() const;

  /// Whether it is a Check whose failure stops the kernel.
  bool is_fatal() const;

 private:
  size_t position_of(Role role) const;
};

}  // namespace tilewright::ir
