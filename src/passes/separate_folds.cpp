// Threads must walk a nest in the order that its folds need. Since all of a nest's reads come
// before its writes, any fold can run ahead of it, in a nest of its own.

#include <algorithm>
#include <map>

#include "passes/bounds.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

void separate(Node* nest, Block& block) {
  if (nest->op != Op::Nest) return;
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

}  // namespace

void separate_folds(Graph& graph) { rewrite(graph.body, separate); }

}  // namespace tilewright::passes
