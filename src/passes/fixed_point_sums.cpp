// Atomic additions of integers give the same result in any order. So a first run of the loop, with
// no other effect, finds the largest exponent among each element's terms. The second splits each
// term into two integers, which hold the 63 bits below that exponent and have room for 2^32 terms.
// Both runs are launches of the same code, since other code might round a term differently.

#include "passes/fixed_point_sums.h"

#include <algorithm>
#include <limits>

#include "ir/builder/typing.h"
#include "passes/outputs.h"

namespace tilewright::passes {
namespace {

using namespace ir;

constexpr int64_t kElementsPerPart = 4096;
constexpr int64_t kNotFinite = 255;          // float32's exponent field
constexpr int64_t kUnitExponent = 127 + 30;  // the field of a term whose high part has 31 bits
constexpr int64_t kDoubleBias = 1023;
constexpr int64_t kDoubleFractionBits = 52;
constexpr double kUnitsOfLowPart = 0x1p32;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// If an element has a term that is not finite, its parts count those that make it inf and -inf.
struct FixedPoint {
  Node* exponents;
  Node* high;
  Node* low;
};

/// Builds tiles of one access's shape, and accesses at its coordinates. The language itself lets no
/// parallel loop write to a buffer from outside it.
class AtAccess {
 public:
  AtAccess(const Node* access, Block& block)
      : graph_(*access->graph), access_(access), mask_(access->mask()), block_(block) {}

  Node* operator()(Op op, const Nodes& args) {
    return pin(
        {.op = op, .dtype = is_comparison(op) ? DType::Bool : args.back()->dtype, .args = args});
  }
  Node* to(DType dtype, Node* x, Op op = Op::Cast) {
    return pin({.op = op, .dtype = dtype, .args = {x}});
  }
  Node* real(double x) { return graph_.constant(Scalar::of(x), DType::Float64); }
  Node* load(Node* buffer) { return pin(access(Op::Load, buffer, Update::Assign)); }

  Node storing(Node* buffer, Node* value, Update update) const {
    Node store = access(Op::Store, buffer, update);
    store.args.push_back(value);
    return store;
  }

  /// Has the accesses from here on leave out more lanes.
  void only_where(Node* condition) {
    mask_ = mask_->rank() + condition->rank() == 0 ? both(mask_, condition)
                                                   : (*this)(Op::And, {mask_, condition});
  }
  Node* mask() const { return mask_; }

  Node* pin(Node node) {
    node.shape = access_->shape;
    node.where = access_->where;
    return graph_.append(block_, std::move(node));
  }

 private:
  Node access(Op op, Node* buffer, Update update) const {
    Nodes args = {buffer, mask_};
    args.insert(args.end(), access_->coordinates().begin(), access_->coordinates().end());
    return {.op = op,
            .dtype = buffer->dtype,
            .args = args,
            .attributes = attr::MemoryAccess{.update = update}};
  }

  Graph& graph_;
  const Node* access_;
  Node* mask_;
  Block& block_;
};

Node* second_run(Graph& graph) { return graph.intern({.op = Op::SecondRun}); }

void note_exponent(const Node* store, const FixedPoint& sums, Block& block) {
  AtAccess at(store, block);
  at.only_where(negation(second_run(*store->graph)));
  const auto int32 = [&](int64_t x) { return store->graph->constant({x}, DType::Int32); };
  Node* bits = at.to(DType::Int32, store->stored(), Op::Bitcast);
  Node* exponent = at(Op::And, {at(Op::Shr, {bits, int32(23)}), int32(kNotFinite)});
  at.pin(at.storing(sums.exponents, exponent, Update::AtomicMax));
}

/// Keeps a statement from having any effect in the first run.
void put_off(Node* node, Block& block) {
  Graph& graph = *node->graph;
  if (node->op == Op::Store && node->memory()->op == Op::Tensor) {
    AtAccess at(node, block);
    at.only_where(second_run(graph));
    node->set(Role::Mask, at.mask());
  } else if (node->op == Op::Print || (node->op == Op::Check && !node->is_fatal())) {
    Block later = {{}, graph.new_scope()};
    graph.append(later, *node);
    node->blocks = {later, {}};
    graph.redefine(node, {.op = Op::If, .args = {second_run(graph)}})->shape = {};
  }
}

/// `store` becomes the addition of the high part.
void add_parts(Node* store, const FixedPoint& sums, Block& block) {
  Graph& graph = *store->graph;
  AtAccess at(store, block);
  at.only_where(second_run(graph));
  Node* exponent = at.to(DType::Int64, at.load(sums.exponents));
  Node* scale = at(Op::Shl, {at(Op::Sub, {graph.integer(kDoubleBias + kUnitExponent), exponent}),
                             graph.integer(kDoubleFractionBits)});
  Node* term = at.to(DType::Float64, store->stored());
  Node* units = at(Op::Mul, {term, at.to(DType::Float64, scale, Op::Bitcast)});
  Node* high = at(Op::Round, {units});
  Node* low = at(Op::Round, {at(Op::Mul, {at(Op::Sub, {units, high}), at.real(kUnitsOfLowPart)})});
  Node* finite = at(Op::Lt, {exponent, graph.integer(kNotFinite)});
  const auto part = [&](Node* value, Node* is_ordinary) {
    return at(Op::Select, {finite, at.to(DType::Int64, value),
                           at.to(DType::Int64, at(Op::Not, {is_ordinary}))});
  };
  high = part(high, at(Op::Lt, {term, at.real(kInfinity)}));
  low = part(low, at(Op::Lt, {at.real(-kInfinity), term}));
  const Node add_high = at.storing(sums.high, high, Update::AtomicAdd);
  at.only_where(at(Op::Ne, {low, graph.integer(0)}));
  at.pin(at.storing(sums.low, low, Update::AtomicAdd));
  graph.redefine(store, add_high);
  store->dtype = DType::Int64;
}

void clear_parts(const Tensor& target, const FixedPoint& sums) {
  for_each_part(target, kElementsPerPart, [&](const Indices& index) {
    AtAccess at(node_of(load(target, index)), builder().block());
    for (Node* buffer : {sums.exponents, sums.high, sums.low})
      at.pin(at.storing(buffer, builder().graph.constant({}, buffer->dtype), Update::Assign));
  });
}

void add_parts_to(const Tensor& target, const FixedPoint& sums) {
  for_each_part(target, kElementsPerPart, [&](const Indices& index) {
    const Tile old = load(target, index);
    AtAccess at(node_of(old), builder().block());
    const Tile exponent = strong(at.load(sums.exponents)).to(DType::Int64);
    const Tile high = strong(at.load(sums.high)).to(DType::Float64);
    const Tile low = strong(at.load(sums.low)).to(DType::Float64);
    const Tile unit =
        ((exponent + (kDoubleBias - kUnitExponent)) << kDoubleFractionBits).bitcast(DType::Float64);
    const Tile total = (high + low / kUnitsOfLowPart) * unit;
    const Tile unbounded = where(high > 0, kInfinity, high) - where(low > 0, kInfinity, low);
    store(target, index, old + where(exponent < kNotFinite, total, unbounded));
  });
}

}  // namespace

bool can_sum_in_fixed_point(const Node* loop, const Nodes& stores, const Layout& layout) {
  // Both runs must find the same terms.
  const WrittenTensors written(loop->blocks[0], layout);
  const bool reads_a_result = contains(loop->blocks[0], [&](const Node* node) {
    return node->op == Op::Load && node->memory()->op == Op::Tensor &&
           !written.leave_constant(node->memory());
  });
  return !reads_a_result && std::ranges::all_of(stores, [](const Node* store) {
    const DType dtype = store->memory()->dtype;
    return is_float(dtype) ? dtype != DType::Float64 : size_of(dtype) >= 4;
  });
}

void sum_in_fixed_point(Node* loop, Nodes stores, const Nodes& targets) {
  for (Node* store : stores) {
    if (!is_float(store->dtype)) store->get<attr::MemoryAccess>().update = Update::AtomicAdd;
  }
  std::erase_if(stores, [](const Node* store) { return !is_float(store->dtype); });
  Builder& in = builder();
  std::map<const Node*, FixedPoint> sums;
  for (Node* target : targets) {
    if (!is_float(target->dtype)) continue;
    const auto buffer = [&](DType dtype) {
      return in.pin({.op = Op::Buffer, .dtype = dtype, .shape = extents(target)});
    };
    sums[target] = {buffer(DType::Int32), buffer(DType::Int64), buffer(DType::Int64)};
    clear_parts(Access::wrap<Tensor>(target), sums[target]);
  }
  rewrite(loop->blocks[0], [&](Node* node, Block& block) {
    if (sums.empty()) return;
    if (std::ranges::count(stores, node) == 0) return put_off(node, block);
    note_exponent(node, sums.at(node->memory()), block);
    add_parts(node, sums.at(node->memory()), block);
  });
  in.block().nodes.push_back(loop);
  for (Node* target : targets) {
    if (sums.contains(target)) add_parts_to(Access::wrap<Tensor>(target), sums[target]);
  }
}

}  // namespace tilewright::passes
