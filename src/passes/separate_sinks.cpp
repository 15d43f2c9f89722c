// Threads must walk a nest in the order that its folds need, and a scatter in the order of its
// points. Since all of a nest's reads come before its writes, and no other sink touches their
// memory, either can run ahead of it, in a nest of its own.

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
  const auto run_ahead = [&](const Nodes& group) {
    if (group.size() == sinks.size()) return;
    Node ahead = *nest;
    ahead.blocks[0].nodes = group;
    nest->graph->append(block, std::move(ahead));
    for (Node* sink : group) std::erase(sinks, sink);
  };
  std::map<unsigned, Nodes> folds;
  for (Node* sink : Nodes(sinks)) {
    if (scatters(sink)) run_ahead({sink});
    if (sink->op == Op::Fold) folds[moving_axes(sink)].push_back(sink);
  }
  if (!folds.empty()) folds.erase(folds.begin());
  for (const auto& group : folds) run_ahead(group.second);
}

}  // namespace

void separate_sinks(Graph& graph) { rewrite(graph.body, separate); }

}  // namespace tilewright::passes
