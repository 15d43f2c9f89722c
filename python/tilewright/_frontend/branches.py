"""Branches on run-time conditions, and the values that come out of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from tilewright import _core
from tilewright._core import Span, Tile
from tilewright._frontend.errors import fail
from tilewright._frontend.frame import Trace
from tilewright._frontend.heap import Region
from tilewright._frontend.values import MISSING, describe, is_number, is_sequence


def negate(condition: bool | Tile) -> bool | Tile:
    return not condition if isinstance(condition, bool) else ~condition


class Conditional:
    """Traces both sides of a run-time condition, and keeps what each returned."""

    def __init__(self, trace: Trace, condition: Tile, *sides: Callable[[], Any]) -> None:
        self.results: list[Any] = []
        self._heap, self._inverted = trace.heap, trace.inverted
        # Two names for one list on both sides are still two names for one list afterwards.
        self._merged: dict[tuple[int, int], Any] = {}
        regions: list[Region] = []

        def run(side: Callable[[], Any]) -> None:
            with self._heap.enter("branch") as region:
                regions.append(region)
                self.results.append(side())

        self._branch = _core.Branch(condition, lambda: run(sides[0]), lambda: run(sides[1]))
        self._heap.commit(*regions)

    def merge(self, name: str, then: Any, otherwise: Any) -> Any:
        """The value of `name` after the branch. A side that jumps away gives MISSING."""
        if then is otherwise:
            return then
        pair = id(then), id(otherwise)
        if pair not in self._merged:
            self._merged[pair] = self._merge(name, then, otherwise), then, otherwise
        return self._merged[pair][0]

    def _merge(self, name: str, a: Any, b: Any) -> Any:
        given = [side for side in (a, b) if side is not MISSING]
        if all(map(is_sequence, given)) and len(given[0]) == len(given[-1]):
            return self._merge_sequences(name, a, b, given)
        if all(isinstance(side, Span) for side in given):
            ends = (side if side is MISSING else (side.start, side.stop) for side in (a, b))
            return self._heap.copied(_core.span(*self.merge(name, *ends)))
        if len(given) == 1 and (not isinstance(given[0], Tile) or _core.is_in_scope(given[0])):
            return given[0]
        if type(a) is type(b) and type(a) in (int, str, range) and repr(a) == repr(b):
            return a
        if not all(isinstance(side, Tile) or is_number(side) for side in given):
            fail(
                f"'{name}' is {describe(a)} or {describe(b)}, depending on a run-time condition, "
                "which can choose only between numbers and tiles; branch on a tw.Const, or use "
                "the value inside each branch"
            )
        a, b = (None if side is MISSING else side for side in (a, b))
        merged = self._heap.copied(self._branch.merge(a, b, name), *given)
        if any(id(side) in self._inverted for side in given):
            self._inverted[id(merged)] = merged
        return merged

    def _merge_sequences(self, name: str, a: Any, b: Any, given: list[Any]) -> Any:
        first = given[0]
        sides = ([MISSING] * len(first) if side is MISSING else side for side in (a, b))
        items = [self.merge(name, *pair) for pair in zip(*sides, strict=True)]
        made_in = self._heap.region_of(first)
        is_older = len(given) == 1 and (made_in is None or made_in.is_open)
        if is_older and all(new is old for new, old in zip(items, first, strict=True)):
            return first
        return self._heap.join(items, *given)


def choose(
    trace: Trace, condition: bool | Tile, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    """`then() if condition else otherwise()`, of which only one side runs."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    branch = Conditional(trace, condition, then, otherwise)
    return branch.merge("the result", *branch.results)


def any_of(trace: Trace, conditions: Iterable[bool | Tile]) -> bool | Tile:
    """Python's `any`, without branches."""
    found: bool | Tile = False
    with ExitStack() as stack:
        for condition in conditions:
            if condition is True:
                return True
            if condition is not False and found is False:
                found = condition
                stack.enter_context(trace.heap.speculating())
            elif condition is not False:
                found = found | condition
    return found
