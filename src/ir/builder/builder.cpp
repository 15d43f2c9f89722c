#include "ir/builder/builder.h"

#include <utility>

#include "ir/builder/typing.h"

namespace tilewright::ir {
namespace {

thread_local Builder* active = nullptr;

}  // namespace

Builder::Builder(Graph& graph, Block& block, std::span<const Argument> example)
    : graph(graph),
      example(example),
      frames_{{nullptr, &block}},
      outer_(std::exchange(active, this)) {}

Builder::~Builder() { active = outer_; }

Builder& Builder::current() {
  if (!active) throw KernelError({}, "this operation exists only inside a kernel");
  return *active;
}

Node* Builder::pin(Node node) {
  if (sealed()) {
    fail(
        "this follows a parallel loop inside another parallel loop; nest the loops perfectly, or "
        "make the inner one sequential with tw.steps or range");
  }
  node.where = where;
  return block().nodes.emplace_back(graph.add(std::move(node), block().scope));
}

void Builder::inside(Node* owner, Block& block, const std::function<void()>& body) {
  struct Leave {
    Builder& builder;
    ~Leave() {
      builder.closed_.insert(builder.block().scope);
      builder.frames_.pop_back();
    }
  };
  if (block.scope == 0) block.scope = graph.new_scope();
  closed_.erase(block.scope);
  frames_.push_back({owner, &block});
  const Leave leave{*this};
  body();
}

Node* Builder::use(Node* node) const {
  if (node->graph != &graph) fail("this value belongs to another kernel");
  if (!visible(node)) {
    fail(
        "this value was computed inside a loop or branch that has ended; keep it in a Variable "
        "that is declared before");
  }
  return node;
}

Node* Builder::innermost_loop() const {
  for (auto frame = frames_.rbegin(); frame != frames_.rend(); ++frame) {
    if (frame->owner && is_loop(frame->owner->op)) return frame->owner;
  }
  return nullptr;
}

Node* Builder::parallel_loop() const {
  return frames_.size() > 1 && frames_[1].owner->op == Op::Parallel ? frames_[1].owner : nullptr;
}

Node* Builder::resolve(Node* extent) const {
  for (const Assumption& assumption : assumptions) {
    if (assumption.node == extent) return graph.integer(assumption.value);
  }
  for (auto frame = frames_.rbegin(); frame != frames_.rend(); ++frame) {
    if (const auto fact = frame->facts.find(extent); fact != frame->facts.end()) {
      return resolve(fact->second);
    }
  }
  return extent;
}

Message& Message::operator<<(const std::string& piece) {
  text.back() += piece;
  return *this;
}

Message& Message::operator<<(Node* value) {
  values.push_back(value);
  text.emplace_back();
  return *this;
}

void check(Node* condition, const Message& message, bool fatal) {
  if (is_constant(condition, true)) return;
  Nodes args = message.values;
  args.insert(args.begin(), condition);
  Nodes shape = broadcast_together(args);
  builder().pin({.op = Op::Check,
                 .args = std::move(args),
                 .shape = std::move(shape),
                 .fatal = fatal,
                 .text = message.text});
}

}  // namespace tilewright::ir
