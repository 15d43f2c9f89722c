"""The arguments of a step, and how they divide into microbatches."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.torch_private import flatten, map_tensors, named_leaves


@dataclass(frozen=True)
class Batch:
    inputs: tuple[Any, ...]  # for the first stage
    target: Any  # for the loss
    keywords: dict[str, Any]  # for every stage that takes them

    @functools.cached_property
    def _leaves(self) -> list[list[tuple[str, Any]]]:
        keywords = [leaf for item in self.keywords.items() for leaf in named_leaves(*item)]
        return [named_leaves("inputs", self.inputs), named_leaves("target", self.target), keywords]

    def signature(self) -> Iterator[object]:
        """What the shapes that stages return may depend on."""
        for leaves in self._leaves:
            for name, leaf in leaves:
                if isinstance(leaf, Tensor):
                    yield name, tuple(leaf.shape), leaf.dtype, leaf.requires_grad
                else:
                    yield name, leaf if isinstance(leaf, int | float | str | None) else type(leaf)

    def rows(self) -> dict[str, int]:
        """The length of each tensor that must be divided, by its name."""
        inputs, target, keywords = (
            [(name, len(leaf)) for name, leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
            for leaves in self._leaves
        )
        if self.target is not None and not target:
            raise ArgumentError(
                "target must be a tensor with a row for each sample, or tuples, lists and dicts "
                f"of them, not this {type(self.target).__name__}"
            )
        # A single row is broadcast, but the first input and the first target set the size.
        others = [each for each in inputs[1:] + target[1:] + keywords if each[1] != 1]
        return dict(inputs[:1] + target[:1] + others)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(*map_tensors(function, (self.inputs, self.target, self.keywords)))

    def divide(self, sizes: list[int]) -> list["Batch"]:
        leaves, build = flatten((self.inputs, self.target, self.keywords))
        columns = [
            leaf.split_with_sizes(sizes)
            if isinstance(leaf, Tensor) and leaf.shape[:1] == (sum(sizes),)
            else [leaf] * len(sizes)
            for leaf in leaves
        ]
        return [Batch(*build(row)) for row in zip(*columns, strict=True)]


def microbatch_sizes(rows: int, microbatches: int) -> list[int]:
    """As even as they can be, the larger first. Empty ones are left out."""
    size, larger = divmod(rows, microbatches)
    return [size + (index < larger) for index in range(min(rows, microbatches))]
