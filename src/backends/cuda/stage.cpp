#include "backends/cuda/stage.h"

#include <algorithm>
#include <unordered_set>

#include "backends/cuda/accesses.h"
#include "backends/cuda/codegen.h"
#include "passes/bounds.h"

namespace tilewright::cuda {
namespace {

using namespace ir;

constexpr int64_t kMostPrivate = 64;         // elements of one buffer
constexpr int64_t kRegisterBudget = 96;      // of the 255 that a thread may have
constexpr int64_t kSharedBudget = 64 << 10;  // every card has 99 KiB
constexpr int64_t kNegligibleBytes = 1 << 10;

struct Use {
  const Node* statement;
  Access access;
};
using Uses = std::vector<Use>;

/// Whether each thread can compute all that is ever written to the buffer.
bool is_private(const Node* buffer, const Uses& uses) {
  const std::optional<int64_t> size = constant_value(product(*buffer->graph, buffer->shape));
  return size && *size <= kMostPrivate &&
         std::all_of(uses.begin(), uses.end(), [&](const Use& use) {
           const Node* node = use.access.node;
           if (!use.access.writes) return true;
           return node && (node->op == Op::Fold
                               ? *size == 1 && !passes::moving_axes(node)
                               : use.statement->rank() == 0 && node->update() != Update::AtomicAdd);
         });
}

/// The layout under which each element of the buffer is used by one thread alone, or null.
const ThreadLayout* register_layout_of(const Node* buffer, const Uses& uses,
                                       const ThreadLayouts& thread_layouts) {
  const Nodes shape = passes::long_extents(buffer->shape);
  Node* own = flatten(*buffer->graph, nest_axes(*buffer->graph, shape.size()), shape);
  const ThreadLayout* owner = nullptr;
  for (const Use& use : uses) {
    const Node* node = use.access.node;
    if (!node || shape.empty() || use.statement->shape != shape || node->op == Op::Fold ||
        node->offset() != own || node->update() != Update::Assign ||
        !is_constant(node->mask(), true)) {
      return nullptr;
    }
    const ThreadLayout* threads = &thread_layouts.of(use.statement);
    if (!threads->is_fixed() || (owner && owner != threads)) return nullptr;
    owner = threads;
  }
  return owner;
}

/// Whether the static bound of a buffer is about what it usually needs.
bool has_tight_bound(const Node* buffer) {
  return std::all_of(buffer->shape.begin(), buffer->shape.end(), [](const Node* extent) {
    return constant_value(extent->op == Op::Size ? extent->index()->step() : extent).has_value();
  });
}

void place_buffers(Stage& stage, const std::unordered_set<const Node*>& persistent) {
  Nodes buffers;
  std::unordered_map<const Node*, Uses> uses;
  walk(stage.body, [&](Node* node) {
    if (node->op == Op::Buffer && !persistent.contains(node)) buffers.push_back(node);
    if (node->op == Op::Fold) stage.shared_bytes = abi::kThreads * sizeof(int64_t);
    for (const Access& access : accesses_of(node)) uses[access.memory].push_back({node, access});
  });
  const auto is_staged = [](const Node* buffer) { return buffer->find<attr::Staged>(); };
  // Only what can be spilled may compete with scratch and queues for room.
  const int64_t shared_budget =
      std::any_of(buffers.begin(), buffers.end(), is_staged) ? 4 * kNegligibleBytes : kSharedBudget;
  int64_t registers = 0;
  const auto place = [&](const Node* buffer) -> Stage::Place {
    const int64_t most = product(*buffer->graph, buffer->shape)->range.high;
    const int64_t size = size_of(buffer->dtype);
    if (is_staged(buffer)) return {MemorySpace::Staged};
    if (is_private(buffer, uses[buffer])) return {MemorySpace::Private, std::max<int64_t>(most, 1)};
    if (const ThreadLayout* owner =
            register_layout_of(buffer, uses[buffer], stage.thread_layouts)) {
      const int64_t needed = owner->points * (size == 8 ? 2 : 1);
      if (registers + needed <= kRegisterBudget) {
        registers += needed;
        return {MemorySpace::Registers, owner->points};
      }
    }
    const int64_t room = shared_budget - stage.shared_bytes;
    if (most > (has_tight_bound(buffer) ? room : std::min(room, kNegligibleBytes)) / size)
      return {MemorySpace::Spillable};
    const int64_t offset = stage.shared_bytes;
    stage.shared_bytes += (most * size + 15) / 16 * 16;
    return {.space = MemorySpace::Shared, .offset = offset};
  };
  for (const Node* buffer : buffers) stage.places[buffer] = place(buffer);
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

std::vector<Stage> split_into_stages(Graph& graph) {
  Node* thread =
      graph.add({.op = Op::Index,
                 .dtype = DType::Int64,
                 .args = {graph.integer(0), graph.integer(abi::kThreads), graph.integer(1)}},
                0);
  std::vector<Stage> stages;
  Block serial;
  const auto add_stage = [&](Node* loop, const Block& body) {
    if (!body.nodes.empty()) stages.push_back({loop, body, thread, ThreadLayouts(body, thread)});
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
  for (Stage& stage : stages) place_buffers(stage, persistent);
  return stages;
}

}  // namespace tilewright::cuda
