#include <algorithm>

#include "ir/arith.h"
#include "passes/lower_products.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

// These keep the pass linear, and the loops small enough for the C++ compiler.
constexpr std::ptrdiff_t kLongestHoist = 128;  // statements
constexpr size_t kMostSinks = 64;

/// Whether nothing may move up past `node`, or into it.
bool is_barrier(const Node* node) {
  if (node->op != Op::Nest) return node->op != Op::Let && node->op != Op::Buffer;
  return node->is_copy() || copies_an_operand(node) || contains(node->blocks[0], &Node::is_fatal);
}

/// A statement, and what it touches if it is a Nest, a Let or a Buffer.
struct Statement {
  Node* node;
  bool barrier;
  Nodes operands;
  Nodes reads;
  Nodes writes;

  explicit Statement(Node* node) : node(node), barrier(is_barrier(node)) {
    if (barrier) return;
    note_operands(node);
    for (Node* sink : node->op == Op::Nest ? node->blocks[0].nodes : Nodes{}) {
      note_operands(sink);
      if (sink->op != Op::Check) writes.push_back(sink);
    }
    std::unordered_set<const Node*> seen;
    for (Node* operand : operands) {
      walk_while(operand, [&](Node* value) {
        if (!value->uses(Op::Read) || !seen.insert(value).second) return false;
        if (value->op == Op::Read) reads.push_back(value);
        return true;
      });
    }
  }

  void note_operands(const Node* user) {
    operands.insert(operands.end(), user->args.begin(), user->args.end());
    operands.insert(operands.end(), user->shape.begin(), user->shape.end());
  }

  bool uses(const Node* value) const {
    return value->op != Op::Nest &&
           std::any_of(operands.begin(), operands.end(),
                       [&](Node* operand) { return varies_with(operand, value); });
  }
};
using Statements = std::vector<Statement>;

class Fusion {
 public:
  explicit Fusion(const Layout& layout) : layout_(layout) {}

  void visit(Block& block) const {
    Statements done;
    for (Node* node : block.nodes) {
      if (node->op != Op::Nest) {
        for (Block& inner : node->blocks) visit(inner);
      }
      Statement statement(node);
      const bool is_loop_nest = node->op == Op::Nest && node->rank() > 0 && !statement.barrier;
      if (!is_loop_nest || !merge_upwards(statement, done)) {
        // Buffers and scalars are hoisted as far as possible, so that they never separate two
        // nests.
        const bool is_hoisted = node->op == Op::Buffer || node->op == Op::Let;
        const auto place = is_hoisted ? highest_place(statement, done) : done.end();
        done.insert(place, std::move(statement));
      }
    }
    block.nodes.clear();
    for (const Statement& statement : done) block.nodes.push_back(statement.node);
  }

 private:
  /// Whether `allowed` holds for each pair of accesses, one from each side, whose order matters.
  template <class Allowed>
  bool all_conflicts(const Statement& first, const Statement& second, Allowed allowed) const {
    const auto among = [&](const Nodes& earlier, const Nodes& later) {
      for (const Node* a : earlier) {
        for (const Node* b : later) {
          if (layout_.may_alias(a->memory(), b->memory()) && !allowed(a, b)) return false;
        }
      }
      return true;
    };
    return among(first.writes, second.reads) && among(first.reads, second.writes) &&
           among(first.writes, second.writes);
  }

  Statements::iterator highest_place(const Statement& statement, Statements& done) const {
    const auto never = [](const Node*, const Node*) { return false; };
    return std::find_if(done.rbegin(), done.rbegin() + std::min(std::ssize(done), kLongestHoist),
                        [&](const Statement& above) {
                          return above.barrier || statement.uses(above.node) ||
                                 !all_conflicts(above, statement, never);
                        })
        .base();
  }

  /// Whether two accesses to a tensor take different elements of its rows, as [0::2] and [1::2] do.
  static bool are_interleaved(const Node* a, const Node* b, const Node* nest) {
    const Node* rate = slope(a->offset(), nest_axis(*nest->graph, nest->rank() - 1));
    const int64_t step = rate ? constant_value(rate).value_or(0) : 0;
    const std::optional<int64_t> distance = constant_value(sub(a->offset(), b->offset()));
    return a->memory()->op == Op::Tensor && step > 1 && distance && *distance % step != 0;
  }

  /// Whether two accesses touch the same element only at the same point of a nest.
  static bool overlap_only_pointwise(const Node* earlier, const Node* later, const Node* nest) {
    const auto is_pointwise = [](const Node* access) {
      return access->op == Op::Read ||
             (access->op == Op::Write && access->get<attr::Write>().distinct &&
              access->update() == Update::Assign);
    };
    // An offset that is itself read from memory need not mean the same in both nests.
    if (!is_pointwise(earlier) || !is_pointwise(later) || earlier->memory() != later->memory() ||
        later->offset()->uses(Op::Read)) {
      return false;
    }
    if (earlier->offset() != later->offset()) return are_interleaved(earlier, later, nest);
    return later->op != Op::Read ||
           (is_constant(earlier->mask(), true) && is_constant(later->mask(), true));
  }

  bool merge_upwards(const Statement& statement, Statements& done) const {
    const Node* nest = statement.node;
    // The nest that blocks further hoisting is the best candidate, since this nest reads from it.
    auto candidate = highest_place(statement, done);
    if (candidate != done.begin()) --candidate;
    for (; candidate != done.end(); ++candidate) {
      Node* earlier = candidate->node;
      if (earlier->op != Op::Nest || earlier->shape != nest->shape || candidate->barrier) continue;
      Nodes& sinks = earlier->blocks[0].nodes;
      const auto allowed = [&](const Node* a, const Node* b) {
        return overlap_only_pointwise(a, b, nest);
      };
      if (sinks.size() >= kMostSinks || !all_conflicts(*candidate, statement, allowed)) continue;
      Substitution forward([](Node* node) { return node->uses(Op::Read) ? nullptr : node; });
      for (const Node* sink : sinks) {
        for (Node* read : statement.reads) {
          if (sink->op == Op::Write && sink->memory() == read->memory() &&
              sink->offset() == read->offset())
            forward.bind(read, sink->stored());
        }
      }
      for (Node* sink : nest->blocks[0].nodes) {
        sink->args = forward(sink->args);
        sinks.push_back(sink);
      }
      *candidate = Statement(earlier);
      return true;
    }
    return false;
  }

  const Layout& layout_;
};

}  // namespace

void fuse_nests(Graph& graph, const Layout& layout) { Fusion(layout).visit(graph.body); }

}  // namespace tilewright::passes
