"""`type`, `isinstance`, `hasattr` and their like, which answer for what a value stands for."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

from tilewright import _core
from tilewright._core import DType, Tensor, TensorList, Tile
from tilewright._frontend.frame import Closure, Partial, Trace
from tilewright._frontend.iterators import Lazy
from tilewright._frontend.loops import Counted
from tilewright._frontend.objects import attribute, constant, natively
from tilewright._frontend.text import Text
from tilewright._frontend.values import (
    RUN_TIME,
    StandIn,
    describe,
    fail,
    is_object,
    is_traced,
    refuse_mixed,
)

_STANDS_FOR: dict[type, type] = {Closure: FunctionType, Counted: range, Text: str}
_NEEDS_NAME = "the name of an attribute must be known at compile time"


def type_of(trace: Trace, value: Any) -> type:
    refuse_mixed(value)
    if isinstance(value, Tile) and value.ndim == 0:
        dtype = value.dtype
        return float if dtype.is_floating_point else bool if dtype == DType.bool else int
    if isinstance(value, Tensor | TensorList):
        return _type_of_argument(trace, value)
    if isinstance(value, StandIn) and type(value) not in _STANDS_FOR:
        fail(f"a kernel cannot ask for the type of {describe(value)}")
    return _STANDS_FOR.get(type(value), type(value))


def _type_of_argument(trace: Trace, value: Tensor | TensorList) -> type:
    """The type of what the caller passed."""
    captures = trace.captures
    if (position := trace.position_of(value)) is not None:
        return captures.read(_type_at, captures.arguments, position)  # type: ignore[no-any-return]
    lists = tuple(i for i, each in enumerate(trace.parameters) if isinstance(each, TensorList))
    kinds = captures.read(_types_within, captures.arguments, lists)
    if len(kinds) > 1:
        fail("the tensors in the lists are of several types, so this one's is not known")
    return kinds[0] if kinds else Tensor


def _type_at(arguments: tuple[Any, ...], position: int) -> type:
    return type(arguments[position])


def _types_within(arguments: tuple[Any, ...], positions: tuple[int, ...]) -> tuple[type, ...]:
    return tuple({type(tensor): None for position in positions for tensor in arguments[position]})


def is_instance(trace: Trace, value: Any, kinds: Any) -> bool:
    if is_object(value) and not is_traced(value):
        refuse_mixed(value)
        return bool(natively(trace, isinstance, value, kinds))
    if isinstance(value, RUN_TIME) and not isinstance(value, StandIn) and isinstance(value, kinds):
        natively(trace, issubclass, type(value), kinds)
        return True
    kind = type(iter(())) if isinstance(value, Lazy) else type_of(trace, value)
    return bool(natively(trace, issubclass, kind, kinds))


def has_attribute(trace: Trace, value: Any, name: Any) -> bool:
    name = constant(name, _NEEDS_NAME)
    refuse_mixed(value)
    if not is_traced(value):
        return bool(natively(trace, hasattr, value, name))
    if isinstance(value, Tile) and not _core.is_weak(value):
        # In Python it would be an array, and the kernel's own attributes are among an array's.
        arrays = [getattr(sys.modules.get("numpy"), "ndarray", Tile), Tile]
        return any(hasattr(kind, name) for kind in arrays)
    return bool(natively(trace, hasattr, type_of(trace, value), name))


def get_attribute(trace: Trace, value: Any, name: Any, *default: Any) -> Any:
    if default and not has_attribute(trace, value, name):
        (result,) = default
        return result
    return attribute(trace, value, constant(name, _NEEDS_NAME))


def is_callable(trace: Trace, value: Any) -> bool:
    return isinstance(value, Closure | Partial) or callable(value)
