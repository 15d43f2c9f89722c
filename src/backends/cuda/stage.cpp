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

/// The spread under which each element of the buffer is only ever used by its own point.
const Spread* owner_of(const Node* buffer, const Uses& uses, const Spreads& spreads) {
  const Nodes shape = passes::long_extents(buffer->shape);
  Node* own = buffer->graph->integer(0);
  for (int axis = 0; axis < std::ssize(shape); ++axis)
    own = add(mul(own, shape[axis]), nest_axis(*buffer->graph, axis));
  const Spread* owner = nullptr;
  for (const Use& use : uses) {
    const Node* node = use.access.node;
    if (!node || shape.empty() || use.statement->shape != shape || node->op == Op::Fold ||
        node->offset() != own || node->update() != Update::Assign ||
        !is_constant(node->mask(), true)) {
      return nullptr;
    }
    const Spread* spread = &spreads.of(use.statement);
    if (!spread->is_fixed() || (owner && owner != spread)) return nullptr;
    owner = spread;
  }
  return owner;
}

/// Whether the static bound of a buffer is about what it usually needs.
bool has_steady_size(const Node* buffer) {
  return std::all_of(buffer->shape.begin(), buffer->shape.end(), [](const Node* extent) {
    return constant_value(extent->op == Op::Size ? extent->index()->step() : extent).has_value();
  });
}

void find_homes(Stage& stage, const std::unordered_set<const Node*>& lasting) {
  Nodes buffers;
  std::unordered_map<const Node*, Uses> uses;
  walk(stage.body, [&](Node* node) {
    if (node->op == Op::Buffer && !lasting.contains(node)) buffers.push_back(node);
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
    if (is_staged(buffer)) return {Home::Staged};
    if (is_private(buffer, uses[buffer])) return {Home::Private, std::max<int64_t>(most, 1)};
    if (const Spread* owner = owner_of(buffer, uses[buffer], stage.spreads)) {
      const int64_t needed = owner->points * (size == 8 ? 2 : 1);
      if (registers + needed <= kRegisterBudget) {
        registers += needed;
        return {Home::Registers, owner->points};
      }
    }
    const int64_t room = shared_budget - stage.shared_bytes;
    if (most > (has_steady_size(buffer) ? room : std::min(room, kNegligibleBytes)) / size)
      return {Home::Spillable};
    const int64_t offset = stage.shared_bytes;
    stage.shared_bytes += (most * size + 15) / 16 * 16;
    return {Home::Shared, offset};
  };
  for (const Node* buffer : buffers) stage.places[buffer] = place(buffer);
}

/// The buffers that a later stage uses than the one that declares them.
std::unordered_set<const Node*> lasting_buffers(const std::vector<Stage>& stages) {
  std::unordered_set<const Node*> lasting;
  for (const Stage& stage : stages) {
    std::unordered_set<const Node*> own;
    walk(stage.body, [&](const Node* node) {
      own.insert(node);
      for (const Access& access : accesses_of(node)) {
        if (!own.contains(access.memory)) lasting.insert(access.memory);
      }
    });
  }
  return lasting;
}

}  // namespace

Home Stage::home_of(const Node* memory) const {
  const auto place = places.find(memory);
  return place == places.end() ? Home::Workspace : place->second.home;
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
    if (!body.nodes.empty()) stages.push_back({loop, body, thread, Spreads(body, thread)});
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
  const std::unordered_set<const Node*> lasting = lasting_buffers(stages);
  for (Stage& stage : stages) find_homes(stage, lasting);
  return stages;
}

}  // namespace tilewright::cuda
