"""The source text that is sent with a kernel that is pickled by value."""

from __future__ import annotations

import gc
import linecache
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

from tilewright import _core
from tilewright._frontend import source
from tilewright._frontend.values import walk

Texts = list[tuple[str, list[str]]]


def texts_for(function: FunctionType) -> Texts:
    names = {each.__code__.co_filename for each in _functions_near(function)}
    texts = [(name, lines) for name in sorted(names) if (lines := linecache.getlines(name))]
    is_complete = len(texts) == len(names)  # if not, the function was itself unpickled here
    return texts if is_complete else texts + source.received


def receive(texts: Texts) -> None:
    source.received += [text for text in texts if text not in source.received]


def _functions_near(function: FunctionType) -> Iterator[FunctionType]:
    """The functions of the same module or notebook, and their closures: pickle may send any."""
    namespace = function.__globals__

    def is_near(value: object) -> bool:
        return isinstance(value, FunctionType) and (
            value.__globals__ is namespace or "<locals>" in value.__qualname__
        )

    def referents(value: Any) -> Iterable[Any]:
        if value is namespace:
            return function, *namespace.values()
        if is_near(value):
            return gc.get_referents(*value.__closure__ or ())
        if isinstance(value, type) and value.__module__ == namespace.get("__name__"):
            return vars(value).values()
        if isinstance(value, dict | list | tuple | partial):
            return filter(callable, gc.get_referents(value))  # such as a table of activations
        if isinstance(value, staticmethod | classmethod | _core.Launcher):
            return [getattr(value, "__wrapped__", None)]
        return [value.fget] if isinstance(value, property) else ()

    return filter(is_near, walk(namespace, referents))
