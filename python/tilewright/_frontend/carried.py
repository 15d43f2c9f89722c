"""Loop-carried values: the names that one iteration of a run-time loop passes to the next."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tilewright import _core
from tilewright._core import Tile, Variable
from tilewright._errors import KernelError, NeedsConstantError
from tilewright._frontend.errors import need_constant
from tilewright._frontend.frame import Frame
from tilewright._frontend.liveness import Names, assigned_in_part, rebound
from tilewright._frontend.values import (
    MixedSequence,
    Unavailable,
    describe,
    is_numeric,
    is_sequence,
)


class Retrace(BaseException):
    """Restarts the trace of a loop's body, because a carried value needs another type."""


@dataclass(eq=False)
class _Leaf:
    """A number or a tile that the loop carries."""

    name: str
    original: Any  # the value before the loop
    first: Any  # that value, converted to the widest type found so far
    variable: _core.Carried | Variable = field(init=False)
    widening: Callable[[], Tile] | None = None  # gives a wider `first`, if that is needed
    # The other leaves to which an iteration assigns this leaf's value.
    copies: list[_Leaf] = field(default_factory=list)


@dataclass(eq=False)
class _Sequence:
    """A tuple or a list that the loop carries."""

    parts: list[_Leaf | _Sequence]
    # The value before the loop, and the values at the ends of iterations.
    sources: list[Any]
    latest: Any = None


class CarriedValues:
    """The names that a sequential loop carries between iterations. A parallel one carries none."""

    def __init__(
        self, frame: Frame, loop: ast.For | ast.While, live: Names, parallel: bool
    ) -> None:
        self._frame = frame
        self._heap = frame.trace.heap
        self._line = loop.lineno
        self._live = live
        self._parallel = parallel
        self._before = dict(frame.names)
        self._rebound = rebound([loop])
        in_part = {
            name for name in assigned_in_part([loop]) if self._is_assignable(self._before.get(name))
        }
        changed = frozenset() if parallel else (self._rebound | in_part) & live
        self.leaves: list[_Leaf] = []
        self._trees = {
            name: self._tree_of(name, self._before[name])
            for name in sorted(changed)
            if is_numeric(self._before.get(name))
        }
        # A list whose items are assigned stays the same object, since other names may share it.
        self._lists: dict[str, list[Any]] = {
            name: self._before[name]
            for name in self._trees
            if type(self._before[name]) is list and name not in self._rebound
        }
        self._original = {name: list(items) for name, items in self._lists.items()}
        self._unset = {name: self._local_to_loop(name) for name in sorted(self._rebound - live)}
        self._head: dict[str, Any] = {}
        self._loaded: dict[int, tuple[_Leaf, Tile]] = {}
        self._must_retrace = False

    def _is_assignable(self, value: object) -> bool:
        if type(value) is not list:
            return isinstance(value, Tile)
        is_flat = not any(type(item) is list for item in value)
        return is_flat and self._heap.region_of(value) is self._heap.region

    def _tree_of(self, name: str, value: Any) -> _Leaf | _Sequence:
        if is_sequence(value):
            return _Sequence([self._tree_of(name, part) for part in value], [value])
        self.leaves.append(_Leaf(name, value, value))
        return self.leaves[-1]

    def declare(self, has_loop: bool = True) -> None:
        """Makes the variables, before the loop. An estimate needs them without a loop."""
        widened = [leaf for leaf in self.leaves if leaf.widening]
        while widened:
            leaf = widened.pop()
            if leaf.widening:
                leaf.first, leaf.widening = leaf.widening(), None
            # Following the copies now saves tracing a delay line once for each of its stages.
            for copy in leaf.copies:
                if not copy.widening:
                    copy.widening = _core.widen(copy.first, copy.original, leaf.first, copy.name)
                    widened += [copy] if copy.widening else []
        for leaf in self.leaves:
            # A tile that is assigned only by subscript is changed in place, so it needs memory.
            by_value = has_loop and (leaf.name in self._rebound or leaf.name in self._lists)
            leaf.variable = (
                _core.Carried(leaf.first, leaf.name) if by_value else Variable(leaf.first)
            )
            leaf.copies = []

    def load(self) -> None:
        """Starts an iteration. A tile that is assigned only by subscript is changed in place."""
        self._head = self._before | self._unset
        for name, tree in self._trees.items():
            if name in self._lists:
                self._refill(name, tree)
            elif name in self._rebound:
                self._head[name] = self._value_of(tree, changeable=False)
            else:
                assert isinstance(tree, _Leaf)
                self._head[name] = tree.variable
        self._frame.names = dict(self._head)

    def _value_of(self, tree: _Leaf | _Sequence, changeable: bool) -> Any:
        if isinstance(tree, _Leaf):
            value = self._heap.copied(tree.variable.get())
            self._loaded[id(value)] = tree, value
            return value
        if any(
            self._heap.may_alias(s, same) for s in tree.sources for same in self._lists.values()
        ):
            need_constant(
                "this loop changes a list that another name, which it carries, may also refer to; "
                "make one of them a copy, with list(...)"
            )
        items = [self._value_of(part, changeable) for part in tree.parts]
        tree.latest = self._heap.join(items, *tree.sources, changeable=changeable)
        return tree.latest

    def _refill(self, name: str, tree: _Leaf | _Sequence) -> None:
        assert isinstance(tree, _Sequence)
        same = self._heap.new(self._lists[name])
        self._heap.change(same)
        same[:] = [self._value_of(part, changeable=False) for part in tree.parts]

    def save(self) -> None:
        """Stores the carried names to their variables, wherever an iteration ends."""
        for name, old in self._head.items():
            new = self._frame.names[name]
            unchanged = new is old and name not in self._lists
            if unchanged or name not in self._live or isinstance(old, Unavailable):
                continue
            if self._parallel or isinstance(new, Unavailable):
                self._unset[name] = self._across_parallel_loop(name) if self._parallel else new
                self._trees.pop(name, None)
                self._must_retrace = True
            elif name in self._trees and is_numeric(new):
                self._store(name, self._trees[name], new)
            else:
                self._refuse(name)
        if self._must_retrace:
            self._must_retrace = False
            raise Retrace

    def save_lists(self) -> None:
        """Stores the carried lists after a `while` condition, which may have changed them."""
        if self._lists:
            self.save()

    def _store(self, name: str, tree: _Leaf | _Sequence, new: Any) -> None:
        if isinstance(tree, _Leaf) == is_sequence(new):
            self._refuse(name)
        if isinstance(tree, _Leaf):
            assert isinstance(tree.variable, _core.Carried)
            try:
                tree.widening = tree.variable.set(tree.original, new)
            except KernelError as error:
                raise NeedsConstantError(*error.args) from None  # an unrolled loop carries nothing
            self._must_retrace |= bool(tree.widening)
            if id(new) in self._loaded:
                self._loaded[id(new)][0].copies.append(tree)
            return
        if len(new) != len(tree.parts):
            self._refuse(name)
        kinds = {type(source) for source in tree.sources}
        self._must_retrace |= len(kinds) == 1 and not kinds & {type(new), MixedSequence}
        tree.sources.append(new)
        if tree.latest is not None:
            self._heap.copied(tree.latest, new)  # the next iteration starts with `new`
        for part, item in zip(tree.parts, new, strict=True):
            self._store(name, part, item)

    def _refuse(self, name: str) -> None:
        need_constant(
            f"'{name}' changes from {describe(self._head[name])} to "
            f"{describe(self._frame.names[name])} in this loop, which can carry only numbers and "
            "tiles; give it a number or a tile before the loop"
        )

    def finish(self) -> None:
        """Gives the names their values after the loop."""
        names = self._before | self._unset
        for name in sorted(self._rebound - names.keys()):
            names[name] = self._local_to_loop(name)
        for name, tree in self._trees.items():
            if name in self._lists:
                self._refill(name, tree)
            else:
                names[name] = self._value_of(tree, changeable=True)
        self._frame.names = names

    def abandon(self) -> None:
        for name, same in self._lists.items():
            self._heap.new(same)[:] = self._original[name]
        self._frame.names = self._before

    def _across_parallel_loop(self, name: str) -> Unavailable:
        return Unavailable(
            f"'{name}' is carried across the iterations of the parallel loop on line {self._line}, "
            "which run in no order; add to a tensor with tw.accumulate, make the loop sequential "
            "with tw.steps or range, or use a new name inside it"
        )

    def _local_to_loop(self, name: str) -> Unavailable:
        advice = "store it to a tensor" if self._parallel else "give it a value before the loop"
        return Unavailable(f"'{name}' exists only inside the loop on line {self._line}; {advice}")
