#pragma once

// What a node holds besides its operands: facts that are fixed when the kernel is compiled.

#include <string>
#include <variant>
#include <vector>

#include "ir/op.h"
#include "ir/scalar.h"

namespace tilewright::ir {

/// How a store combines its value with the one that is already in memory.
enum class Update : uint8_t {
  Assign,
  Add,
  AtomicAdd,
  AtomicMax,       ///< Of int32 in a buffer. Only passes make it.
  Accumulate,      ///< To private sums, which reach the tensor when the top-level statement ends.
  AccumulateTile,  ///< The same, where each iteration adds float32 to the same tile.
};

constexpr bool is_atomic(Update update) {
  return update == Update::AtomicAdd || update == Update::AtomicMax;
}

constexpr bool is_private(Update update) {
  return update == Update::Accumulate || update == Update::AccumulateTile;
}

namespace attr {

/// Of Const.
struct Constant {
  Scalar value;
  bool operator==(const Constant& other) const { return value.integer == other.value.integer; }
};

/// Of Argument, Tensor and Count: which parameter of the kernel.
struct Parameter {
  int position;
  bool operator==(const Parameter&) const = default;
};

/// Of Dim, Stride, Valid, CumSum, ArgSort and Axis.
struct Axis {
  int axis;
  bool operator==(const Axis&) const = default;
};

/// Of Ramp.
struct Ramp {
  int axis;
  int64_t step;
  bool operator==(const Ramp&) const = default;
};

/// Of an Index whose loop is to be unrolled.
struct Unroll {
  int copies;
  bool operator==(const Unroll&) const = default;
};

/// Of the Index of a For that takes its last tile first. Only a generated backward has one.
struct Descending {
  bool operator==(const Descending&) const = default;
};

/// Of a Min or a Max that `clamp` made with a number. At a tie its first operand gets no gradient.
struct Clamp {
  bool operator==(const Clamp&) const = default;
};

/// Of an int64 Add that the simplifier must not take apart. See arith.h.
struct ClosedSum {
  bool operator==(const ClosedSum&) const = default;
};

/// Of Permute: axis i of the result is axis `order[i]` of the input.
struct Permutation {
  std::vector<int> order;
  bool operator==(const Permutation&) const = default;
};

/// Of Reduce and Fold. A Fold has no axes, since its offset says which points are combined.
struct Reduction {
  Op combiner;
  std::vector<int> axes = {};
  bool operator==(const Reduction&) const = default;
};

/// Of Scan.
struct Scan {
  int components;
  int axis;
  bool reverse = false;
  bool operator==(const Scan&) const = default;
};

/// Of Component and Element: which one it is.
struct Number {
  int number;
  bool operator==(const Number&) const = default;
};

/// Of Carried and Result: the name that the kernel's author gave to the value.
struct Name {
  std::string name;
  bool operator==(const Name&) const = default;
};

/// Of a Buffer that replaces a Scratch or a Queue. It has one more leading axis, for the slot.
struct Staged {
  std::string description;  ///< Of what it replaces, for error messages.
  bool operator==(const Staged&) const = default;
};

/// Of a Buffer that holds an operand of a GPU's tiled MatMul. Its extents are constant multiples of
/// 16. Nests write it, and only a MatMul reads it.
struct Operand {
  bool swizzled;  ///< Whether each row's 16-byte units are permuted, to spread over the banks.
  bool operator==(const Operand&) const = default;
};

/// Of Queue.
struct Queue {
  int64_t depth;
  bool operator==(const Queue&) const = default;
};

/// Of Load and Store.
struct MemoryAccess {
  std::vector<int> whole_axes = {};  ///< Axes that need no bounds check, as when taken whole.
  Update update = Update::Assign;
  bool async = false;  ///< `copy_async` is a Load and a Store that both have this set.
  bool operator==(const MemoryAccess&) const = default;
};

/// Of Write and MatMul.
struct Write {
  Update update = Update::Assign;
  bool distinct = true;                   ///< No two points of the nest share an offset.
  std::vector<int> separating_axes = {};  ///< Points that differ along one of these share none.
  bool operator==(const Write&) const = default;
};

/// Of a Nest that is an asynchronous copy into a buffer on a GPU.
struct AsyncCopy {
  bool operator==(const AsyncCopy&) const = default;
};

/// Of a Dot that is computed straight into the memory of the Store that follows it.
struct InPlace {
  bool operator==(const InPlace&) const = default;
};

/// Of Check and Print.
struct Message {
  std::vector<std::string> text;  ///< The pieces before, between and after the values.
  bool fatal = false;             ///< A failure stops the kernel at once.
  bool operator==(const Message&) const = default;
};

/// Of Probe.
struct Probe {
  std::string name;
  std::vector<int> axes;  ///< The axes of the golden array that the tile spans.
  bool operator==(const Probe&) const = default;
};

}  // namespace attr

using Attributes =
    std::variant<std::monostate, attr::Constant, attr::Parameter, attr::Axis, attr::Ramp,
                 attr::Unroll, attr::ClosedSum, attr::Permutation, attr::Reduction, attr::Name,
                 attr::Staged, attr::Queue, attr::MemoryAccess, attr::Write, attr::AsyncCopy,
                 attr::InPlace, attr::Message, attr::Probe, attr::Scan, attr::Number, attr::Operand,
                 attr::Descending, attr::Clamp>;

}  // namespace tilewright::ir
