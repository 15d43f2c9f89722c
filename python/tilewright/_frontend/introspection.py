"""`type`, `isinstance`, `hasattr` and so on. A traced value answers as its Python original."""

import inspect
import sys
from types import FunctionType
from typing import Any

from tilewright import _core
from tilewright._core import DType, Tensor, TensorList, Tile
from tilewright._frontend.errors import fail
from tilewright._frontend.frame import Closure, Partial, Trace
from tilewright._frontend.iterators import TracedIter
from tilewright._frontend.loops import TracedRange
from tilewright._frontend.objects import attribute, class_member, constant, in_python
from tilewright._frontend.text import TracedString
from tilewright._frontend.values import (
    MISSING,
    RUN_TIME,
    Instance,
    Proxy,
    class_of,
    describe,
    is_object,
    is_traced,
    refuse_mixed,
)

_PYTHON_TYPES: dict[type, type] = {Closure: FunctionType, TracedRange: range, TracedString: str}
_NEEDS_NAME = "the name of an attribute must be known at compile time"


def type_of(trace: Trace, value: Any) -> type:
    refuse_mixed(value)
    if isinstance(value, Tile) and value.ndim == 0:
        dtype = value.dtype
        return float if dtype.is_floating_point else bool if dtype == DType.bool else int
    if isinstance(value, Tensor | TensorList):
        return _type_of_argument(trace, value)
    if isinstance(value, Proxy) and type(value) not in (*_PYTHON_TYPES, Instance):
        fail(f"a kernel cannot ask for the type of {describe(value)}")
    return _PYTHON_TYPES.get(type(value), class_of(value))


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
        return bool(in_python(trace, isinstance, value, kinds))
    if isinstance(value, RUN_TIME) and not isinstance(value, Proxy) and isinstance(value, kinds):
        in_python(trace, issubclass, type(value), kinds)
        return True
    kind = type(iter(())) if isinstance(value, TracedIter) else type_of(trace, value)
    return bool(in_python(trace, issubclass, kind, kinds))


def has_attribute(trace: Trace, value: Any, name: Any) -> bool:
    name = constant(name, _NEEDS_NAME)
    refuse_mixed(value)
    if not is_traced(value):
        return bool(in_python(trace, hasattr, value, name))
    if isinstance(value, Instance):
        member = class_member(trace, value.kind, name)
        return name in value.fields or not (member is MISSING or inspect.ismemberdescriptor(member))
    if isinstance(value, Tile) and not _core.is_weak(value):
        # In plain Python the tile would be a NumPy array.
        arrays = [getattr(sys.modules.get("numpy"), "ndarray", Tile), Tile]
        return any(hasattr(kind, name) for kind in arrays)
    return bool(in_python(trace, hasattr, type_of(trace, value), name))


def get_attribute(trace: Trace, value: Any, name: Any, *default: Any) -> Any:
    if default and not has_attribute(trace, value, name):
        (result,) = default
        return result
    return attribute(trace, value, constant(name, _NEEDS_NAME))


def is_callable(trace: Trace, value: Any) -> bool:
    if isinstance(value, Instance):
        return class_member(trace, value.kind, "__call__") is not MISSING
    return isinstance(value, Closure | Partial) or callable(value)
