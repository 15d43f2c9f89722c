#pragma once

// The IR's operations, and the one table of facts about them. The order of `Op` means nothing.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tilewright::ir {

/// The table below names the operands of each, and attributes.h holds their attributes.
enum class Op : uint8_t {
  // Leaves, and values that follow from the arguments.
  Const,
  Undefined,  ///< Stands for a value that is never read.
  Argument,   ///< A scalar parameter.
  Tensor,     ///< A tensor parameter, or one member of a list parameter.
  Count,      ///< The length of a list parameter.
  Position,   ///< A number that the launch supplies, such as each position in the lists in turn.
  Threads,    ///< How many threads the CPU may use. No result may depend on it.
  SecondRun,  ///< A GPU launches a parallel loop that uses this twice. It is false the first time.
  Dim,        ///< The extent of a tensor along an axis.
  Stride,
  TileSize,  ///< A tile size that the author left open. Its input is the compiler's choice.
  Index,     ///< The counter of the loop that lists it. The step is positive.
  Size,      ///< The extent of a loop's current tile: min(step, stop - index).
  Group,     ///< Which of its parallel loop's groups this iteration is in.
  Ramp,      ///< A tile of start + step * i along one axis.

  // Element-wise. Operands are scalars, or of the result's rank with each extent equal or 1.
  Cast,
  Bitcast,  ///< Between a float and the signed integer of its width.
  Neg,
  Abs,
  Not,
  Floor,
  Round,
  Sqrt,
  Exp,
  Exp2,
  Expm1,
  Log,
  Log1p,
  Tanh,
  Sigmoid,
  Erf,
  Sin,
  Cos,
  StopGradient,
  Add,
  Sub,
  Mul,
  Div,
  FloorDiv,
  Mod,
  Pow,
  Min,
  Max,
  And,
  Or,
  Xor,
  Shl,
  Shr,
  Eq,
  Ne,
  Lt,
  Le,
  Select,

  // Whole tiles.
  Broadcast,
  Reshape,
  Permute,
  Reduce,   ///< The reduced axes stay, with extent 1.
  CumSum,   ///< The running sum along an axis.
  Dot,      ///< left @ right in the node's type, whatever theirs, plus the accumulator if any.
  ArgSort,  ///< Where the least integers along an axis are, in stable order. Its shape says how
            ///< many.

  // Scans. See scan.h.
  Scan,
  Component,  ///< One of the results of a Scan.
  Element,    ///< A parameter of a Scan's function.

  // Memory. There is a coordinate for each axis, and each broadcasts to the access's shape.
  Buffer,  ///< Local memory of the node's shape.
  Load,    ///< A snapshot of part of a tensor, a buffer or a tile. Masked lanes are 0.
  Store,

  // Control. A sequential loop carries values: its block has a Carried parameter for each, which
  // starts as the initial value. A loop or an If has a Result for each value that leaves it.
  Parallel,  ///< Has one block, which may end in another. With no groups, the runtime divides it.
  For,       ///< Has one block.
  Loop,      ///< Has one block, which repeats until a Break.
  If,        ///< Has two blocks.
  Yield,     ///< Ends a block, and passes values to the next iteration or to the results.
  Continue,  ///< The same for the innermost loop, from any depth of branches.
  Break,     ///< Leaves the innermost loop, and passes values to its results.
  Carried,
  Result,  ///< One of the values of its input, which lists it.
  Check,   ///< Reports its message, with the values, where the condition is false.
  Print,
  Probe,  ///< Has the checker compare its input with a golden array, from the coordinates on.

  // Staged kernels.
  Scratch,  ///< A buffer that the kernel's author manages, and that has a valid extent.
  Queue,    ///< A ring of such buffers.
  Acquire,  ///< Gives a free buffer of the queue.
  Pop,      ///< Gives the buffer that was pushed first.
  Valid,    ///< A buffer's valid extent along an axis.
  Resize,   ///< Sets a buffer's valid extents.
  Push,
  Release,
  Barrier,  ///< Waits for copies. After expand_staging, its input says how many may stay pending.

  // After lowering there are no tiles, only nests of scalar operations.
  Nest,  ///< Runs its block of sinks at each point of its shape, in any order.
  Axis,  ///< A coordinate of the enclosing nest.
  Read,  ///< At each point of a nest, all reads come before all writes.
  Write,
  Fold,      ///< Combines a value into a buffer, which starts as the combiner's identity.
  Prefetch,  ///< A hint, whose offset may point anywhere.
  Let,       ///< Evaluates its input at this place, reads included.
  Matrix,    ///< A strided view of memory, of the node's shape.
  MatMul,    ///< output = left @ right, or += if its Update is Add, for three Matrix nodes.
  SortRows,  ///< An ArgSort along the last axis, from one buffer to another.

  kEnd,  ///< Not an operation: it counts the others.
};

inline constexpr size_t kOpCount = static_cast<size_t>(Op::kEnd);

enum class OpKind : uint8_t {
  Leaf,           ///< A constant, an argument, a size or a loop index.
  Arithmetic,     ///< Element-wise. scalar.cpp says what it computes.
  Comparison,     ///< The same, with a boolean result.
  Function,       ///< Element-wise, of one float. Its row says what it computes.
  Rearrangement,  ///< Moves or repeats the elements of a tile.
  Reduction,      ///< Combines elements along an axis.
  Storage,
  Loop,
  Branch,
  Terminator,  ///< Ends a block, and passes values on.
  Diagnostic,
  Staging,  ///< Exists only until expand_staging.
  Lowered,  ///< Exists only after lower_to_nests.
  Sink,     ///< The same, and is a statement inside a Nest.
};

/// The types that an element-wise operation takes, and what the builder does with the others.
enum class Takes : uint8_t {
  Any,
  Numbers,     ///< A Python bool counts as an integer, and a boolean tile is refused.
  Integers,    ///< As Numbers, and floats are refused too.
  Bits,        ///< Integers and booleans. Floats are refused.
  Floats,      ///< Integers and booleans are converted.
  OnlyFloats,  ///< Integers and booleans are returned unchanged, as rounding would leave them.
};

enum OpFlag : unsigned {
  kResult = 1,  ///< Other nodes can use it as an operand.
  kEffect = 2,  ///< It matters even if no node uses it.
  kInfix = 4,   ///< Generated code writes its `symbol`, and not a call of its `name`.
  kExact = 8,   ///< Wrapping an integer operand would not equal wrapping the result.
};

/// What an operand is to its operation. Node has an accessor for each.
enum class Role : uint8_t {
  Input,
  Left,
  Right,
  Accumulator,
  Output,
  Memory,
  Member,  ///< A position in a list of tensors.
  Mask,
  Coordinate,
  Offset,
  RowStride,
  ColumnStride,
  Stored,
  Condition,
  Value,
  Start,
  Stop,
  Step,
  Index,
  Initial,  ///< A value that a loop carries, before the first iteration.
  Work,     ///< An estimate of a parallel loop's operations.
  Groups,
  Queue,
};

struct OperandInfo {
  Role role = Role::Input;
  bool variadic = false;  ///< There may be any number of these, or none.
};

/// The operands of an operation, in order. At most one is variadic.
class Signature {
 public:
  template <class... Each>
  constexpr Signature(Each... each) : operands_{OperandInfo{each}...}, size_(sizeof...(each)) {}

  constexpr const OperandInfo* begin() const { return operands_.data(); }
  constexpr const OperandInfo* end() const { return begin() + size_; }

  constexpr bool is_variadic() const { return std::any_of(begin(), end(), is_variadic_operand); }
  constexpr size_t required() const { return size_ - is_variadic(); }

 private:
  static constexpr bool is_variadic_operand(OperandInfo operand) { return operand.variadic; }

  std::array<OperandInfo, 4> operands_;
  size_t size_;
};

struct OpInfo {
  Op op;
  std::string_view name;  ///< In printed IR, in the preludes, and for a Function after `tw.`.
  OpKind kind;
  unsigned flags = 0;
  Signature operands = {};  ///< An element-wise operation has `arity` of them instead.
  int cost = 0;             ///< Roughly how many vector instructions it takes.

  // For element-wise operations.
  int arity = 0;
  Takes takes = Takes::Any;
  std::string_view symbol = {};  ///< How Python writes it.

  // For functions. The checker, constant folding and launch checks all call `evaluate`.
  double (*evaluate)(double) = nullptr;
  const char* doc = nullptr;
};

namespace op_table {

using enum OpKind;
using enum Role;
using enum Takes;

constexpr int kCheap = 1, kDivision = 8, kPolynomial = 16, kLongSequence = 32;

constexpr OperandInfo variadic(Role role) { return {role, true}; }

constexpr OpInfo arithmetic(Op op, std::string_view name, int arity, Takes takes,
                            std::string_view symbol = {}, unsigned flags = 0, int cost = kCheap) {
  return {op, name, Arithmetic, kResult | flags, {}, cost, arity, takes, symbol};
}

constexpr OpInfo comparison(Op op, std::string_view name, std::string_view symbol) {
  return {op, name, Comparison, kResult | kInfix, {}, kCheap, 2, Any, symbol};
}

constexpr OpInfo function(Op op, std::string_view name, double (*evaluate)(double), int cost,
                          const char* doc, Takes takes = Floats) {
  return {op, name, Function, kResult, {}, cost, 1, takes, {}, evaluate, doc};
}

inline double identity(double x) { return x; }

inline double sigmoid(double x) {
  const double small = std::exp(-std::abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

inline constexpr OpInfo kRows[] = {
    {Op::Const, "const", Leaf, kResult},
    {Op::Undefined, "undefined", Leaf, kResult},
    {Op::Argument, "argument", Leaf, kResult},
    {Op::Tensor, "tensor", Leaf, kResult, {variadic(Member)}},
    {Op::Count, "count", Leaf, kResult},
    {Op::Position, "position", Leaf, kResult},
    {Op::Threads, "threads", Leaf, kResult},
    {Op::SecondRun, "second_run", Leaf, kResult},
    {Op::Dim, "dim", Leaf, kResult, {Memory}},
    {Op::Stride, "stride", Leaf, kResult, {Memory}},
    {Op::TileSize, "tile_size", Leaf, kResult, {variadic(Input)}},
    {Op::Index, "index", Leaf, kResult, {Start, Stop, Step}},
    {Op::Size, "size", Leaf, kResult, {Index}},
    {Op::Group, "group", Leaf, kResult, {Index}},
    {Op::Ramp, "ramp", Leaf, kResult, {Start}},

    arithmetic(Op::Cast, "cast", 1, Any),
    arithmetic(Op::Bitcast, "bitcast", 1, Any),
    arithmetic(Op::Neg, "neg", 1, Numbers, "-", kInfix),
    arithmetic(Op::Abs, "abs", 1, Numbers, "abs"),
    arithmetic(Op::Not, "invert", 1, Bits, "~"),
    function(Op::Floor, "floor", std::floor, kCheap, "Rounds down, keeping the type.", OnlyFloats),
    function(Op::Round, "round", std::nearbyint, kCheap,
             "Rounds to the nearest integer, with ties to even, keeping the type.", OnlyFloats),
    function(Op::Sqrt, "sqrt", std::sqrt, kDivision, "The square root."),
    function(Op::Exp, "exp", std::exp, kPolynomial, "e to the power x."),
    function(Op::Exp2, "exp2", std::exp2, kPolynomial, "2 to the power x."),
    function(Op::Expm1, "expm1", std::expm1, kPolynomial, "exp(x) - 1, accurate for small x."),
    function(Op::Log, "log", std::log, kPolynomial, "The natural logarithm."),
    function(Op::Log1p, "log1p", std::log1p, kPolynomial, "log(1 + x), accurate for small x."),
    function(Op::Tanh, "tanh", std::tanh, kPolynomial, "The hyperbolic tangent."),
    function(Op::Sigmoid, "sigmoid", sigmoid, kPolynomial, "1 / (1 + exp(-x))."),
    function(Op::Erf, "erf", std::erf, kPolynomial, "The error function."),
    function(Op::Sin, "sin", std::sin, kPolynomial, "The sine of x radians."),
    function(Op::Cos, "cos", std::cos, kPolynomial, "The cosine of x radians."),
    function(Op::StopGradient, "stop_gradient", identity, 0,
             "x itself, which a generated backward takes for a constant.", OnlyFloats),
    arithmetic(Op::Add, "add", 2, Numbers, "+", kInfix),
    arithmetic(Op::Sub, "sub", 2, Numbers, "-", kInfix),
    arithmetic(Op::Mul, "mul", 2, Numbers, "*", kInfix),
    arithmetic(Op::Div, "div", 2, Floats, "/", kInfix, kDivision),
    arithmetic(Op::FloorDiv, "floordiv", 2, Numbers, "//", kExact, kLongSequence),
    arithmetic(Op::Mod, "mod", 2, Numbers, "%", kExact, kLongSequence),
    arithmetic(Op::Pow, "pow", 2, Numbers, "**", kExact, kLongSequence),
    arithmetic(Op::Min, "min", 2, Numbers, "min", kExact),
    arithmetic(Op::Max, "max", 2, Numbers, "max", kExact),
    arithmetic(Op::And, "and", 2, Bits, "&", kInfix),
    arithmetic(Op::Or, "or", 2, Bits, "|", kInfix),
    arithmetic(Op::Xor, "xor", 2, Bits, "^", kInfix),
    arithmetic(Op::Shl, "shl", 2, Integers, "<<", kExact),
    arithmetic(Op::Shr, "shr", 2, Integers, ">>", kExact),
    comparison(Op::Eq, "eq", "=="),
    comparison(Op::Ne, "ne", "!="),
    comparison(Op::Lt, "lt", "<"),
    comparison(Op::Le, "le", "<="),
    arithmetic(Op::Select, "select", 3, Any),

    {Op::Broadcast, "broadcast", Rearrangement, kResult, {Input}},
    {Op::Reshape, "reshape", Rearrangement, kResult, {Input}},
    {Op::Permute, "permute", Rearrangement, kResult, {Input}},
    {Op::Reduce, "reduce", Reduction, kResult, {Input}},
    {Op::CumSum, "cumsum", Reduction, kResult, {Input}},
    {Op::Dot, "dot", Reduction, kResult, {Left, Right, variadic(Accumulator)}},
    {Op::ArgSort, "argsort", Reduction, kResult, {Input}},

    {Op::Scan, "scan", Reduction, kResult, {variadic(Value)}, kPolynomial},
    {Op::Component, "component", Reduction, kResult, {Input}},
    {Op::Element, "element", Leaf, kResult, {variadic(Input)}},

    {Op::Buffer, "buffer", Storage, kResult},
    {Op::Load, "load", Storage, kResult, {Memory, Mask, variadic(Coordinate)}, kCheap},
    {Op::Store, "store", Storage, kEffect, {Memory, Mask, variadic(Coordinate), Stored}},

    {Op::Parallel, "parallel", Loop, kEffect, {Work, Groups, variadic(Index)}},
    {Op::For, "for", Loop, kEffect, {Index, variadic(Initial)}},
    {Op::Loop, "loop", Loop, kEffect, {variadic(Initial)}},
    {Op::If, "if", Branch, kEffect, {Condition}},
    {Op::Yield, "yield", Terminator, kEffect, {variadic(Value)}},
    {Op::Continue, "continue", Terminator, kEffect, {variadic(Value)}},
    {Op::Break, "break", Terminator, kEffect, {variadic(Value)}},
    {Op::Carried, "carried", Leaf, kResult},
    {Op::Result, "result", Leaf, kResult, {Input}},
    {Op::Check, "check", Diagnostic, kEffect, {Condition, variadic(Value)}},
    {Op::Print, "print", Diagnostic, kEffect, {variadic(Value)}},
    {Op::Probe, "probe", Diagnostic, 0, {Input, variadic(Coordinate)}},  // only the checker runs it

    {Op::Scratch, "scratch", Staging, kResult},
    {Op::Queue, "queue", Staging, kResult},
    {Op::Acquire, "acquire", Staging, kResult | kEffect, {Queue}},
    {Op::Pop, "pop", Staging, kResult | kEffect, {Queue}},
    {Op::Valid, "valid", Staging, kResult, {Memory}},
    {Op::Resize, "resize", Staging, kEffect, {Memory, variadic(Value)}},
    {Op::Push, "push", Staging, kEffect, {variadic(Memory)}},
    {Op::Release, "release", Staging, kEffect, {Memory}},
    {Op::Barrier, "barrier", Staging, kEffect, {variadic(Input)}},

    {Op::Nest, "nest", Lowered, kEffect},
    {Op::Axis, "axis", Lowered, kResult},
    {Op::Read, "read", Lowered, kResult, {Memory, Mask, Offset}, kCheap},
    {Op::Write, "write", Sink, kEffect, {Memory, Mask, Offset, Stored}},
    {Op::Fold, "fold", Sink, kEffect, {Memory, Offset, Stored}},
    {Op::Prefetch, "prefetch", Sink, kEffect, {Memory, Mask, Offset}},
    {Op::Let, "let", Lowered, kResult, {Input}},
    {Op::Matrix, "matrix", Lowered, kResult, {Memory, Offset, RowStride, ColumnStride}},
    {Op::MatMul, "matmul", Lowered, kEffect, {Output, Left, Right}},
    {Op::SortRows, "sort_rows", Lowered, kEffect, {Output, Input}},
};

constexpr bool is_complete() {
  size_t position = 0;
  for (const OpInfo& row : kRows) {
    if (row.op != static_cast<Op>(position++)) return false;
  }
  return position == kOpCount;
}
static_assert(is_complete(), "each Op needs one row, in the order of the enum");

}  // namespace op_table

constexpr const OpInfo& info(Op op) { return op_table::kRows[static_cast<size_t>(op)]; }

constexpr std::string_view name_of(Op op) { return info(op).name; }
constexpr OpKind kind_of(Op op) { return info(op).kind; }
constexpr bool has_result(Op op) { return info(op).flags & kResult; }
constexpr bool has_effect(Op op) { return info(op).flags & kEffect; }
constexpr bool is_comparison(Op op) { return kind_of(op) == OpKind::Comparison; }
constexpr bool is_terminator(Op op) { return kind_of(op) == OpKind::Terminator; }
constexpr bool is_loop(Op op) { return kind_of(op) == OpKind::Loop; }

/// How many operands an element-wise operation has, and 0 for any other.
constexpr int arity(Op op) { return info(op).arity; }
constexpr bool is_elementwise(Op op) { return arity(op) > 0; }

/// Whether it is element-wise, and its result's type does not follow from its operand's.
constexpr bool is_conversion(Op op) { return op == Op::Cast || op == Op::Bitcast; }

}  // namespace tilewright::ir
