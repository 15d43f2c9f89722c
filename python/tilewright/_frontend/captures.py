"""What a kernel takes from Python around it, and the guards that notice when that changes."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Mapping, MutableSequence, MutableSet
from types import FunctionType, ModuleType
from typing import Any

from tilewright._frontend.values import fail, is_traced

Guard = tuple[Any, ...]
"""A value, then a function and the arguments for which it must still give that value."""

_MISSING = object()
_UNCHANGING_MODULES = ("tilewright", "math", "builtins", "operator")
_CONTAINERS = (tuple, MutableSequence, MutableSet, Mapping)


def refuse_outer_tensor(value: object) -> None:
    if hasattr(type(value), "__dlpack__"):
        fail("this tensor comes from outside the kernel; pass it as an argument")


def _items(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return tuple(mapping.items())


class Captures:
    def __init__(self, guards: list[Guard]) -> None:
        self._guards = guards
        self._seen = {(guard[1], *map(id, guard[2:])) for guard in guards}
        # Containers from outside the kernel, which it may read but not change.
        self._watched: dict[int, object] = {}

    def read(self, getter: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `getter`, now and before every launch."""
        value = getter(*arguments)
        key = (getter, *map(id, arguments))
        if key not in self._seen:
            self._seen.add(key)
            self._guards.append((value, getter, *arguments))
        return value

    def watch(self, value: Any) -> Any:
        """Guards what `value` holds, and gives a NumPy scalar as a Python number."""
        if (
            type(value).__module__ == "numpy"
            and hasattr(value, "item")
            and not hasattr(value, "__dlpack__")
        ):
            return value.item()
        refuse_outer_tensor(value)
        if isinstance(value, _CONTAINERS) and id(value) not in self._watched:
            self._watched[id(value)] = value
            if not isinstance(value, tuple):
                self.read(_items if isinstance(value, Mapping) else tuple, value)
            for item in value.values() if isinstance(value, Mapping) else value:
                if isinstance(item, _CONTAINERS):
                    self.watch(item)
        return value

    def name(self, function: FunctionType, name: str) -> Any:
        """A closure variable, a global or a builtin of `function`."""
        free = function.__code__.co_freevars
        if name in free and function.__closure__:
            try:
                return self.watch(
                    self.read(getattr, function.__closure__[free.index(name)], "cell_contents")
                )
            except ValueError:
                fail(f"'{name}' has no value yet in the enclosing function")
        value = self.read(dict.get, function.__globals__, name, _MISSING)
        if value is _MISSING:
            value = getattr(builtins, name, _MISSING)
        if value is _MISSING:
            fail(f"'{name}' is not defined")
        return self.watch(value)

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, ModuleType):
            unchanging = owner.__name__ in _UNCHANGING_MODULES
        else:
            unchanging = (
                type(owner).__module__ == "tilewright._core"
                or type(owner) in (list, dict, str)
                or isinstance(owner, tuple)
            )
        return getattr(owner, name) if unchanging else self.watch(self.read(getattr, owner, name))

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, tuple | list | dict | str | range) or is_traced(owner):
            item = owner[key]
            return self.watch(item) if id(owner) in self._watched else item
        return self.watch(self.read(operator.getitem, owner, key))
