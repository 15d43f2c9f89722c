"""Branches on run-time conditions, and the values that come out of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from tilewright import _core
from tilewright._core import Span, Tile
from tilewright._frontend.frame import Trace
from tilewright._frontend.values import fail, is_traced, map_leaves, same_structure

NOTHING: Any = object()
"""The value on a side that jumps away before its end."""


@contextmanager
def region(trace: Trace) -> Iterator[None]:
    outer, trace.region = trace.region, object()
    try:
        yield
    finally:
        trace.region = outer


def decided(value: Any) -> bool | Tile:
    """The truth of `value`: a bool if that is known now, and otherwise a boolean scalar."""
    if not is_traced(value) or isinstance(value, tuple | list | dict):
        return bool(value)
    condition = _core.truth(value)
    known = _core.constant_in(condition)
    return condition if known is None else bool(known)


class Fork:
    """Traces both sides of a run-time condition, and keeps what each returned."""

    def __init__(self, trace: Trace, condition: Tile, *sides: Callable[[], Any]) -> None:
        self.results: list[Any] = []

        def run(side: Callable[[], Any]) -> None:
            with region(trace):
                self.results.append(side())

        self._branch = _core.Branch(condition, lambda: run(sides[0]), lambda: run(sides[1]))

    def merge(self, name: str, then: Any, otherwise: Any) -> Any:
        """The value of `name` afterwards."""
        if then is NOTHING or otherwise is NOTHING:
            only = otherwise if then is NOTHING else then
            return map_leaves(lambda leaf: self._keep(name, leaf, then is not NOTHING), only)
        if not same_structure(then, otherwise):
            self._refuse(name, then, otherwise)
        return map_leaves(lambda a, b: self._merge_leaves(name, a, b), then, otherwise)

    def _keep(self, name: str, value: Any, from_then: bool) -> Any:
        if isinstance(value, Span):
            return _core.span(
                *(self._keep(name, end, from_then) for end in (value.start, value.stop))
            )
        if not isinstance(value, Tile):
            return value
        return (
            self._branch.merge(value, None, name)
            if from_then
            else self._branch.merge(None, value, name)
        )

    def _merge_leaves(self, name: str, a: Any, b: Any) -> Any:
        if a is b or (type(a) is type(b) and isinstance(a, int | str) and a == b):
            return a
        if isinstance(a, Span) and isinstance(b, Span):
            return _core.span(*self.merge(name, (a.start, a.stop), (b.start, b.stop)))
        if not isinstance(a, Tile | int | float) or not isinstance(b, Tile | int | float):
            self._refuse(name, a, b)
        return self._branch.merge(a, b, name)

    @staticmethod
    def _refuse(name: str, a: Any, b: Any) -> NoReturn:
        fail(
            f"'{name}' is {_core.describe(a)} or {_core.describe(b)}, depending on a run-time "
            "condition, which can choose only between numbers and tiles; branch on a tw.Const, "
            "or use the value inside each branch"
        )


def choose(
    trace: Trace, condition: bool | Tile, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    """`then() if condition else otherwise()`, of which only one side runs."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    fork = Fork(trace, condition, then, otherwise)
    return fork.merge("the result", *fork.results)
