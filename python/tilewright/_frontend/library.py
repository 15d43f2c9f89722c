"""What a kernel calls in place of Python's builtins, and of `math` and `operator`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, WrapperDescriptorType
from typing import Any

from tilewright import _core
from tilewright._core import DType, Span, Tensor, TensorList, Tile
from tilewright._frontend import (
    classes,
    containers,
    introspection,
    iterators,
    itertools_library,
    operators,
)
from tilewright._frontend.branches import any_of, choose, negate
from tilewright._frontend.errors import NEEDS_F_STRING, fail, need_constant
from tilewright._frontend.frame import Partial, Trace
from tilewright._frontend.iterators import iterate, to_list
from tilewright._frontend.loops import TracedRange
from tilewright._frontend.objects import call_special, constant, in_python, item, truth
from tilewright._frontend.operators import apply
from tilewright._frontend.text import joined, pieces_of, text_of
from tilewright._frontend.values import (
    MISSING,
    Proxy,
    Super,
    as_int,
    describe,
    is_float,
    is_number,
    is_plain,
    is_scalar,
)

Replacement = Callable[..., Any]
"""A replacement takes the trace, and then the arguments of the function that it replaces."""


def _range(trace: Trace, *ends: Any) -> TracedRange:
    if not 1 <= len(ends) <= 3:
        fail(f"range takes 1 to 3 arguments, not {len(ends)}")
    return TracedRange(0, as_int(ends[0])) if len(ends) == 1 else TracedRange(*map(as_int, ends))


def _len(trace: Trace, value: Any) -> Any:
    if isinstance(value, TracedRange):
        return value.length
    if isinstance(value, Span | TensorList):
        return value.size
    if isinstance(value, Tile | Tensor):
        return value.shape[0]
    length = call_special(trace, "__len__", len, value)
    if length is MISSING and isinstance(value, Proxy):
        need_constant(f"{describe(value)} has no length")
    return len(value) if length is MISSING else length


def _min_or_max(
    name: str, wins: Callable[[Any, Any], Any], pick: Callable[..., Tile]
) -> Replacement:
    def better(trace: Trace, best: Any, new: Any) -> tuple[Any, Any]:
        """`best` and `new` are pairs of a value and its key."""
        condition = truth(trace, apply(trace, wins, new[1], best[1]))
        return choose(trace, condition, lambda: new, lambda: best)  # type: ignore[no-any-return]

    def better_number(trace: Trace, best: Any, new: Any) -> Any:
        if not isinstance(best, Tile) and not isinstance(new, Tile):
            return new if wins(new, best) else best
        operators.refuse_inverted(trace, best, new)
        if is_scalar(best) and is_scalar(new) and (is_float(best) or is_float(new)):
            # Python's functions may drop a NaN, which tw.maximum and tw.minimum never do.
            return trace.heap.copied(_core.where(wins(new, best), new, best), new, best)
        return pick(best, new)

    def min_or_max(trace: Trace, *values: Any, key: Any = None, default: Any = MISSING) -> Any:
        if len(values) == 1 and isinstance(values[0], Tile | Tensor):
            fail(f"reduce a tile with tw.{name}, not Python's {name}")
        items = to_list(trace, values[0]) if len(values) == 1 else values
        if not items:
            if default is MISSING:
                fail(f"{name} needs at least one value, or a default")
            return default
        if key is None and all(isinstance(v, Tile) or is_number(v) for v in items):
            return functools.reduce(functools.partial(better_number, trace), items)
        ranked = zip(items, map(containers.key_function(trace, key), items), strict=True)
        return functools.reduce(functools.partial(better, trace), ranked)[0]

    return min_or_max


def _folding(function: Callable[..., Any], step: Callable[..., Any], first: int) -> Replacement:
    def fold(trace: Trace, values: Any, /, start: Any = MISSING) -> Any:
        items = values if isinstance(values, range) else to_list(trace, values)
        initial = first if start is MISSING else start
        if is_number(initial) and is_plain(items):
            return function(items, start=initial)
        return functools.reduce(functools.partial(apply, trace, step), items, initial)

    return fold


def _any(trace: Trace, values: Any) -> bool | Tile:
    return any_of(trace, (truth(trace, value) for value in iterate(trace, values)))


def _all(trace: Trace, values: Any) -> bool | Tile:
    return negate(any_of(trace, (negate(truth(trace, value)) for value in iterate(trace, values))))


def _print(trace: Trace, *values: Any, sep: str | None = " ", flush: bool = False) -> None:
    trace.heap.check_effect()
    separator = " " if sep is None else in_python(trace, str, constant(sep, NEEDS_F_STRING))
    _core.print_line(joined(trace, values, separator))


def _int(value: Tile) -> Tile:
    return _core.as_number(value, DType.int64)


def _float(trace: Trace, value: Tile) -> Tile:
    is_python_float = value.dtype == DType.float64 and value.ndim == 0 and _core.is_weak(value)
    return value if is_python_float else _core.as_number(value, DType.float64)


def _real(value: Any) -> Any:
    """`math` computes in float64, where the kernel's own functions may use float32."""
    if isinstance(value, Tile) and value.ndim == 0 and value.dtype != DType.float64:
        return _core.as_number(value, DType.float64)
    return value


def _of_real(function: Callable[[Any], Tile]) -> Replacement:
    return lambda trace, value: function(_real(value))


def _operator(function: Callable[..., Any]) -> Replacement:
    return lambda trace, *operands: apply(trace, function, *operands)


def _in_place(function: Callable[..., Any]) -> Replacement:
    return lambda trace, old, operand: containers.apply_in_place(trace, function, old, operand)


# For arguments of any kind.
_ALWAYS: dict[Any, Replacement] = {
    abs: _operator(operator.abs),
    all: _all,
    any: _any,
    bool: lambda trace, value=False: truth(trace, value),
    callable: introspection.is_callable,
    dict: containers.to_dict,
    enumerate: iterators.enumerate_,
    getattr: introspection.get_attribute,
    hasattr: introspection.has_attribute,
    isinstance: introspection.is_instance,
    iter: iterators.iter_,
    len: _len,
    list: to_list,
    max: _min_or_max("max", operator.gt, _core.maximum),
    min: _min_or_max("min", operator.lt, _core.minimum),
    object.__init__: lambda trace, instance: None,
    object.__new__: classes.new_instance,
    object.__setattr__: classes.set_field,
    print: _print,
    reversed: iterators.reversed_,
    slice: lambda trace, *ends: slice(*ends),
    sorted: containers.sorted_,
    str: lambda trace, value="": text_of(pieces_of(trace, value)),
    sum: _folding(sum, operator.add, 0),
    super: lambda trace, after, owner: Super(after, owner),
    tuple: lambda trace, values=(): values if type(values) is tuple else (*to_list(trace, values),),
    tuple.__new__: lambda trace, kind, values=(): tuple.__new__(kind, to_list(trace, values)),
    type: introspection.type_of,
    zip: iterators.zip_,
    functools.partial: lambda trace, function, /, *given, **named: Partial(function, given, named),
    math.prod: _folding(math.prod, operator.mul, 1),
    operator.concat: _operator(operator.add),
    operator.contains: operators.contains,
    operator.countOf: lambda trace, values, value: trace.call(to_list(trace, values).count, value),
    operator.delitem: containers.delete_item,
    operator.getitem: item,
    operator.iconcat: _in_place(operator.add),
    operator.indexOf: lambda trace, values, value: trace.call(to_list(trace, values).index, value),
    operator.inv: _operator(operator.invert),
    operator.is_: operators.identical,
    operator.is_not: lambda trace, a, b: not operators.identical(trace, a, b),
    operator.length_hint: _len,
    operator.not_: lambda trace, value: negate(truth(trace, value)),
    operator.setitem: containers.set_item,
    operator.truth: truth,
    **{each: _operator(each) for each in (*operators.OPERATORS.values(), operator.abs)},
    **{
        getattr(operator, "i" + each.__name__.rstrip("_")): _in_place(each)
        for each in operators.ARITHMETIC.values()
    },
    **itertools_library.FUNCTIONS,
}

# For when an argument is a tile. Otherwise Python's own function runs.
_FOR_TILES: dict[Any, Replacement] = {
    **{
        getattr(math, name): _of_real(function)
        for name, function in vars(_core.functions).items()
        if callable(function) and hasattr(math, name)
    },
    range: _range,
    int: lambda trace, value: _int(value),
    float: _float,
    pow: _operator(operator.pow),
    divmod: lambda trace, a, b: (
        apply(trace, operator.floordiv, a, b),
        apply(trace, operator.mod, a, b),
    ),
    math.floor: lambda trace, value: _int(_core.floor(value)),
    math.ceil: lambda trace, value: -_int(_core.floor(-value)) if is_float(value) else _int(value),
    math.trunc: lambda trace, value: _int(value),
    math.isnan: lambda trace, value: value != value,
    math.isinf: lambda trace, value: abs(value) == math.inf,
    math.isfinite: lambda trace, value: abs(value) < math.inf,
    math.fabs: _of_real(_core.abs),
    math.pow: lambda trace, a, b: apply(trace, operator.pow, _real(a) * 1.0, _real(b)),
}


def replacement(trace: Trace, function: Any, arguments: list[Any]) -> Replacement | None:
    """What a kernel calls in place of `function`, if anything."""
    if type(function) not in (type, BuiltinFunctionType, WrapperDescriptorType):
        return None
    if function in _FOR_TILES and any(isinstance(value, Tile) for value in arguments):
        operators.refuse_inverted(trace, *arguments)
        return _FOR_TILES[function]
    return _ALWAYS.get(function)
