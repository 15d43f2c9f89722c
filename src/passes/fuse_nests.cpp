#include <algorithm>

#include "ir/arith.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

/// What a Nest, a Let or a Buffer touches.
struct Footprint {
  Nodes reads;
  Nodes writes;
  std::unordered_set<const Node*> values;

  explicit Footprint(const Node* statement) {
    note_operands(statement);
    if (statement->op != Op::Nest) return;
    for (Node* sink : statement->blocks[0].nodes) {
      note_operands(sink);
      if (sink->op != Op::Check) writes.push_back(sink);
    }
  }

  void note_operands(const Node* node) {
    for (const Nodes* operands : {&node->args, &node->shape}) {
      for (Node* operand : *operands) {
        walk_expression(operand, [&](Node* value) {
          if (values.insert(value).second && value->op == Op::Read) reads.push_back(value);
        });
      }
    }
  }
};

/// Whether nothing may move up past `node`, or into it.
bool is_barrier(const Node* node) {
  if (node->op != Op::Nest) return node->op != Op::Let && node->op != Op::Buffer;
  const bool lands_late = node->number == 1;
  return lands_late || contains(node->blocks[0], [](const Node* sink) { return sink->fatal; });
}

class Fusion {
 public:
  explicit Fusion(const Layout& layout) : layout_(layout) {}

  void visit(Block& block) const {
    Nodes done;
    for (Node* node : block.nodes) {
      if (node->op != Op::Nest) {
        for (Block& inner : node->blocks) visit(inner);
      }
      const bool is_loop_nest = node->op == Op::Nest && node->rank() > 0 && !is_barrier(node);
      if (!is_loop_nest || !merge_upwards(node, done)) {
        // Buffers and scalars rise as far as they can, so that they never hold a nest back.
        const bool rises = node->op == Op::Buffer || node->op == Op::Let;
        done.insert(rises ? highest_place(node, done) : done.end(), node);
      }
    }
    block.nodes = std::move(done);
  }

 private:
  /// Whether `allowed` holds for each pair of accesses, one from each side, whose order matters.
  template <class Allowed>
  bool all_conflicts(const Footprint& first, const Footprint& second, Allowed allowed) const {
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

  Nodes::iterator highest_place(const Node* node, Nodes& done) const {
    const Footprint footprint(node);
    const auto never = [](const Node*, const Node*) { return false; };
    return std::find_if(done.rbegin(), done.rend(),
                        [&](const Node* above) {
                          return is_barrier(above) || footprint.values.contains(above) ||
                                 !all_conflicts(Footprint(above), footprint, never);
                        })
        .base();
  }

  /// Whether two accesses meet only at the same point of a nest.
  static bool meet_in_step(const Node* earlier, const Node* later) {
    const auto is_orderly = [](const Node* access) {
      return access->op == Op::Read ||
             (access->op == Op::Write && access->number == 1 && access->update == Update::Assign);
    };
    // An offset that is itself read from memory need not mean the same in both nests.
    const auto is_read = [](const Node* node) { return node->op == Op::Read; };
    if (!is_orderly(earlier) || !is_orderly(later) || earlier->memory() != later->memory() ||
        earlier->offset() != later->offset() || depends_on(later->offset(), is_read)) {
      return false;
    }
    return later->op != Op::Read ||
           (is_constant(earlier->mask(), true) && is_constant(later->mask(), true));
  }

  bool merge_upwards(Node* nest, Nodes& done) const {
    const Footprint footprint(nest);
    // The nest that stops its rise is a candidate too, and the best one: it feeds this one.
    auto candidate = highest_place(nest, done);
    if (candidate != done.begin()) --candidate;
    for (; candidate != done.end(); ++candidate) {
      Node* host = *candidate;
      if (host->op != Op::Nest || host->shape != nest->shape || is_barrier(host)) continue;
      if (!all_conflicts(Footprint(host), footprint, meet_in_step)) continue;
      Nodes& sinks = host->blocks[0].nodes;
      Substitution forward;
      for (const Node* sink : sinks) {
        for (Node* read : footprint.reads) {
          if (sink->op == Op::Write && sink->memory() == read->memory())
            forward.bind(read, sink->stored());
        }
      }
      for (Node* sink : nest->blocks[0].nodes) {
        sink->args = forward(sink->args);
        sinks.push_back(sink);
      }
      return true;
    }
    return false;
  }

  const Layout& layout_;
};

}  // namespace

void fuse_nests(Graph& graph, const Layout& layout) { Fusion(layout).visit(graph.body); }

}  // namespace tilewright::passes
