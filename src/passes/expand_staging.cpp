// A queue becomes a buffer with a leading axis for its slots, and small integer buffers that record
// the state of each slot.

#include <unordered_map>
#include <utility>

#include "ir/builder/typing.h"
#include "ir/printer.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

enum State : int64_t { kFree, kAcquired, kPushed, kPopped };
enum Counter : int64_t { kAcquires, kPushes, kPops };

Tensor table(const Shape& shape) {
  return Access::wrap<Tensor>(
      builder().pin({.op = Op::Buffer, .dtype = DType::Int64, .shape = extents_of(shape)}));
}

/// A scratch buffer is lowered as a queue of depth 1. Its counters and states are never read.
struct RingBuffer {
  int64_t depth;
  Node* memory;
  Tensor counters = table({3});
  Tensor states = table({depth});
  Tensor order = table({depth});  ///< The slots, in the order in which they were pushed.
  Tensor valid;

  RingBuffer(const Node* node, int64_t depth)
      : depth(depth), memory(allocate(node, depth)), valid(table({depth, node->rank()})) {
    // A buffer that is only written one element at a time can be private to each thread of a GPU.
    for (const int64_t counter : {kAcquires, kPushes, kPops}) store(counters, {counter}, 0);
    range(
        depth, [&](const Tile& slot) { store(states, {slot}, int64_t{kFree}); }, builder().where);
  }

  static Node* allocate(const Node* node, int64_t depth) {
    Nodes shape = node->shape;
    shape.insert(shape.begin(), builder().graph.integer(depth));
    return builder().pin({.op = Op::Buffer,
                          .dtype = node->dtype,
                          .shape = shape,
                          .attributes = attr::Staged{describe(node)}});
  }

  /// The position that a counter points at, before it advances.
  Tile advance(Counter counter) const {
    const Tile count = load(counters, {int64_t{counter}});
    store(counters, {int64_t{counter}}, count + 1);
    return count % depth;
  }
};

struct Slot {
  const RingBuffer* ring;
  Tile position;

  Tile state() const { return load(ring->states, {position}); }
  void enter(State state) const { store(ring->states, {position}, int64_t{state}); }

  void resize(NodeSpan extents) const {
    for (size_t axis = 0; axis < extents.size(); ++axis)
      store(ring->valid, {position, axis}, weak(extents[axis]));
  }
};

void check_that(const Tile& condition, const char* problem) {
  check(node_of(condition), Message() << problem);
}

/// Waits for inbound copies, but for those of the latest `pending` pushes.
void wait_for_copies(const Tile& pending) {
  builder().pin({.op = Op::Barrier, .args = {node_of(pending)}});
}

class Expansion {
 public:
  explicit Expansion(const Graph& graph) {
    walk(graph.body, [&](const Node* node) {
      if (node->op != Op::Store || !node->is_copy() || !node->memory()->is_staged()) return;
      copy_targets_.insert(node->memory());
      if (node->memory()->op != Op::Scratch) copy_targets_.insert(node->memory()->queue());
    });
  }

  void visit(Graph& graph, Block& block) {
    const Nodes statements = std::exchange(block.nodes, {});
    Builder in(graph, block);
    for (Node* node : statements) {
      in.where = node->where;
      for (Block& inner : node->blocks) visit(graph, inner);
      if (kind_of(node->op) == OpKind::Staging) {
        expand(node);
      } else {
        block.nodes.push_back(redirected(node));
      }
    }
  }

 private:
  Node* redirected(Node* node) {
    if ((node->op != Op::Load && node->op != Op::Store) || !node->memory()->is_staged())
      return node;
    const Slot& slot = slots_.at(node->memory());
    node->set(Role::Memory, slot.ring->memory);
    node->prepend(Role::Coordinate, node_of(slot.position));
    for (int& axis : node->get<attr::MemoryAccess>().whole_axes) ++axis;
    return node;
  }

  void expand(Node* node) {
    switch (node->op) {
      case Op::Scratch:
        return bind(node, rings_.try_emplace(node, node, 1).first->second, 0).resize(node->shape);
      case Op::Queue: rings_.try_emplace(node, node, node->get<attr::Queue>().depth); return;
      case Op::Acquire: return acquire(node, rings_.at(node->queue()));
      case Op::Pop: return pop(node, rings_.at(node->queue()));
      case Op::Push:
        if (copy_targets_.contains(node->memory()->queue())) builder().pin({.op = Op::Push});
        return push(slots_.at(node->memory()));
      case Op::Release:
        if (copy_targets_.contains(node->memory())) wait_for_copies(0);
        return release(slots_.at(node->memory()));
      case Op::Barrier: return wait_for_copies(0);
      case Op::Resize: return slots_.at(node->memory()).resize(node->values());
      case Op::Valid: {
        // It becomes the loaded value itself, since shapes refer to it.
        const Slot& slot = slots_.at(node->memory());
        Node* extent = node_of(load(slot.ring->valid, {slot.position, node->axis()}));
        builder().block().nodes.push_back(
            node->graph->redefine(node, {.op = Op::Reshape, .args = {extent}}));
        return;
      }
      default: return;
    }
  }

  const Slot& bind(const Node* buffer, const RingBuffer& ring, const Tile& position) {
    return slots_.emplace(buffer, Slot{&ring, position}).first->second;
  }

  void acquire(const Node* node, const RingBuffer& ring) {
    const Slot& slot = bind(node, ring, ring.advance(kAcquires));
    check_that(slot.state() == int64_t{kFree},
               "deadlock: acquire waits for a buffer that has not been released");
    slot.enter(kAcquired);
    slot.resize(node->shape);
  }

  void pop(const Node* node, const RingBuffer& ring) {
    check_that(load(ring.counters, {int64_t{kPops}}) < load(ring.counters, {int64_t{kPushes}}),
               "deadlock: pop waits for a push, but the queue is empty");
    bind(node, ring, load(ring.order, {ring.advance(kPops)}) % ring.depth).enter(kPopped);
    if (!copy_targets_.contains(node->queue())) return;
    wait_for_copies(load(ring.counters, {int64_t{kPushes}}) -
                    load(ring.counters, {int64_t{kPops}}));
  }

  static void push(const Slot& slot) {
    check_that(slot.state() == int64_t{kAcquired},
               "only a buffer that is held from acquire can be pushed");
    store(slot.ring->order, {slot.ring->advance(kPushes)}, slot.position);
    slot.enter(kPushed);
  }

  static void release(const Slot& slot) {
    const Tile state = slot.state();
    check_that((state == int64_t{kAcquired}) | (state == int64_t{kPopped}),
               "only a buffer that is held can be released");
    slot.enter(kFree);
  }

  std::unordered_set<const Node*> copy_targets_;  ///< Buffers that copies fill, and their queues.
  std::unordered_map<const Node*, RingBuffer> rings_;
  std::unordered_map<const Node*, Slot> slots_;
};

}  // namespace

void expand_staging(Graph& graph) { Expansion(graph).visit(graph, graph.body); }

void drop_waits(Graph& graph) {
  const auto is_wait = [](const Node* node) {
    return node->op == Op::Push || node->op == Op::Barrier;
  };
  std::erase_if(graph.body.nodes, is_wait);
  walk(graph.body, [&](Node* node) {
    for (Block& block : node->blocks) std::erase_if(block.nodes, is_wait);
  });
}

}  // namespace tilewright::passes
