"""Adds up gradients over ranks as autograd would: absent if all are, and sparse if all are."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tilewright.pipeline._runner.team import Team

_ABSENT, _DENSE = -1, 0  # in place of the number of sparse axes


def total(terms: Iterable[Tensor | None]) -> Tensor | None:
    """May return one of the terms, and changes none."""
    present = sorted((each for each in terms if each is not None), key=lambda each: each.is_sparse)
    return sum(present[1:], present[0]) if present else None


def sum_over(team: Team, ranks: Sequence[int], like: Tensor, own: Tensor | None) -> Tensor | None:
    """Only `ranks` call this. They add in the same order, so that their results never differ."""
    peers = [rank for rank in ranks if rank != team.rank]
    if not peers:
        return own
    form, pieces = _take_apart(own, team.device)
    sent = torch.tensor(form, device=team.device)
    forms = {peer: torch.empty_like(sent) for peer in peers}
    team.exchange([(peer, sent) for peer in peers], list(forms.items()))
    received = {peer: _room(like, team.device, *forms[peer].tolist()) for peer in peers}
    team.exchange(
        [(peer, piece) for peer in peers for piece in pieces],
        [(peer, piece) for peer in peers for piece in received[peer]],
    )
    return total(_put_together(like, received.get(rank, pieces)) for rank in ranks)


def _take_apart(gradient: Tensor | None, device: torch.device) -> tuple[list[int], list[Tensor]]:
    """Its numbers of sparse axes and of entries, and the dense tensors that it consists of."""
    if gradient is None:
        return [_ABSENT, 0], []
    if not gradient.is_sparse:
        return [_DENSE, 0], [gradient.to(device).contiguous()]
    gradient = gradient.to(device).coalesce()
    indices = gradient.indices().contiguous()
    return list(indices.shape), [indices, gradient.values().contiguous()]


def _room(like: Tensor, device: torch.device, axes: int, entries: int) -> list[Tensor]:
    if axes == _ABSENT:
        return []
    if axes == _DENSE:
        return [like.new_empty(like.shape, device=device)]
    indices = torch.empty(axes, entries, dtype=torch.int64, device=device)
    return [indices, like.new_empty(entries, *like.shape[axes:], device=device)]


def _put_together(like: Tensor, pieces: list[Tensor]) -> Tensor | None:
    if len(pieces) < 2:
        return pieces[0].to(like.device) if pieces else None
    indices, values = pieces
    return torch.sparse_coo_tensor(
        indices, values, like.shape, device=like.device, check_invariants=False
    )
