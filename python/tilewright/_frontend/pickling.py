"""The text that a kernel takes along when it is pickled by value."""

from __future__ import annotations

import gc
import linecache
from collections.abc import Iterator
from functools import partial
from types import FunctionType
from typing import Any

from tilewright import _core
from tilewright._frontend import source

Texts = list[tuple[str, list[str]]]


def texts_for(function: FunctionType) -> Texts:
    names = {each.__code__.co_filename for each in _functions_near(function)}
    texts = [(name, lines) for name in sorted(names) if (lines := linecache.getlines(name))]
    is_complete = len(texts) == len(names)  # or else it came here pickled, too
    return texts if is_complete else texts + source.received


def receive(texts: Texts) -> None:
    source.received += [text for text in texts if text not in source.received]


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
        elif isinstance(value, dict | list | tuple | partial):
            pending += filter(callable, gc.get_referents(value))  # such as a table of activations
        elif isinstance(value, property):
            pending.append(value.fget)
        elif isinstance(value, staticmethod | classmethod | _core.Launcher):
            pending.append(getattr(value, "__wrapped__", None))
