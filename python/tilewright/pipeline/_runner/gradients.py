"""Makes the ranks' gradients those of one model: tied weights, replicas, and the norm."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.stage import Stage
from tilewright.pipeline._runner.team import Team

Place = tuple[int, str]  # a stage, and the name of a parameter in it


def shared_places(modules: Mapping[int, nn.Module]) -> list[set[Place]]:
    """Where one parameter belongs to several of `modules`."""
    places: dict[nn.Parameter, set[Place]] = {}
    for index, module in modules.items():
        for name, weight in module.named_parameters():
            places.setdefault(weight, set()).add((index, name))
    return [each for each in places.values() if len(each) > 1]


def declared_places(tied: Sequence[Mapping[int, str]], stages: int) -> list[set[Place]]:
    for tie in tied:
        if not isinstance(tie, Mapping) or len(tie) < 2:
            raise ArgumentError(
                "each entry of tied must map two or more stages to the name of the weight in "
                f"them, as {{0: 'embed.weight', -1: 'head.weight'}} does, not {tie!r}"
            )
        for index in tie:
            if not isinstance(index, int) or not -stages <= index < stages:
                raise ArgumentError(f"tied names stage {index!r}, but there are {stages} stages")
    return [{(index % stages, name) for index, name in tie.items()} for tie in tied]


def merge_overlapping(groups: Iterable[set[Place]]) -> list[list[Place]]:
    merged: list[set[Place]] = []
    for group in groups:
        joined = group.union(*(other for other in merged if other & group))
        merged = [other for other in merged if not other & group] + [joined]
    return sorted(map(sorted, merged))


class _Tie(NamedTuple):
    ranks: list[int]  # the first holds the original
    copies: list[nn.Parameter]  # on this rank


class Gradients:
    def __init__(
        self,
        team: Team,
        replicas: Team | None,
        placement: Sequence[int],
        stages: Mapping[int, Stage],
        ties: list[list[Place]],
    ) -> None:
        """Sends nothing, so that a mistake on one rank can still be reported to all."""
        self._team, self._replicas = team, replicas
        self._owned = nn.ModuleList(stage.owned for stage in stages.values())
        self._ties = {}
        for places in ties:
            copies = [_parameter(stages[index], name) for index, name in places if index in stages]
            ranks = [placement[index] for index, _ in places]
            if copies:
                label = " and ".join(f"{name} of stage {index}" for index, name in places)
                self._ties[label] = _Tie(list(dict.fromkeys(ranks)), list(dict.fromkeys(copies)))

    def parameters(self) -> list[nn.Parameter]:
        return list(self._owned.parameters())

    def tie_signatures(self) -> dict[str, list[str]]:
        """What must be the same for all copies of each tied weight."""
        return {
            label: [
                f"{'trained' if each.requires_grad else 'frozen'} {each.dtype}{list(each.shape)}"
                for each in tie.copies
            ]
            for label, tie in self._ties.items()
        }

    @torch.no_grad()
    def equalise(self) -> None:
        """Gives every copy of a weight the value of the original."""
        for ranks, copies in self._ties.values():
            value = copies[0].contiguous()
            if self._team.rank == ranks[0]:
                self._team.exchange([(rank, value) for rank in ranks[1:]], [])
            else:
                self._team.exchange([], [(ranks[0], value)])
            for copy in copies:
                copy.copy_(value)
        if self._replicas:
            for tensor in (*self._owned.parameters(), *self._owned.buffers()):
                value = tensor.detach().contiguous()
                self._replicas.broadcast(value, 0)
                tensor.copy_(value)

    def _duplicates(self) -> set[nn.Parameter]:
        """The copies of tied weights that are not the originals."""
        return {
            copy
            for ranks, copies in self._ties.values()
            for copy in (copies[1:] if self._team.rank == ranks[0] else copies)
        }

    def begin_step(self) -> None:
        """Every copy holds the gradient of earlier steps, and the next sum must count it once."""
        is_replica = self._replicas is not None and self._replicas.rank > 0
        for weight in self.parameters() if is_replica else self._duplicates():
            if weight.requires_grad and weight.grad is not None:
                weight.grad.zero_()

    @torch.no_grad()
    def end_step(self) -> None:
        for tie in self._ties.values():
            if tie.copies[0].requires_grad:
                self._add_up_tie(tie)
        if self._replicas:
            self._add_up_replicas(self._replicas)

    def _add_up_tie(self, tie: _Tie) -> None:
        if len(tie.ranks) == len(tie.copies) == 1:
            return
        own, *others = map(_dense_gradient, tie.copies)
        for other in others:
            own += other
        sent = own.contiguous()
        received = [(rank, torch.empty_like(sent)) for rank in tie.ranks if rank != self._team.rank]
        self._team.exchange([(rank, sent) for rank, _ in received], received)
        # Every rank adds in the same order, so that the copies never drift apart.
        terms = dict(received) | {self._team.rank: own}
        total = terms[tie.ranks[0]]
        for rank in tie.ranks[1:]:
            total += terms[rank]
        for gradient in (own, *others):
            gradient.copy_(total)

    def _add_up_replicas(self, replicas: Team) -> None:
        weights = self.parameters()
        used = [weight.requires_grad and weight.grad is not None for weight in weights]
        users = torch.tensor(used, dtype=torch.int32, device=replicas.device)
        replicas.add_up(users)
        gradients = [_dense_gradient(w) for w, n in zip(weights, users.tolist(), strict=True) if n]
        sums = [gradient.contiguous() for gradient in gradients]
        replicas.add_up(*sums)
        for gradient, total in zip(gradients, sums, strict=True):
            gradient.copy_(total)

    @torch.no_grad()
    def norm(self, order: float) -> Tensor:
        duplicates = self._duplicates()
        norms = [torch.zeros((), dtype=torch.float64, device=self._team.device)]
        for weight in self.parameters():
            if weight.grad is not None and weight.grad.numel() and weight not in duplicates:
                values = weight.grad.coalesce().values() if weight.grad.is_sparse else weight.grad
                wide = torch.promote_types(values.dtype, torch.float32)
                norms.append(torch.linalg.vector_norm(values, order, dtype=wide).double())
        own = torch.linalg.vector_norm(torch.stack(norms), order)
        total: Tensor = torch.linalg.vector_norm(self._team.stack(own), order)
        return total


def _parameter(stage: Stage, name: str) -> nn.Parameter:
    try:
        return stage.module.get_parameter(name)
    except AttributeError:
        raise ArgumentError(f"stage {stage.index} has no parameter {name!r} to tie") from None


def _dense_gradient(weight: Tensor) -> Tensor:
    weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
    return weight.grad
