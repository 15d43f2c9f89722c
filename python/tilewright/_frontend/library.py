"""Python's builtins and `math`, for run-time values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tilewright import _core
from tilewright._core import DType, Span, TensorList, Tile
from tilewright._frontend.loops import Counted
from tilewright._frontend.values import fail, is_traced, joined


def _range(*ends: Any) -> Counted:
    if not 1 <= len(ends) <= 3:
        fail(f"range takes 1 to 3 arguments, not {len(ends)}")
    return Counted(0, ends[0]) if len(ends) == 1 else Counted(*ends)


def _len(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return len(value)
    if isinstance(value, Counted):
        return value.length
    return value.size if isinstance(value, Span | TensorList) else value.shape[0]


def _extreme(name: str, pick: Callable[[Any, Any], Tile]) -> Callable[..., Any]:
    def extreme(*values: Any) -> Any:
        if len(values) == 1 and not isinstance(values[0], tuple | list):
            fail(f"reduce a tile with tw.{name}, not Python's {name}")
        return functools.reduce(pick, values[0] if len(values) == 1 else values)

    return extreme


def _enumerate(items: Any, start: Any = 0) -> Any:
    counted = Counted.of(items)
    if counted is None:
        return [(start + i, item) for i, item in enumerate(items)]
    return Counted(0, counted.length, 1, lambda i: (start + i, counted.at(i)))


def _reversed(items: Any) -> Any:
    counted = Counted.of(items)
    return items[::-1] if counted is None else Counted(counted.length - 1, -1, -1, counted.at)


def _zip(*sequences: Any, strict: bool = False) -> Any:
    counted = [each for each in map(Counted.of, sequences) if each is not None]
    if len(counted) < len(sequences):
        return list(zip(*sequences, strict=strict))
    lengths = [each.length for each in counted]
    for length in lengths[1:] if strict else []:
        _core.require(
            length == lengths[0],
            ["zip needs equal lengths, not ", *joined([lengths[0], length], " and ")],
        )
    shortest = functools.reduce(_core.minimum, lengths) if is_traced(lengths) else min(lengths)
    return Counted(0, shortest, 1, lambda i: tuple(each.at(i) for each in counted))


def _print(*values: Any, sep: str = " ", flush: bool = False) -> None:
    _core.print_line(joined(values, sep))


def _int(value: Tile) -> Tile:
    return _core.as_number(value, DType.int64)


_FOR_SEQUENCES: dict[Any, Callable[..., Any]] = {
    enumerate: _enumerate,
    reversed: _reversed,
    zip: _zip,
    print: _print,
}

_FOR_RUN_TIME_VALUES: dict[Any, Callable[..., Any]] = {
    range: _range,
    len: _len,
    min: _extreme("min", _core.minimum),
    max: _extreme("max", _core.maximum),
    int: _int,
    float: lambda value: _core.as_number(value, DType.float64),
    bool: _core.truth,
    divmod: lambda a, b: (a // b, a % b),
    math.floor: lambda value: _int(_core.floor(value)),
    math.ceil: lambda value: -_int(_core.floor(-value)),
    math.isnan: lambda value: value != value,
    math.isinf: lambda value: abs(value) == math.inf,
    math.isfinite: lambda value: abs(value) < math.inf,
    math.fabs: _core.abs,
    math.pow: lambda base, exponent: (base * 1.0) ** exponent,
} | {
    getattr(math, name): getattr(_core, name)
    for name in ("sqrt", "exp", "log", "log1p", "tanh", "erf", "sin", "cos")
}


def replacement(function: Any, arguments: list[Any]) -> Callable[..., Any] | None:
    """What a kernel calls in place of `function`, if anything."""
    if not isinstance(function, type | type(len)):
        return None
    if (
        any(is_traced(value) or isinstance(value, Counted) for value in arguments)
        and function in _FOR_RUN_TIME_VALUES
    ):
        return _FOR_RUN_TIME_VALUES[function]
    return _FOR_SEQUENCES.get(function)
