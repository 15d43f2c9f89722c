// A tile is either computed wherever it is used, or *kept* in a buffer.
//
// A tile is kept when it has to be (reductions, products), when computing it again would cost more
// than reading it back, or when it is a load whose memory changes before it is used.
//
// A tile that is not kept is computed once for each *view* of it: each chain of slices, transposes
// and the like that leads to it from a statement. Views multiply from one step of a stencil to the
// next, so a tile is kept too if it has several and combines several itself, or has many.

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "passes/bounds.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

constexpr int kWorthKeeping = 8;
constexpr size_t kMostViews = 4;

bool is_stretched(const Node* operand, const Node* user) {
  return long_extents(operand->shape).size() < long_extents(user->shape).size();
}

bool moves_last_axis(const Node* node) {
  return node->op == Op::Permute && node->get<attr::Permutation>().order.back() != node->rank() - 1;
}

/// A GPU reads such a block by rows first, so that its loads coalesce.
bool transposes_a_block(const Node* node) {
  constexpr int64_t kShortestBlock = 16;
  return moves_last_axis(node) && (node->shape.back()->op == Op::Size ||
                                   constant_value(node->shape.back()) >= kShortestBlock);
}

class ScratchPlanner {
 public:
  ScratchPlanner(const Graph& graph, const Layout& layout, Processor processor)
      : layout_(layout), on_gpu_(processor == Processor::Gpu) {
    number(graph.body, {});
    for (auto node = order_.rbegin(); node != order_.rend(); ++node) decide(*node);
  }

  std::unordered_set<const Node*> kept;

 private:
  struct Facts {
    int position = 0;
    int end = 0;             ///< The position of the last node inside it.
    Nodes loops;             ///< The loops around it, outermost first.
    int cost = 0;            ///< The cost of computing an element from what is in memory.
    int rearrangements = 0;  ///< Slices and transposes of tiles that this takes, up to 2.

    std::set<int> sinks;    ///< Positions of the statements that would compute it.
    std::set<int> views;    ///< The numbers of its views, until there are too many.
    bool repeated = false;  ///< Some sink computes an element several times.
    bool moved = false;     ///< Some sink uses an element at another point of the tile.
    bool required = false;
  };

  void number(const Block& block, Nodes loops) {
    for (Node* node : block.nodes) {
      Facts& facts = facts_[node];
      facts.position = static_cast<int>(order_.size());
      facts.loops = loops;
      facts.cost = inline_cost(node);
      facts.rearrangements = count_rearrangements(node);
      order_.push_back(node);
      if (node->op == Op::Store) stores_[alias_class(node->memory())].push_back(facts.position);
      if (is_loop(node->op)) loops.push_back(node);
      for (const Block& inner : node->blocks) number(inner, loops);
      if (is_loop(node->op)) loops.pop_back();
      facts.end = static_cast<int>(order_.size()) - 1;
    }
  }

  static bool is_tile(const Node* node) {
    return node->rank() > 0 && !node->floats && !node->is_memory();
  }
  static bool is_always_kept(const Node* node) { return kind_of(node->op) == OpKind::Reduction; }

  /// The same for two memories exactly if they may alias.
  const void* alias_class(const Node* memory) const {
    if (memory->op != Op::Tensor) return memory;
    return &layout_.parameters[layout_.parameters[memory->parameter()].memory];
  }

  /// Whether the load can take neighbours in memory together. Only the CPU can choose the axis,
  /// and shuffle every second element into place.
  bool is_contiguous(const Node* load) const {
    if (load->coordinates().empty()) return true;
    const Node* unit = layout_.unit_coordinate(load);
    if (on_gpu_) return is_unit_ramp(unit) && unit == load->coordinates().back();
    return unit && unit->op == Op::Ramp && std::abs(unit->get<attr::Ramp>().step) <= 2;
  }

  int inline_cost(const Node* node) {
    if (is_always_kept(node)) return 1;
    int cost = info(node->op).cost;
    if (node->op == Op::Load && !is_contiguous(node)) cost = kWorthKeeping;
    if (on_gpu_ && moves_last_axis(node)) cost = kWorthKeeping;
    for (const Node* arg : node->args) {
      if (!is_tile(arg)) continue;
      // A costly operand that is broadcast will be kept itself.
      const bool is_kept =
          facts_[arg].cost >= kWorthKeeping && is_elementwise(node->op) && is_stretched(arg, node);
      cost += is_kept ? 1 : facts_[arg].cost;
    }
    return std::min(cost, kWorthKeeping);
  }

  int count_rearrangements(const Node* node) {
    if (is_always_kept(node)) return 0;
    int count = node->op == Op::Permute || (node->op == Op::Load && is_tile(node->memory()));
    for (const Node* arg : node->args) {
      if (is_tile(arg)) count += facts_[arg].rearrangements;
    }
    return std::min(count, 2);
  }

  /// Whether a store may change what `load` read before one of its sinks has used it.
  bool is_overwritten(const Node* load) {
    const Facts& facts = facts_[load];
    const std::vector<int>& stores = stores_[alias_class(load->memory())];
    const auto next = std::upper_bound(stores.begin(), stores.end(), facts.position);
    for (const int position : facts.sinks) {
      const Node* sink = order_[position];
      const Nodes& loops = facts_[sink].loops;
      const bool in_inner_loop = loops.size() > facts.loops.size();
      const int last = in_inner_loop ? facts_[loops[facts.loops.size()]].end : position;
      for (auto at = next; at != stores.end() && *at <= last; ++at) {
        const Node* store = order_[*at];
        const bool in_place =
            store == sink && !in_inner_loop && !facts.moved && same_elements(load, store);
        if (!in_place) return true;
      }
    }
    return false;
  }

  /// `dot` transposes as it packs.
  bool feeds_only_dots(const Node* tile) {
    const std::set<int>& sinks = facts_[tile].sinks;
    return std::all_of(sinks.begin(), sinks.end(), [&](int at) { return is_product(order_[at]); });
  }

  /// Whether a GPU should load a tile once for several statements. A product copies its own, and
  /// float64 would crowd out the arithmetic.
  bool suits_registers(const Node* load) {
    const std::set<int>& sinks = facts_[load].sinks;
    return on_gpu_ && sinks.size() > 1 && load->memory()->op == Op::Tensor &&
           load->dtype != DType::Float64 &&
           product(*load->graph, load->shape)->range.high <= kMostInRegisters &&
           std::ranges::none_of(sinks, [&](int at) { return is_product(order_[at]); });
  }

  static bool is_product(const Node* sink) {
    return sink->op == Op::Dot || (sink->op == Op::Store && sink->stored()->find<attr::InPlace>());
  }

  bool must_keep(const Node* tile) {
    const Facts& facts = facts_[tile];
    if (tile->find<attr::InPlace>()) return false;
    if (facts.required || is_always_kept(tile)) return true;
    // A GPU would rather compute a long tile twice than write it to its main memory.
    const bool is_long =
        on_gpu_ && product(*tile->graph, tile->shape)->range.low > kMostInRegisters;
    const bool recomputed = facts.repeated || facts.sinks.size() > (is_long ? 2U : 1U) ||
                            facts.views.size() > kMostViews;
    const bool multiplies = facts.rearrangements > 1 && facts.views.size() > facts.sinks.size();
    // A reshape costs nothing itself, so its source is the better one to keep.
    if (tile->op != Op::Reshape && (multiplies || (facts.cost >= kWorthKeeping && recomputed)))
      return true;
    return tile->op == Op::Load && tile->memory()->is_memory() &&
           (suits_registers(tile) || is_overwritten(tile));
  }

  /// Gives an operand the views of its user. Unless it is `aligned` with that, they are new ones.
  void inherit_views(Facts& operand, const std::set<int>& views, bool aligned) {
    for (const int view : views) {
      if (operand.views.size() <= kMostViews) operand.views.insert(aligned ? view : ++views_);
    }
  }

  // Users come later in the program, so all of a tile's are known when its turn comes.
  void decide(const Node* node) {
    const bool is_value = has_result(node->op) && is_tile(node);
    if (is_value && must_keep(node)) kept.insert(node);
    const bool is_sink = !is_value || kept.contains(node);
    const Facts& user = facts_[node];
    const std::set<int> views = is_sink ? std::set{++views_} : user.views;
    for (size_t i = 0; i < node->args.size(); ++i) {
      const Node* arg = node->args[i];
      if (!is_tile(arg)) continue;
      Facts& facts = facts_[arg];
      const bool is_source = node->op == Op::Load && i == 0;
      const bool aligned = is_elementwise(node->op) || node->op == Op::Store ||
                           node->op == Op::Check || node->op == Op::Broadcast ||
                           (node->op == Op::Load && !is_source);
      const bool stretched = aligned && is_stretched(arg, node);
      const bool in_inner_loop = user.loops.size() > facts.loops.size();
      facts.repeated |= stretched || in_inner_loop || (!is_sink && user.repeated);
      facts.moved |= stretched || !aligned || (!is_sink && user.moved);
      inherit_views(facts, views, aligned && !stretched);
      if (is_sink) {
        facts.sinks.insert(user.position);
      } else {
        facts.sinks.insert(user.sinks.begin(), user.sinks.end());
      }
      // A masked lane of a tile has no value to compute.
      facts.required |= is_source && !is_constant(node->mask(), true);
      facts.required |= node->op == Op::Reshape && merges_last_axis(node);
      facts.required |= on_gpu_ && transposes_a_block(node) && !feeds_only_dots(node);
      facts.required |= !on_gpu_ && node->op == Op::Dot && !is_plain_view(arg);
    }
  }

  const Layout& layout_;
  const bool on_gpu_;
  Nodes order_;
  std::unordered_map<const Node*, Facts> facts_;
  std::map<const void*, std::vector<int>> stores_;  ///< Their positions, by alias class.
  int views_ = 0;
};

}  // namespace

std::unordered_set<const Node*> plan_scratch(const Graph& graph, const Layout& layout,
                                             Processor processor) {
  return ScratchPlanner(graph, layout, processor).kept;
}

}  // namespace tilewright::passes
