"""What a kernel's `for` statement can run over."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from tilewright import _core
from tilewright._core import Span, TensorList, Tile
from tilewright._frontend.errors import fail
from tilewright._frontend.values import Proxy

Body = Callable[[Any], None]
Length = int | Tile | Span


@dataclass(frozen=True, eq=False)
class Loop(Proxy):
    """A run-time loop such as `tw.tiles`. `record` traces a body once for all iterations."""

    noun = "a loop of tiles, steps or the like"

    record: Callable[[Body], None]
    parallel: bool = False

    def __iter__(self) -> Iterator[Any]:
        self.refuse()

    def refuse(self) -> NoReturn:
        fail(
            "this loop can stand only directly in a for statement of a kernel; to count or "
            "reverse, loop over a range and make each span with tw.span"
        )


def _parallel(axes: Sequence[Any], single: bool, record_axis: Callable[[Any, Body], None]) -> Loop:
    def record(body: Body, outer: tuple[Any, ...] = ()) -> None:
        if len(outer) == len(axes):
            body(outer[0] if single else outer)
        else:
            record_axis(axes[len(outer)], lambda index: record(body, (*outer, index)))

    if not axes:
        fail("a parallel loop needs at least one axis")
    return Loop(record, parallel=True)


def tiles(
    length: Length | Sequence[Length],
    size: int | Tile | Sequence[int | Tile | None] | None = None,
    *,
    unroll: int = 1,
) -> Iterable[Any]:
    """A parallel loop over spans of `size` indices; the last may be shorter.

    Without a size the compiler picks one. A shape gives a tuple of spans.
    """
    lengths = length if isinstance(length, Sequence) else [length]
    sizes = size if isinstance(size, Sequence) else [size] * len(lengths)
    if len(sizes) != len(lengths):
        fail(f"tiles has {len(lengths)} lengths but {len(sizes)} sizes; give one size for each")
    return _parallel(
        list(zip(lengths, sizes, strict=True)),
        not isinstance(length, Sequence),
        lambda axis, body: _core.tiles(axis[0], axis[1], unroll, body),
    )


def grid(length: int | Tile | Sequence[int | Tile], *more: int | Tile) -> Iterable[Any]:
    """A parallel loop over the integers below `length`. Several lengths give a tuple of them."""
    lengths = [*length, *more] if isinstance(length, Sequence) else [length, *more]
    return _parallel(lengths, not isinstance(length, Sequence) and not more, _core.grid)


def split(length: int | Tile, align: int | Tile = 1, cores: int | Tile = 64) -> Iterable[Span]:
    """A parallel loop that gives each of at most `cores` cores one span.

    Each span starts at a multiple of `align`.
    """
    return Loop(lambda body: _core.split(length, align, cores, body), parallel=True)


def steps(length: Length, size: int | Tile | None = None, *, unroll: int = 1) -> Iterable[Span]:
    """A sequential loop over spans of `size` indices, through a length or a span."""
    if isinstance(length, Sequence):
        fail("steps runs over one length or span; nest a loop for each axis")
    return Loop(lambda body: _core.steps(length, size, unroll, body))


@dataclass(frozen=True, eq=False)
class TracedRange(Proxy):
    """The items `item(i)` for i in a range whose ends may be known only at run time."""

    noun = "a range with run-time ends"

    start: Any
    stop: Any
    step: Any = 1
    item: Callable[[Any], Any] = lambda i: i

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(self.start, self.stop, self.step))

    @staticmethod
    def of(value: object) -> TracedRange | None:
        if isinstance(value, range):
            return TracedRange(value.start, value.stop, value.step)
        if isinstance(value, TensorList):
            return TracedRange(0, value.size, 1, value.__getitem__)
        return value if isinstance(value, TracedRange) else None

    @property
    def is_constant(self) -> bool:
        return not any(isinstance(end, Tile) for end in (self.start, self.stop, self.step))

    @property
    def length(self) -> Any:
        count = -((self.start - self.stop) // self.step)
        return max(count, 0) if self.is_constant else _core.maximum(count, 0)

    def at(self, position: Any) -> Any:
        return self.item(self.start + position * self.step)

    def record(self, body: Body) -> None:
        _core.count(self.start, self.stop, self.step, lambda i: body(self.item(i)))
