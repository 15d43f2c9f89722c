"""Finds the objects that a loss refers to, whether it is a module, closure, partial or method."""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "tilewright"}
_NOTHING = object()

_CONSTANT_TYPES = (int, float, str, tuple, types.NoneType, torch.dtype, torch.device)
_PURE_MODULES = ("torch.", "math.", "tilewright.")
_IMPURE_MODULES = ("torch.distributed.", "torch.serialization.", "torch.utils.")
_IMPURE_OPCODES = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME"}
_IMPURE_BUILTINS = {"print", "open", "input", "breakpoint", "setattr", "exec", "eval", "globals"}
_MODULE_ATTRIBUTES = set(vars(nn.Module()))

Named = Iterator[tuple[str, Any]]


def is_library(thing: object) -> bool:
    """Whether a function or class is from a library, and so cannot refer to the user's model."""
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _LIBRARIES


def captured_weights(loss: object) -> dict[str, Tensor]:
    """The loss's weights, by the expression that names each, or as in `named_parameters`."""
    return {
        name: thing
        for name, thing in _reachable(loss, _parts)
        if isinstance(thing, Tensor) and not thing.is_meta
        if isinstance(thing, nn.Parameter) or (thing.is_leaf and thing.requires_grad)
    }


def tensors_if_pure(loss: object) -> list[Tensor] | None:
    """The tensors that `loss` refers to, or None if calling it could change anything else."""
    tensors = []
    for _, thing in _reachable(loss, _parts_and_attributes):
        if isinstance(thing, Tensor):
            tensors.append(thing)
        elif not _is_pure(thing):
            return None
    return tensors


def _is_pure(thing: Any) -> bool:
    """Judges `thing` without its parts. Any mutable object but a module may be a log or a meter."""
    thing = thing.__func__ if inspect.ismethod(thing) else thing
    if isinstance(thing, (*_CONSTANT_TYPES, nn.Module, functools.partial)):
        return True
    if isinstance(thing, type) and issubclass(thing, nn.Module):  # as `super()` names
        return True
    if is_library(thing) and (inspect.isroutine(thing) or isinstance(thing, type)):
        module = f"{thing.__module__}."
        return module.startswith(_PURE_MODULES) and not module.startswith(_IMPURE_MODULES)
    return inspect.isfunction(thing) and not any(
        step.opname in _IMPURE_OPCODES
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        or (step.opname == "LOAD_GLOBAL" and step.argval in _IMPURE_BUILTINS)
        for code in _code_objects(thing)
        for step in dis.get_instructions(code)
    )


def _reachable(root: object, parts_of: Callable[[Any], Named]) -> Named:
    seen: dict[object, object] = {}  # keeps the objects alive, so that no id is reused
    pending = [("", root)]
    for name, thing in pending:
        # Each lookup of a method makes a new object.
        key = (id(thing.__self__), thing.__func__) if inspect.ismethod(thing) else id(thing)
        if key not in seen:
            seen[key] = thing
            yield name, thing
            if not isinstance(thing, Tensor):
                pending += [(f"{name}.{n}".lstrip("."), part) for n, part in parts_of(thing)]


def _parts_and_attributes(thing: Any) -> Named:
    """Adds a module's attributes, buffers, children and hooks, and its bases' forward methods."""
    yield from _parts(thing)
    if isinstance(thing, nn.Module):
        for name, value in vars(thing).items():
            if name not in _MODULE_ATTRIBUTES:
                yield name, value
            elif isinstance(value, dict):
                yield from value.items()
        for base in type(thing).__mro__:
            if inspect.isfunction(forward := vars(base).get("forward")):
                yield "forward", types.MethodType(forward, thing)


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
    for each in _code_objects(function):
        yield from _expressions(each, scope, function.__globals__)


def _code_objects(function: types.FunctionType) -> list[types.CodeType]:
    """The code of a function, and of the functions and comprehensions inside it."""
    codes = [function.__code__]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, types.CodeType)]
    return codes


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
