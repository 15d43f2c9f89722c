// A tile is read from memory in one nest, worked on in cache by the next, and written by the last.
// Left so, memory idles while the core computes. Here the computing nests fetch what comes next.

#include <algorithm>
#include <array>
#include <set>

#include "passes/bounds.h"
#include "passes/cost.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

constexpr int64_t kMostElementsAhead = 1 << 16;  // more would evict the tile that is in use
constexpr int kHidesLatency = 16;                // the cost of a nest that is worth it on its own

/// Whether `access` runs through a tensor in order, at addresses that the loop indices fix.
bool is_stream(const Node* access, const Node* nest) {
  if (access->memory()->op != Op::Tensor) return false;
  const auto is_data = [](const Node* node) { return node->op == Op::Read || node->op == Op::Let; };
  if (depends_on(access->offset(), is_data) || depends_on(access->memory(), is_data)) return false;
  const Node* step = slope(access->offset(), nest_axis(*nest->graph, nest->rank() - 1));
  return step && is_constant(step, 1);
}

void add_prefetch(Node* nest, Node* memory, Node* offset) {
  Block& sinks = nest->blocks[0];
  Graph& graph = *nest->graph;
  sinks.nodes.push_back(
      graph.add({.op = Op::Prefetch, .args = {memory, graph.boolean(true), offset}}, sinks.scope));
}

/// Whether one nest's addresses make sense in the other. Through a queue, equal lengths do not look
/// equal, and a wrong guess costs little.
bool run_alike(const Node* a, const Node* b) {
  return a->shape == b->shape || (a->rank() == 1 && b->rank() == 1);
}

/// `nests` run alike, in the body of the loop over `index`.
void prefetch_among(const Nodes& nests, Node* index) {
  Graph& graph = *index->graph;
  Node* busiest = *std::max_element(nests.begin(), nests.end(), [](const Node* a, const Node* b) {
    return cost_per_point(a) < cost_per_point(b);
  });
  if (nests.size() == 1 && cost_per_point(busiest) < kHidesLatency) return;
  Node* fits = less_equal(product(graph, busiest->shape), graph.integer(kMostElementsAhead));
  Substitution next;
  next.bind(tile_extent(index), tile_extent(index));  // a Size needs the index itself
  next.bind(index, add(index, select(fits, index->step(), graph.integer(0))));

  std::set<std::pair<Node*, Node*>> seen;
  std::vector<std::array<Node*, 3>> wanted;
  for (size_t i = 0; i < nests.size(); ++i) {
    const auto note = [&](Node* access) {
      if ((access->op != Op::Read && access->op != Op::Write) || !is_stream(access, nests[i]))
        return;
      Node* memory = access->memory();
      if (!varies_with(access->offset(), index) && !varies_with(memory, index)) return;
      if (!seen.emplace(memory, access->offset()).second) return;
      if (access->op == Op::Write && i > 0) {
        wanted.push_back({nests[i - 1], memory, access->offset()});
      } else {
        wanted.push_back({busiest, next(memory), next(access->offset())});
      }
    };
    for (Node* sink : nests[i]->blocks[0].nodes) {
      for (Node* operand : sink->args) walk_expression(operand, note);
      note(sink);
    }
  }
  for (const auto& entry : wanted) add_prefetch(entry[0], entry[1], entry[2]);
}

}  // namespace

void prefetch_tiles(Graph& graph) {
  walk(graph.body, [](Node* loop) {
    if (loop->op != Op::Parallel && loop->op != Op::For) return;
    std::vector<Nodes> groups;
    for (Node* node : loop->blocks[0].nodes) {
      if (node->op != Op::Nest || node->rank() == 0) continue;
      const auto alike = std::find_if(groups.begin(), groups.end(), [&](const Nodes& nests) {
        return run_alike(nests[0], node);
      });
      (alike == groups.end() ? groups.emplace_back() : *alike).push_back(node);
    }
    for (const Nodes& nests : groups) prefetch_among(nests, loop->indices().back());
  });
}

}  // namespace tilewright::passes
