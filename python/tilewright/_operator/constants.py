"""The `tw.Const` arguments that a schema cannot hold, and that become part of a custom op.

torch.compile must trace again when one changes. It guards only what the traced code looks at, and
of a function only its code. So `encoded`, which is traced, looks at all that tells two apart.
"""

import ctypes
import enum
import functools
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from tilewright._torch import torch

_ATOMS = (bool, str, type(None), enum.Enum, type, torch.dtype, BuiltinFunctionType)


def encoded(value: Any, depth: int = 8) -> tuple[Any, ...]:
    """`value` as nested tuples that a function which is not traced can be given.

    `depth` ends the walk of a function that calls itself.
    """
    if isinstance(value, _ATOMS):
        return "value", value
    if isinstance(value, (int, float)):
        return "value", torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    if isinstance(value, FunctionType):
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return "value", value, *[encoded(each, depth - 1) for each in held if depth]
    if isinstance(value, (tuple, list, dict)):
        items = value.items() if isinstance(value, dict) else value
        return "items", type(value), *[encoded(each, depth) for each in items]
    if isinstance(value, MethodType):
        return "method", encoded((value.__func__, value.__self__), depth)
    if isinstance(value, functools.partial):
        return "partial", encoded((value.func, value.args, value.keywords), depth)
    return "address", id(value)


def decoded(kind: str, first: Any, *rest: Any) -> Any:
    if kind == "items":
        return getattr(first, "_make", first)([decoded(*each) for each in rest])
    if kind == "method":
        return MethodType(*decoded(*first))
    if kind == "partial":
        function, args, keywords = decoded(*first)
        return functools.partial(function, *args, **keywords)
    # The call that is being traced still holds the object.
    return ctypes.cast(first, ctypes.py_object).value if kind == "address" else first


def are_alike(a: Any, b: Any) -> bool:
    """Whether one op serves both. A lambda made anew for each call must not need another."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, FunctionType):
        return a.__code__ is b.__code__ and not (
            a.__closure__ or a.__defaults__ or a.__kwdefaults__
        )
    return (a == b) is True and repr(a) == repr(b)
