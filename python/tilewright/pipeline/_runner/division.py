"""Cuts a batch into microbatches, and afterwards returns their gradients and edits to it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._errors import ArgumentError
from tilewright._torch_private.edits import edit_count, editable_alias
from tilewright.pipeline._runner.batch import Batch, label
from tilewright.pipeline._runner.containers import Leaf
from tilewright.pipeline._runner.sums import sum_over
from tilewright.pipeline._runner.team import Team


class _Cut(NamedTuple):
    leaf: Leaf
    is_divided: bool  # or else each microbatch has a copy
    sources: list[Tensor]  # where each microbatch's backward pass ends
    parts: list[Tensor]  # what the stages see


def cut_rows(leaf: Leaf, sizes: Sequence[int]) -> list[Any]:
    """Each microbatch's view of the leaf, which is all of it unless it has the batch's rows."""
    if leaf.rows != sum(sizes):
        return [leaf.value] * len(sizes)
    ends = itertools.accumulate(sizes, initial=0)
    return [leaf.value[start:end] for start, end in itertools.pairwise(ends)]


def divide(batch: Batch, sizes: Sequence[int]) -> list[Batch]:
    """Plain views, for reading."""
    columns = [cut_rows(leaf, sizes) for leaf in batch.leaves]
    return [batch.with_leaves(row) for row in zip(*columns, strict=True)]


class Division:
    """Each microbatch has tensors of its own, outside the caller's graph.

    So a stage may edit them in place, and the caller's graph has one backward pass, not many.
    """

    def __init__(self, batch: Batch, sizes: Sequence[int]) -> None:
        self._batch, self._sizes = batch, sizes
        self._cuts: dict[int, _Cut] = {}
        columns = [self._cut(leaf) for leaf in batch.leaves]
        self.parts = [batch.with_leaves(row) for row in zip(*columns, strict=True)]

    def _cut(self, leaf: Leaf) -> list[Any]:
        whole = leaf.value
        if not isinstance(whole, Tensor):
            return cut_rows(leaf, self._sizes)
        is_divided = leaf.rows == sum(self._sizes)
        if not is_divided and leaf.holder and not whole.requires_grad:
            return cut_rows(leaf, self._sizes)
        if id(whole) not in self._cuts:
            views = cut_rows(leaf._replace(value=whole.detach()), self._sizes)
            sources = [editable_alias(each) if is_divided else each.clone() for each in views]
            parts = [each.requires_grad_(whole.requires_grad) for each in sources]
            if not whole.is_leaf:  # PyTorch forbids editing only a leaf
                parts = [editable_alias(each) for each in sources]
            self._cuts[id(whole)] = _Cut(leaf, is_divided, sources, parts)
        return self._cuts[id(whole)].parts

    def check_edits(self, microbatch: int, arguments: Sequence[str]) -> None:
        """Refuses an edit that a later stage on another rank should see, in one of `arguments`."""
        for argument, cut in itertools.product(arguments, self._cuts.values()):
            if edit_count(cut.parts[microbatch]) and any(
                each.untyped_storage() is cut.leaf.value.untyped_storage()
                for each in self._batch.tensors(argument)
            ):
                raise ArgumentError(
                    f"a stage changed {cut.leaf.name} in place, but another rank reads that "
                    f"memory as {argument} and would not see the change; change a copy, and "
                    "return it if later stages need it"
                )

    @torch.no_grad()
    def return_edits(self) -> None:
        """Leaves the caller's tensors as the unsplit model would."""
        for leaf, is_divided, _, parts in self._cuts.values():
            if not any(map(edit_count, parts)):
                continue
            if is_divided:
                torch.autograd.graph.increment_version(leaf.value)
            elif all(torch.equal(each, parts[0]) for each in parts):
                leaf.value.copy_(parts[0])
            else:
                raise ArgumentError(
                    f"all microbatches share {leaf.name}, but a stage changed it in place "
                    "differently for each; give it a row for each sample"
                )

    def backward(self, team: Team, holders: Mapping[str, list[int]]) -> None:
        """Every rank that was given a tensor gets all its gradient. `holders` lists those ranks."""
        leaves = {
            label(each): each for each in self._batch.leaves if isinstance(each.value, Tensor)
        }
        tensors, gradients = [], []
        for name, ranks in holders.items():
            if team.rank in ranks:
                whole = leaves[name].value
                cut = self._cuts[id(whole)]
                own = _gradient(cut) if cut.leaf is leaves[name] else None
                if (total := sum_over(team, ranks, whole, own)) is not None:
                    tensors.append(whole)
                    gradients.append(total)
        with torch.autocast(team.device.type, enabled=False):
            torch.autograd.backward(tensors, gradients)


def _gradient(cut: _Cut) -> Tensor | None:
    if all(each.grad is None for each in cut.sources):
        return None
    found = [torch.zeros_like(s) if s.grad is None else s.grad.to_dense() for s in cut.sources]
    return torch.cat(found) if cut.is_divided else torch.stack(found).sum(0)
