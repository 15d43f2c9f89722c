"""Python's builtins and `math`, for run-time values."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

from tilewright import _core
from tilewright._core import DType, Span, Tensor, TensorList, Tile
from tilewright._frontend.loops import Counted
from tilewright._frontend.values import Text, fail, is_traced, joined, pieces_of

_ARRAYS = (("torch", "Tensor"), ("numpy", "ndarray"))
_SPELLINGS = {
    name: advice
    for names, advice in {
        "astype type float double half bfloat16 long int": "convert with .to(dtype)",
        "view flatten ravel squeeze": "use .reshape(...)",
        "unsqueeze expand_dims": "add an axis with None, as in v[:, None]",
        "transpose swapaxes t mT": "use .T or .permute(...)",
        "size numel dim": "use .shape and .ndim",
        "item": "a scalar is used as it is",
        "clone copy": "tiles are values, so assignment copies",
        "zeros_like empty empty_like": "use tw.zeros",
        "ones ones_like full_like broadcast_to expand": "use tw.full",
        "cat concatenate stack": "use tw.concat",
        "matmul mm": "use tw.dot",
        "clip": "use tw.clamp",
        "pow power square": "use **",
        "isnan": "use v != v",
        "any": "use tw.max",
        "all": "use tw.min",
    }.items()
    for name in names.split()
}


def counterpart(name: str) -> str | None:
    """How a kernel spells what NumPy or PyTorch calls `name`."""
    return f"use tw.{name}" if name in sys.modules["tilewright"].__all__ else _SPELLINGS.get(name)


def _range(*ends: Any) -> Counted:
    if not 1 <= len(ends) <= 3:
        fail(f"range takes 1 to 3 arguments, not {len(ends)}")
    return Counted(0, ends[0]) if len(ends) == 1 else Counted(*ends)


def _len(value: Any) -> Any:
    if isinstance(value, tuple | list | dict):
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
    return list(items)[::-1] if counted is None else Counted(counted.length - 1, -1, -1, counted.at)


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


def _type(value: Any) -> type:
    if isinstance(value, Tile) and value.ndim == 0:
        return (
            float if value.dtype.is_floating_point else bool if value.dtype == DType.bool else int
        )
    return list if isinstance(value, TensorList) else type(value)


def _isinstance(value: Any, kinds: Any) -> bool:
    """What stands for an argument is an instance of what the caller may have passed."""
    stands_for = [_type(value)]
    if isinstance(value, TensorList):
        stands_for = [list, tuple]
    elif isinstance(value, Tensor):
        arrays = [getattr(sys.modules.get(module), name, None) for module, name in _ARRAYS]
        stands_for = [array for array in arrays if array]
    return isinstance(value, kinds) or any(issubclass(kind, kinds) for kind in stands_for)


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
    type: _type,
    any: lambda items: functools.reduce(operator.or_, map(_core.truth, items)),
    all: lambda items: functools.reduce(operator.and_, map(_core.truth, items)),
    isinstance: _isinstance,
    str: lambda value: Text(pieces_of(value)),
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
    math.prod: lambda values: functools.reduce(operator.mul, values),
    **{
        getattr(math, name): getattr(_core, name)
        for name in ("sqrt", "exp", "log", "log1p", "tanh", "erf", "sin", "cos")
    },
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
