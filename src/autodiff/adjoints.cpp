#include "autodiff/adjoints.h"

#include <algorithm>
#include <utility>

#include "ir/builder/flow.h"
#include "ir/builder/typing.h"

namespace tilewright::autodiff {
namespace {

using namespace ir;

bool is_dense(const Node* place) {
  return std::ranges::all_of(place->coordinates(), passes::is_regular) &&
         is_constant(place->mask(), true);
}

/// Where the elements of `part` lie in the tile that `whole` stores, if they provably do.
std::optional<Nodes> coordinates_within(const Node* part, const Node* whole) {
  if (part->memory() != whole->memory() || !is_dense(whole)) return std::nullopt;
  Nodes inner(whole->rank(), whole->graph->integer(0));
  for (int axis = 0; axis < std::ssize(whole->coordinates()); ++axis) {
    Node* run = whole->coordinates()[axis];
    Node* at = passes::as_ramp(part->coordinates()[axis]);
    if (run->rank() == 0 && run == at) continue;
    if (!passes::is_unit_ramp(run)) return std::nullopt;
    const int place = run->get<attr::Ramp>().axis;
    if (!is_constant(inner[place], 0)) return std::nullopt;  // a diagonal
    if (run->shape[place] == extents(whole->memory())[axis] && is_constant(run->start(), 0)) {
      inner[place] = at;
    } else if (passes::is_unit_ramp(at) && at->start() == run->start() &&
               at->shape[at->get<attr::Ramp>().axis] == run->shape[place]) {
      inner[place] = ramp(whole->graph->integer(0), run->shape[place], 1,
                          at->get<attr::Ramp>().axis, at->rank());
    } else {
      return std::nullopt;
    }
  }
  return inner;
}

}  // namespace

Adjoints::Slot& Adjoints::Frame::operator[](Node* node) {
  if (!slots.contains(node)) order.push_back(node);
  return slots[node];
}

void Adjoints::in_block(Node* runs, const std::function<void()>& body) {
  Builder& in = builder();
  const bool is_new = frames_.empty() || frames_.back().block != &in.block();
  const bool is_parallel = is_new && in.owner() && in.owner()->op == Op::Parallel;
  frames_.push_back({&in.block(), runs, is_parallel});
  body();
  store_waiting();
  std::vector<std::pair<Node*, Term>> outgoing;
  for (Node* node : Nodes(frames_.back().order)) {
    const Slot slot = frames_.back()[node];
    if (slot.defined || !(slot.pending || slot.cleared || slot.buffer)) continue;
    if (is_parallel) {
      share(node, slot.buffer ? slot.pending + Term{load_whole(slot.buffer)} : slot.pending);
    } else if (is_new) {
      spill(node);
    } else {
      outgoing.emplace_back(node, slot.pending);
    }
  }
  frames_.pop_back();
  for (const auto& [node, term] : outgoing) add(node, term);
}

void Adjoints::discarding(const std::function<void()>& body) {
  frames_.push_back({&builder().block(), nullptr, false});
  body();
  frames_.pop_back();
}

void Adjoints::define(Node* node) { frames_.back()[node] = {.defined = true}; }

bool Adjoints::is_defined(Node* node) const {
  return std::ranges::any_of(frames_, [&](const Frame& frame) {
    const auto slot = frame.slots.find(node);
    return slot != frame.slots.end() && slot->second.defined;
  });
}

Adjoints::Frame& Adjoints::home_of(Node* node) {
  for (auto frame = frames_.rbegin(); frame != frames_.rend(); ++frame) {
    if (frame->slots.contains(node) && frame->slots[node].defined) return *frame;
  }
  throw InternalError(cat("the gradient of a '", name_of(node->op), "' has no block"));
}

Nodes Adjoints::shape_of(Node* node) {
  if (node->graph == &builder().graph) return node->shape;
  return node->is_memory() ? replay_(node->shape) : replay_(node)->shape;
}

Term Adjoints::take(Node* node) {
  const Term found = total(node);
  frames_.back()[node] = {};
  return found;
}

void Adjoints::add(Node* node, const Term& term) {
  if (!term) return;
  Term fitted = term.fitted_to(shape_of(node));
  fitted.value = convert(fitted.value, arithmetic_type(node->dtype));
  Slot& slot = frames_.back()[node];
  slot.pending = slot.pending + fitted;
}

Term Adjoints::total(Node* node) {
  Term found;
  for (auto frame = frames_.rbegin(); frame != frames_.rend(); ++frame) {
    if (!frame->slots.contains(node)) continue;
    const Slot& slot = frame->slots[node];
    found = found + slot.pending;
    if (slot.buffer) found = found + Term{load_whole(slot.buffer)};
    if (slot.cleared || slot.defined) break;
  }
  return found;
}

void Adjoints::clear(Node* node) {
  Slot& slot = frames_.back()[node];
  slot = {.defined = slot.defined, .cleared = !slot.defined};
}

Node* Adjoints::source(Node* node) {
  const bool is_in_memory = std::ranges::none_of(frames_, [&](Frame& frame) {
    return frame.slots.contains(node) && (frame[node].pending || frame[node].cleared);
  });
  if (is_in_memory) return home_of(node)[node].buffer;
  const Term found = total(node);
  return found ? found.tile() : nullptr;
}

Node* Adjoints::buffer(Node* node) {
  if (frames_.back().slots.contains(node) && frames_.back()[node].cleared) return spill(node);
  // The iterations of a parallel loop each have their own for a value from outside it.
  const auto iteration = std::ranges::find(frames_, true, &Frame::is_parallel);
  Frame& home = home_of(node);
  Frame& frame = iteration != frames_.end() && &home == &frames_[0] ? *iteration : home;
  Slot& slot = frame[node];
  if (slot.buffer) return slot.buffer;
  Graph& graph = builder().graph;
  const DType dtype = arithmetic_type(node->dtype);
  // The statement that is being built is appended to that block only when it is complete.
  slot.buffer = graph.append(
      *frame.block,
      {.op = Op::Buffer, .dtype = dtype, .shape = shape_of(node), .where = builder().where});
  Node fill = whole_access(Op::Store, slot.buffer, slot.buffer->shape, builder().where);
  fill.args.push_back(graph.constant({}, dtype));
  graph.append(*frame.block, std::move(fill));
  return slot.buffer;
}

Node* Adjoints::spill(Node* node) {
  Slot& slot = frames_.back()[node];
  const Term pending = std::exchange(slot.pending, {});
  if (slot.defined && !slot.buffer && pending) {
    slot.buffer = new_buffer(pending.value->dtype, shape_of(node));
    store_whole(slot.buffer, pending.tile());
    return slot.buffer;
  }
  const bool replaces = std::exchange(slot.cleared, false);
  Node* memory = buffer(node);
  const Term contents = replaces || !pending ? pending : Term{load_whole(memory)} + pending;
  if (contents) store_whole(memory, contents.tile());
  if (!contents && replaces) store_whole(memory, builder().graph.constant({}, memory->dtype));
  return memory;
}

void Adjoints::before_nested_use(Node* node, bool updates) {
  if (updates || frames_.back()[node].cleared) spill(node);
}

void Adjoints::share(Node* node, const Term& term) {
  if (!shares || !term) return;
  auto known = std::ranges::find(shared_, node, &std::pair<Node*, Node*>::first);
  const Nodes shape = shape_of(node);
  if (known == shared_.end()) {
    if (!std::ranges::all_of(shape, &Node::uniform)) {
      refuse(node,
             "data decides the size of this tile, and a parallel loop uses it; compute it inside "
             "the loop");
    }
    known = shared_.emplace(known, node, new_tensor("shared", term.value->dtype, shape, true));
  }
  Node store = whole_access(Op::Store, known->second, shape, {});
  store.get<attr::MemoryAccess>().update = Update::Accumulate;
  store.args.push_back(term.tile());
  builder().pin(std::move(store));
}

void Adjoints::collect_shared() {
  for (const auto& [node, tensor] : std::exchange(shared_, {})) add(node, {load_whole(tensor)});
}

void Adjoints::add_to_tensor(Node place, const Term& term, bool rounds) {
  Graph& graph = builder().graph;
  int scope = 0;
  for (const Nodes* operands : {&place.args, &place.shape}) {
    for (const Node* operand : *operands) scope = std::max(scope, operand->scope);
  }
  Node* condition = graph.boolean(true);
  auto frame = frames_.rbegin();
  for (; frame->runs && std::max(scope, condition->scope) < frame->block->scope; ++frame)
    condition = both(condition, frame->runs);

  auto known = std::ranges::find_if(frame->waiting, [&](const WaitingStore& other) {
    return other.place->args == place.args && other.place->shape == place.shape &&
           other.condition == condition;
  });
  if (known == frame->waiting.end()) {
    place.where = builder().where;
    known = frame->waiting.insert(known, {graph.add(std::move(place), scope), condition, rounds});
    (*frame)[known->place].defined = true;
  }
  add(known->place, term);
}

void Adjoints::store_waiting() {
  std::vector<WaitingStore> waiting = std::exchange(frames_.back().waiting, {});
  // A dense store that comes first need not add to zeros.
  std::stable_partition(waiting.begin(), waiting.end(),
                        [](const WaitingStore& each) { return is_dense(each.place); });
  for (auto whole = waiting.begin(); whole != waiting.end(); ++whole) {
    builder().where = whole->place->where;
    // Parts of a tile are added before it is stored, so that each element is rounded once.
    for (auto part = whole + 1; whole->rounds && part != waiting.end(); ++part) {
      const std::optional<Nodes> inner = coordinates_within(part->place, whole->place);
      const Term term = inner && part->condition == whole->condition ? take(part->place) : Term{};
      if (!term) continue;
      Node addition = {.op = Op::Store,
                       .dtype = term.value->dtype,
                       .args = {spill(whole->place), part->place->mask()},
                       .shape = part->place->shape,
                       .attributes = attr::MemoryAccess{.update = Update::Add}};
      addition.args.insert(addition.args.end(), inner->begin(), inner->end());
      addition.args.push_back(term.tile());
      builder().pin(std::move(addition));
    }
    const auto store = [&] {
      Node complete = *whole->place;
      if (const Term term = take(whole->place)) {
        complete.op = Op::Store;
        complete.args.push_back(term.tile());
        builder().pin(std::move(complete));
      }
    };
    if (is_constant(whole->condition, true)) {
      store();
    } else {
      branch(strong(whole->condition), store, {});
    }
  }
}

}  // namespace tilewright::autodiff
