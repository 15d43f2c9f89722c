"""The names that a run-time loop changes."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from tilewright import _core
from tilewright._core import Tile, Variable
from tilewright._errors import KernelError, NeedsConstantError
from tilewright._frontend.frame import Frame
from tilewright._frontend.liveness import Names, assigned_in_part, rebound
from tilewright._frontend.values import Unavailable, fail, is_numeric, map_leaves, same_structure


class Retrace(BaseException):
    """The loop's body has shown that it must be traced again, from other first values."""


class Carried:
    """Keeps the names that a sequential loop carries in variables. A parallel one carries none."""

    def __init__(
        self, frame: Frame, loop: ast.For | ast.While, live: Names, parallel: bool
    ) -> None:
        self._frame = frame
        self._line = loop.lineno
        self._live = live
        self._parallel = parallel
        self._before = dict(frame.names)
        self._rebound = rebound([loop])
        self._region = frame.trace.region
        in_part = {
            name for name in assigned_in_part([loop]) if self._is_own(self._before.get(name))
        }
        changed = frozenset() if parallel else (self._rebound | in_part) & live
        self._first = {
            name: self._before[name]
            for name in sorted(changed)
            if is_numeric(self._before.get(name))
        }
        # A list whose items are assigned stays the same object, since other names may share it.
        self._lists = {
            name: first
            for name, first in self._first.items()
            if isinstance(first, list) and name not in self._rebound
        }
        self._first |= {name: list(items) for name, items in self._lists.items()}
        self._original = dict(self._first)
        self._widened: dict[str, Any] = {}
        self._lost: dict[str, Unavailable] = {}
        self._variables: dict[str, Any] = {}
        self._head: dict[str, Any] = {}

    def _is_own(self, value: object) -> bool:
        if not isinstance(value, list):
            return isinstance(value, Tile)
        made = self._frame.trace.lists.get(id(value))
        return (
            made is not None
            and made[0] is self._region
            and not any(isinstance(item, list) for item in value)
        )

    def _refill(self, name: str, items: list[Any], region: object) -> list[Any]:
        same: list[Any] = self._lists[name]
        same[:] = items
        self._frame.trace.lists[id(same)] = region, same
        return same

    def declare(self) -> None:
        """Before the loop."""
        for name, makers in self._widened.items():
            self._first[name] = map_leaves(
                lambda old, make: make() if make else old, self._first[name], makers
            )
        self._widened = {}
        self._variables = {name: map_leaves(Variable, first) for name, first in self._first.items()}

    def load(self) -> None:
        """At the start of an iteration. A tile that only has parts assigned is changed in place."""
        self._head = self._before | self._lost
        for name, variables in self._variables.items():
            if name in self._lists:
                self._refill(name, map_leaves(Variable.get, variables), self._frame.trace.region)
            elif name in self._rebound:
                self._head[name] = map_leaves(Variable.get, variables)
            else:
                self._head[name] = variables
        self._frame.names = dict(self._head)

    def save(self) -> None:
        """Wherever an iteration ends."""
        for name, old in self._head.items():
            new = self._frame.names[name]
            unchanged = new is old and name not in self._lists
            if unchanged or name not in self._live or isinstance(old, Unavailable):
                continue
            if self._parallel:
                self._lost[name] = self._across_parallel_loop(name)
                raise Retrace
            if isinstance(new, Unavailable):
                self._lost[name] = new
                self._first.pop(name, None)
                raise Retrace
            fits = name in self._variables and same_structure(self._variables[name], new)
            if not fits or not is_numeric(new):
                fail(
                    f"'{name}' changes from {_core.describe(old)} to {_core.describe(new)} in "
                    "this loop, which can carry only numbers and tiles; give it a number or a tile "
                    "before the loop",
                    NeedsConstantError,
                )
            self._store(name, new)

    def _store(self, name: str, new: Any) -> None:
        widenings: list[Callable[[], Tile] | None] = []

        def store(variable: Variable, first: Any, value: Any) -> Callable[[], Tile] | None:
            widenings.append(variable.carry(first, value, name))
            return widenings[-1]

        try:
            makers = map_leaves(store, self._variables[name], self._original[name], new)
        except KernelError as error:
            raise NeedsConstantError(*error.args) from None  # an unrolled loop carries nothing
        if any(widenings):
            self._widened[name] = makers
            raise Retrace

    def finish(self) -> None:
        """After the loop."""
        names = self._before | self._lost
        for name in self._rebound:
            if name not in self._live or name not in names:
                names[name] = self._left_behind(name)
        for name, variables in self._variables.items():
            last = map_leaves(Variable.get, variables)
            names[name] = self._refill(name, last, self._region) if name in self._lists else last
            if isinstance(last, list):
                self._frame.trace.lists[id(names[name])] = self._region, names[name]
        self._frame.names = names

    def abandon(self) -> None:
        for name in self._lists:
            self._refill(name, self._original[name], self._region)
        self._frame.names = self._before

    def _across_parallel_loop(self, name: str) -> Unavailable:
        return Unavailable(
            f"'{name}' is carried across the iterations of the parallel loop on line {self._line}, "
            "which run in no order; add to a tensor with tw.accumulate, make the loop sequential "
            "with tw.steps or range, or use a new name inside it"
        )

    def _left_behind(self, name: str) -> Unavailable:
        advice = "store it to a tensor" if self._parallel else "give it a value before the loop"
        return Unavailable(f"'{name}' exists only inside the loop on line {self._line}; {advice}")
