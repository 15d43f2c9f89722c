// Loops, branches, checks, and what a kernel may assume about its sizes.

#include "tilewright/control.h"

#include <algorithm>

#include "ir/builder/flow.h"
#include "ir/builder/loop_header.h"
#include "ir/builder/typing.h"
#include "ir/launch_values.h"
#include "ir/printer.h"

namespace tilewright {

using ir::builder, ir::compound, ir::Node, ir::node_of, ir::Op;

namespace {

/// `x`, checked to lie between `low` and 2^60, so that stepping a loop cannot overflow.
Node* bounded(Node* x, int64_t low, const std::string& role) {
  constexpr int64_t kLimit = int64_t{1} << 60;
  ir::Graph& graph = builder().graph;
  Node* valid =
      ir::both(ir::less_equal(graph.integer(low), x), ir::less_equal(x, graph.integer(kLimit)));
  const std::string rule = role + (low > 0 ? " must be positive and at most 2**60, not "
                                           : " must be within 2**60 of zero, not ");
  if (ir::is_constant(valid, false)) builder().fail(rule, ir::describe(x));
  ir::check(valid, ir::Message() << rule << x);
  return ir::min(ir::max(x, low), kLimit);
}

Node* loop_bound(Node* x) { return bounded(x, -(int64_t{1} << 60), "the bound of a loop"); }

Node index_over(const Tiling& tiling) {
  if (tiling.unroll < 1 || tiling.unroll > 64) {
    builder().fail("unroll must be between 1 and 64, not ", tiling.unroll);
  }
  Node* step = tiling.size
                   ? bounded(ir::integer_scalar(*tiling.size, "a tile size"), 1, "a tile size")
                   : builder().graph.add({.op = Op::TileSize, .dtype = DType::Int64}, 0);
  Node index = {.op = Op::Index,
                .dtype = DType::Int64,
                .args = {loop_bound(node_of(tiling.over.start())),
                         loop_bound(node_of(tiling.over.stop())), step}};
  if (tiling.unroll > 1) index.attributes = ir::attr::Unroll{tiling.unroll};
  return index;
}

Span span_at(Node* index) {
  return ir::Access::span(ir::weak(index), ir::weak(ir::tile_extent(index)));
}

void bind_index(Node* loop, Node index, const std::function<void(Node*)>& body) {
  ir::Builder& in = builder();
  index.where = in.where;
  Node* variable = in.graph.add(std::move(index), in.block().scope);
  loop->args.push_back(variable);
  body(variable);
}

void sequential_loop(const Node& index, const std::function<void(Node*)>& body) {
  compound({.op = Op::For, .blocks = {{}}}, [&](Node* loop) {
    builder().inside(loop, loop->blocks[0], [&] {
      bind_index(loop, index, body);
      builder().end_iteration(Op::Yield);
    });
  });
}

void new_parallel_loop(const Node& index, const std::function<void(Node*)>& body) {
  ir::Builder& in = builder();
  Node* zero = in.graph.integer(0);
  compound({.op = Op::Parallel, .args = {zero, zero}, .blocks = {{}}}, [&](Node* loop) {
    in.inside(loop, loop->blocks[0], [&] { bind_index(loop, index, body); });
  });
}

// It becomes one more dimension of the outer loop, unless its extent depends on that.
void nested_parallel_loop(Node* outer, const Node& index, const std::function<void(Node*)>& body) {
  ir::Builder& in = builder();
  if (outer->op != Op::Parallel || in.sealed()) {
    in.fail(
        "a parallel loop must stand at the top level of the kernel, or be the last statement of "
        "another parallel loop; make this one sequential with tw.steps or range",
        outer->op == Op::If ? ", or branch on a tw.Const or tw.static(condition)" : "");
  }
  const ir::Block header = in.block();
  ir::require_repeatable(header);
  const auto varies = [&](const Node* bound) { return bound->scope >= header.scope; };
  const size_t operands = outer->args.size();
  try {
    std::ranges::any_of(index.args, varies) ? new_parallel_loop(index, body)
                                            : bind_index(outer, index, body);
    const ir::Nodes& statements = in.block().nodes;
    ir::require_independent(header,
                            {{statements.begin() + std::ssize(header.nodes), statements.end()}});
  } catch (...) {
    in.block().nodes.resize(header.nodes.size());
    outer->args.resize(operands);
    in.seal(false);
    throw;
  }
  in.seal(true);
}

void parallel_loop(const Node& index, const std::function<void(Node*)>& body) {
  Node* outer = builder().owner();
  outer ? nested_parallel_loop(outer, index, body) : new_parallel_loop(index, body);
}

ir::Message message_of(const std::vector<Piece>& pieces) {
  ir::Message message;
  for (const Piece& piece : pieces) {
    if (const auto* text = std::get_if<std::string>(&piece)) {
      message << *text;
    } else {
      message << node_of(std::get<Tile>(piece));
    }
  }
  return message;
}

}  // namespace

void tiles(const Tiling& tiling, const std::function<void(Span)>& body, const Location& where) {
  builder().where = where;
  parallel_loop(index_over(tiling), [&](Node* index) { body(span_at(index)); });
}

void grid(const Tile& length, const std::function<void(Tile)>& body, const Location& where) {
  builder().where = where;
  parallel_loop(index_over({length, 1}), [&](Node* index) { body(ir::weak(index)); });
}

void tiles(const Tiling& rows, const Tiling& columns, const std::function<void(Span, Span)>& body,
           const Location& where) {
  tiles(
      rows,
      [&](const Span& i) {
        tiles(
            columns, [&](const Span& j) { body(i, j); }, where);
      },
      where);
}

void grid(const Tile& rows, const Tile& columns, const std::function<void(Tile, Tile)>& body,
          const Location& where) {
  grid(
      rows,
      [&](const Tile& i) {
        grid(
            columns, [&](const Tile& j) { body(i, j); }, where);
      },
      where);
}

void steps(const Tiling& tiling, const std::function<void(Span)>& body, const Location& where) {
  builder().where = where;
  sequential_loop(index_over(tiling), [&](Node* index) { body(span_at(index)); });
}

void range(const Tile& start, const Tile& stop, const Tile& step,
           const std::function<void(Tile)>& body, const Location& where) {
  builder().where = where;
  const Tile first = ir::weak(loop_bound(ir::integer_scalar(start, "the start of a range")));
  const Tile end = ir::weak(loop_bound(ir::integer_scalar(stop, "the end of a range")));
  const Tile stride = ir::weak(loop_bound(ir::integer_scalar(step, "the step of a range")));
  if (node_of(stride)->range.low > 0) {
    const Node index = {.op = Op::Index,
                        .dtype = DType::Int64,
                        .args = {node_of(first), node_of(end), node_of(stride)}};
    return sequential_loop(index, [&](Node* i) { body(ir::weak(i)); });
  }
  // Loops in the IR run upwards, so any other is a count.
  if (ir::is_constant(node_of(stride), 0)) builder().fail("the step of a range must not be zero");
  require(stride != 0, {"the step of a range must not be zero"}, where);
  const Tile count = -floor_divide(first - end, stride);
  const Tile exact = ir::is_constant(node_of(stride), -1) ? first - end : count;
  sequential_loop(index_over({exact, 1}), [&](Node* i) { body(first + ir::weak(i) * stride); });
}

void range(const Tile& stop, const std::function<void(Tile)>& body, const Location& where) {
  range(0, stop, 1, body, where);
}

void repeat_while(const std::function<Tile()>& condition, const std::function<void()>& body,
                  const Location& where) {
  builder().where = where;
  compound({.op = Op::Loop, .blocks = {{}}}, [&](Node* loop) {
    builder().inside(loop, loop->blocks[0], [&] {
      when(ir::weak(ir::negation(ir::truth(condition()))), break_loop, {}, where);
      body();
      builder().end_iteration(Op::Yield);
    });
  });
}

Node* ir::compound(Node statement, const std::function<void(Node*)>& fill) {
  Builder& in = builder();
  Node* node = in.pin(std::move(statement));
  in.block().nodes.pop_back();
  fill(node);
  in.where = node->where;
  return in.block().nodes.emplace_back(node);
}

Node* ir::branch(const Tile& condition, const std::function<void()>& then,
                 const std::function<void()>& otherwise) {
  return compound({.op = Op::If, .args = {truth(condition)}, .blocks = {{}, {}}}, [&](Node* node) {
    builder().inside(node, node->blocks[0], then);
    builder().inside(
        node, node->blocks[1], otherwise ? otherwise : [] {});
  });
}

void when(const Tile& condition, const std::function<void()>& then,
          const std::function<void()>& otherwise, const Location& where) {
  builder().where = where;
  ir::branch(condition, then, otherwise);
}

void break_loop() {
  const Node* loop = builder().innermost_loop();
  if (!loop) builder().fail("there is no loop to break out of");
  if (loop->op == Op::Parallel) {
    builder().fail(
        "cannot break out of a parallel loop, whose iterations have no order; use continue, "
        "or make it sequential with tw.steps or range");
  }
  builder().end_iteration(Op::Break);
}

void continue_loop() {
  if (!builder().innermost_loop()) builder().fail("there is no loop to continue");
  builder().end_iteration(Op::Continue);
}

void require(const Tile& condition, const std::vector<Piece>& message, const Location& where) {
  builder().where = where;
  ir::Message text = message_of(message);
  for (const Node* value : text.values) {
    if (value->rank() > condition.rank()) {
      builder().fail("the message shows a value of shape ", ir::describe(value->shape),
                     ", but can show only the element for which the condition fails");
    }
  }
  ir::check(node_of(condition.to(DType::Bool)), text);
}

void print(const std::vector<Piece>& line) {
  const ir::Message message = message_of(line);
  builder().pin(
      {.op = Op::Print, .args = message.values, .attributes = ir::attr::Message{message.text}});
}

int64_t specialize(const Tile& n) {
  ir::Builder& in = builder();
  const Tile integer = n.dtype() == DType::Bool ? n.to(DType::Int64) : n;
  Node* node = in.resolve(ir::integer_scalar(integer, "the argument of static"));
  if (const auto known = ir::constant_value(node)) return *known;
  if (!node->uniform) {
    in.fail("static needs a value that follows from shapes and integer arguments, but ",
            ir::describe(node), " is known only while the kernel runs");
  }
  const int64_t value = ir::launch_value(node, in.example).integer;
  in.assumptions.push_back({node, value});
  return value;
}

Tile at_most(const Tile& n, int64_t limit) {
  ir::Builder& in = builder();
  Node* node = ir::integer_scalar(n, "the first argument of at_most");
  ir::check(ir::less_equal(node, in.graph.integer(limit)),
            ir::Message() << ir::describe(node) << " is " << node
                          << cat(", but this kernel takes at most ", limit));
  Node* limited = ir::min(node, limit);
  if (node->op == Op::Dim && limited != node) in.learn(node, limited);
  return ir::weak(limited);
}

}  // namespace tilewright
