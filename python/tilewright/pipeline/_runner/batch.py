"""The arguments of a step, and the number of rows (samples) that they have."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
from torch import Tensor

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.containers import Build, Leaf, flatten, hidden_rows

INPUTS, TARGET = "inputs", "target"


class RowCounts(NamedTuple):
    """The lengths of the first axes of a batch's tensors and arrays, by name."""

    required: dict[str, int]  # these must have the batch's rows
    optional: dict[str, dict[str, int]]  # by `Leaf.holder`: all must have them if any does
    hidden: dict[str, list[int]]  # these cannot be split, so they must not have the batch's rows
    plain_inputs: int  # how many inputs there are, if no input or keyword has rows


@dataclass(frozen=True)
class Batch:
    inputs: tuple[Any, ...]  # for the first stage
    target: Any  # for the loss
    keywords: dict[str, Any]  # for every stage that takes them
    has_loss: bool = True  # false if it is only for a prediction

    @functools.cached_property
    def _trees(self) -> list[tuple[str, list[Leaf], Build]]:
        arguments = [(INPUTS, self.inputs), (TARGET, self.target), *self.keywords.items()]
        return [(name, *flatten(name, value)) for name, value in arguments]

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        return [leaf for _, leaves, _ in self._trees for leaf in leaves]

    def tensors(self, argument: str) -> list[Tensor]:
        """The tensors in one argument: `INPUTS`, `TARGET` or a keyword."""
        found = [leaf for name, leaves, _ in self._trees if name == argument for leaf in leaves]
        return [leaf.value for leaf in found if isinstance(leaf.value, Tensor)]

    def differentiable(self) -> dict[str, str]:
        """The tensors that need gradients, by `label`, with the argument that each is in."""
        return {
            label(leaf): name
            for name, leaves, _ in self._trees
            for leaf in leaves
            if isinstance(leaf.value, Tensor) and leaf.value.requires_grad
        }

    def signature(self) -> Iterator[object]:
        """The properties of the batch that the shapes of the stages' outputs may depend on."""
        for name, value, _ in self.leaves:
            if isinstance(value, Tensor | numpy.ndarray):
                yield name, tuple(value.shape), value.dtype
            elif isinstance(value, int | float | str | numpy.generic | None):
                yield name, value
            else:
                yield name, type(value)

    def rows(self) -> RowCounts:
        given = [leaf for name, leaves, _ in self._trees if name != TARGET for leaf in leaves]
        has_rows = any(leaf.rows is not None for leaf in given)
        rows = RowCounts({}, {}, {}, 0 if has_rows else len(self._trees[0][1]))
        for position, (_, leaves, _) in enumerate(self._trees):
            sized = [(leaf, leaf.rows) for leaf in leaves if leaf.rows is not None]
            if position == 1 and self.target is not None and not sized:
                raise ArgumentError(
                    "target must be a tensor with a row for each sample, or tuples, lists, "
                    f"mappings and dataclasses of them, not this {type(self.target).__name__}"
                )
            # A single row is broadcast, but the first input and the first target set the size.
            plain = [each for each in sized if each[0].holder is None]
            if position < 2 and sized:
                first, length = (plain or [each for each in sized if each[1] != 1] or sized)[0]
                rows.required[first.name] = length
            for leaf, length in sized:
                if length != 1 and leaf.holder is None:
                    rows.required[leaf.name] = length
                elif length != 1 and leaf.holder is not None:
                    rows.optional.setdefault(leaf.holder, {})[leaf.name] = length
            for leaf in leaves:
                if lengths := hidden_rows(leaf):
                    rows.hidden[f"{leaf.name}, a {type(leaf.value).__name__},"] = sorted(lengths)
        return rows

    def with_leaves(self, values: Iterable[Any]) -> "Batch":
        remaining = iter(values)
        inputs, target, *keywords = [build(remaining) for _, _, build in self._trees]
        return Batch(inputs, target, dict(zip(self.keywords, keywords, strict=True)), self.has_loss)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        values = [leaf.value for leaf in self.leaves]
        return self.with_leaves(function(v) if isinstance(v, Tensor) else v for v in values)

    def copy(self) -> "Batch":
        """Neither in-place edits nor gradients reach the original from the copy."""
        return self.map(lambda t: t.detach().clone().requires_grad_(t.requires_grad).clone())


def label(leaf: Leaf) -> str:
    """A name for a tensor of the batch that is the same on every rank that was given the tensor."""
    return f"{leaf.name}, {leaf.value.dtype}{list(leaf.value.shape)}"


def common_rows(by_rank: Sequence[RowCounts], microbatches: int) -> int:
    """The number of rows in the batch, on which all its tensors must agree."""

    def listed(lengths: dict[str, int], rank: int) -> list[tuple[int, str, int]]:
        return [(length, name, rank) for name, length in lengths.items()]

    tensors = [each for rank, rows in enumerate(by_rank) for each in listed(rows.required, rank)]
    holders = [listed(h, rank) for rank, rows in enumerate(by_rank) for h in rows.optional.values()]
    if not tensors and not holders:
        raise ArgumentError("the batch has no tensor to divide into microbatches")
    rows, first, first_rank = (tensors or holders[0])[0]
    for holder in holders:
        if any(length == rows for length, _, _ in holder):
            tensors += holder
    for other_rows, name, rank in tensors:
        if other_rows != rows:
            raise ArgumentError(
                f"{first} has {rows} rows on rank {first_rank}, but {name} has {other_rows} on "
                f"rank {rank}; tensors are divided along their first axis, so give one that all "
                "rows share a first axis of length 1"
            )
    if rows == 0:
        raise ArgumentError(f"the batch is empty: {first} has no rows")
    if min(rows, microbatches) > 1:
        _check_divisible(by_rank, rows)
    return rows


def _check_divisible(by_rank: Sequence[RowCounts], rows: int) -> None:
    if any(each.plain_inputs >= rows for each in by_rank):
        raise ArgumentError(
            "the inputs are plain values, so every microbatch would get them all; give tensors or "
            'arrays, as a tokenizer does with return_tensors="pt"'
        )
    for name, lengths in (item for each in by_rank for item in each.hidden.items()):
        if rows in lengths:
            raise ArgumentError(
                f"{name} holds a tensor with the batch's {rows} rows, but cannot be divided into "
                "microbatches; make it a mapping or a dataclass"
            )


def microbatch_sizes(rows: int, microbatches: int) -> list[int]:
    """Nearly equal sizes, the larger ones first. Empty microbatches are left out."""
    size, larger = divmod(rows, microbatches)
    return [size + (index < larger) for index in range(min(rows, microbatches))]
