"""Sums gradients over ranks as autograd would: None if all are None, and sparse if all are."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tilewright.pipeline._runner.communicator import Communicator

_ABSENT, _DENSE = -1, 0  # in place of the number of sparse axes


def total(terms: Iterable[Tensor | None]) -> Tensor | None:
    """The sum of the terms that are not None. It may be one of the terms, but modifies none."""
    present = sorted((each for each in terms if each is not None), key=lambda each: each.is_sparse)
    return sum(present[1:], present[0]) if present else None


def sum_over(
    comm: Communicator, ranks: Sequence[int], like: Tensor, own: Tensor | None
) -> Tensor | None:
    """Sums `own` over `ranks`, which alone call this. All add in one order, so their sums agree.

    The result may overwrite `own`.
    """
    peers = [rank for rank in ranks if rank != comm.rank]
    if not peers:
        return own
    header, pieces = _to_dense_parts(own, comm.device)
    sent = torch.tensor(header, device=comm.device)
    headers = {peer: torch.empty_like(sent) for peer in peers}
    comm.exchange([(peer, sent) for peer in peers], list(headers.items()))
    received = {
        peer: _receive_buffers(like, comm.device, *headers[peer].tolist()) for peer in peers
    }
    comm.exchange(
        [(peer, piece) for peer in peers for piece in pieces],
        [(peer, piece) for peer in peers for piece in received[peer]],
    )
    if own is not None and len(peers) == len(pieces) == len(received[peers[0]]) == 1:
        return own.add_(received[peers[0]][0].to(own.device))  # two terms have only one order
    return total(_from_dense_parts(like, received.get(rank, pieces)) for rank in ranks)


def _to_dense_parts(
    gradient: Tensor | None, device: torch.device
) -> tuple[list[int], list[Tensor]]:
    """The gradient's numbers of sparse axes and of entries, and its dense component tensors."""
    if gradient is None:
        return [_ABSENT, 0], []
    if not gradient.is_sparse:
        return [_DENSE, 0], [gradient.to(device).contiguous()]
    gradient = gradient.to(device).coalesce()
    indices = gradient.indices().contiguous()
    return list(indices.shape), [indices, gradient.values().contiguous()]


def _receive_buffers(like: Tensor, device: torch.device, axes: int, entries: int) -> list[Tensor]:
    if axes == _ABSENT:
        return []
    if axes == _DENSE:
        return [like.new_empty(like.shape, device=device)]
    indices = torch.empty(axes, entries, dtype=torch.int64, device=device)
    return [indices, like.new_empty(entries, *like.shape[axes:], device=device)]


def _from_dense_parts(like: Tensor, pieces: list[Tensor]) -> Tensor | None:
    if len(pieces) < 2:
        return pieces[0].to(like.device) if pieces else None
    indices, values = pieces
    return torch.sparse_coo_tensor(
        indices, values, like.shape, device=like.device, check_invariants=False
    )
