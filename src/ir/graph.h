#pragma once

// The IR. A kernel is a tree of blocks, which list the *pinned* nodes in the order in which they
// run: loops, memory accesses, checks and tiles. Scalar arithmetic *floats*: it is in no block,
// cannot fail, and equal nodes are one node, so equal sizes can be compared by address.

#include <any>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/node.h"

namespace tilewright::ir {

/// The launcher refuses longer axes, so that index arithmetic provably does not overflow.
inline constexpr int64_t kMaxExtent = int64_t{1} << 48;
inline constexpr int64_t kMaxChosenTileSize = int64_t{1} << 16;

/// A kernel's parameter, as far as the generated code depends on it.
struct Parameter {
  enum class Kind : uint8_t { None, Constant, Scalar, Tensor, List };

  std::string name;
  Kind kind = Kind::None;
  DType dtype = DType::Bool;
  int rank = 0;
  bool ragged = false;  ///< A list whose tensors differ in shape.

  bool operator==(const Parameter&) const = default;
  bool has_tensors() const { return kind == Kind::Tensor || kind == Kind::List; }

  /// "x", or "xs[2]" for a member of a list.
  std::string name_of(size_t member) const {
    return kind == Kind::List ? name + "[" + std::to_string(member) + "]" : name;
  }
};

/// A tensor that a kernel makes. To the back ends it is one more parameter, after the caller's.
struct Output {
  Nodes shape = {};    ///< Launch values. A list has none, and takes the shapes of `like`.
  int like = -1;       ///< An input of the same shape, whose layout suits it too.
  bool zeroed = true;  ///< False if no element is read before it is stored.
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

  /// A new node, pinned to the end of `block`.
  Node* append(Block& block, Node node);

  /// Turns the pinned node `old` into `node`, of the same type and shape. Its users stay as they
  /// are.
  Node* redefine(Node* old, Node node);

  Node* constant(Scalar value, DType dtype);
  Node* integer(int64_t value) { return constant({value}, DType::Int64); }
  Node* boolean(bool value) { return constant({value}, DType::Bool); }

  /// An Argument, a Tensor or a Count. `member` is the position of a Tensor in a list.
  Node* parameter(Op op, int position, Node* member = nullptr);

  /// Appends a parameter for an output, and returns its position.
  int add_output(Parameter parameter, Output output);

  /// How many parameters the caller passes.
  int inputs() const { return static_cast<int>(parameters.size() - outputs.size()); }

  /// Null for an input.
  const Output* output_at(int position) const {
    return position < inputs() ? nullptr : &outputs[position - inputs()];
  }

  /// A Dim or a Stride of a tensor.
  Node* along_axis(Op op, Node* tensor, int axis);

  /// Infers the ranges of floating nodes again, after some bounds have been tightened.
  void narrow_ranges();

  int new_scope() { return ++scopes_; }
  int size() const { return static_cast<int>(nodes_.size()); }
  std::shared_ptr<Graph> clone() const;

  /// All that were ever made, whether or not the kernel still uses them.
  const std::deque<Node>& nodes() const { return nodes_; }

  std::string name;
  std::vector<Parameter> parameters;
  Block body;
  std::vector<Output> outputs;  ///< Of the last parameters. Those not returned are temporary.
  std::vector<int> results;     ///< The positions of those that are returned, with -1 for None.
  bool returns_tuple = false;

  // Bounds that passes may tighten. The ranges of nodes that are made later follow from them.
  int64_t longest_axis = kMaxExtent;   ///< Of a tensor.
  int64_t longest_stride = INT64_MAX;  ///< In either direction.
  int64_t longest_tile = INT64_MAX;    ///< Along any one axis.

  /// What `memoised` has found out. It may be cleared between questions.
  std::map<const void*, std::any> memos;

 private:
  std::deque<Node> nodes_;
  std::unordered_multimap<size_t, int> interned_;  ///< The ids of floating nodes, by hash.
  int scopes_ = 0;
};

/// Bounds on an integer node, from those of its operands. Arithmetic that might wrap gets its
/// type's whole range, so a narrower range proves that it does not.
Range infer_range(const Node& node);

/// The value of an integer or boolean constant.
std::optional<int64_t> constant_value(const Node* node);
inline bool is_constant(const Node* node, int64_t value) { return constant_value(node) == value; }

const Parameter& parameter_of(const Node* tensor);

/// The extents of a tensor, a buffer or a tile.
Nodes extents(Node* node);

inline bool ends_in_terminator(const Block& block) {
  return !block.nodes.empty() && is_terminator(block.nodes.back()->op);
}

/// The parallel loop that ends the body of a parallel loop and whose extents depend on it, or null.
inline Node* ragged_loop_in(const Node* loop) {
  if (loop->op != Op::Parallel || loop->blocks[0].nodes.empty()) return nullptr;
  Node* last = loop->blocks[0].nodes.back();
  return last->op == Op::Parallel ? last : nullptr;
}

/// Whether the kernel looks at the bits of a 16-bit float, so that no load or store may change a
/// NaN.
bool has_half_bitcast(const Graph& graph);

/// The terminators that pass values to a loop or to an If.
Nodes terminators_of(const Node* owner);

/// Visits each pinned node of `block` and of the blocks inside it, in program order.
void walk(const Block& block, const std::function<void(Node*)>& visit);

/// The same, inner blocks first. What `visit` appends to the node's block comes before the node.
void rewrite(Block& block, const std::function<void(Node*, Block&)>& visit);

/// Visits `root` and, once each, the operands of each floating node for which `enter` is true.
void walk_while(Node* root, const std::function<bool(Node*)>& enter);

/// Visits the nodes of one operation that `root` reaches through floating nodes.
void walk_uses(Node* root, Op op, const std::function<void(Node*)>& visit);

/// By id, how many pinned nodes have each node as an operand.
std::vector<int> count_users(const Graph& graph);

/// Whether `node` is `input`, or reaches it through floating nodes.
bool varies_with(const Node* node, const Node* input);

bool contains(const Block& block, const std::function<bool(const Node*)>& wanted);

}  // namespace tilewright::ir
