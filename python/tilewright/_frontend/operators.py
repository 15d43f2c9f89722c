"""Python's operators, on every kind of value."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping, Set
from types import FunctionType
from typing import Any

from tilewright import _core
from tilewright._core import DType, Span, Tensor, TensorList, Tile
from tilewright._frontend.branches import any_of, choose, negate
from tilewright._frontend.errors import NEEDS_F_STRING, fail, need_constant
from tilewright._frontend.frame import Closure, Trace
from tilewright._frontend.iterators import iterate
from tilewright._frontend.loops import TracedRange
from tilewright._frontend.objects import (
    constant,
    in_python,
    index_for,
    inline_special,
    key_for,
    python_method,
    refuse_foreign_dtypes,
    truth,
)
from tilewright._frontend.text import TracedString
from tilewright._frontend.values import (
    Instance,
    Proxy,
    as_int,
    class_of,
    describe,
    is_float,
    is_integer,
    is_number,
    is_object,
    is_scalar,
    is_sequence,
    is_traced,
    own_dtype,
    refuse_mixed,
)

Operator = Callable[..., Any]

ARITHMETIC: dict[type[ast.AST], Operator] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}
OPERATORS: dict[type[ast.AST], Operator] = ARITHMETIC | {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}

_BITWISE = (operator.invert, operator.and_, operator.or_, operator.xor)
# Each comparison, and the method that Python tries on its right operand.
_MIRRORED: dict[Operator, str] = {
    operator.eq: "eq",
    operator.ne: "ne",
    operator.lt: "gt",
    operator.le: "ge",
    operator.gt: "lt",
    operator.ge: "le",
}


def apply(trace: Trace, function: Operator, *operands: Any) -> Any:
    """An arithmetic operator or a comparison."""
    if all(type(operand) in (Tile, int, float, bool) for operand in operands):
        result = function(*operands)
        if trace.inverted or function is operator.invert:
            _track_inversion(trace, function, operands, result)
        return result
    for operand in operands:
        refuse_mixed(operand)
        trace.heap.check(operand)
    if function in _MIRRORED:
        operands = _with_own_dtypes(*operands)
    overloads = _overloads(trace, function, operands)
    if overloads and not is_traced(operands):
        return in_python(trace, function, *operands)
    for method, arguments in overloads:
        if (result := inline_special(trace, method, *arguments)) is not NotImplemented:
            return result
    if len(operands) == 2 and (result := _on_containers(trace, function, *operands)) is not None:
        return trace.heap.new(result) if type(result) in (list, dict) else result
    if not is_traced(operands):
        return in_python(trace, function, *operands)
    return _on_run_time_values(trace, function, operands)


def _track_inversion(trace: Trace, function: Operator, operands: Any, result: Any) -> None:
    """Follows `~` of a Python-like condition, whose result must not be used as a number.

    In a kernel it is the negation, as for a tile. In Python it is -1 or -2: the same lowest bit,
    with all the higher bits set. `trace.inverted` holds the values that differ in that way.
    """
    if not isinstance(result, Tile):
        return
    differs = [id(operand) in trace.inverted for operand in operands]
    is_weak = _core.is_weak(result)
    if function in _BITWISE and result.dtype == DType.bool:
        if is_weak and (not differs[0] if function is operator.invert else function(*differs)):
            trace.inverted[id(result)] = result
        return
    is_mask = not is_weak and function in (operator.mul, operator.eq, operator.ne)
    is_lowest_bit = function is operator.and_ and any(type(o) is int and o == 1 for o in operands)
    if not (is_mask or is_lowest_bit or (all(differs) and function in _MIRRORED)):
        refuse_inverted(trace, *operands)


def refuse_inverted(trace: Trace, *values: object) -> None:
    if any(id(value) in trace.inverted for value in values):
        fail(
            "this uses ~ of a condition as a number, which is -1 or -2 in Python but 1 or 0 in a "
            "kernel; write `not condition`, or ~int(condition)"
        )


def _overloads(
    trace: Trace, function: Operator, operands: tuple[Any, ...]
) -> list[tuple[FunctionType, tuple[Any, ...]]]:
    """The methods that Python would try, of those that are written in Python."""
    name = function.__name__.rstrip("_")
    tries = [(f"__{name}__", operands)]
    if len(operands) == 2:
        left, right = map(class_of, operands)
        if left is not right or function in _MIRRORED:
            tries.append((f"__{_MIRRORED.get(function, 'r' + name)}__", operands[::-1]))
        if left is not right and issubclass(right, left):
            reflected = tries[1][0]
            if function in _MIRRORED or getattr(right, reflected, 0) != getattr(left, reflected, 0):
                tries.reverse()
    methods = [(python_method(trace, given[0], method), given) for method, given in tries]
    return [(method, arguments) for method, arguments in methods if method]


def _on_containers(trace: Trace, function: Operator, left: Any, right: Any) -> Any:
    """Applies an operator of tuples, lists or dicts. Gives None if this is no such operator."""
    if function is operator.mul:
        for sequence, count in ((left, right), (right, left)):
            if is_sequence(sequence) and is_scalar(count):
                count = index_for(trace, count)
                trace.count_steps(len(sequence) * max(count, 0))
                return sequence * count
    if type(left) is dict and type(right) is dict:
        if function is operator.or_:
            return left | {key_for(trace, left, key): value for key, value in right.items()}
        if function in (operator.eq, operator.ne):
            same = len(left) == len(right) and all(key_for(trace, right, k) in right for k in left)
            same = same and _all_equal(trace, left.values(), [right[key] for key in left])
            return same if function is operator.eq else negate(same)
    if not (is_sequence(left) and is_sequence(right)):
        return None
    if function in (operator.eq, operator.ne):
        same = isinstance(left, tuple) == isinstance(right, tuple) and len(left) == len(right)
        same = same and _all_equal(trace, left, right)
        return same if function is operator.eq else negate(same)
    if function in _MIRRORED and isinstance(left, tuple) == isinstance(right, tuple):
        return _compare_sequences(trace, function, left, right)
    return left + right if function is operator.add else None  # type: ignore[operator]


def _all_equal(trace: Trace, left: Any, right: Any) -> Any:
    pairs = zip(left, right, strict=True)
    return negate(any_of(trace, (negate(equal(trace, a, b)) for a, b in pairs)))


def _compare_sequences(trace: Trace, function: Operator, left: Any, right: Any) -> Any:
    """Compares two sequences by their first items that differ."""
    for position, (a, b) in enumerate(zip(left, right, strict=False), 1):
        same = truth(trace, equal(trace, a, b))
        if same is not True:
            return choose(
                trace,
                same,
                lambda: _compare_sequences(trace, function, left[position:], right[position:]),  # noqa: B023
                lambda: apply(trace, function, a, b),  # noqa: B023
            )
    return function(len(left), len(right))


def _on_run_time_values(trace: Trace, function: Operator, operands: tuple[Any, ...]) -> Any:
    if isinstance(operands[0], str | TracedString) and function not in _MIRRORED:
        return in_python(trace, function, *constant(operands, NEEDS_F_STRING))
    if function in (operator.eq, operator.ne) and any(isinstance(o, Closure) for o in operands):
        return (operands[0] is operands[1]) == (function is operator.eq)
    for position, operand in enumerate(operands):
        shifts = function is operator.add or (function is operator.sub and position == 0)
        if isinstance(operand, Span) and shifts:
            return function(operand, operands[1 - position])
        if isinstance(operand, Proxy):
            need_constant(f"a kernel cannot apply this operator to {describe(operand)}")
        if not isinstance(operand, Tile) and not is_number(operand):
            _core.abs(operand)  # raises the builder's error, which says how to make it a tile
    return function(*operands)


def _with_own_dtypes(a: Any, b: Any) -> tuple[Any, Any]:
    """The two sides of a comparison, such that `x.dtype == torch.float32` can be true."""
    if isinstance(a, DType) or isinstance(b, DType):
        a, b = own_dtype(a), own_dtype(b)
        refuse_foreign_dtypes((a, b))
    return a, b


def equal(trace: Trace, a: Any, b: Any) -> bool | Tile:
    """Equality as containers test it: an object equals itself, even if it is NaN."""
    if a is b:
        return True
    if Tile in (type(a), type(b)) and _may_be_one_nan(trace, a, b):
        problem = "whether these NaNs are one object, and so equal in a container, is not known"
        _core.require((a == a) | (b == b), [f"{problem}; compare the numbers with =="])
    result = apply(trace, operator.eq, a, b)
    return result if isinstance(result, Tile) and result.ndim > 0 else truth(trace, result)


def _may_be_one_nan(trace: Trace, a: Any, b: Any) -> bool:
    if not all(is_scalar(v) and is_float(v) and (isinstance(v, Tile) or v != v) for v in (a, b)):
        return False

    def from_caller(value: Any) -> bool:
        """The caller may pass one NaN twice, or pass the `math.nan` that the kernel also names."""
        return trace.position_of(value) is not None if isinstance(value, Tile) else value != value

    sources = [trace.heap.sources_of(value) for value in (a, b)]
    return trace.heap.may_be_same(a, b) or all(any(map(from_caller, each)) for each in sources)


def contains(trace: Trace, container: Any, value: Any) -> bool | Tile:
    trace.heap.check(container)
    if isinstance(container, str | bytes):
        operands = constant((container, value), NEEDS_F_STRING)
        return truth(trace, in_python(trace, operator.contains, *operands))
    must_search = is_traced(value) or isinstance(value, DType)
    if isinstance(container, range | TracedRange) and is_integer(value):
        return _in_range(trace, container, value)
    if type(container) is dict and not must_search:
        return key_for(trace, container, value) in container
    has_methods = is_object(container) or isinstance(container, Instance)
    if has_methods and not (must_search and isinstance(container, Set | Mapping)):
        if not isinstance(container, tuple | Instance) and not must_search:
            return truth(trace, in_python(trace, operator.contains, container, value))
        if method := python_method(trace, container, "__contains__"):
            return truth(trace, inline_special(trace, method, container, value))
    return any_of(trace, (equal(trace, value, each) for each in iterate(trace, container)))


def _in_range(trace: Trace, numbers: range | TracedRange, value: Any) -> bool | Tile:
    indices = TracedRange(numbers.start, numbers.stop, numbers.step)
    if indices.is_constant and indices.length == 0:
        return False
    offset = as_int(value) - indices.start
    position, remainder = offset // indices.step, offset % indices.step
    return truth(trace, (remainder == 0) & (position >= 0) & (position < indices.length))


def identical(trace: Trace, a: Any, b: Any) -> bool:
    """Python's `is`, which is always decided while tracing."""
    if a is None or b is None:
        return a is b
    a, b = sides = _with_own_dtypes(a, b)
    if any(isinstance(side, Tile) for side in sides) and bool in map(type, sides):
        fail("a run-time value is never the object True or False; test it directly, or use ==")
    if a is not b and all(isinstance(side, Tensor | TensorList) for side in sides):
        positions = [trace.position_of(side) for side in sides]
        if None not in positions:
            return bool(
                trace.captures.read(_is_same_argument, trace.captures.arguments, *positions)
            )
    if a is not b and _may_be_one_object(trace, a, b):
        need_constant("whether these are one object is known only at run time; use ==, or a flag")
    if type(a) is type(b) and not any(map(trace.heap.region_of, sides)) and not is_traced(sides):
        if is_object(a) or type(a) in (list, dict):
            return bool(trace.captures.read(operator.is_, a, b))
        for side in sides:
            trace.captures.pin(side)
    return a is b


def _may_be_one_object(trace: Trace, a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return True
    if is_scalar(a) and is_scalar(b):
        return isinstance(a, Tile) or isinstance(b, Tile)
    alike = type(a) is type(b) or (is_sequence(a) and is_sequence(b))
    return alike and (trace.heap.is_copy(a) or trace.heap.is_copy(b))


def _is_same_argument(arguments: tuple[object, ...], first: int, second: int) -> bool:
    return arguments[first] is arguments[second]
