"""Iteration. As in Python, an iterator is lazy and can be consumed only once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tilewright import _core
from tilewright._frontend.errors import fail, need_constant
from tilewright._frontend.frame import Trace
from tilewright._frontend.loops import Loop, TracedRange
from tilewright._frontend.objects import call_special, index_for
from tilewright._frontend.text import joined
from tilewright._frontend.values import (
    MISSING,
    MOST_STEPS,
    RUN_TIME,
    Proxy,
    as_int,
    describe,
    is_sequence,
    is_traced,
)


class TracedIter(Proxy):
    """An iterator that a kernel made. `start` makes the Python iterator that does the work.

    The tracer cannot know how far a run-time loop or branch has advanced an iterator. So a loop or
    branch may use only an iterator that has not started, and no later code may use it again.
    """

    noun = "an iterator"

    def __init__(
        self,
        trace: Trace,
        start: Callable[[], Iterator[Any]],
        as_range: Callable[..., TracedRange] | None = None,
        *inputs: TracedIter,
    ) -> None:
        self._heap = trace.heap
        self._made_in = self._owner = trace.heap.region
        self._start = start
        self._as_range = as_range
        self._inputs = inputs
        self._items: Iterator[Any] | None = None
        self._is_exhausted = False

    def __iter__(self) -> TracedIter:
        return self

    def __next__(self) -> Any:
        return next(self.start())

    def start(self) -> Iterator[Any]:
        self._claim()
        if self._items is None:
            self._items = self._start()
        return self._items

    def as_range(self) -> TracedRange | None:
        """The items as a run-time range, if they come from ranges and none has been taken."""
        tree = self.with_inputs()
        if len(set(tree)) < len(tree):
            return None
        if any(not each._as_range or each._items or each._is_exhausted for each in tree):
            return None
        assert self._as_range
        return self._as_range(*(each.as_range() for each in self._inputs))

    def mark_exhausted(self, taken: bool) -> None:
        """Marks the iterator as exhausted by a run-time loop, or undoes that to unroll the loop."""
        for each in self.with_inputs():
            if taken:
                each._claim()
            each._is_exhausted = taken

    def rewind(self) -> None:
        self._owner, self._items, self._is_exhausted = self._made_in, None, False

    def exhaust(self) -> None:
        self._own()
        self._is_exhausted = True

    def with_inputs(self) -> list[TracedIter]:
        return [self, *(each for given in self._inputs for each in given.with_inputs())]

    def _claim(self) -> None:
        """Refuses a use whose items would depend on the path taken at run time."""
        kinds = set()
        for region in self._heap.region.outwards():
            if region is self._owner:
                break
            kinds.add(region.kind)
        else:
            kinds.add("loop")
        if self._is_exhausted or "loop" in kinds or (self._items and "branch" in kinds):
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
    if isinstance(value, TracedIter | TracedRange | Loop):
        return iter(value)
    items = call_special(trace, "__iter__", _items_of, value)
    if items is not MISSING:
        return iterate(trace, items)
    if isinstance(value, Proxy):
        fail(f"cannot iterate over {describe(value)}")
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


def iter_(trace: Trace, value: Any) -> TracedIter:
    """Python's `iter`."""
    if isinstance(value, TracedIter):
        return value
    if isinstance(value, Loop):
        value.refuse()
    as_range = TracedRange.of(value)
    return TracedIter(
        trace, lambda: iterate(trace, value), (lambda: as_range) if as_range else None
    )


def enumerate_(trace: Trace, iterable: Any, start: Any = 0) -> TracedIter:
    items = iter_(trace, iterable)
    start = as_int(start) if isinstance(start, _core.Tile) else index_for(trace, start)
    return TracedIter(
        trace,
        lambda: ((start + i, item) for i, item in enumerate(items)),
        lambda each: TracedRange(0, each.length, 1, lambda i: (start + i, each.at(i))),
        items,
    )


def zip_(trace: Trace, *iterables: Any, strict: bool = False) -> TracedIter:
    def as_range(*parts: TracedRange) -> TracedRange:
        lengths = [part.length for part in parts]
        shortest = lengths[0]
        for length in lengths[1:]:
            if strict:
                sizes = joined(trace, [lengths[0], length], " and ")
                _core.require(length == lengths[0], ["zip needs equal lengths, not ", *sizes])
            shortest = (_core.minimum if is_traced(lengths) else min)(shortest, length)
        return TracedRange(0, shortest, 1, lambda i: tuple(part.at(i) for part in parts))

    inputs = [iter_(trace, iterable) for iterable in iterables]
    return TracedIter(
        trace, lambda: zip(*inputs, strict=strict), as_range if inputs else None, *inputs
    )


def reversed_(trace: Trace, value: Any) -> TracedIter:
    if (items := call_special(trace, "__reversed__", _reversed_items_of, value)) is not MISSING:
        return iter_(trace, items)
    if type(value) is list:
        positions = range(len(value))[::-1]
        return TracedIter(trace, lambda: _at_positions(trace, value, positions))
    if not isinstance(value, (range, *RUN_TIME)):
        return TracedIter(trace, lambda: reversed(value))
    inner = iter_(trace, value)
    return TracedIter(
        trace,
        lambda: reversed(value if isinstance(value, range) else to_list(trace, inner)),
        lambda each: TracedRange(each.length - 1, -1, -1, each.at),
        inner,
    )


def _reversed_items_of(sequence: Any) -> tuple[Any, ...]:
    return _items_of(reversed(sequence))


def _at_positions(trace: Trace, items: list[Any], positions: range) -> Iterator[Any]:
    for position in positions:
        trace.heap.check(items)
        if position >= len(items):
            return
        yield items[position]
