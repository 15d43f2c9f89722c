"""Pickles a kernel as a function is pickled: by name, or with cloudpickle by value if need be."""

from __future__ import annotations

import gc
import linecache
import sys
from collections.abc import Callable, Iterator
from functools import reduce
from types import FunctionType
from typing import TYPE_CHECKING, Any

from tilewright import _core
from tilewright._frontend import source

if TYPE_CHECKING:
    from tilewright._frontend.kernel import Kernel


class _Package:
    """Holds a kernel. Pickling it takes the kernel's function, and the text that it may need."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def __reduce__(self) -> tuple[Any, ...]:
        kernel = self.kernel
        names = {each.__code__.co_filename for each in _functions_near(kernel._function)}
        texts = [(name, lines) for name in sorted(names) if (lines := linecache.getlines(name))]
        if len(texts) < len(names):  # it came here pickled, too
            texts += source.received
        return _unpack, (texts, type(kernel), kernel._function, kernel._parameters)


def _unpack(
    texts: list[tuple[str, list[str]]], kind: type[Kernel], function: FunctionType, parameters: Any
) -> _Package:
    source.received += [text for text in texts if text not in source.received]
    kernel = kind.__new__(kind)
    # The annotations may name globals that stayed behind.
    kernel._define(function, parameters)
    return _Package(kernel)


def _functions_near(function: FunctionType) -> Iterator[FunctionType]:
    """Those of its module or notebook, with their closures, which may all travel by value."""
    namespace = function.__globals__
    pending: list[Any] = [function, *namespace.values()]
    seen = {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType):
            if value.__globals__ is namespace or "<locals>" in value.__qualname__:
                yield value
                pending += gc.get_referents(*value.__closure__ or ())
        elif isinstance(value, type) and value.__module__ == namespace.get("__name__"):
            pending += vars(value).values()
        elif isinstance(value, property):
            pending.append(value.fget)
        elif isinstance(value, staticmethod | classmethod | _core.Launcher):
            pending.append(getattr(value, "__wrapped__", None))


def getter_for(kernel: Kernel) -> Callable[[], Kernel]:
    """A function that gives `kernel`, and that bears the name of the attribute that holds it.

    Each pickler has its own rule for when a function goes by name, and so applies it to the kernel.
    Such a name needs protocol 4.
    """
    package = _Package(kernel)

    def get() -> Kernel:
        return package.kernel

    get.__module__ = kernel._function.__module__
    get.__qualname__ = f"{kernel._function.__qualname__}._getter"
    return get


def reduced(kernel: Kernel) -> tuple[Any, ...]:
    function = kernel._function
    module: Any = sys.modules.get(function.__module__)
    named = reduce(lambda o, name: getattr(o, name, None), function.__qualname__.split("."), module)
    # In `k = tw.kernel(f)` the name is the function's, and so the function can go by name.
    return (type(kernel), (function,)) if named is function else (_call, (kernel._getter,))


def _call(function: Callable[[], Kernel]) -> Kernel:
    return function()
