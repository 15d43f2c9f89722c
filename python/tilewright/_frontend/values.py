"""The Python objects that stand for values while a kernel is traced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from tilewright import _core
from tilewright._core import Span, Tensor, TensorList, Tile
from tilewright._errors import KernelError

NEEDS_F_STRING = "only an f-string or print can put a run-time value into text"


def fail(message: str, kind: type[Exception] = KernelError) -> NoReturn:
    """Raises at the place that is being traced."""
    raise kind(_core.annotate(message)) from None


@dataclass(frozen=True)
class Unavailable:
    """Bound to a name whose value did not survive a loop or a branch. Reading it is the error."""

    reason: str


@dataclass(frozen=True)
class Text:
    """An f-string that holds run-time values."""

    pieces: list[object]


def is_traced(value: object) -> bool:
    """Whether `value` is, or holds, something that is known only at run time."""
    if isinstance(value, tuple | list | dict):
        return any(map(is_traced, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tile | Span | Tensor | TensorList | Text)


def is_opaque(value: object) -> bool:
    """Whether `value` is an object whose state neither the tracer nor the guards can see into."""
    return not is_traced(value) and type(value) not in (bool, int, float, str, tuple, list, dict)


def is_scalar(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tile) and value.ndim == 0)


def is_numeric(value: object) -> bool:
    """Whether `value` is a number, a tile, or tuples and lists of those."""
    if isinstance(value, tuple | list):
        return all(map(is_numeric, value))
    return isinstance(value, Tile | int | float)


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Applies `function` within tuples and lists, which the caller knows to match."""
    first = trees[0]
    if not isinstance(first, tuple | list):
        return function(*trees)
    items = [map_leaves(function, *branches) for branches in zip(*trees, strict=True)]
    return getattr(first, "_make", list if isinstance(first, list) else tuple)(items)


def same_structure(a: object, b: object) -> bool:
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(same_structure, a, b))
    return not isinstance(a, tuple | list) and not isinstance(b, tuple | list)


def pieces_of(value: object) -> list[object]:
    """`value` as it would be printed: strings, with tiles between them."""
    if isinstance(value, Text):
        return value.pieces
    if isinstance(value, Tile):
        return [value]
    if isinstance(value, Tensor):
        return [value[...]]
    if isinstance(value, Span):
        return ["span(", value.start, ", ", value.stop, ")"]
    if isinstance(value, tuple | list) and is_traced(value):
        opening, closing = (
            "[]" if isinstance(value, list) else ("(", ",)" if len(value) == 1 else ")")
        )
        return [opening, *joined(value, ", "), closing]
    return [str(value)]


def joined(values: tuple[object, ...] | list[object], separator: str) -> list[object]:
    return [piece for value in values for piece in (separator, *pieces_of(value))][1:]
