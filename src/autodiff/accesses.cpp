// The reverse of a load adds to the gradient of its memory. That of a store reads the gradient, and
// clears it if the store replaced something.

#include <algorithm>

#include "autodiff/sweep.h"
#include "ir/builder/typing.h"

namespace tilewright::autodiff {
namespace {

using namespace ir;

void pin_store(Node store, Update update, Node* value) {
  store.get<attr::MemoryAccess>().update = update;
  store.args.push_back(value);
  builder().pin(std::move(store));
}

bool varies_along(const Node* operand, int axis) {
  return operand->rank() > 0 && !is_constant(operand->shape[axis], 1);
}

}  // namespace

void Sweep::reverse_load(Node* load) {
  const Term gradient = adjoints_.take(load);
  Node* memory = load->memory();
  if (!gradient || !forward_.passes_gradient(load)) return;
  if (is_whole(load)) return adjoints_.add(memory, gradient);
  if (memory->op != Op::Tensor) {
    return pin_store(replay_.access_like(load, Op::Store, adjoints_.buffer(memory)), Update::Add,
                     gradient.tile());
  }
  Node* tensor = passes::storage_of(memory);
  if (schedule_ && !schedule_->updates.contains(tensor)) return;  // another nest computes it
  const Update update = schedule_ ? schedule_->updates.at(tensor) : Update::Add;
  const TensorGradient& target = gradients_.at(memory->parameter());
  Node store = replay_.access_like(load, Op::Store, replay_.tensor_at(target.position, memory));
  if (forward_.stores_to(memory, forward_.sites().at(load).statement()))
    return pin_store(std::move(store), update, gradient.tile());
  store.op = Op::Load;
  store.get<attr::MemoryAccess>().update = update;
  adjoints_.add_to_tensor(std::move(store), gradient, target.rounds);
}

void Sweep::reverse_store(Node* store) {
  Node* memory = store->memory();
  const bool overwrites = forward_.overwrites(store);
  Term gradient;
  if (is_whole(store)) {
    gradient = adjoints_.total(memory);
    if (overwrites) adjoints_.clear(memory);
  } else {
    Node* source = memory->op == Op::Tensor
                       ? replay_.tensor_at(gradients_.at(memory->parameter()).position, memory)
                   : overwrites ? adjoints_.spill(memory)
                                : adjoints_.source(memory);
    if (!source) return;
    const Node load = replay_.access_like(store, Op::Load, source);
    gradient = {convert(builder().pin(load), arithmetic_type(memory->dtype)),
                is_constant(load.mask(), true) ? nullptr : load.mask(), true};
    if (overwrites) {
      pin_store(replay_.access_like(store, Op::Store, source), Update::Assign,
                builder().graph.constant({}, source->dtype));
    }
    if (!forward_.adds(store) &&
        !std::ranges::all_of(forward_.sites().at(store).coordinates, passes::is_regular))
      gradient = gradient.only_where(winning_lanes(store));
  }
  if (forward_.is_active(store->stored())) adjoints_.add(store->stored(), gradient);
}

/// Of the lanes that a scatter sends to one element, only one arrives. Scattering their numbers in
/// the same way shows which.
Node* Sweep::winning_lanes(Node* store) {
  Graph& graph = builder().graph;
  Node* one = graph.integer(1);
  Node* memory = replay_(store->memory());
  Node scatter = replay_.access_like(store, Op::Store, memory);
  Nodes sizes = extents(memory);
  const auto rank = scatter.rank();
  // An axis that is taken whole, and that no other operand varies along, repeats the answer.
  for (const int axis : scatter.get<attr::MemoryAccess>().whole_axes) {
    Node*& coordinate = scatter.args[2 + axis];
    const auto* run = coordinate->find<attr::Ramp>();
    const auto varies = [&](const Node* operand) { return varies_along(operand, run->axis); };
    if (!run || std::count_if(scatter.args.begin() + 1, scatter.args.end(), varies) > 1) continue;
    scatter.shape[run->axis] = one;
    coordinate = graph.integer(0);
    sizes[axis] = one;
  }
  scatter.dtype = DType::Int64;
  scatter.set(Role::Memory, memory->op == Op::Tensor
                                ? new_tensor("lanes", DType::Int64, sizes, false)
                                : new_buffer(DType::Int64, sizes));
  Tile lanes = 0;
  for (int axis = 0; axis < rank; ++axis) {
    lanes = lanes * weak(scatter.shape[axis]) +
            strong(ramp(graph.integer(0), scatter.shape[axis], 1, axis, rank));
  }
  pin_store(scatter, Update::Assign, node_of(lanes));
  scatter.op = Op::Load;
  return node_of(strong(builder().pin(scatter)) == lanes);
}

}  // namespace tilewright::autodiff
