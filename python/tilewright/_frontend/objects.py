"""Attributes, items and truth values.

Python itself runs a special method only on constants. If an argument is known only at run time, the
method is inlined like any other function.
"""

import contextlib
import enum
import math
import operator
import sys
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MemberDescriptorType, MethodType, WrapperDescriptorType
from typing import Any

from tilewright import _core
from tilewright._core import DType, Span, Tensor, TensorList, Tile
from tilewright._errors import KernelError, MismatchError, NeedsConstantError
from tilewright._frontend.errors import USE_STATIC, counterpart, fail, need_constant
from tilewright._frontend.frame import Trace
from tilewright._frontend.loops import Loop, TracedRange
from tilewright._frontend.values import (
    BUILDER_VALUES,
    DICT_VIEWS,
    MISSING,
    Instance,
    MixedSequence,
    Proxy,
    Super,
    class_of,
    describe,
    is_atom,
    is_foreign_dtype,
    is_object,
    is_plain,
    is_sequence,
    is_traced,
    parts_of,
    rebuilt,
    refuse_mixed,
    walk,
)

_FIELD = type(vars(namedtuple("Named", "field"))["field"])
_TUPLE_HASH: object = tuple.__hash__


def constant(value: Any, problem: str) -> Any:
    """`value` with its scalars as Python numbers. Raises `problem` if one is not constant."""
    if not is_traced(value):
        return value
    if isinstance(value, Tile) and value.ndim == 0:
        if (known := _core.constant_in(value)) is not None:
            return known
        with contextlib.suppress(KernelError):
            return operator.index(value)
        need_constant(problem, value)
    if isinstance(value, TracedRange):
        return range(*constant((value.start, value.stop, value.step), problem))
    if isinstance(value, Iterator) or type(value) in DICT_VIEWS:
        return constant(list(value), problem)
    if not (is_sequence(value) or type(value) in (dict, slice)):
        need_constant(problem)
    return rebuilt(type(value), *(constant(part, problem) for part in parts_of(value)))


def in_python(trace: Trace, function: Callable[..., Any], *constants: Any) -> Any:
    """Calls a pure function while tracing, and guards the call if an argument is an object."""
    trace.heap.check(*walk(constants))
    if is_plain(constants):
        return function(*constants)
    return trace.captures.read(function, *constants)


def class_member(trace: Trace, kind: type, name: str, after: type | None = None) -> Any:
    """The unbound member `name` of `kind` or its bases, or MISSING. `after` is as in `super`."""
    return trace.captures.read(_find_member, kind, name, after)


def _find_member(kind: type, name: str, after: type | None) -> Any:
    bases = kind.__mro__[kind.__mro__.index(after) + 1 if after else 0 :]
    return next((vars(base)[name] for base in bases if name in vars(base)), MISSING)


def python_method(trace: Trace, value: object, name: str) -> FunctionType | None:
    """The special method `name` of an object or an instance, if it is written in Python."""
    if isinstance(value, Instance):
        method = class_member(trace, value.kind, name)
        if not isinstance(method, FunctionType) and method is not vars(object).get(name, MISSING):
            fail(f"a kernel cannot inline {name} of {describe(value)}; write it as a plain method")
    else:
        method = is_object(value) and trace.captures.read(getattr, type(value), name, None)
    return method if isinstance(method, FunctionType) else None


def inline_special(trace: Trace, method: FunctionType, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return trace.call(method, *arguments, **keywords)
    except NeedsConstantError:
        raise
    except KernelError as error:
        # Unrolling a loop may make the arguments constants, and then Python runs the method.
        raise NeedsConstantError(*error.args) from None


def call_special(trace: Trace, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Evaluates `function(*arguments)`, which calls the first argument's special method `name`.

    Gives MISSING if that argument is a tile, a builtin container, or a tuple or an instance that
    does not define the method. The caller handles those.
    """
    owner = arguments[0]
    is_inlined = isinstance(owner, tuple | Instance)
    if not (python_method(trace, owner, name) if is_inlined else is_object(owner)):
        return MISSING
    if is_traced(arguments) and (method := python_method(trace, owner, name)):
        return inline_special(trace, method, *arguments)
    problem = f"{describe(owner)} takes only values that are known at compile time; {USE_STATIC}"
    return in_python(trace, function, *constant(arguments, problem))


def truth(trace: Trace, value: Any) -> bool | Tile:
    """A bool if the truth of `value` is known now, and otherwise a boolean scalar."""
    if isinstance(value, Tile | Span | Tensor):
        condition = _core.truth(value)  # type: ignore[arg-type]
        known = _core.constant_in(condition)
        return condition if known is None else bool(known)
    if isinstance(value, TracedRange):
        return truth(trace, value.length > 0)
    if isinstance(value, Loop):
        value.refuse()
    for name, function in (("__bool__", bool), ("__len__", len)):
        if (result := call_special(trace, name, function, value)) is not MISSING:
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
    if isinstance(owner, Super):
        return _attribute_from_class(trace, owner.owner, name, owner.after)
    if isinstance(owner, Instance) and name in owner.fields:
        return owner.fields[name]
    if isinstance(owner, tuple):
        member = _find_member(type(owner), name, None)
        if isinstance(member, _FIELD) or (name in vars(tuple) and member is vars(tuple)[name]):
            return getattr(owner, name)
    if isinstance(owner, tuple | Instance) and is_traced(owner):
        return _attribute_from_class(trace, owner, name)
    if isinstance(owner, Proxy):
        if not isinstance(owner, TracedRange) or name not in ("start", "stop", "step"):
            need_constant(f"a kernel cannot take the attribute '{name}' of {describe(owner)}")
    elif is_object(owner):
        if is_traced(owner):
            fail(f"a kernel cannot take the attribute '{name}' of a method")
        return trace.captures.read(getattr, owner, name)
    return getattr(owner, name)


def _attribute_from_class(trace: Trace, owner: Any, name: str, after: type | None = None) -> Any:
    """Finds `name` in the class of `owner`, and binds it as Python would."""
    is_class = isinstance(owner, type)  # for super() in `__new__` or a class method
    kind = owner if is_class else class_of(owner)
    if name == "__class__" and not after:
        refuse_mixed(owner)
        return kind
    member = class_member(trace, kind, name, after)
    if member is MISSING or isinstance(member, MemberDescriptorType):  # a slot that has no value
        fail(f"{describe(owner)} has no attribute '{name}'")
    if isinstance(member, staticmethod | classmethod):
        function = trace.captures.read(getattr, member, "__func__")
        return MethodType(function, kind) if isinstance(member, classmethod) else function
    if not hasattr(type(member), "__get__") or (is_class and isinstance(member, FunctionType)):
        return member
    if type(member) is property and not is_class:
        return trace.call(trace.captures.read(getattr, member, "fget"), owner)
    if member is vars(tuple).get(name) and not is_class:
        return getattr((*parts_of(owner),), name)
    if not isinstance(member, FunctionType | WrapperDescriptorType) or is_class:
        fail(f"a kernel cannot inline the descriptor '{name}'; make it a property")
    return MethodType(member, owner)


def _check_attribute(owner: object, name: str) -> None:
    if hasattr(owner, name):
        return
    advice = counterpart(name)
    if isinstance(owner, Tensor) and hasattr(Tile, name):
        advice = "index it to load a tile first"
    subject = describe(owner) if isinstance(owner, BUILDER_VALUES) else "tilewright"
    problem = f"{subject} has no attribute '{name}'"
    error_type = MismatchError if isinstance(owner, TensorList) else KernelError
    fail(f"{problem}; {advice}" if advice else problem, error_type)


def item(trace: Trace, owner: Any, key: Any) -> Any:
    if isinstance(owner, BUILDER_VALUES):
        return owner[key]  # type: ignore[index]
    if isinstance(owner, TracedRange):
        owner = constant(owner, f"a range that is indexed must be known now; {USE_STATIC}")
    if type(owner).__name__ == "IndexExpression" and type(owner).__module__.startswith("numpy."):
        # np.s_ and np.index_exp give back the subscript.
        wraps = attribute(trace, owner, "maketuple") and not isinstance(key, tuple)
        return (key,) if wraps else key
    if (result := call_special(trace, "__getitem__", operator.getitem, owner, key)) is not MISSING:
        return result
    if isinstance(owner, Proxy):
        need_constant(f"{describe(owner)} has no items; make an iterator a list first")
    if type(owner) is dict:
        return owner[key_for(trace, owner, key)]
    if not isinstance(owner, tuple | list | str | bytes | range):
        return in_python(trace, operator.getitem, owner, constant(key, "this must be a constant"))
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
    return in_python(trace, operator.index, index)


def key_for(trace: Trace, owner: dict[Any, Any], key: Any) -> Any:
    """`key`, ready to be looked up in `owner`, or added to it."""
    key = constant(key, f"the key of a dict must be known at compile time; {USE_STATIC}")
    if _is_simple(key) and (id(owner) in trace.simple_dicts or _is_simple(tuple(owner))):
        trace.simple_dicts[id(owner)] = owner
    else:
        trace.simple_dicts.pop(id(owner), None)
        in_python(trace, _position, tuple(owner), key)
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
    """Refuses other spellings of element types, which Python would find unequal to a DType."""
    for value in values:
        is_class = isinstance(value, type) and value.__module__ in ("numpy", "builtins")
        is_name = type(value) is str and value in DType.__members__
        if is_class or is_name or is_foreign_dtype(value):
            fail("compare an element type with one of Tilewright's, such as tw.float32")


def _position(keys: tuple[Any, ...], key: Any) -> int | None:
    """The position in `keys` at which a dict would find `key`."""
    return {each: position for position, each in enumerate(keys)}.get(key)
