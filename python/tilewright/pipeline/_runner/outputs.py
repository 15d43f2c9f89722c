"""Joins the microbatches' outputs into the batch's."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.containers import Build, Leaf, flatten
from tilewright.pipeline._runner.list_guard import UndividedList

_CURE = "return tensors, arrays, or lists with an item for each row"


def join(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    trees = list(map(_flatten, outputs, sizes))
    if len({tuple(leaf.name for leaf in leaves) for leaves, _ in trees}) > 1:
        raise ArgumentError(f"the microbatches' outputs differ in their structure; {_CURE}")
    _, build = trees[0]
    return build(map(_join, zip(*(leaves for leaves, _ in trees), strict=True)))


def _flatten(output: Any, rows: int) -> tuple[list[Leaf], Build]:
    def has_an_item_for_each_row(value: Any) -> bool:
        if type(value) is not list or len(value) != rows:
            return False
        return {leaf.rows for leaf in flatten("", value)[0]} - {None} != {rows}

    return flatten("output", output, has_an_item_for_each_row)


def _join(column: Sequence[Leaf]) -> Any:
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
