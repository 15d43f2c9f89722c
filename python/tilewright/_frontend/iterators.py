"""Iteration. As in Python, an iterator is lazy and serves once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tilewright import _core
from tilewright._frontend.frame import Trace
from tilewright._frontend.loops import Counted, Loop
from tilewright._frontend.objects import INHERITED, index_for, special
from tilewright._frontend.text import joined
from tilewright._frontend.values import (
    MOST_STEPS,
    RUN_TIME,
    StandIn,
    as_int,
    describe,
    fail,
    is_sequence,
    is_traced,
    need_constant,
)


class Lazy(StandIn):
    """An iterator that a kernel made. `start` makes the Python iterator that does the work.

    The tracer cannot know how far a run-time loop or branch advanced it. So one may take it only
    from its start, and then nothing else may use it.
    """

    noun = "an iterator"

    def __init__(
        self,
        trace: Trace,
        start: Callable[[], Iterator[Any]],
        counted: Callable[..., Counted] | None = None,
        *inputs: Lazy,
    ) -> None:
        self._heap = trace.heap
        self._made_in = self._owner = trace.heap.region
        self._start = start
        self._counted = counted
        self._inputs = inputs
        self._items: Iterator[Any] | None = None
        self._is_spent = False

    def __iter__(self) -> Lazy:
        return self

    def __next__(self) -> Any:
        return next(self.start())

    def start(self) -> Iterator[Any]:
        self._claim()
        if self._items is None:
            self._items = self._start()
        return self._items

    def counted(self) -> Counted | None:
        """The same items for a run-time loop, if they come from ranges and none is taken yet."""
        tree = self._tree()
        if len(set(tree)) < len(tree):
            return None
        if any(not each._counted or each._items or each._is_spent for each in tree):
            return None
        assert self._counted
        return self._counted(*(each.counted() for each in self._inputs))

    def take_counted(self, taken: bool) -> None:
        """Marks this as used up by a run-time loop, or undoes that if the loop is unrolled."""
        for each in self._tree():
            if taken:
                each._claim()
            each._is_spent = taken

    def rewind(self) -> None:
        self._owner, self._items, self._is_spent = self._made_in, None, False

    def spend(self) -> None:
        self._own()
        self._is_spent = True

    def _tree(self) -> list[Lazy]:
        return [self, *(each for given in self._inputs for each in given._tree())]

    def _claim(self) -> None:
        """Refuses a use whose items would depend on the path taken at run time."""
        kinds = set()
        for region in self._heap.region.outwards():
            if region is self._owner:
                break
            kinds.add(region.kind)
        else:
            kinds.add("loop")
        if self._is_spent or "loop" in kinds or (self._items and "branch" in kinds):
            need_constant(
                "an iterator serves once, and how far this one has gone depends on a run-time loop "
                "or branch; make it a list, or make it where it is used"
            )
        self._own()

    def _own(self) -> None:
        if self._owner is not self._heap.region and self._made_in is not self._heap.region:
            self._owner = self._heap.region
            self._owner.consumed.append(self)


def iterate(trace: Trace, value: Any) -> Iterator[Any]:
    if isinstance(value, Lazy | Counted | Loop):
        return iter(value)
    if isinstance(value, StandIn):
        fail(f"cannot iterate over {describe(value)}")
    items = special(trace, "__iter__", _items_of, value)
    if items is not INHERITED:
        return iterate(trace, items)
    return _checked(trace, value) if is_sequence(value) else iter(value)


def _checked(trace: Trace, sequence: Iterable[Any]) -> Iterator[Any]:
    """The items of `sequence`, which may become unreadable between them; see `Heap.change`."""
    trace.heap.check(sequence)
    for item in sequence:
        yield item
        trace.heap.check(sequence)


def _items_of(iterable: Iterable[Any]) -> tuple[Any, ...]:
    items = tuple(itertools.islice(iterable, MOST_STEPS + 1))
    if len(items) > MOST_STEPS:
        raise ValueError(f"this has more than {MOST_STEPS:,} items")
    return items


def to_list(trace: Trace, value: Any = ()) -> list[Any]:
    items = list(itertools.islice(iterate(trace, value), MOST_STEPS + 1))
    if len(items) > MOST_STEPS:
        trace.count_steps(len(items))
    return trace.heap.new(items)


def lazy(trace: Trace, value: Any) -> Lazy:
    """Python's `iter`."""
    if isinstance(value, Lazy):
        return value
    if isinstance(value, Loop):
        value.refuse()
    counted = Counted.of(value)
    return Lazy(trace, lambda: iterate(trace, value), (lambda: counted) if counted else None)


def enumerated(trace: Trace, iterable: Any, start: Any = 0) -> Lazy:
    items = lazy(trace, iterable)
    start = as_int(start) if isinstance(start, _core.Tile) else index_for(trace, start)
    return Lazy(
        trace,
        lambda: ((start + i, item) for i, item in enumerate(items)),
        lambda each: Counted(0, each.length, 1, lambda i: (start + i, each.at(i))),
        items,
    )


def zipped(trace: Trace, *iterables: Any, strict: bool = False) -> Lazy:
    def counted(*parts: Counted) -> Counted:
        lengths = [part.length for part in parts]
        shortest = lengths[0]
        for length in lengths[1:]:
            if strict:
                sizes = joined(trace, [lengths[0], length], " and ")
                _core.require(length == lengths[0], ["zip needs equal lengths, not ", *sizes])
            shortest = (_core.minimum if is_traced(lengths) else min)(shortest, length)
        return Counted(0, shortest, 1, lambda i: tuple(part.at(i) for part in parts))

    inputs = [lazy(trace, iterable) for iterable in iterables]
    return Lazy(trace, lambda: zip(*inputs, strict=strict), counted if inputs else None, *inputs)


def backwards(trace: Trace, value: Any) -> Lazy:
    def counted(each: Counted) -> Counted:
        return Counted(each.length - 1, -1, -1, each.at)

    if (items := special(trace, "__reversed__", _reversed_items_of, value)) is not INHERITED:
        return lazy(trace, items)
    if type(value) is list:
        positions = range(len(value))[::-1]
        return Lazy(trace, lambda: _at_positions(trace, value, positions))
    if not isinstance(value, (range, *RUN_TIME)):
        return Lazy(trace, lambda: reversed(value))
    inner = lazy(trace, value)
    if isinstance(value, range):
        return Lazy(trace, lambda: reversed(value), counted, inner)
    return Lazy(trace, lambda: reversed(to_list(trace, inner)), counted, inner)


def _reversed_items_of(sequence: Any) -> tuple[Any, ...]:
    return _items_of(reversed(sequence))


def _at_positions(trace: Trace, items: list[Any], positions: range) -> Iterator[Any]:
    for position in positions:
        trace.heap.check(items)
        if position >= len(items):
            return
        yield items[position]
