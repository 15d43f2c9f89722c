// Threads must walk a nest in the order that its folds need. Since all of a nest's reads come
// before its writes, any fold can run ahead of it, in a nest of its own.

#include <algorithm>
#include <map>
#include <utility>

#include "passes/bounds.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

void separate(Node* nest, Block& block) {
  Nodes& sinks = nest->blocks[0].nodes;
  std::map<unsigned, Nodes> folds;
  for (Node* sink : sinks) {
    if (sink->op == Op::Fold) folds[moving_axes(sink)].push_back(sink);
  }
  if (!folds.empty() && std::none_of(sinks.begin(), sinks.end(), scatters))
    folds.erase(folds.begin());
  for (const auto& group : folds) {
    Node ahead = *nest;
    ahead.blocks[0].nodes = group.second;
    nest->graph->append(block, std::move(ahead));
    for (Node* fold : group.second) std::erase(sinks, fold);
  }
}

void separate_in(Block& block) {
  for (Node* node : std::exchange(block.nodes, {})) {
    if (node->op == Op::Nest) separate(node, block);
    for (Block& inner : node->blocks) separate_in(inner);
    block.nodes.push_back(node);
  }
}

}  // namespace

void separate_folds(Graph& graph) { separate_in(graph.body); }

}  // namespace tilewright::passes
