#include "conversions.h"

namespace tilewright::python {
namespace {

using namespace nb::literals;

template <class Function>
struct Named {
  const char* name;
  Function* function;
  const char* doc;
};

bool to_flag(nb::handle flag) { return to_constant(flag, "keepdims") != 0; }

Tiles to_tiles(nb::handle objects) {
  Tiles tiles;
  for (const nb::handle object : as_tuple(objects)) tiles.push_back(to_tile(object));
  return tiles;
}

/// Binds each function in the table of operations. They are also in the submodule `functions`, all
/// of which the package exports.
void bind_functions(nb::module_& module) {
  const nb::module_ functions = module.def_submodule("functions");
  for (const ir::OpInfo& row : ir::op_table::kRows) {
    if (row.kind != ir::OpKind::Function) continue;
    const char* name = row.name.data();
    module.def(
        name, [name](Value x) { return detail::call_function(name, to_tile(x)); }, "x"_a.none(),
        row.doc);
    functions.attr(name) = module.attr(name);
  }
}

void bind_elementwise(nb::module_& module) {
  const Named<Tile(const Tile&)> unary[] = {{"abs", abs, "The absolute value."},
                                            {"rsqrt", rsqrt, "1 / sqrt(x)."}};
  for (const auto& f : unary) {
    module.def(
        f.name, [f](Value x) { return f.function(to_tile(x)); }, "x"_a.none(), f.doc);
  }
  const Named<Tile(const Tile&, const Tile&)> binary[] = {
      {"minimum", minimum, "The lesser element; NaN if either is NaN."},
      {"maximum", maximum, "The greater element; NaN if either is NaN."},
      {"logaddexp", logaddexp, "log(exp(a) + exp(b)), without overflow."},
      {"cdiv", cdiv, "a / b, rounded up."},
      {"dot", dot, "The matrix product, as NumPy's matmul. It accumulates in at least 32 bits."}};
  for (const auto& f : binary) {
    module.def(
        f.name, [f](Value a, Value b) { return f.function(to_tile(a), to_tile(b)); }, "a"_a.none(),
        "b"_a.none(), f.doc);
  }
  module.def(
      "where",
      [](Value condition, Value a, Value b) {
        return where(to_tile(condition), to_tile(a), to_tile(b));
      },
      "condition"_a, "a"_a.none(), "b"_a.none(), "a where the condition holds, and b elsewhere.");
  module.def(
      "clamp",
      [](Value x, Any low, Any high) {
        return clamp(to_tile(x), to_optional_tile(low), to_optional_tile(high));
      },
      "x"_a, "min"_a = nb::none(), "max"_a = nb::none(), "x, brought within the given bounds.");
  module.def(
      "random", [](Value seed, Value index) { return random(to_tile(seed), to_tile(index)); },
      "seed"_a, "index"_a,
      "Uniform float32 values in [0, 1) that depend on the two integers alone.");
}

void bind_reductions(nb::module_& module) {
  const Named<Tile(const Tile&, const Axes&, bool)> reductions[] = {
      {"sum", sum, "The sum over some axes, or all. Integers and booleans sum in int64."},
      {"mean", mean, "The mean over some axes, or all."},
      {"max", max, "The largest element over some axes, or all; NaN if any is NaN."},
      {"min", min, "The smallest element over some axes, or all; NaN if any is NaN."},
      {"logsumexp", logsumexp, "log(sum(exp(x))) over some axes, or all, without overflow."}};
  for (const auto& f : reductions) {
    module.def(
        f.name,
        [f](Value x, Any axis, Any keep) {
          return f.function(to_tile(x), to_axes(axis), to_flag(keep));
        },
        "x"_a, "axis"_a = nb::none(), "keepdims"_a = false, f.doc);
  }
  module.def(
      "argmax",
      [](Value x, Any axis, Any keep) {
        return argmax(to_tile(x), unless_none(axis, to_axis), to_flag(keep));
      },
      "x"_a, "axis"_a = nb::none(), "keepdims"_a = false,
      "Where the first largest element is. NaN counts as largest, and no elements give -1.");
  module.def(
      "cumsum", [](Value x, Any axis) { return cumsum(to_tile(x), unless_none(axis, to_axis)); },
      "x"_a, "axis"_a = nb::none(), "The running sum along an axis, or over the flattened tile.");
}

nb::object scan_objects(Any combine, Any tiles, Any axis, Any reverse) {
  const bool several = nb::isinstance<nb::tuple>(tiles) || nb::isinstance<nb::list>(tiles);
  const auto packed = [&](const Tiles& parts) -> nb::object {
    return several ? nb::tuple(nb::cast(parts)) : nb::cast(parts[0]);
  };
  const auto on_tiles = [&](const Tiles& earlier, const Tiles& later) {
    return to_tiles(combine(packed(earlier), packed(later)));
  };
  return packed(
      scan(on_tiles, to_tiles(tiles), to_axis(axis), to_constant(reverse, "reverse") != 0));
}

void bind_orderings(nb::module_& module) {
  module.def("scan", scan_objects, "combine"_a, "tiles"_a, "axis"_a, "reverse"_a = false,
             "The inclusive scan of a tile or a tuple, by an associative combine(earlier, later).");
  module.def(
      "sort",
      [](Value x, Any axis, Any descending) {
        const Sorted sorted =
            sort(to_tile(x), to_axis(axis), to_constant(descending, "descending") != 0);
        return nb::make_tuple(sorted.values, sorted.indices);
      },
      "tile"_a, "axis"_a = -1, "descending"_a = false,
      "The sorted values, and where they were. It is stable, and NaN is the largest.");
  module.def(
      "topk",
      [](Value x, Value k, Any axis) {
        const Sorted sorted = topk(to_tile(x), to_tile(k), to_axis(axis));
        return nb::make_tuple(sorted.values, sorted.indices);
      },
      "tile"_a, "k"_a, "axis"_a = -1, "The first k values and indices of the descending sort.");
}

void bind_constructors(nb::module_& module) {
  module.def(
      "zeros",
      [](Any shape, Any dtype) {
        return zeros(to_shape(shape), unless_none(dtype, to_dtype).value_or(DType::Float32));
      },
      "shape"_a, "dtype"_a = nb::none(),
      "A tile of zeros, by default float32. A span stands for its size.");
  module.def(
      "full",
      [](Any shape, Value value, Any dtype) {
        return full(to_shape(shape), to_tile(value), unless_none(dtype, to_dtype));
      },
      "shape"_a, "value"_a, "dtype"_a = nb::none(), "A tile filled with `value`.");
  module.def(
      "arange",
      [](Value start, Any stop, Any step, Any dtype) {
        const Tile integers = arange(stop.is_none() ? 0 : to_tile(start),
                                     to_tile(stop.is_none() ? nb::handle(start) : stop),
                                     to_constant(step, "the step of arange"));
        return integers.to(unless_none(dtype, to_dtype).value_or(DType::Int64));
      },
      "start"_a, "stop"_a = nb::none(), "step"_a = 1, "dtype"_a = nb::none(),
      "The integers of a range, by default int64.");
  module.def(
      "concat", [](Any tiles, Any axis) { return concat(to_tiles(tiles), to_axis(axis)); },
      "tiles"_a, "axis"_a = 0, "Joins tiles along an axis that they have.");
  module.def(
      "stack", [](Any tiles, Any axis) { return stack(to_tiles(tiles), to_axis(axis)); }, "tiles"_a,
      "axis"_a = 0, "Joins tiles of one shape along a new axis.");
  module.def(
      "span", [](Value start, Value stop) { return Span(to_tile(start), to_tile(stop)); },
      "start"_a, "stop"_a, "The indices from `start` up to `stop`.");
}

void bind_memory(nb::module_& module) {
  module.def(
      "load",
      [](Any x, Any index, Any where, Any other) {
        return load(to_tensor(x), to_indices(index), to_optional_tile(where),
                    to_optional_tile(other));
      },
      "x"_a.none(), "index"_a, "where"_a = nb::none(), "other"_a = nb::none(),
      "x[index], except that lanes where `where` is false are not touched, and give `other` (0).");
  const Named<void(const Tensor&, const Indices&, const Tile&, const std::optional<Tile>&)>
      stores[] = {
          {"store", store, "x[index] = tile, except in lanes where `where` is false."},
          {"accumulate", accumulate,
           "x[index] += tile, summed over parallel iterations in an order that the shapes fix."},
          {"atomic_add", atomic_add,
           "x[index] += tile, each element atomically, in no fixed order."}};
  for (const auto& f : stores) {
    module.def(
        f.name,
        [f](Any x, Any index, Value tile, Any where) {
          f.function(to_tensor(x), to_indices(index), to_tile(tile), to_optional_tile(where));
        },
        "x"_a.none(), "index"_a, "tile"_a, "where"_a = nb::none(), f.doc);
  }
  module.def(
      "static", [](Value n) { return specialize(to_tile(n)); }, "n"_a,
      "A size or an integer argument as a Python int. The kernel is compiled again for each new "
      "value.");
  module.def(
      "at_most",
      [](Value n, Any limit) {
        return at_most(to_tile(n), to_constant(limit, "the limit of at_most"));
      },
      "n"_a, "limit"_a,
      "n, which the compiler may take to be at most `limit`. A launch where it is not is refused.");
}

}  // namespace

void bind_operations(nb::module_& module) {
  bind_functions(module);
  bind_elementwise(module);
  bind_reductions(module);
  bind_orderings(module);
  bind_constructors(module);
  bind_memory(module);
}

}  // namespace tilewright::python
