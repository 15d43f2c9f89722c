#include "ir/op.h"

#include <iterator>

namespace tilewright::ir {

std::string_view name_of(Op op) {
  static constexpr std::string_view kNames[] = {
      "const",   "argument", "tensor",   "count",  "dim",       "stride",   "tile_size", "index",
      "size",    "group",    "ramp",     "cast",   "neg",       "abs",      "invert",    "floor",
      "sqrt",    "exp",      "log",      "log1p",  "tanh",      "sigmoid",  "erf",       "sin",
      "cos",     "add",      "sub",      "mul",    "div",       "floordiv", "mod",       "pow",
      "min",     "max",      "and",      "or",     "xor",       "shl",      "shr",       "eq",
      "ne",      "lt",       "le",       "select", "broadcast", "reshape",  "permute",   "reduce",
      "scan",    "dot",      "buffer",   "load",   "store",     "parallel", "for",       "loop",
      "if",      "break",    "continue", "check",  "print",     "probe",    "scratch",   "queue",
      "acquire", "pop",      "valid",    "resize", "push",      "release",  "barrier",   "nest",
      "axis",    "read",     "write",    "fold",   "prefetch",  "let",      "matmul"};
  static_assert(std::size(kNames) == kOpCount);
  return kNames[static_cast<int>(op)];
}

}  // namespace tilewright::ir
