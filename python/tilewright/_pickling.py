"""Pickles a kernel or an operator as a function is pickled.

`pickle` sends a function by name. cloudpickle sends it by value if it lives in a script or a
notebook. Rather than repeat each pickler's rule, we give the pickler functions that are named
after attributes of the object. Pickled by name, those functions lead back to the object itself.
Pickled by value, their closures carry the state from which the object is rebuilt.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import reduce
from typing import Any, SupportsIndex


class _Holder:
    """Gives `value` when it is called. A pickled copy gives the result of `replace` instead."""

    def __init__(self, value: object, replace: Callable[[], object] | None = None) -> None:
        self._value = value
        self._replace = replace or self

    def __call__(self) -> Any:
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return _Holder, (self._replace(),)

    def __deepcopy__(self, memo: object) -> _Holder:
        return self


class Reducer:
    """Pickles `owner`, which was made by decorating `function` and keeps this as `_reducer`.

    `owner.__setstate__` gets a function that returns the result of `state`, or None if the owner
    was pickled by name. The state is loaded after the empty instance, so it may refer to the owner.
    """

    def __init__(self, owner: object, function: Any, state: Callable[[], object]) -> None:
        self._function = function
        self._holders = _Holder(owner, lambda: type(owner)), _Holder(None, state)
        self.instance = self._named("instance", self._holders[0])
        self.state = self._named("state", self._holders[1])

    def _named(self, attribute: str, holder: _Holder) -> Callable[[], Any]:
        def get() -> Any:
            return holder()

        get.__module__ = self._function.__module__
        get.__qualname__ = f"{self._function.__qualname__}._reducer.{attribute}"
        return get

    def reduce(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        name: str = self._function.__qualname__
        if int(protocol) < 4:  # older protocols have no dotted names
            return name
        module: Any = sys.modules.get(self._function.__module__)
        named = reduce(lambda scope, part: getattr(scope, part, None), name.split("."), module)
        # After `k = tw.kernel(f)` the name leads to the function, not to the owner.
        instance, state = self._holders if named is self._function else (self.instance, self.state)
        return _instance, (instance,), state


def _instance(get: Callable[[], Any]) -> Any:
    found = get()
    went_by_value = isinstance(found, type)
    return found.__new__(found) if went_by_value else found
