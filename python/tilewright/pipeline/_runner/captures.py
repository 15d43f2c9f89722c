"""Finds the objects that a loss refers to, whether it is a module, closure, partial or method."""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "tilewright"}
_NOTHING = object()

Named = Iterator[tuple[str, Any]]


def is_library(thing: object) -> bool:
    """Whether a function or class is from a library, and so cannot refer to the user's model."""
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _LIBRARIES


def captured_weights(loss: object) -> dict[str, Tensor]:
    """The loss's weights, by the expression that names each, or as in `named_parameters`."""
    weights: dict[str, Tensor] = {}
    seen: dict[object, object] = {}  # keeps the objects alive, so that no id is reused
    pending = [("", loss)]
    for name, thing in pending:
        # Each lookup of a method makes a new object.
        key = (id(thing.__self__), thing.__func__) if inspect.ismethod(thing) else id(thing)
        if key in seen:
            continue
        seen[key] = thing
        if not isinstance(thing, Tensor):
            pending += [(f"{name}.{n}".lstrip("."), part) for n, part in _parts(thing)]
        elif isinstance(thing, nn.Parameter) or (thing.is_leaf and thing.requires_grad):
            weights[name] = thing
    return {name: weight for name, weight in weights.items() if not weight.is_meta}


def _parts(thing: Any) -> Named:
    if isinstance(thing, nn.Module):
        yield from thing.named_parameters()
        yield "forward", thing.forward
    elif isinstance(thing, functools.partial):
        yield from {"func": thing.func, "args": thing.args, **thing.keywords}.items()
    elif isinstance(thing, dict | list | tuple):
        items = dict.items(thing) if isinstance(thing, dict) else enumerate(thing)
        yield from ((str(k), v) for k, v in items if not isinstance(v, str | int | float))
    elif inspect.ismethod(thing) and inspect.isfunction(inspect.unwrap(thing.__func__)):
        function = inspect.unwrap(thing.__func__)
        if is_library(function):
            yield "self", thing.__self__
        else:
            first = function.__code__.co_varnames[:1]
            yield from _references(function, dict.fromkeys(first, thing.__self__))
    elif inspect.isfunction(thing):
        yield "wrapped", getattr(thing, "__wrapped__", None)
        if not is_library(thing):
            yield from _references(thing, {})
    elif callable(thing) and not isinstance(thing, type) and not is_library(type(thing)):
        yield "call", thing.__call__


def _references(function: types.FunctionType, bound: dict[str, Any]) -> Named:
    """The values that the function's code names: for `model.head.weight`, only the weight."""
    code, defaults = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[: code.co_argcount]
    scope = dict(zip(reversed(names), reversed(defaults), strict=False))
    scope |= (function.__kwdefaults__ or {}) | bound
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        scope[name] = _attribute(cell, "cell_contents")
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, types.CodeType)]
        yield from _expressions(each, scope, function.__globals__)


def _expressions(code: types.CodeType, scope: dict[str, Any], module: dict[str, Any]) -> Named:
    """Follows each variable through the attributes and constant subscripts that come after it."""
    name, value, key = "", _NOTHING, _NOTHING
    for step in dis.get_instructions(code):
        operation, argument = step.opname, step.argval
        if operation == "EXTENDED_ARG":
            continue
        if value is not _NOTHING and not isinstance(value, Tensor):
            found = _NOTHING
            if key is _NOTHING and operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
                key = argument
                continue
            if key is _NOTHING and operation in ("LOAD_ATTR", "LOAD_METHOD"):
                suffix, found = argument, _attribute(value, argument)
            elif key is not _NOTHING and (operation == "BINARY_SUBSCR" or step.argrepr == "[]"):
                suffix, found = key, _item(value, key)
            if found is not _NOTHING:
                name, value, key = f"{name}.{suffix}", found, _NOTHING
                continue
        if value is not _NOTHING:
            yield name, value
        value = key = _NOTHING
        if operation == "LOAD_GLOBAL":
            name, value = argument, module.get(argument, _NOTHING)
        elif "LOAD_FAST" in operation or operation == "LOAD_DEREF":
            # Since Python 3.13, one instruction may name two variables.
            *others, name = argument if isinstance(argument, tuple) else (argument,)
            yield from ((other, scope.get(other)) for other in others)
            value = scope.get(name, _NOTHING)


def _attribute(value: Any, name: str) -> Any:
    """A property is followed as a method, since running it may have effects."""
    member = inspect.getattr_static(type(value), name, None)
    if isinstance(member, property) and member.fget:
        return types.MethodType(member.fget, value)
    try:
        return getattr(value, name)
    except Exception:
        return _NOTHING


def _item(value: Any, key: Any) -> Any:
    if not isinstance(value, Mapping | list | tuple | nn.Module) or hasattr(value, "__missing__"):
        return _NOTHING
    try:
        return value[key]
    except Exception:
        return _NOTHING
