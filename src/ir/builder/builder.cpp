#include "ir/builder/builder.h"

#include <algorithm>
#include <utility>

#include "ir/builder/typing.h"
#include "ir/limits.h"
#include "support/stack.h"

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

int Builder::depth() { return active ? static_cast<int>(active->frames_.size()) - 1 : 0; }

Node* Builder::pin(Node node) {
  if (sealed()) {
    fail(
        "this follows a parallel loop inside another parallel loop; nest the loops perfectly, or "
        "make the inner one sequential with tw.steps or range");
  }
  count_operation();
  node.where = where;
  return graph.append(block(), std::move(node));
}

void Builder::count_operation() {
  if (++operations_ <= kMostOperations) return;
  fail("this kernel has grown past the limit of ", kMostOperations,
       " operations; use a run-time loop (range or tw.steps) or a whole tile in place of an "
       "unrolled loop or a comprehension");
}

void Builder::inside(Node* owner, Block& block, const std::function<void()>& body) {
  struct Leave {
    Builder& builder;
    ~Leave() {
      builder.closed_.insert(builder.block().scope);
      builder.frames_.pop_back();
      builder.valid_.clear();
    }
  };
  if (std::ssize(frames_) > kMostNesting) {
    fail("loops and branches are nested past the limit of ", kMostNesting,
         " levels; put branches one after another, or use a run-time loop");
  }
  // The body is its author's code, which must stay on this thread.
  if (stack_is_low()) {
    fail("loops and branches are nested ", frames_.size(),
         " deep, which is too much for this thread's stack; nest fewer, or make the first call "
         "from a thread with a larger stack");
  }
  if (block.scope == 0) block.scope = graph.new_scope();
  closed_.erase(block.scope);
  valid_.clear();
  frames_.push_back({owner, &block});
  const Leave leave{*this};
  const int before = operations_;
  try {
    body();
  } catch (...) {
    operations_ = before;  // the block is dropped, and a front end may record it again
    throw;
  }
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

Nodes Builder::open_loops() const {
  Nodes loops;
  for (const Frame& frame : frames_) {
    if (frame.owner && is_loop(frame.owner->op)) loops.push_back(frame.owner);
  }
  return loops;
}

Node* Builder::innermost_loop() const {
  const Nodes loops = open_loops();
  return loops.empty() ? nullptr : loops.back();
}

void Builder::end_iteration(Op terminator) {
  Nodes values = innermost_loop()->blocks[0].parameters;
  if (terminator == Op::Yield && (values.empty() || ends_in_terminator(block()))) return;
  for (Node*& value : values) {
    const auto latest = std::find_if(frames_.rbegin(), frames_.rend(), [&](const Frame& frame) {
      return frame.next.contains(value);
    });
    if (latest != frames_.rend()) value = latest->next.at(value);
  }
  pin({.op = terminator, .args = values});
}

Node* Builder::parallel_loop() const {
  return frames_.size() > 1 && frames_[1].owner->op == Op::Parallel ? frames_[1].owner : nullptr;
}

void Builder::refuse_if_shared(const Node* memory) const {
  if (!parallel_loop() || memory->op == Op::Tensor || memory->scope != 0) return;
  if (memory->op != Op::Buffer)
    fail("scratch and queues belong to one core; make this one inside the parallel loop");
  fail(
      "a value cannot be carried across the iterations of a parallel loop; use tw.steps or range, "
      "or add to a tensor with tw.accumulate");
}

Nodes Builder::valid_extents(Node* source) {
  if (source->is_staged() && !valid_.contains(source)) {
    for (int axis = 0; axis < source->rank(); ++axis) {
      // An axis of extent 1 keeps it, so that it still broadcasts.
      Node* capacity = source->shape[axis];
      valid_[source].push_back(is_constant(capacity, 1) ? capacity
                                                        : pin({.op = Op::Valid,
                                                               .dtype = DType::Int64,
                                                               .args = {source},
                                                               .attributes = attr::Axis{axis}}));
    }
  }
  Nodes sizes = source->is_staged() ? valid_[source] : extents(source);
  for (Node*& size : sizes) size = resolve(size);
  return sizes;
}

void Builder::note_valid_extents(Node* buffer, const Nodes& extents) { valid_[buffer] = extents; }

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
                 .attributes = attr::Message{message.text, fatal}});
}

}  // namespace tilewright::ir

namespace tilewright::detail {

Depth::Depth() noexcept : open_(ir::Builder::depth()) {}

Depth& Depth::operator=(const Depth& /*other*/) {
  if (ir::Builder::depth() > open_) {
    ir::builder().fail(
        "a loop or a branch assigns to a name from outside it, which would carry nothing when the "
        "kernel runs; declare that name as a Variable");
  }
  return *this;
}

}  // namespace tilewright::detail
