"""Gathers, and sums across iterations."""

import torch
from torch import Tensor

import tilewright as tw
from benchmarks.everyday.cases import Case, filling, randn, size

VOCABULARY = size(32000)


@tw.kernel
def embed(table: tw.Tensor, ids: tw.Tensor, y: tw.Tensor) -> None:
    for i in tw.tiles(ids.shape[0]):
        y[i, :] = table[ids[i], :]


@tw.kernel
def embed_backward(dy: tw.Tensor, ids: tw.Tensor, add: tw.Const, table: tw.Tensor) -> None:
    for i in tw.tiles(ids.shape[0]):
        add(table, (ids[i], slice(None)), dy[i, :])


@tw.kernel
def histogram(ids: tw.Tensor, counts: tw.Tensor) -> None:
    for i in tw.tiles(ids.shape[0]):
        tw.accumulate(counts, ids[i], 1)


@tw.kernel
def scale_gradient(x: tw.Tensor, dy: tw.Tensor, dw: tw.Tensor) -> None:
    for i in tw.tiles(x.shape[0]):
        tw.accumulate(dw, slice(None), tw.sum(x[i, :] * dy[i, :], axis=0))


def _ids() -> Tensor:
    return torch.randint(VOCABULARY, (size(8192),))


def _zero_table(dy: Tensor, *_: object) -> Tensor:
    return torch.zeros(VOCABULARY, dy.shape[1])


def _embedding_gradient(label: str, add: object) -> Case:
    return Case(
        f"embedding's gradient by `{label}`, 8192 of 32000 x 512",
        lambda: (randn(8192, 512), _ids(), add),
        filling(embed_backward, _zero_table),
        [
            lambda dy, ids, _: _zero_table(dy).index_add_(0, ids, dy),
            lambda dy, ids, _: torch.ops.aten.embedding_dense_backward(
                dy, ids, VOCABULARY, -1, False
            ),
        ],
    )


CASES = [
    Case(
        "embedding, 8192 of 32000 x 512",
        lambda: (randn(32000, 512), _ids()),
        filling(embed, lambda table, ids: torch.empty(len(ids), table.shape[1])),
        [lambda table, ids: table.index_select(0, ids)],
    ),
    _embedding_gradient("atomic_add", tw.atomic_add),
    _embedding_gradient("accumulate", tw.accumulate),
    Case(
        "histogram, 4 Mi into 1000",
        lambda: [torch.randint(1000, (size(1 << 22),))],
        filling(histogram, lambda _: torch.zeros(1000, dtype=torch.int64)),
        [lambda ids: torch.bincount(ids, minlength=1000)],
    ),
    Case(
        "gradient of a scale, 4096 x 1000",
        lambda: (randn(4096, 1000), randn(4096, 1000)),
        filling(scale_gradient, lambda x, _: torch.zeros(x.shape[1])),
        [lambda x, dy: (x * dy).sum(0)],
    ),
]
