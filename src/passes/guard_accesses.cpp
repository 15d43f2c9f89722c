// To move a check to the launch, it is evaluated at a *witness*: the first or the last iteration of
// each loop around it. That iteration does run, so a valid launch is never refused. The check is
// removed from the kernel only if its witnesses are its worst cases.

#include <algorithm>

#include "ir/builder/builder.h"
#include "ir/memo.h"
#include "ir/printer.h"
#include "passes/bounds.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

// Each witness repeats the path that leads to it, so deeper checks stay in the kernel.
constexpr size_t kLongestPath = 64;

/// Whether `block` holds a `jump` out of the loop around it.
bool jumps(const Block& block, Op jump) {
  return std::any_of(block.nodes.begin(), block.nodes.end(), [&](const Node* node) {
    return node->op == jump ||
           (node->op == Op::If && (jumps(node->blocks[0], jump) || jumps(node->blocks[1], jump)));
  });
}

/// Whether `node` uses the tensor that a list has at `index`.
bool uses_member(const Node* node, const Node* index) {
  if (node == index || !varies_with(node, index)) return false;
  if (node->op == Op::Tensor && node->member() == index) return true;
  return memoised(node, index->id, [&] {
    return std::any_of(node->args.begin(), node->args.end(),
                       [&](const Node* arg) { return uses_member(arg, index); });
  });
}

/// Puts any position of a list in place of `index`; the launch tries them all.
Substitution at_each_position(Node* index, Node*& reached) {
  Node* position = index->graph->intern({.op = Op::Position, .dtype = DType::Int64});
  Substitution substitute;
  substitute.bind(index, position);
  reached = both(reached, both(less_equal(index->start(), index), less(index, index->stop())));
  return substitute;
}

/// For a comparison of integers that cannot wrap, a value that is greatest where it is likeliest to
/// fail. Otherwise null.
Node* excess_of(const Node* condition) {
  const auto is_exact = [](const Node* x) {
    return x->dtype == DType::Int64 && !x->range.unbounded();
  };
  if ((condition->op != Op::Lt && condition->op != Op::Le) || !condition->floats ||
      !std::all_of(condition->args.begin(), condition->args.end(), is_exact))
    return nullptr;
  return sub(condition->args[0], condition->args[1]);
}

/// `a < b`, which holds of an index and the end of its own loop, as inner loops often ask.
Node* is_before(Node* a, Node* b) {
  if (a->op != Op::Index) return less(a, b);
  if (b->op == Op::Min && b->floats)
    return both(is_before(a, b->args[0]), is_before(a, b->args[1]));
  return b == a->stop() ? a->graph->boolean(true) : less(a, b);
}

class AccessGuard {
 public:
  explicit AccessGuard(Graph& graph) : graph_(graph) {}

  void visit(Block& block) {
    const size_t depth = path_.size();
    Block guarded = {{}, block.scope};
    for (Node* node : block.nodes) {
      if (node->op == Op::Check && node->rank() == 0 && hoist_check(node)) continue;
      if (node->op == Op::Load || node->op == Op::Store) guard(node, guarded);
      if (node->op == Op::If) visit_branches(node);
      if (is_loop(node->op)) visit_loop(node);
      guarded.nodes.push_back(node);
      if (jumps({{node}}, Op::Continue)) path_.push_back(nullptr);
    }
    block.nodes = std::move(guarded.nodes);
    path_.resize(depth);
  }

  std::vector<Precondition> preconditions;

 private:
  void visit_branches(Node* branch) {
    for (const bool taken : {true, false}) {
      path_.push_back(taken ? branch->condition() : negation(branch->condition()));
      visit(branch->blocks[taken ? 0 : 1]);
      path_.pop_back();
    }
  }

  void visit_loop(Node* loop) {
    const size_t depth = path_.size();
    path_.insert(path_.end(), loop->indices().begin(), loop->indices().end());
    if (jumps(loop->blocks[0], Op::Break)) path_.push_back(nullptr);
    visit(loop->blocks[0]);
    path_.resize(depth);
  }

  /// Has the launch evaluate `check`, if `reached`, in the iteration where `excess` is greatest, or
  /// without one at `end` of every loop. Returns whether that stands for all iterations.
  bool add_witness(Node check, Node* reached, Node* excess, End end) {
    if (path_.size() > kLongestPath) return false;
    bool complete = true;
    for (auto step = path_.rbegin(); step != path_.rend(); ++step) {
      if (!*step) return false;
      if ((*step)->op != Op::Index) {
        reached = both(*step, reached);
        continue;
      }
      Node* index = *step;
      const std::optional<End> peak = excess ? peak_of(excess, index) : std::nullopt;
      const bool by_position =
          is_constant(index->step(), 1) &&
          (uses_member(check.condition(), index) || uses_member(reached, index));
      const bool tries_all =
          by_position && index->start()->range.low >= 0 && index->stop()->op == Op::Count;
      complete &= tries_all || ((peak || !varies_with(check.condition(), index)) &&
                                !varies_with(reached, index));
      Substitution substitute =
          by_position ? at_each_position(index, reached) : at_iteration(index, peak.value_or(end));
      check.args = substitute(check.args);
      reached = both(is_before(index->start(), index->stop()), substitute(reached));
      if (excess) excess = substitute(excess);
    }
    Node* holds = implies(reached, check.condition());
    if (is_constant(holds, true)) return complete;
    const auto is_uniform = [](const Node* node) { return node->uniform; };
    if (!holds->uniform || !std::all_of(check.args.begin(), check.args.end(), is_uniform))
      return false;
    if (known_.insert(holds).second)
      preconditions.push_back({holds, graph_.add(std::move(check), 0)});
    return complete;
  }

  bool hoist_check(const Node* check) {
    Node* always = graph_.boolean(true);
    if (add_witness(*check, always, nullptr, End::First) ||
        add_witness(*check, always, nullptr, End::Last))
      return true;
    Node* excess = excess_of(check->condition());
    return excess && add_witness(*check, always, excess, End::Last);
  }

  static Node bounds_check(const Node* access, int axis, Node* condition, Node* position) {
    const int hidden_axes = access->memory()->find<attr::Staged>() ? 1 : 0;
    const Message message = Message() << "index " << position << " is out of range for axis "
                                      << cat(axis - hidden_axes, " of ", describe(access->memory()),
                                             ", which has size ")
                                      << extents(access->memory())[axis];
    return {.op = Op::Check,
            .args = {condition, message.values[0], message.values[1]},
            .shape = condition->shape,
            .attributes = attr::Message{message.text},
            .where = access->where};
  }

  /// A boolean operation on operands that an access has already brought to one rank.
  Node* lanewise(Op op, const Nodes& args, Block& block) {
    Nodes shape;
    for (const Node* arg : args) {
      shape.resize(std::max(shape.size(), arg->shape.size()), graph_.integer(1));
      for (int axis = 0; axis < arg->rank(); ++axis) {
        if (!is_constant(arg->shape[axis], 1)) shape[axis] = arg->shape[axis];
      }
    }
    if (shape.empty()) return compute(op, args);
    return graph_.append(block, {.op = op, .dtype = DType::Bool, .args = args, .shape = shape});
  }

  void guard(Node* access, Block& block) {
    Node* const selected = access->mask();
    const Nodes sizes = extents(access->memory());
    Node* zero = graph_.integer(0);
    for (int axis = 0; axis < std::ssize(sizes); ++axis) {
      if (std::ranges::count(access->get<attr::MemoryAccess>().whole_axes, axis)) continue;
      Node* coordinate = access->coordinates()[axis];
      Node* size = sizes[axis];
      const std::optional<Reach> reach = reach_of(coordinate);
      Node* all_inside = graph_.boolean(false);
      if (reach) {
        // The middle test notices a sum that wrapped.
        Node* inside = both(both(less_equal(zero, reach->low), less_equal(reach->low, reach->high)),
                            less(reach->high, size));
        all_inside = implies(reach->any, inside);
        if (is_constant(all_inside, true)) continue;
        if (selected->rank() == 0) {
          Node* bad_position = select(less(reach->low, zero), reach->low, reach->high);
          Node check = bounds_check(access, axis, inside, bad_position);
          Node* reached = both(selected, reach->any);
          const bool below = add_witness(check, reached, mul(reach->low, -1), End::First);
          if (add_witness(check, reached, sub(reach->high, size), End::Last) && below) continue;
          check.set(Role::Condition, implies(reached, inside));
          graph_.append(block, std::move(check));
        }
      }
      Node* lanes = lanewise(Op::And,
                             {lanewise(Op::Le, {zero, coordinate}, block),
                              lanewise(Op::Lt, {coordinate, size}, block)},
                             block);
      if (!reach || selected->rank() > 0) {
        Node* lanes_pass = lanewise(Op::Or, {lanewise(Op::Not, {selected}, block), lanes}, block);
        Node* check = graph_.add(bounds_check(access, axis, lanes_pass, coordinate), block.scope);
        // One scalar test usually spares the search for a bad lane.
        block.nodes.push_back(reach ? graph_.add({.op = Op::If,
                                                  .args = {negation(all_inside)},
                                                  .blocks = {{{check}, block.scope}, {}}},
                                                 block.scope)
                                    : check);
      }
      access->set(Role::Mask, lanewise(Op::And, {access->mask(), lanes}, block));
    }
  }

  Graph& graph_;
  /// The loop indices and the conditions around the current statement. Null follows a possible
  /// jump.
  Nodes path_;
  std::unordered_set<const Node*> known_;
};

}  // namespace

std::vector<Precondition> guard_accesses(Graph& graph) {
  AccessGuard guard(graph);
  guard.visit(graph.body);
  return std::move(guard.preconditions);
}

}  // namespace tilewright::passes
