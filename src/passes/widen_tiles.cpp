// Tile sizes are chosen before the layout is known, or by the kernel's author. A tile that is
// narrow along the contiguous axis wastes vector lanes and cache lines, and a small one makes a
// product pack its operands again and again. Merging parallel iterations changes no bit of any
// result, so how many are merged may follow the number of threads.

#include <algorithm>
#include <unordered_set>

#include "passes/bounds.h"
#include "passes/merging.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

// In elements along the widened axis.
constexpr int64_t kWidestVector = 16;
constexpr int64_t kTwoCacheLines = 32;
constexpr int64_t kTransposedRun = 64;
constexpr int64_t kOnePage = 1024;
constexpr int64_t kProductSide = 512;

constexpr int64_t kReusedElements = 1 << 16;  // a few such tiles fit a second-level cache

/// How the body of a parallel loop uses one index. The *depth* of a statement counts the loops and
/// the other axes that it runs over, and so says which statements take the time.
class Traffic {
 public:
  Traffic(const Block& body, Node* index, const Layout& layout)
      : index_(index), layout_(layout), volume_(index->graph->integer(1)) {
    visit(body, 0);
  }

  /// The widest tile that is worth having, or null if a wider one would not help.
  Node* best_width() const {
    Graph& graph = *index_->graph;
    if (accumulates_) return nullptr;  // the order of its sums follows the iterations
    if (has_product_) return spans_product_ ? graph.integer(kProductSide) : nullptr;
    const bool is_one_run = deepest_ == 0 && !is_constant(index_->step(), 1);
    if (contiguous_ < std::max(deepest_, strided_) || is_one_run) return nullptr;
    Node* widest = graph.integer(strided_ == contiguous_ ? kTransposedRun : kOnePage);
    if (reused_ < contiguous_) return widest;
    return min(max(floordiv(graph.integer(kReusedElements), volume_), kTwoCacheLines), widest);
  }

 private:
  void visit(const Block& block, int loops) {
    for (const Node* node : block.nodes) {
      for (const Block& inner : node->blocks) visit(inner, loops + is_loop(node->op));
      Nodes others = long_extents(node->shape);
      std::erase(others, tile_extent(index_));
      const int depth = loops + static_cast<int>(others.size());
      if (!others.empty()) deepest_ = std::max(deepest_, depth);
      if (node->op == Op::Load || node->op == Op::Store) note_access(node, depth);
      if (node->op == Op::Dot) note_product(node);

      const auto follows_a_reduction = [&](const Node* operand) {
        return after_reduction_.contains(operand);
      };
      if (kind_of(node->op) == OpKind::Reduction ||
          std::ranges::any_of(node->args, follows_a_reduction)) {
        after_reduction_.insert(node);
        if (others.empty()) continue;
        reused_ = std::max(reused_, depth);
        for (Node*& extent : others) extent = typical(extent, kOnePage);
        volume_ = max(volume_, product(*index_->graph, others));
      }
    }
  }

  void note_access(const Node* access, int depth) {
    accumulates_ |= access->update() == Update::Accumulate;
    const auto moves = [&](const Node* coordinate) { return varies_with(coordinate, index_); };
    if (access->memory()->op != Op::Tensor || std::ranges::none_of(access->coordinates(), moves))
      return;
    Node* unit = layout_.unit_coordinate(access);
    if (is_unit_ramp(unit)) unit = unit->start();
    int& deepest = unit && has_slope(unit, index_, 1) ? contiguous_ : strided_;
    deepest = std::max(deepest, depth);
  }

  void note_product(const Node* dot) {
    has_product_ = true;
    spans_product_ |= std::ranges::count(std::span(dot->shape).last(2), tile_extent(index_)) > 0;
  }

  Node* index_;
  const Layout& layout_;
  // The greatest depths of some kinds of statement.
  int deepest_ = 0;      ///< Any that has other axes.
  int contiguous_ = -1;  ///< An access that is contiguous along the index.
  int strided_ = -1;     ///< Any other access that moves with it.
  int reused_ = -1;      ///< A tile that needs a reduction's result, and so a second pass.
  Node* volume_;         ///< The elements of the largest such tile, for each position.
  std::unordered_set<const Node*> after_reduction_;
  bool accumulates_ = false;
  bool has_product_ = false;
  bool spans_product_ = false;
};

Node* round_up(Node* size, Node* unit) { return mul(ceildiv(size, unit), unit); }

/// A multiple of the step of `index` that is about `widest`, if that leaves enough tasks.
Node* shared_step(const Node* loop, Node* index, Node* widest) {
  Graph& graph = *index->graph;
  // Products take long enough to repay some slack. Otherwise long runs of memory matter more.
  const int64_t tasks_per_thread = is_constant(widest, kProductSide) ? 2 : 1;
  Node* other_tasks = graph.integer(1);
  for (Node* other : loop->indices()) {
    if (other != index) other_tasks = mul(other_tasks, trip_count(other));
  }
  Node* threads = graph.intern({.op = Op::Threads, .dtype = DType::Int64});
  Node* length = max(sub(index->stop(), index->start()), 1);
  Node* pieces =
      max(ceildiv(mul(threads, tasks_per_thread), max(other_tasks, 1)), ceildiv(length, widest));
  Node* width = round_up(ceildiv(length, max(pieces, 1)), graph.integer(kWidestVector));
  return max(round_up(width, index->step()), kWidestVector);
}

void widen_parallel_loop(Node* loop, const Layout& layout) {
  for (size_t i = loop->indices().size(); i-- > 0;) {
    Node* index = loop->indices()[i];
    Node* widest = Traffic(loop->blocks[0], index, layout).best_width();
    if (!widest) continue;
    Node* wide = with_step(index, shared_step(loop, index, widest));
    if (is_constant(index->step(), 1) ? batch_iterations(loop, index, wide)
                                      : is_pointwise(loop, index))
      replace_index(loop, index, wide);
  }
}

/// The CPU's product cuts its operands into blocks by itself, so steps whose size the author left
/// open are needed only to keep a computed operand small.
void widen_product_loop(Node* loop, const std::vector<int>& users) {
  Graph& graph = *loop->graph;
  const Nodes& body = loop->blocks[0].nodes;
  const auto is_dot = [](const Node* node) { return node->op == Op::Dot; };
  if (loop->index()->step()->op != Op::TileSize || body.size() > kLongestProductLoop ||
      std::ranges::none_of(body, is_dot) || !only_sums_products(loop, users))
    return;
  Node* keeps_nothing = graph.boolean(true);
  for (const Node* dot : body) {
    for (const Role role : {Role::Left, Role::Right}) {
      if (is_dot(dot) && !is_plain_view(dot->operand(role)))
        keeps_nothing = both(keeps_nothing, is_thin(dot, role));
    }
  }
  Node* step = select(keeps_nothing, graph.integer(kMaxChosenTileSize), loop->index()->step());
  replace_index(loop, loop->index(), with_step(loop->index(), step));
}

}  // namespace

void widen_tiles(Graph& graph, const Layout& layout) {
  for (Node* statement : graph.body.nodes) {
    if (statement->op == Op::Parallel) widen_parallel_loop(statement, layout);
  }
  const std::vector<int> users = count_users(graph);
  walk(graph.body, [&](Node* node) {
    if (node->op == Op::For) widen_product_loop(node, users);
  });
}

}  // namespace tilewright::passes
