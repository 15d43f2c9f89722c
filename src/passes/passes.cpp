#include "passes/passes.h"

#include "ir/limits.h"
#include "ir/verifier.h"
#include "support/stack.h"

namespace tilewright::passes {
namespace {

struct Pass {
  std::string_view name;
  std::function<void(ir::Graph&)> run;
};

void run_in_order(ir::Graph& graph, std::initializer_list<Pass> passes) {
  if (stack_is_low(ir::kStackForNesting))
    return on_new_stack([&] { return run_in_order(graph, passes); });
  for (const Pass& pass : passes) {
    if (!pass.run) continue;
    pass.run(graph);
    graph.memos.clear();
    ir::verify(graph, pass.name);
  }
}

}  // namespace

bool Layout::may_alias(const ir::Node* a, const ir::Node* b) const {
  if (a->op != ir::Op::Tensor || b->op != ir::Op::Tensor) return a == b;
  return parameters[a->parameter()].memory == parameters[b->parameter()].memory;
}

std::vector<Precondition> make_safe(ir::Graph& graph, const TileScales& scales) {
  std::vector<Precondition> preconditions;
  run_in_order(graph,
               {
                   {"expand_staging", expand_staging},
                   {"remove_dead_code", remove_dead_code},
                   {"choose_tile_sizes", [&](ir::Graph& g) { choose_tile_sizes(g, scales); }},
                   {"guard_accesses", [&](ir::Graph& g) { preconditions = guard_accesses(g); }},
                   {"fuse_dots", fuse_dots},
               });
  return preconditions;
}

void lower(ir::Graph& graph, const Layout& layout, Processor processor) {
  const auto only_on = [&](Processor wanted, void (*pass)(ir::Graph&)) {
    return processor == wanted ? pass : nullptr;
  };
  using enum Processor;
  run_in_order(graph,
               {
                   {"lower_carried_values", lower_carried_values},
                   {"drop_waits", only_on(Cpu, drop_waits)},
                   {"legalise_dots", [&](ir::Graph& g) { legalise_dots(g, processor); }},
                   {"privatise_accumulators",
                    [&](ir::Graph& g) { privatise_accumulators(g, layout, processor); }},
                   {"remove_dead_code", remove_dead_code},
                   {"lower_to_nests", [&](ir::Graph& g) { lower_to_nests(g, layout, processor); }},
                   {"fuse_nests", [&](ir::Graph& g) { fuse_nests(g, layout); }},
                   {"remove_dead_code", remove_dead_code},
                   {"separate_folds", only_on(Gpu, separate_folds)},
                   {"estimate_work", only_on(Cpu, estimate_work)},
                   {"prefetch_tiles", only_on(Cpu, prefetch_tiles)},
               });
}

}  // namespace tilewright::passes
