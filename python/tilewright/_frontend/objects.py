"""Attributes, items and truth, and the only ways in which Python runs on a kernel's values.

Python's own functions get constants alone. A special method that needs a run-time value is inlined
like any other function.
"""

from __future__ import annotations

import contextlib
import enum
import inspect
import math
import operator
import sys
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from tilewright import _core
from tilewright._core import DType, Span, Tensor, TensorList, Tile
from tilewright._errors import KernelError, MismatchError, NeedsConstantError
from tilewright._frontend.advice import USE_STATIC, counterpart
from tilewright._frontend.frame import Trace
from tilewright._frontend.loops import Counted, Loop
from tilewright._frontend.values import (
    BUILDER_VALUES,
    DICT_VIEWS,
    MixedSequence,
    StandIn,
    describe,
    fail,
    is_atom,
    is_foreign_dtype,
    is_object,
    is_plain,
    is_sequence,
    is_traced,
    need_constant,
    parts_of,
    rebuilt,
    walk,
)

INHERITED: Any = object()
"""What `special` gives for a value that behaves as one of the tracer's own kinds."""

_FIELD = type(vars(namedtuple("Named", "field"))["field"])
_TUPLE_HASH: object = tuple.__hash__


def constant(value: Any, problem: str) -> Any:
    """`value` with Python's numbers for its scalars, which must be known now."""
    if not is_traced(value):
        return value
    if isinstance(value, Tile) and value.ndim == 0:
        if (known := _core.constant_in(value)) is not None:
            return known
        with contextlib.suppress(KernelError):
            return operator.index(value)
        need_constant(problem, value)
    if isinstance(value, Counted):
        return range(*constant((value.start, value.stop, value.step), problem))
    if isinstance(value, Iterator) or type(value) in DICT_VIEWS:
        return constant(list(value), problem)
    if not (is_sequence(value) or type(value) in (dict, slice)):
        need_constant(problem)
    return rebuilt(type(value), *(constant(part, problem) for part in parts_of(value)))


def natively(trace: Trace, function: Callable[..., Any], *constants: Any) -> Any:
    """Has Python call a function whose result depends on its arguments alone."""
    for part in walk(constants):
        trace.heap.check(part)
    if is_plain(constants):
        return function(*constants)
    return trace.captures.read(function, *constants)


def override(trace: Trace, value: object, name: str) -> FunctionType | None:
    """The special method `name` of an object, if it is written in Python."""
    if not is_object(value):
        return None
    method = trace.captures.read(getattr, type(value), name, None)
    return method if isinstance(method, FunctionType) else None


def inline_special(trace: Trace, method: FunctionType, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return trace.call(method, *arguments, **keywords)
    except NeedsConstantError:
        raise
    except KernelError as error:
        # Unrolling a loop may make the arguments constants, and then Python runs the method.
        raise NeedsConstantError(*error.args) from None


def special(trace: Trace, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, where that means the special method `name` of the first."""
    owner = arguments[0]
    if not is_object(owner):
        return INHERITED
    if isinstance(owner, tuple) and not override(trace, owner, name):
        return INHERITED
    if is_traced(arguments) and (method := override(trace, owner, name)):
        return inline_special(trace, method, *arguments)
    problem = f"{describe(owner)} takes only values that are known at compile time; {USE_STATIC}"
    return natively(trace, function, *constant(arguments, problem))


def truth(trace: Trace, value: Any) -> bool | Tile:
    """A bool if the truth of `value` is known now, and otherwise a boolean scalar."""
    if isinstance(value, Tile | Span | Tensor):
        condition = _core.truth(value)  # type: ignore[arg-type]
        known = _core.constant_in(condition)
        return condition if known is None else bool(known)
    if isinstance(value, Counted):
        return truth(trace, value.length > 0)
    if isinstance(value, Loop):
        value.refuse()
    for name, function in (("__bool__", bool), ("__len__", len)):
        if (result := special(trace, name, function, value)) is not INHERITED:
            return truth(trace, result)
    trace.heap.check(value)
    return isinstance(value, TensorList) or bool(value)


def attribute(trace: Trace, owner: Any, name: str) -> Any:
    is_package = owner is sys.modules["tilewright"]
    if is_package or isinstance(owner, BUILDER_VALUES):
        _check_attribute(owner, name)
    if (is_package or owner is math or owner is operator) and hasattr(owner, name):
        # Nobody replaces these modules' functions, and each guard would slow every launch.
        value = getattr(owner, name)
        if callable(value) or isinstance(value, DType):
            return value
    if isinstance(owner, StandIn):
        if not isinstance(owner, Counted) or name not in ("start", "stop", "step"):
            need_constant(f"a kernel cannot take the attribute '{name}' of {describe(owner)}")
    elif isinstance(owner, tuple) and is_object(owner):
        return _attribute_of_tuple(trace, owner, name)
    elif is_object(owner):
        if is_traced(owner):
            fail(f"a kernel cannot take the attribute '{name}' of a method")
        return trace.captures.read(getattr, owner, name)
    return getattr(owner, name)


def _attribute_of_tuple(trace: Trace, owner: tuple[Any, ...], name: str) -> Any:
    member = inspect.getattr_static(type(owner), name, None)
    if isinstance(member, _FIELD) or member is vars(tuple).get(name, INHERITED):
        return getattr(owner, name)
    if not is_traced(owner):
        return trace.captures.read(getattr, owner, name)
    value = trace.captures.read(getattr, type(owner), name)
    if isinstance(member, property):
        return trace.call(trace.captures.read(getattr, value, "fget"), owner)
    if isinstance(member, FunctionType):
        return MethodType(value, owner)
    if hasattr(member, "__get__") and not isinstance(member, staticmethod | classmethod):
        fail(f"a kernel cannot inline the descriptor '{name}'; make it a property")
    return value


def _check_attribute(owner: object, name: str) -> None:
    if hasattr(owner, name):
        return
    advice = counterpart(name)
    if isinstance(owner, Tensor) and hasattr(Tile, name):
        advice = "index it to load a tile first"
    subject = describe(owner) if isinstance(owner, BUILDER_VALUES) else "tilewright"
    problem = f"{subject} has no attribute '{name}'"
    blame = MismatchError if isinstance(owner, TensorList) else KernelError
    fail(f"{problem}; {advice}" if advice else problem, blame)


def item(trace: Trace, owner: Any, key: Any) -> Any:
    if isinstance(owner, BUILDER_VALUES):
        return owner[key]  # type: ignore[index]
    if isinstance(owner, Counted):
        owner = constant(owner, f"a range that is indexed must be known now; {USE_STATIC}")
    if isinstance(owner, StandIn):
        need_constant(f"{describe(owner)} has no items; make an iterator a list first")
    if type(owner).__name__ == "IndexExpression" and type(owner).__module__.startswith("numpy."):
        # np.s_ and np.index_exp give back the subscript.
        wraps = attribute(trace, owner, "maketuple") and not isinstance(key, tuple)
        return (key,) if wraps else key
    if (result := special(trace, "__getitem__", operator.getitem, owner, key)) is not INHERITED:
        return result
    if type(owner) is dict:
        return owner[key_for(trace, owner, key)]
    if not isinstance(owner, tuple | list | str | bytes | range):
        return natively(trace, operator.getitem, owner, constant(key, "this must be a constant"))
    result = owner[index_for(trace, key)]
    if isinstance(key, slice) and isinstance(owner, MixedSequence):
        return MixedSequence(result)
    return trace.heap.new(result) if isinstance(key, slice) and type(owner) is list else result


def index_for(trace: Trace, index: Any) -> Any:
    """An index or a slice that a Python sequence can take."""
    if isinstance(index, slice):
        return slice(
            *(part if part is None else index_for(trace, part) for part in parts_of(index))
        )
    index = constant(index, f"this integer must be known at compile time; {USE_STATIC}")
    return natively(trace, operator.index, index)


def key_for(trace: Trace, owner: dict[Any, Any], key: Any) -> Any:
    """`key`, ready to be looked up in `owner`, or added to it."""
    key = constant(key, f"the key of a dict must be known at compile time; {USE_STATIC}")
    if _is_simple(key) and (id(owner) in trace.simple_dicts or _is_simple(tuple(owner))):
        trace.simple_dicts[id(owner)] = owner
    else:
        trace.simple_dicts.pop(id(owner), None)
        natively(trace, _position, tuple(owner), key)
    if key not in owner and any(isinstance(part, DType) for part in walk(key)):
        refuse_foreign_dtypes(part for part in walk(tuple(owner)) if type(part) is not str)
    return key


def _is_simple(key: object) -> bool:
    """Whether the hash and the equality of `key` can never change."""
    return all(
        is_atom(part) or isinstance(part, enum.Enum) or type(part).__hash__ is _TUPLE_HASH
        for part in walk(key)
    )


def refuse_foreign_dtypes(values: Iterable[object]) -> None:
    """PyTorch's float32 is not ours, and a comparison would be false without a word."""
    for value in values:
        is_class = isinstance(value, type) and value.__module__ in ("numpy", "builtins")
        is_name = type(value) is str and value in DType.__members__
        if is_class or is_name or is_foreign_dtype(value):
            fail("compare an element type with one of Tilewright's, such as tw.float32")


def _position(keys: tuple[Any, ...], key: Any) -> int | None:
    """Which of `keys` a dict would find."""
    return {each: position for position, each in enumerate(keys)}.get(key)
