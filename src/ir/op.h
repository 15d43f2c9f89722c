#pragma once

// The IR's operations, and the one table of facts about them. The order of `Op` means nothing.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tilewright::ir {

/// Each entry lists its operands, and after a semicolon the other fields of Node that it uses.
enum class Op : uint8_t {
  // Leaves and launch values.
  Const,     ///< ; value
  Argument,  ///< ; number: the parameter
  Tensor,    ///< position, in a list; number: the parameter
  Count,     ///< ; number: a list parameter
  Dim,       ///< tensor; number: the axis
  Stride,    ///< tensor; number: the axis
  TileSize,  ///< the size that the compiler chose, once it has
  Index,     ///< start, stop, step > 0; the variable of the loop that lists it; number: unroll
  Size,      ///< index; min(step, stop - index)
  Group,     ///< index; which of its parallel loop's groups this iteration is in
  Ramp,      ///< start; start + number * i along axes[0]

  // Element-wise. Operands are scalars, or of the result's rank with each extent equal or 1.
  Cast,
  Neg,
  Abs,
  Not,
  Floor,
  Sqrt,
  Exp,
  Log,
  Log1p,
  Tanh,
  Sigmoid,
  Erf,
  Sin,
  Cos,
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
  Broadcast,  ///< x
  Reshape,    ///< x
  Permute,    ///< x; axes
  Reduce,     ///< x; combiner, axes, which stay with extent 1
  Scan,       ///< x; the running sum along axes[0]
  Dot,        ///< a, b; of equal rank, at least 2

  // Memory. There is a coordinate for each axis, and each broadcasts to the access's shape.
  Buffer,  ///< local memory, of `shape`; number: leading axes that its author does not see, text
  Load,    ///< memory or a tile, mask, coordinates...; axes: those taken whole. Masked lanes are 0
  Store,   ///< memory, mask, coordinates..., value; axes as for Load, update

  // Control.
  Parallel,  ///< work, groups, indices...; one block
  For,       ///< index; one block
  Loop,      ///< ; one block, repeated until a Break
  If,        ///< condition; two blocks
  Break,
  Continue,
  Check,  ///< condition, values...; text around the values, fatal
  Print,  ///< values...; text around them
  Probe,  ///< x, where it starts in the golden array...; axes: those of x among them, text: its
          ///< name

  // Staged kernels. A copy is a Load and a Store that both have the number 1.
  Scratch,  ///< ; a Buffer that the kernel's author manages, and that has a valid extent
  Queue,    ///< ; number: how many buffers of `shape`
  Acquire,  ///< queue; one of its buffers
  Pop,      ///< queue; one of its buffers
  Valid,    ///< buffer; its valid extent along the axis `number`
  Resize,   ///< buffer, valid extents...
  Push,     ///< buffer
  Release,  ///< buffer
  Barrier,

  // After lowering there are no tiles, only nests of scalar operations.
  Nest,      ///< ; runs its block of sinks at each point of `shape`, in any order
  Axis,      ///< ; the enclosing nest's coordinate along `number`
  Read,      ///< memory, mask, offset; at each point, all reads come before all writes
  Write,     ///< memory, mask, offset, value; update, number: 1 if no two points share an offset
  Fold,      ///< buffer, offset, value; combiner; the buffer starts as its identity
  Prefetch,  ///< memory, mask, offset; a hint, which may point anywhere
  Let,       ///< x; evaluates x here, reads included
  MatMul,    ///< m, n, k, then memory, offset, row stride and column stride of c, a and b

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
  Memory,
  Loop,
  Branch,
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

struct OpInfo {
  Op op;
  std::string_view name;  ///< In printed IR, in the preludes, and for a Function after `tw.`.
  OpKind kind;
  unsigned flags = 0;
  int cost = 0;  ///< Roughly how many vector instructions it takes.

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
using enum Takes;

constexpr int kCheap = 1, kDivision = 8, kPolynomial = 16, kLongSequence = 32;

constexpr OpInfo arithmetic(Op op, std::string_view name, int arity, Takes takes,
                            std::string_view symbol = {}, unsigned flags = 0, int cost = kCheap) {
  return {op, name, Arithmetic, kResult | flags, cost, arity, takes, symbol};
}

constexpr OpInfo comparison(Op op, std::string_view name, std::string_view symbol) {
  return {op, name, Comparison, kResult | kInfix, kCheap, 2, Any, symbol};
}

constexpr OpInfo function(Op op, std::string_view name, double (*evaluate)(double), int cost,
                          const char* doc, Takes takes = Floats) {
  return {op, name, Function, kResult, cost, 1, takes, {}, evaluate, doc};
}

inline double sigmoid(double x) {
  const double small = std::exp(-std::abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

inline constexpr OpInfo kRows[] = {
    {Op::Const, "const", Leaf, kResult},
    {Op::Argument, "argument", Leaf, kResult},
    {Op::Tensor, "tensor", Leaf, kResult},
    {Op::Count, "count", Leaf, kResult},
    {Op::Dim, "dim", Leaf, kResult},
    {Op::Stride, "stride", Leaf, kResult},
    {Op::TileSize, "tile_size", Leaf, kResult},
    {Op::Index, "index", Leaf, kResult},
    {Op::Size, "size", Leaf, kResult},
    {Op::Group, "group", Leaf, kResult},
    {Op::Ramp, "ramp", Leaf, kResult},

    arithmetic(Op::Cast, "cast", 1, Any),
    arithmetic(Op::Neg, "neg", 1, Numbers, "-", kInfix),
    arithmetic(Op::Abs, "abs", 1, Numbers, "abs"),
    arithmetic(Op::Not, "invert", 1, Bits, "~"),
    function(Op::Floor, "floor", std::floor, kCheap, "Rounds down, keeping the type.", OnlyFloats),
    function(Op::Sqrt, "sqrt", std::sqrt, kDivision, "The square root."),
    function(Op::Exp, "exp", std::exp, kPolynomial, "e to the power x."),
    function(Op::Log, "log", std::log, kPolynomial, "The natural logarithm."),
    function(Op::Log1p, "log1p", std::log1p, kPolynomial, "log(1 + x), accurate for small x."),
    function(Op::Tanh, "tanh", std::tanh, kPolynomial, "The hyperbolic tangent."),
    function(Op::Sigmoid, "sigmoid", sigmoid, kPolynomial, "1 / (1 + exp(-x))."),
    function(Op::Erf, "erf", std::erf, kPolynomial, "The error function."),
    function(Op::Sin, "sin", std::sin, kPolynomial, "The sine of x radians."),
    function(Op::Cos, "cos", std::cos, kPolynomial, "The cosine of x radians."),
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

    {Op::Broadcast, "broadcast", Rearrangement, kResult},
    {Op::Reshape, "reshape", Rearrangement, kResult},
    {Op::Permute, "permute", Rearrangement, kResult},
    {Op::Reduce, "reduce", Reduction, kResult},
    {Op::Scan, "scan", Reduction, kResult},
    {Op::Dot, "dot", Reduction, kResult},

    {Op::Buffer, "buffer", Memory, kResult},
    {Op::Load, "load", Memory, kResult, kCheap},
    {Op::Store, "store", Memory, kEffect},

    {Op::Parallel, "parallel", Loop, kEffect},
    {Op::For, "for", Loop, kEffect},
    {Op::Loop, "loop", Loop, kEffect},
    {Op::If, "if", Branch, kEffect},
    {Op::Break, "break", Branch, kEffect},
    {Op::Continue, "continue", Branch, kEffect},
    {Op::Check, "check", Diagnostic, kEffect},
    {Op::Print, "print", Diagnostic, kEffect},
    {Op::Probe, "probe", Diagnostic},  // only the checker runs it

    {Op::Scratch, "scratch", Staging, kResult},
    {Op::Queue, "queue", Staging, kResult},
    {Op::Acquire, "acquire", Staging, kResult | kEffect},
    {Op::Pop, "pop", Staging, kResult | kEffect},
    {Op::Valid, "valid", Staging, kResult},
    {Op::Resize, "resize", Staging, kEffect},
    {Op::Push, "push", Staging, kEffect},
    {Op::Release, "release", Staging, kEffect},
    {Op::Barrier, "barrier", Staging, kEffect},

    {Op::Nest, "nest", Lowered, kEffect},
    {Op::Axis, "axis", Lowered, kResult},
    {Op::Read, "read", Lowered, kResult, kCheap},
    {Op::Write, "write", Sink, kEffect},
    {Op::Fold, "fold", Sink, kEffect},
    {Op::Prefetch, "prefetch", Sink, kEffect},
    {Op::Let, "let", Lowered, kResult},
    {Op::MatMul, "matmul", Lowered, kEffect},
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
constexpr bool is_loop(Op op) { return kind_of(op) == OpKind::Loop; }

/// How many operands an element-wise operation has, and 0 for any other.
constexpr int arity(Op op) { return info(op).arity; }
constexpr bool is_elementwise(Op op) { return arity(op) > 0; }

/// How a store meets the value that is already there.
enum class Update : uint8_t { Assign, Add, AtomicAdd, Accumulate };

}  // namespace tilewright::ir
