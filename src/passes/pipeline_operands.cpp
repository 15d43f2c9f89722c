// A loop that copies an operand and then multiplies it would leave either the memory or the tensor
// cores idle. So the operand's buffer becomes a ring, and each iteration starts the copy for a
// later one. An operand that is the same in every iteration is copied before the loop.

#include <algorithm>
#include <set>

#include "passes/assumptions.h"
#include "passes/lower_products.h"

namespace tilewright::passes {
namespace {

using namespace ir;

constexpr int64_t kBytesForThreeSlots = 72 << 10;  // two such blocks fit on a multiprocessor

Node* target_of_copy(const Node* copy) { return copy->blocks[0].nodes[0]->memory(); }

int64_t bytes_of(const Node* buffer) {
  return product(*buffer->graph, buffer->shape)->range.high * size_of(buffer->dtype);
}

int64_t operand_bytes(const Block& stage, const Assumptions& assumptions) {
  std::set<const Node*> in_memory;
  walk(stage, [&](const Node* node) {
    if (copies_an_operand(node)) in_memory.insert(target_of_copy(node));
    if (node->op != Op::MatMul || !node->left()->memory()->find<attr::Operand>()) return;
    in_memory.insert(node->right()->memory());
    if (!assumptions.computed_operands_are_held || !is_half(node->left()->dtype))
      in_memory.insert(node->left()->memory());
  });
  int64_t bytes = 0;
  for (const Node* buffer : in_memory) bytes += bytes_of(buffer);
  return bytes;
}

class LoopPipeliner : NestBuilder {
 public:
  /// Statements that run before `loop` are appended to `block`.
  LoopPipeliner(Node* loop, Block& block)
      : NestBuilder(loop, block), index_(loop->index()), body_(loop->blocks[0]), outside_(block) {}

  /// `bytes` counts the stage's operands.
  void run(const Layout& layout, int64_t& bytes) {
    Nodes moving;
    Nodes fixed;
    for (Node* copy : movable_copies(layout)) (varies(copy) ? moving : fixed).push_back(copy);
    int64_t slot_bytes = 0;
    for (const Node* copy : moving) slot_bytes += bytes_of(target_of_copy(copy));
    slots_ = bytes + 2 * slot_bytes <= kBytesForThreeSlots ? 3 : 2;
    if (!moving.empty() && bytes + slot_bytes <= kOperandBytes) {
      bytes += (slots_ - 1) * slot_bytes;
      pipeline(moving);
    }
    for (Node* copy : fixed) take_out(copy);
    if (!fixed.empty()) copy_if(less(index_->start(), index_->stop()), fixed, Substitution());
  }

 private:
  /// The copies that may run at any time after the loop has begun.
  Nodes movable_copies(const Layout& layout) const {
    Nodes copies;
    std::ranges::copy_if(body_.nodes, std::back_inserter(copies), copies_an_operand);
    const auto ends_early = [](const Node* node) {
      return is_terminator(node->op) || node->is_fatal();
    };
    if (copies.empty() || contains(body_, ends_early)) return {};
    const WrittenTensors written(body_, layout);
    std::set<const Node*> changing;
    walk(body_, [&](const Node* node) {
      if (node->op == Op::Let || node->op == Op::Buffer) changing.insert(node);
      if (node->op == Op::Write || node->op == Op::Fold) changing.insert(node->memory());
      if (node->op == Op::MatMul) changing.insert(node->operand(Role::Output)->memory());
    });
    std::erase_if(copies, [&](const Node* copy) {
      bool changes = copy->is_copy();
      for (Node* value : inputs_of(copy)) {
        walk_while(value, [&](const Node* node) {
          changes |=
              changing.contains(node) || (node->op == Op::Tensor && !written.leave_constant(node));
          return !changes;
        });
      }
      return changes || std::ranges::count(body_.nodes, target_of_copy(copy)) == 0;
    });
    return copies;
  }

  static Nodes inputs_of(const Node* copy) {
    return joined(copy->shape, {copy->blocks[0].nodes[0]->stored()});
  }

  bool varies(const Node* copy) const {
    return std::ranges::any_of(inputs_of(copy),
                               [&](Node* value) { return varies_with(value, index_); });
  }

  /// Removes a copy from the loop, and declares its buffer before it.
  void take_out(Node* copy) {
    Node* buffer = target_of_copy(copy);
    std::erase(body_.nodes, copy);
    std::erase(body_.nodes, buffer);
    outside_.nodes.push_back(buffer);
  }

  void pipeline(const Nodes& copies) {
    for (Node* copy : copies) {
      take_out(copy);
      copy->attributes = attr::AsyncCopy{};
      Nodes& shape = target_of_copy(copy)->shape;
      shape.insert(shape.begin(), graph_.integer(slots_));
    }
    for (int64_t slot = 0; slot + 1 < slots_; ++slot)
      fetch(copies, add(index_->start(), mul(index_->step(), slot)), graph_.integer(slot));

    Node* iteration = floordiv(max(sub(index_, index_->start()), int64_t{0}), index_->step());
    const auto slot_after = [&](int64_t iterations) {
      return compute(Op::Mod, {add(iteration, iterations), graph_.integer(slots_)});
    };
    walk(body_, [&](Node* node) {
      for (Node*& matrix : node->args) {
        if (node->op == Op::MatMul &&
            std::ranges::count(copies, matrix->memory(), target_of_copy) > 0)
          matrix = graph_.intern(in_slot(*matrix, slot_after(0)));
      }
    });
    const Block start = within([&] {
      pin({.op = Op::Barrier, .args = {graph_.integer(slots_ - 2)}});
      fetch(copies, add(index_, mul(index_->step(), slots_ - 1)), slot_after(slots_ - 1));
    });
    body_.nodes.insert(body_.nodes.begin(), start.nodes.begin(), start.nodes.end());
  }

  /// Starts the copies of the iteration at `position`, if there is one. The group is closed anyway,
  /// since waits count groups.
  void fetch(const Nodes& copies, Node* position, Node* slot) {
    Substitution later;
    Node* size = tile_extent(index_);
    if (size->op == Op::Size)
      later.bind(size, max(min(index_->step(), sub(index_->stop(), position)), int64_t{0}));
    later.bind(index_, position);
    copy_if(less(position, index_->stop()), copies, later, slot);
    pin({.op = Op::Push});
  }

  void copy_if(Node* condition, const Nodes& copies, Substitution replace, Node* slot = nullptr) {
    only_if(condition, [&] {
      for (const Node* copy : copies) {
        Node sink = *copy->blocks[0].nodes[0];
        sink.args = replace(sink.args);
        pin({.op = Op::Nest,
             .shape = replace(copy->shape),
             .attributes = copy->attributes,
             .blocks = {within([&] { pin(slot ? in_slot(sink, slot) : sink); })}});
      }
    });
  }

  Node in_slot(Node access, Node* slot) const {
    Node* elements = product(graph_, std::span(access.memory()->shape).last(2));
    access.set(Role::Offset, add(access.offset(), mul(slot, elements)));
    return access;
  }

  Node* index_;
  Block& body_;
  Block& outside_;
  int64_t slots_ = 0;
};

}  // namespace

void pipeline_operands(Graph& graph, const Layout& layout, const Assumptions& assumptions) {
  for (Node* stage : graph.body.nodes) {
    if (stage->op != Op::Parallel) continue;
    int64_t bytes = operand_bytes(stage->blocks[0], assumptions);
    rewrite(stage->blocks[0], [&](Node* node, Block& block) {
      if (node->op == Op::For) LoopPipeliner(node, block).run(layout, bytes);
    });
  }
}

}  // namespace tilewright::passes
