#pragma once

// The IR. A kernel is a tree of blocks, which list the *pinned* nodes in the order in which they
// run: loops, memory accesses, checks and tiles. Scalar arithmetic *floats*: it is in no block,
// cannot fail, and equal nodes are one node, so equal sizes can be compared by address.

#include <any>
#include <bitset>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/op.h"
#include "ir/scalar.h"
#include "tilewright/error.h"

namespace tilewright::ir {

class Graph;
struct Node;
using Nodes = std::vector<Node*>;

/// The launcher refuses longer axes, so that index arithmetic provably does not overflow.
inline constexpr int64_t kMaxExtent = int64_t{1} << 48;

struct Block {
  Nodes nodes;
  int scope = 0;
};

struct Node {
  Op op = Op::Const;
  DType dtype = DType::Bool;
  Nodes args = {};
  Nodes shape = {};  ///< An int64 scalar for each axis, never negative.

  // Attributes; op.h says which operation uses which.
  Scalar value = {};
  int64_t number = 0;
  std::vector<int> axes = {};
  Op combiner = Op::Add;
  Update update = Update::Assign;
  bool fatal = false;
  std::vector<std::string> text = {};
  std::vector<Block> blocks = {};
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
  bool is_copy() const { return (op == Op::Load || op == Op::Store) && number == 1; }

  // The operands of Load, Store, Read and Write.
  Node* memory() const { return args[0]; }
  Node* mask() const { return args[1]; }
  Node* offset() const { return args[op == Op::Fold ? 1 : 2]; }
  Node* stored() const { return args.back(); }
  std::span<Node* const> coordinates() const {
    return std::span(args).subspan(2, args.size() - (op == Op::Store ? 3 : 2));
  }

  // The operands of Index.
  Node* start() const { return args[0]; }
  Node* stop() const { return args[1]; }
  Node* step() const { return args[2]; }

  // The operands of loops. Zero groups leave the division of work to the runtime.
  Node*& work() { return args[0]; }
  Node*& groups() { return args[1]; }
  std::span<Node* const> indices() const {
    return std::span(args).subspan(op == Op::Parallel ? 2 : 0);
  }
};

/// A kernel's parameter, as far as the generated code depends on it.
struct Parameter {
  enum class Kind : uint8_t { None, Constant, Scalar, Tensor, List };

  std::string name;
  Kind kind = Kind::None;
  DType dtype = DType::Bool;
  int rank = 0;
  bool ragged = false;  ///< A list whose tensors differ in shape.

  bool has_tensors() const { return kind == Kind::Tensor || kind == Kind::List; }

  /// "x", or "xs[2]" for a member of a list.
  std::string name_of(size_t member) const {
    return kind == Kind::List ? name + "[" + std::to_string(member) + "]" : name;
  }
};

/// One kernel, for one set of argument types. It owns its nodes.
class Graph : public std::enable_shared_from_this<Graph> {
 public:
  Graph(std::string name, std::vector<Parameter> parameters)
      : name(std::move(name)), parameters(std::move(parameters)) {}

  /// The one floating node that equals `node`.
  Node* intern(Node node);

  /// A new node, which the caller pins to a block or binds to a loop.
  Node* add(Node node, int scope);

  Node* constant(Scalar value, DType dtype);
  Node* integer(int64_t value) { return constant({value}, DType::Int64); }
  Node* boolean(bool value) { return constant({value}, DType::Bool); }

  int new_scope() { return ++scopes_; }
  int size() const { return static_cast<int>(nodes_.size()); }
  std::shared_ptr<Graph> clone() const;

  std::string name;
  std::vector<Parameter> parameters;
  Block body;

  /// What `memoised` has found out. It may be cleared between questions.
  std::map<const void*, std::any> memos;

 private:
  std::deque<Node> nodes_;
  std::map<std::vector<int64_t>, Node*> interned_;
  int scopes_ = 0;
};

/// The value of an integer or boolean constant.
std::optional<int64_t> constant_value(const Node* node);
inline bool is_constant(const Node* node, int64_t value) { return constant_value(node) == value; }

const Parameter& parameter_of(const Node* tensor);

/// The extents of a tensor, a buffer or a tile.
Nodes extents(Node* node);

/// Visits each pinned node of `block` and of the blocks inside it, in program order.
void walk(const Block& block, const std::function<void(Node*)>& visit);

/// Visits `root` and, once each, all that it reaches through floating nodes.
void walk_expression(Node* root, const std::function<void(Node*)>& visit);

/// The same for the nodes of one operation. It passes over what does not lead to any.
void walk_uses(Node* root, Op op, const std::function<void(Node*)>& visit);

/// The same, but `enter` says whether to go on to a node's operands.
void walk_while(Node* root, const std::function<bool(Node*)>& enter);

/// Whether `node` is `input`, or reaches it through floating nodes.
bool varies_with(const Node* node, const Node* input);

bool depends_on(Node* root, const std::function<bool(const Node*)>& wanted);
bool contains(const Block& block, const std::function<bool(const Node*)>& wanted);

}  // namespace tilewright::ir
