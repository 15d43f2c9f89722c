// A GPU's product wants a large tile of the result, so that each operand that it fetches is used
// many times, and short steps, so that several of them fit in shared memory at once. A kernel gets
// both if its results cannot depend on where its tiles begin and end.

#include <algorithm>

#include "passes/assumptions.h"
#include "passes/lower_products.h"
#include "passes/merging.h"

namespace tilewright::passes {
namespace {

using namespace ir;

constexpr int64_t kGpuProductSide = 128;
constexpr int64_t kEnoughBlocks = 128;  // for every multiprocessor of a large card

Nodes dots_in(const Node* loop) {
  Nodes dots;
  walk(loop->blocks[0], [&](Node* node) {
    if (node->op == Op::Dot) dots.push_back(node);
  });
  return dots;
}

/// The step of a loop if that is a constant, and otherwise 0.
int64_t fixed_step(const Node* index) {
  const Node* step = index->step();
  return constant_value(step->op == Op::TileSize ? step->input() : step).value_or(0);
}

void enlarge_result(Node* loop, Assumptions& assumptions) {
  const Nodes dots = dots_in(loop);
  if (dots.size() != 1 || dots[0]->dtype != DType::Float32) return;
  const Node* dot = dots[0];
  // A long float32 product keeps three copies of its sums, which would not fit in registers.
  if (!suits_tensor_cores(dot) && dot->left()->shape.back()->op != Op::Size) return;
  const Nodes sides(dot->shape.end() - 2, dot->shape.end());
  if (std::ranges::any_of(sides, [](const Node* side) { return side->op != Op::Size; })) return;
  for (size_t i = 0; i < loop->indices().size(); ++i) {
    Node* index = loop->indices()[i];
    const int64_t step = fixed_step(index);
    if (step == 0 || step >= kGpuProductSide || kGpuProductSide % step != 0 ||
        std::ranges::count(sides, tile_extent(index)) == 0 || !is_pointwise(loop, index))
      continue;
    Node* needed = loop->graph->integer(kEnoughBlocks * kGpuProductSide / step);
    if (assumptions.holds(less_equal(needed, iteration_count(loop))))
      replace_index(loop, index, with_step(index, loop->graph->integer(kGpuProductSide)));
  }
}

void shorten_steps(Node* loop, const std::vector<int>& users) {
  if (loop->blocks[0].nodes.size() > kLongestProductLoop) return;
  const Nodes dots = dots_in(loop);
  if (dots.empty() || dots[0]->dtype != DType::Float32) return;
  const int64_t step = depth_of_a_step(suits_tensor_cores(dots[0]));
  if (fixed_step(loop->index()) > step && only_sums_products(loop, users))
    replace_index(loop, loop->index(), with_step(loop->index(), loop->graph->integer(step)));
}

}  // namespace

void retile_products(Graph& graph, Assumptions& assumptions) {
  for (Node* statement : graph.body.nodes) {
    if (statement->op == Op::Parallel) enlarge_result(statement, assumptions);
  }
  const std::vector<int> users = count_users(graph);
  walk(graph.body, [&](Node* node) {
    if (node->op == Op::For) shorten_steps(node, users);
  });
}

}  // namespace tilewright::passes
