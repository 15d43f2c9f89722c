"""The lists, dicts, instances and iterators that a kernel makes, and where each may change.

The tracer applies each change once, while tracing. The body of a run-time loop or branch may run
any number of times, so it may change only the objects that it has made itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

from tilewright._frontend.errors import fail, need_constant
from tilewright._frontend.values import (
    MixedSequence,
    describe,
    is_scalar,
    only_stores_items,
    rebuilt,
    walk,
)

_T = TypeVar("_T")
_Kind = Literal["branch", "loop", "speculative"]


class Consumable(Protocol):
    def rewind(self) -> None: ...
    def exhaust(self) -> None: ...


@dataclass(eq=False)
class Region:
    """The body of a run-time loop or branch.

    A speculative region is code that Python would skip once `any`, `all` or `in` has its answer.
    The kernel runs that code regardless, so it must have no side effects.
    """

    parent: Region | None = None
    kind: _Kind = "branch"
    is_open: bool = True
    # The iterators of enclosing regions that this region has advanced.
    consumed: list[Consumable] = field(default_factory=list)

    def outwards(self) -> Iterator[Region]:
        region: Region | None = self
        while region:
            yield region
            region = region.parent


class Heap:
    def __init__(self) -> None:
        self.region = Region()
        # These are keyed by `id`, and keep their objects alive. `_sources` leads from a copy (see
        # `copied`) to the values that it may be at run time, and `_derived` leads back.
        self._made: dict[int, tuple[Region, object]] = {}
        self._copies: dict[int, object] = {}
        self._sources: dict[int, list[object]] = defaultdict(list)
        self._derived: dict[int, list[object]] = defaultdict(list)
        self._stale: dict[int, object] = {}

    @contextmanager
    def enter(self, kind: _Kind) -> Iterator[Region]:
        """Opens a region. Leaving it rewinds the iterators that it used, for the next trace."""
        region = self.region = Region(outer := self.region, kind)
        try:
            yield region
        finally:
            self.region, region.is_open = outer, False
            for iterator in region.consumed:
                iterator.rewind()

    def commit(self, *regions: Region) -> None:
        """Marks the iterators that `regions` used as exhausted, once their trace is final."""
        for region in regions:
            for iterator in region.consumed:
                iterator.exhaust()

    @contextmanager
    def speculating(self) -> Iterator[None]:
        with self.enter("speculative") as region:
            yield
        self.commit(region)

    def check_effect(self) -> None:
        """Refuses a store, a print or another side effect in a speculative region."""
        if any(region.kind == "speculative" for region in self.region.outwards()):
            fail(
                "Python may skip this, but any, all, `in` and the message of an assert are "
                "evaluated whole in a kernel; use a loop with a break, or an if"
            )

    def new(self, container: _T) -> _T:
        """Makes a list, a dict or an instance changeable in the present region alone."""
        self._made[id(container)] = self.region, container
        return container

    def region_of(self, container: object) -> Region | None:
        return self._made[id(container)][0] if id(container) in self._made else None

    def change(self, container: object) -> None:
        """Checks that `container` may change, and makes its possible aliases unreadable."""
        region = self.region_of(container)
        if region is None:
            fail(f"a kernel cannot change {describe(container)} that it did not make; use a tensor")
        if region is not self.region:
            need_constant(
                f"{describe(container)} cannot be changed like this inside a run-time loop or "
                "branch; keep the values in a tile, or give the loop a constant range"
            )
        self.check(container)
        sources = self.sources_of(container)
        if any(type(source) is list and not self.region_of(source) for source in sources):
            fail("this may be a list that the kernel did not make, so it cannot change it; copy it")
        for alias in _reachable(sources, self._derived):
            self._sources.pop(id(alias), None)
            self._derived.pop(id(alias), None)
            if alias is not container:
                self._stale[id(alias)] = alias

    def check(self, *values: object) -> None:
        """Refuses to use a list that `change` has made unreadable."""
        if self._stale and not self._stale.keys().isdisjoint(map(id, values)):
            need_constant(
                "a run-time loop or branch decides whether this is the same list as one that has "
                "since been changed; make one of them a copy, with list(...)"
            )

    def copied(self, copy: _T, *sources: object) -> _T:
        """Notes that the tracer made `copy` where Python would pass on one of `sources` itself."""
        self._copies[id(copy)] = copy
        for source in sources:
            if type(source) in (list, MixedSequence) or is_scalar(source):
                self.check(source)
                self._sources[id(copy)].append(source)
                self._derived[id(source)].append(copy)
        return copy

    def is_copy(self, value: object) -> bool:
        return id(value) in self._copies

    def sources_of(self, value: object) -> list[object]:
        """`value`, and the values that it may be at run time."""
        return _reachable([value], self._sources)

    def may_alias(self, a: object, b: object) -> bool:
        return any(source is b for source in self.sources_of(a))

    def may_be_same(self, a: object, b: object) -> bool:
        """For two scalars. One that a loop carries has no recorded sources, so it may be any."""
        left, right = (set(map(id, self.sources_of(value))) for value in (a, b))
        is_carried = any(key in self._copies and key not in self._sources for key in left | right)
        return is_carried or not left.isdisjoint(right)

    def join(self, items: list[Any], *sources: Any, changeable: bool = True) -> Any:
        """A sequence of `items` that is one of the sequences `sources` at run time."""
        kind, *others = {type(source) for source in sources}
        if others or not (kind is list or only_stores_items(kind)):
            kind = MixedSequence
        copy = self.copied(rebuilt(kind, *items), *sources)
        if kind is list:
            # A list that must not change gets a region of its own, which is never entered.
            self._made[id(copy)] = self.region if changeable else Region(self.region), copy
        return copy


def _reachable(start: list[object], edges: dict[int, list[object]]) -> list[object]:
    return list(walk(start, lambda each: start if each is start else edges.get(id(each), ())))[1:]
