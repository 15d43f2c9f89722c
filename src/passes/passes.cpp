#include "passes/passes.h"

#include <algorithm>

#include "ir/limits.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "support/stack.h"
#include "support/text.h"

namespace tilewright::passes {
namespace {

using ir::Graph;

struct Pass {
  std::string_view name;
  std::function<void(Graph&)> run;  ///< Empty if the processor does not need it.
};
using Passes = std::vector<Pass>;

Passes safety_passes(const TileScales& scales, std::vector<Precondition>& preconditions) {
  return {
      {"expand_staging", expand_staging},
      {"remove_dead_code", remove_dead_code},
      {"choose_tile_sizes", [&](Graph& g) { choose_tile_sizes(g, scales); }},
      {"guard_accesses", [&](Graph& g) { preconditions = guard_accesses(g); }},
      {"lower_descending_loops", lower_descending_loops},
      {"fuse_dots", fuse_dots},
  };
}

Passes lowering_passes(const Layout& layout, Assumptions* gpu) {
  const Processor processor = gpu ? Processor::Gpu : Processor::Cpu;
  const auto only_on = [&](Processor wanted, const std::function<void(Graph&)>& pass) {
    return processor == wanted ? pass : nullptr;
  };
  using enum Processor;
  return {
      {"lower_carried_values", lower_carried_values},
      {"flatten_ragged_loops", flatten_ragged_loops},
      {"drop_waits", only_on(Cpu, drop_waits)},
      {"widen_tiles", only_on(Cpu, [&](Graph& g) { widen_tiles(g, layout); })},
      {"retile_products", only_on(Gpu, [=](Graph& g) { retile_products(g, *gpu); })},
      {"specialise_sizes", only_on(Gpu, [=](Graph& g) { specialise_sizes(g, *gpu); })},
      {"prove_checks", only_on(Gpu, [=](Graph& g) { prove_checks(g, *gpu); })},
      {"fuse_dots", only_on(Gpu, fuse_dots)},
      {"merge_loads", only_on(Gpu, [&](Graph& g) { merge_loads(g, layout); })},
      {"privatise_accumulators",
       [=, &layout](Graph& g) { privatise_accumulators(g, layout, gpu); }},
      {"legalise_dots", [=, &layout](Graph& g) { legalise_dots(g, layout, processor); }},
      {"specialise_thin_dots", only_on(Cpu, [&](Graph& g) { specialise_thin_dots(g, layout); })},
      {"remove_dead_code", remove_dead_code},
      {"lower_to_nests", [=, &layout](Graph& g) { lower_to_nests(g, layout, gpu); }},
      {"pipeline_operands",
       only_on(Gpu, [=, &layout](Graph& g) { pipeline_operands(g, layout, *gpu); })},
      {"fuse_nests", [&](Graph& g) { fuse_nests(g, layout); }},
      {"remove_dead_code", remove_dead_code},
      {"separate_sinks", only_on(Gpu, separate_sinks)},
      {"estimate_work", only_on(Cpu, estimate_work)},
      {"prefetch_tiles", only_on(Cpu, prefetch_tiles)},
  };
}

void run(std::span<const Pass> passes, Graph& graph) {
  if (stack_is_low(ir::kStackForNesting)) return on_new_stack([&] { return run(passes, graph); });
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

ir::Node* Layout::unit_coordinate(const ir::Node* access) const {
  const ir::Node* memory = access->memory();
  const int axis = memory->op == ir::Op::Tensor ? parameters[memory->parameter()].unit_axis : -1;
  return axis == 0 || access->coordinates().empty() ? nullptr : access->coordinates().end()[axis];
}

WrittenTensors::WrittenTensors(const ir::Block& block, const Layout& layout) : layout_(layout) {
  walk(block, [&](const ir::Node* node) {
    if ((node->op == ir::Op::Store || node->op == ir::Op::Write) &&
        node->memory()->op == ir::Op::Tensor)
      memories_.insert(layout.parameters[node->memory()->parameter()].memory);
  });
}

bool WrittenTensors::leave_constant(const ir::Node* memory) const {
  return memory->op == ir::Op::Tensor &&
         !memories_.contains(layout_.parameters[memory->parameter()].memory);
}

std::vector<Precondition> make_safe(Graph& graph, const TileScales& scales) {
  std::vector<Precondition> preconditions;
  run(safety_passes(scales, preconditions), graph);
  return preconditions;
}

void lower(Graph& graph, const Layout& layout, Assumptions* gpu) {
  run(lowering_passes(layout, gpu), graph);
}

std::string text_after(std::string_view name, const Graph& written, const TileScales& scales,
                       const Layout& layout, Assumptions* gpu) {
  std::vector<Precondition> preconditions;
  Passes passes = safety_passes(scales, preconditions);
  for (const Pass& pass : lowering_passes(layout, gpu)) {
    if (pass.run) passes.push_back(pass);
  }
  const auto is_wanted = [&](const Pass& pass) { return name == "all" || name == pass.name; };
  if (std::ranges::none_of(passes, is_wanted)) {
    throw ArgumentError(cat("target names the pass '", name,
                            "', which this processor does not run; use 'all' or one of ",
                            join(passes, ", ", [](const Pass& pass) { return pass.name; })));
  }
  const std::shared_ptr<Graph> graph = written.clone();
  std::string text;
  for (const Pass& pass : passes) {
    run({&pass, 1}, *graph);
    if (is_wanted(pass))
      text += cat(text.empty() ? "" : "\n", "# after ", pass.name, "\n", ir::to_text(*graph));
  }
  return text;
}

}  // namespace tilewright::passes
