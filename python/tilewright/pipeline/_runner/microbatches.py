"""Splits a batch into microbatches, and passes their gradients, edits and outputs back."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from tilewright._errors import ArgumentError
from tilewright._torch_private.aliases import editable_alias
from tilewright._torch_private.version_counters import edit_count
from tilewright.pipeline._runner.batch import TARGET, Batch, label
from tilewright.pipeline._runner.communicator import Communicator
from tilewright.pipeline._runner.containers import Build, Leaf, flatten
from tilewright.pipeline._runner.gradient_sums import sum_over
from tilewright.pipeline._runner.list_guard import UndividedList

_CURE = "return tensors, arrays, or lists with an item for each row"


class _SplitTensor(NamedTuple):
    leaf: Leaf
    is_divided: bool  # if not, each microbatch has a copy of the whole tensor
    sources: list[Tensor]  # where each microbatch's backward pass ends
    parts: list[Tensor]  # the tensors that the stages receive


def split_rows(leaf: Leaf, sizes: Sequence[int]) -> list[Any]:
    """Each microbatch's slice of the leaf, or the whole leaf if it lacks the batch's rows."""
    if leaf.rows != sum(sizes):
        return [leaf.value] * len(sizes)
    ends = itertools.accumulate(sizes, initial=0)
    return [leaf.value[start:end] for start, end in itertools.pairwise(ends)]


def split_batch(batch: Batch, sizes: Sequence[int]) -> list[Batch]:
    """Microbatches that are plain views of the batch, and must only be read."""
    columns = [split_rows(leaf, sizes) for leaf in batch.leaves]
    return [batch.with_leaves(row) for row in zip(*columns, strict=True)]


class Microbatches:
    """A batch split into `parts`, whose tensors are detached from the caller's graph.

    A stage may therefore edit them in place, and the caller's graph has a single backward pass.
    """

    def __init__(self, batch: Batch, sizes: Sequence[int]) -> None:
        self._batch, self.sizes = batch, sizes
        self._splits: dict[int, _SplitTensor] = {}
        columns = [self._split(leaf) for leaf in batch.leaves]
        self.parts = [batch.with_leaves(row) for row in zip(*columns, strict=True)]

    def _split(self, leaf: Leaf) -> list[Any]:
        whole = leaf.value
        if not isinstance(whole, Tensor):
            return split_rows(leaf, self.sizes)
        is_divided = leaf.rows == sum(self.sizes)
        if not is_divided and leaf.holder and not whole.requires_grad:
            return split_rows(leaf, self.sizes)
        if id(whole) not in self._splits:
            views = split_rows(leaf._replace(value=whole.detach()), self.sizes)
            sources = [editable_alias(each) if is_divided else each.clone() for each in views]
            parts = [each.requires_grad_(whole.requires_grad) for each in sources]
            if not whole.is_leaf:  # PyTorch forbids editing only a leaf
                parts = [editable_alias(each) for each in sources]
            self._splits[id(whole)] = _SplitTensor(leaf, is_divided, sources, parts)
        return self._splits[id(whole)].parts

    def divided_targets(self, microbatch: int) -> list[Tensor]:
        """The tensors of a microbatch's target, except those that all microbatches share."""
        pairs = zip(
            self._batch.tensors(TARGET), self.parts[microbatch].tensors(TARGET), strict=True
        )
        return [part for whole, part in pairs if whole.shape[:1] == (sum(self.sizes),)]

    def check_edits(self, microbatch: int, arguments: Sequence[str]) -> None:
        """Refuses an in-place edit to `arguments`, which later stages on other ranks read."""
        for argument, split in itertools.product(arguments, self._splits.values()):
            if edit_count(split.parts[microbatch]) and any(
                each.untyped_storage() is split.leaf.value.untyped_storage()
                for each in self._batch.tensors(argument)
            ):
                raise ArgumentError(
                    f"a stage changed {split.leaf.name} in place, but another rank reads that "
                    f"memory as {argument} and would not see the change; change a copy, and "
                    "return it if later stages need it"
                )

    @torch.no_grad()
    def write_back_edits(self) -> None:
        """Applies the stages' in-place edits to the caller's tensors."""
        for leaf, is_divided, _, parts in self._splits.values():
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

    def backward(self, comm: Communicator, holders: Mapping[str, list[int]]) -> None:
        """Sums each batch tensor's gradient over its `holders`, and backpropagates it on each."""
        leaves = {
            label(each): each for each in self._batch.leaves if isinstance(each.value, Tensor)
        }
        tensors, gradients = [], []
        for name, ranks in holders.items():
            if comm.rank in ranks:
                whole = leaves[name].value
                split = self._splits[id(whole)]
                own = _gradient(split) if split.leaf is leaves[name] else None
                if (total := sum_over(comm, ranks, whole, own)) is not None:
                    tensors.append(whole)
                    gradients.append(total)
        with torch.autocast(comm.device.type, enabled=False):
            torch.autograd.backward(tensors, gradients)


def _gradient(split: _SplitTensor) -> Tensor | None:
    if all(each.grad is None for each in split.sources):
        return None
    found = [torch.zeros_like(s) if s.grad is None else s.grad.to_dense() for s in split.sources]
    return torch.cat(found) if split.is_divided else torch.stack(found).sum(0)


def join_outputs(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    trees = list(map(_flatten_output, outputs, sizes))
    if len({tuple(leaf.name for leaf in leaves) for leaves, _ in trees}) > 1:
        raise ArgumentError(f"the microbatches' outputs differ in their structure; {_CURE}")
    _, build = trees[0]
    return build(map(_join_leaves, zip(*(leaves for leaves, _ in trees), strict=True)))


def _flatten_output(output: Any, rows: int) -> tuple[list[Leaf], Build]:
    def has_an_item_for_each_row(value: Any) -> bool:
        if type(value) is not list or len(value) != rows:
            return False
        return {leaf.rows for leaf in flatten("", value)[0]} - {None} != {rows}

    return flatten("output", output, has_an_item_for_each_row)


def _join_leaves(column: Sequence[Leaf]) -> Any:
    first, parts = column[0].value, [leaf.value for leaf in column]
    if isinstance(first, UndividedList):
        return first.original
    if isinstance(first, list):
        return list(itertools.chain.from_iterable(parts))
    if isinstance(first, numpy.ndarray) and first.ndim:
        return numpy.concatenate(parts)
    if isinstance(first, Tensor):
        return torch.cat(parts) if first.ndim else torch.stack(parts)
    if isinstance(first, int | float | str) and len(set(map(repr, parts))) > 1:
        raise ArgumentError(f"{column[0].name} differs between the microbatches; {_CURE}")
    return first
