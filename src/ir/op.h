#pragma once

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
};

inline constexpr size_t kOpCount = static_cast<size_t>(Op::MatMul) + 1;

std::string_view name_of(Op op);

constexpr bool is_elementwise(Op op) { return op >= Op::Cast && op <= Op::Select; }
constexpr bool is_comparison(Op op) { return op >= Op::Eq && op <= Op::Le; }
constexpr bool is_loop(Op op) { return op >= Op::Parallel && op <= Op::Loop; }

/// Operands of an element-wise operation.
constexpr int arity(Op op) { return op == Op::Select ? 3 : op >= Op::Add ? 2 : 1; }

/// How a store meets the value that is already there.
enum class Update : uint8_t { Assign, Add, AtomicAdd, Accumulate };

}  // namespace tilewright::ir
