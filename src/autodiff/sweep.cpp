#include "autodiff/sweep.h"

#include <algorithm>

#include "ir/builder/flow.h"
#include "ir/builder/typing.h"

namespace tilewright::autodiff {
namespace {

using namespace ir;

Node* iteration_of(Node* index) { return floordiv(sub(index, index->start()), index->step()); }

}  // namespace

void Sweep::reverse_kernel() {
  adjoints_.in_block(nullptr, [&] { reverse_block(forward_.graph().body); });
}

void Sweep::reverse_block(const Block& block) {
  Nodes order;
  std::unordered_map<const Node*, Record> records;
  for (Node* statement : block.nodes) {
    const auto leads_out = [&](Node* memory) {
      return forward_.is_active(memory) && forward_.stores_to(memory, statement);
    };
    if (std::ranges::any_of(forward_.outer_memory(statement), leads_out)) {
      records[order.emplace_back(statement)] = run_and_record(statement);
      continue;
    }
    replay_.run(statement);
    // The type of a Scan is that of its first component, which may be an integer.
    const bool is_scan = statement->op == Op::Scan;
    const bool is_store = statement->op == Op::Store;
    if (!is_scan && !forward_.is_active(is_store ? statement->memory() : statement)) continue;
    if (!is_scan) {
      for (Node* operand : statement->args) rules_.define_scalars(operand, order);
      if (!is_store) adjoints_.define(statement);
    }
    order.push_back(statement);
  }
  for (auto next = order.rbegin(); next != order.rend(); ++next) {
    Node* node = *next;
    if (!node->where.file.empty()) builder().where = node->where;
    if (records.contains(node)) {
      reverse_compound(node, records[node]);
    } else if (node->op == Op::Load) {
      reverse_load(node);
    } else if (node->op == Op::Store) {
      reverse_store(node);
    } else if (node->op != Op::Buffer) {
      rules_.reverse(node);
    }
    // An earlier statement may read what this one added.
    if (&block == &forward_.graph().body) adjoints_.store_waiting();
  }
}

/// A loop that may break runs once more beforehand, on copies of its buffers, only to be counted.
Node Sweep::index_over_iterations(const Node* loop) {
  Graph& graph = builder().graph;
  const std::optional<Node> whole =
      loop->op == Op::For ? std::optional(replay_.index_like(loop->index())) : std::nullopt;
  if (whole && !has_break(loop)) return *whole;
  Node* counter = new_buffer(DType::Int64, {});
  store_whole(counter, graph.integer(0));
  replay_.scoped([&] {
    for (Node* memory : forward_.outer_memory(loop)) {
      if (memory->op == Op::Buffer && !replay_.is_frozen(memory) &&
          forward_.stores_to(memory, loop))
        replay_.fork(memory, replay_.contents(memory));
    }
    replay_.run_loop(loop, whole,
                     [&](Node*) { store_whole(counter, add(load_whole(counter), 1)); });
  });
  Node* count = min(max(load_whole(counter), int64_t{0}), kMaxExtent);
  if (!whole) return index_over(graph.integer(0), count, graph.integer(1));
  Node* stop = add(whole->start(), mul(count, whole->step()));
  return index_over(whole->start(), min(max(stop, whole->start()), whole->stop()), whole->step());
}

Sweep::Record Sweep::run_and_record(Node* statement) {
  builder().where = statement->where;
  Record record;
  if (statement->op == Op::For || statement->op == Op::Loop)
    record.index = index_over_iterations(statement);
  for (Node* buffer : forward_.outer_memory(statement)) {
    if (buffer->op != Op::Buffer || replay_.is_frozen(buffer)) continue;
    const bool changes =
        std::ranges::any_of(forward_.sites().of(buffer, statement), [&](const passes::Site& site) {
          return site.access->op == Op::Load && forward_.sites().is_overwritten(site.access);
        });
    if (!changes) continue;
    if (!record.index || !forward_.stores_to(buffer, statement)) {
      record.saved.push_back({buffer, replay_.contents(buffer)});
      continue;
    }
    if (buffer->rank() == kMaxRank)
      refuse(statement, cat("it carries a tile of ", kMaxRank, " axes"));
    Nodes shape = replay_(buffer->shape);
    shape.insert(shape.begin(), trip_count(&*record.index));
    record.saved.push_back({buffer, new_buffer(buffer->dtype, shape), true});
  }
  if (!record.index) {
    replay_.run(statement);
    return record;
  }
  replay_.run_loop(statement, record.index, [&](Node* index) {
    for (const Record::Saved& saved : record.saved) {
      if (!saved.is_tape) continue;
      Node* contents = replay_.contents(saved.buffer);
      Node store = slot_of(Op::Store, saved.contents, iteration_of(index), contents->shape);
      store.args.push_back(contents);
      builder().pin(std::move(store));
    }
  });
  return record;
}

/// A buffer that was not saved still holds all that the statement loaded from it.
void Sweep::restore(const Node* statement, const Record& record, Node* index) {
  for (Node* buffer : forward_.outer_memory(statement)) {
    if (buffer->op != Op::Buffer) continue;
    const auto saved = std::ranges::find(record.saved, buffer, &Record::Saved::buffer);
    if (saved == record.saved.end()) {
      replay_.freeze(buffer, replay_(buffer));
    } else if (saved->is_tape) {
      replay_.fork(buffer, builder().pin(slot_of(Op::Load, saved->contents, iteration_of(index),
                                                 replay_(buffer->shape))));
    } else if (forward_.stores_to(buffer, statement)) {
      replay_.fork(buffer, saved->contents);
    } else {
      replay_.freeze(buffer, saved->contents);
    }
  }
}

void Sweep::reverse_iteration(const Node* loop, const Record& record, Node* index) {
  replay_.scoped([&] {
    if (loop->op == Op::For) replay_.bind(loop->index(), index);
    restore(loop, record, index);
    reverse_block(loop->blocks[0]);
  });
}

void Sweep::reverse_compound(Node* statement, const Record& record) {
  if (statement->op == Op::Parallel) return reverse_parallel_loop(statement, record);
  if (schedule_ && schedule_->hoisted == statement)
    return reverse_iteration(statement, record, hoisted_index_);
  for (Node* memory : forward_.outer_memory(statement)) {
    if (memory->op == Op::Buffer && forward_.is_active(memory))
      adjoints_.before_nested_use(memory, forward_.updates_gradient(memory, statement));
  }
  if (statement->op == Op::If) {
    const auto side = [&](const Block& block) {
      return [&] {
        replay_.scoped([&] {
          restore(statement, record, nullptr);
          adjoints_.in_block(nullptr, [&] { reverse_block(block); });
        });
      };
    };
    branch(strong(replay_(statement->condition())), side(statement->blocks[0]),
           side(statement->blocks[1]));
    return;
  }
  Node index = *record.index;
  const bool descended = index.find<attr::Descending>();
  index.attributes = {};
  if (!descended && forward_.is_recurrence(statement)) index.attributes = attr::Descending{};
  build_loop(Op::For, {index}, [&](const Nodes& bound) {
    adjoints_.in_block(less(index.start(), index.stop()),
                       [&] { reverse_iteration(statement, record, bound[0]); });
  });
}

}  // namespace tilewright::autodiff
