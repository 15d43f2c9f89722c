"""A kernel's parameters, and what their annotations ask of the arguments."""

from __future__ import annotations

import inspect
import sys
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from tilewright import _core
from tilewright._core import DType, Tensor, TensorList, Tile
from tilewright._errors import ArgumentError, KernelError
from tilewright._frontend.source import without_type_checks
from tilewright._frontend.values import is_numpy_scalar

_T = TypeVar("_T")
_COMPILE_TIME = "compile-time"

Const = Annotated[_T, _COMPILE_TIME]
"""`n: Const[int]` compiles the value of `n` into the kernel, once for each value."""

_KINDS = {
    Tensor: "a tensor",
    list: "a list of tensors",
    bool: "a bool",
    int: "an int",
    float: "a float",
    type(None): "None",
}
_SCALARS = {DType.bool: bool, DType.int64: int, DType.float64: float}


def _kind_of(value: object) -> type:
    if isinstance(value, Tile):
        return _SCALARS[value.dtype]
    return list if isinstance(value, TensorList) else type(value)


def _allowed_by(annotation: Any) -> tuple[type, ...]:
    """The kinds that an annotation allows; none if it says nothing that can be checked."""
    origin = typing.get_origin(annotation) or annotation
    if origin in (typing.Union, types.UnionType):
        options = [_allowed_by(option) for option in typing.get_args(annotation)]
        return sum(options, ()) if all(options) else ()
    if origin in (list, tuple, Sequence):
        return (list,)
    if isinstance(origin, type) and hasattr(origin, "__dlpack__"):
        return (Tensor,)
    return (origin,) if isinstance(origin, type) and origin in _KINDS else ()


def _evaluated(annotation: Any, function: types.FunctionType) -> Any:
    """Evaluates an annotation that is a string. It may name a local that is out of reach."""
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(
            annotation, {"tw": sys.modules["tilewright"], "Const": Const} | function.__globals__
        )
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Annotated[Any, _COMPILE_TIME] if "Const" in annotation else Any


def declaring_function(function: types.FunctionType) -> types.FunctionType:
    """The function that names the kernel's parameters: itself, or one that it wraps."""
    code = function.__code__
    is_variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    wrapped = without_type_checks(getattr(function, "__wrapped__", None))
    if is_variadic and isinstance(wrapped, types.FunctionType):
        return declaring_function(wrapped)
    if is_variadic or inspect.iscoroutinefunction(function):
        raise KernelError(
            f"{code.co_filename}:{code.co_firstlineno}: a kernel is a plain function with named "
            "parameters: not async, and without *args or **kwargs; pass several tensors as a list"
        )
    return function


def key_of(name: str, value: Any) -> object:
    """A hashable key for the value of a Const parameter, under which tuned settings are kept."""
    if isinstance(value, tuple | list):
        return type(value), *(key_of(name, item) for item in value)
    try:
        if hasattr(type(value), "__dlpack__"):
            raise TypeError("a tensor's contents are not constant")
        hash(value)
    except TypeError as error:
        raise ArgumentError(
            f"{name} is a tw.Const, so it must be a hashable value: {error}"
        ) from None
    return type(value), getattr(value, "__code__", value)


@dataclass(frozen=True)
class Parameter:
    name: str
    constant: bool
    allowed: tuple[type, ...]

    @staticmethod
    def of(parameter: inspect.Parameter, function: types.FunctionType) -> Parameter:
        annotation = _evaluated(parameter.annotation, function)
        is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
        options = typing.get_args(annotation) if is_union else [annotation]
        if not any(_COMPILE_TIME in getattr(option, "__metadata__", ()) for option in options):
            constant, allowed = False, _allowed_by(annotation)
        else:
            constant, allowed = True, () if is_union else _allowed_by(annotation.__origin__)
            allowed = () if list in allowed else allowed
        if allowed and parameter.default is None and type(None) not in allowed:
            allowed += (type(None),)
        return Parameter(parameter.name, constant, allowed)

    def checked(self, value: Any) -> Any:
        """`value`, checked against the annotation. As in Python, an int is accepted for a float."""
        value = value.item() if is_numpy_scalar(value) else value
        kind = _kind_of(value)
        if not self.allowed or any(issubclass(kind, allowed) for allowed in self.allowed):
            return value
        if issubclass(kind, int) and float in self.allowed:
            if isinstance(value, Tile):
                return _core.as_number(value, DType.float64)
            return float(value)
        needed = " or ".join(_KINDS[allowed] for allowed in self.allowed)
        raise ArgumentError(
            f"{self.name} is {_KINDS.get(kind) or _core.describe(value)}, but must be {needed}"
        )
