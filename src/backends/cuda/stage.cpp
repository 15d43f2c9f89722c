#include "backends/cuda/stage.h"

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "backends/cuda/codegen.h"
#include "backends/cuda/registers.h"
#include "backends/cuda/scatter.h"
#include "passes/bounds.h"

namespace tilewright::cuda {
namespace {

using namespace ir;

constexpr int64_t kMostPrivate = 64;         // elements of one buffer
constexpr int64_t kSharedBudget = 64 << 10;  // every card has 99 KiB
constexpr int64_t kNegligibleBytes = 1 << 10;

/// A thread gets 8 points: enough to repay its setup, and few enough that its registers leave room
/// for many other threads. It gets 16 of a large tile that is reduced, which then has fewer warps
/// to wait for.
int choose_threads(const Stage& stage) {
  constexpr double kMostThreads = 512;
  double points = 0;
  int warps = 0;
  walk(stage.body, [&](const Node* node) {
    if (node->op == Op::Nest) points = std::max(points, most_points(node));
    if (node->op != Op::MatMul) return;
    warps = std::max(warps, is_tiled(node) ? TiledProduct::best_warps(node, stage.whole_rows)
                                           : abi::kThreads / kWarp);
  });
  if (warps > 0) return warps * kWarp;
  // A loop tends to hold many values at once, and a larger block has fewer registers for a thread.
  const bool loops = contains(stage.body, [](const Node* node) { return is_loop(node->op); });
  if (points > passes::kMostInRegisters || (loops && points > 8 * abi::kThreads))
    return abi::kThreads;
  const bool reduces = contains(stage.body, [](const Node* node) { return node->op == Op::Fold; });
  const double wanted =
      reduces ? std::max(std::min<double>(points / 8, abi::kThreads), points / 16) : points / 8;
  return static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::clamp<double>(wanted, kWarp, kMostThreads))));
}

/// Whether each thread can compute all that is ever written to the buffer.
bool is_private(const Node* buffer, const std::vector<Use>& uses) {
  const std::optional<int64_t> size = constant_value(product(*buffer->graph, buffer->shape));
  return size && *size <= kMostPrivate && std::ranges::all_of(uses, [&](const Use& use) {
           const Node* node = use.access.node;
           if (use.statement->op == Op::MatMul) return false;
           return !use.access.writes ||
                  (node->op == Op::Fold ? *size == 1 && !passes::moving_axes(node)
                                        : use.statement->rank() == 0 && !is_atomic(node->update()));
         });
}

/// Whether the static bound of a buffer is about what it usually needs.
bool has_tight_bound(const Node* buffer) {
  return std::ranges::all_of(buffer->shape, [](const Node* extent) {
    const Range range = (extent->op == Op::Size ? extent->index()->step() : extent)->range;
    return range.high / 2 <= range.low;
  });
}

void place_in_shared_memory(Stage& stage, Nodes buffers, int64_t budget) {
  const auto is_operand = [](const Node* buffer) { return buffer->find<attr::Operand>(); };
  std::stable_partition(buffers.begin(), buffers.end(), is_operand);
  for (const Node* buffer : buffers) {
    if (stage.places.contains(buffer)) continue;
    const int64_t most = product(*buffer->graph, buffer->shape)->range.high;
    const int64_t size = size_of(buffer->dtype);
    const int64_t room = budget - stage.shared_bytes;
    // Lowering has left room for the operands.
    if (!is_operand(buffer) &&
        most > (has_tight_bound(buffer) ? room : std::min(room, kNegligibleBytes)) / size) {
      stage.places[buffer] = {MemorySpace::Spillable};
      continue;
    }
    stage.places[buffer] = {.space = MemorySpace::Shared, .offset = stage.shared_bytes};
    stage.shared_bytes += (most * size + 15) / 16 * 16;
  }
}

void place_buffers(Stage& stage, const std::unordered_set<const Node*>& persistent,
                   const passes::Layout& layout) {
  Nodes buffers;
  Uses uses;
  walk(stage.body, [&](Node* node) {
    if (node->op == Op::Buffer && !persistent.contains(node)) buffers.push_back(node);
    if (node->op == Op::Fold || scatters_in_turns(node))
      stage.shared_bytes = stage.threads * sizeof(int64_t);
    for (const Access& access : accesses_of(node)) uses[access.memory].push_back({node, access});
  });
  int64_t shared_budget = kSharedBudget;
  for (const Node* buffer : buffers) {
    if (buffer->find<attr::Staged>()) {
      stage.places[buffer] = {MemorySpace::Staged};
      // Only what can be spilled may compete with scratch and queues for room.
      shared_budget = 4 * kNegligibleBytes;
    } else if (is_private(buffer, uses[buffer])) {
      const int64_t elements = product(*buffer->graph, buffer->shape)->range.high;
      stage.places[buffer] = {MemorySpace::Private, std::max<int64_t>(elements, 1)};
    }
  }
  std::erase_if(buffers, [&](const Node* buffer) { return stage.places.contains(buffer); });
  allocate_registers(stage, buffers, uses, layout);
  place_in_shared_memory(stage, buffers, shared_budget);
}

/// The buffers that one stage declares and a later stage uses.
std::unordered_set<const Node*> persistent_buffers(const std::vector<Stage>& stages) {
  std::unordered_set<const Node*> persistent;
  for (const Stage& stage : stages) {
    std::unordered_set<const Node*> own;
    walk(stage.body, [&](const Node* node) {
      own.insert(node);
      for (const Access& access : accesses_of(node)) {
        if (!own.contains(access.memory)) persistent.insert(access.memory);
      }
    });
  }
  return persistent;
}

}  // namespace

MemorySpace Stage::space_of(const Node* memory) const {
  const auto place = places.find(memory);
  return place == places.end() ? MemorySpace::Workspace : place->second.space;
}

std::vector<Stage> split_into_stages(Graph& graph, const passes::Layout& layout) {
  std::vector<Stage> stages;
  Block serial;
  const auto add_stage = [&](Node* loop, const Block& body) {
    if (!body.nodes.empty()) stages.push_back({loop, body});
    serial = {};
  };
  for (Node* node : graph.body.nodes) {
    if (node->op != Op::Parallel) {
      serial.nodes.push_back(node);
      continue;
    }
    add_stage(nullptr, serial);
    add_stage(node, node->blocks[0]);
  }
  add_stage(nullptr, serial);
  const std::unordered_set<const Node*> persistent = persistent_buffers(stages);
  for (Stage& stage : stages) {
    stage.whole_rows = wants_whole_rows(stage.body);
    stage.threads = choose_threads(stage);
    const Nodes bounds = {graph.integer(0), graph.integer(stage.threads), graph.integer(1)};
    stage.thread = graph.add({.op = Op::Index, .dtype = DType::Int64, .args = bounds}, 0);
    place_buffers(stage, persistent, layout);
  }
  return stages;
}

}  // namespace tilewright::cuda
