"""Combines the ranks' gradients: tied weights, data-parallel replicas, overflow and the norm."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.communicator import Communicator
from tilewright.pipeline._runner.gradient_sums import sum_over, total
from tilewright.pipeline._runner.sharding import is_sharded, local
from tilewright.pipeline._runner.splitting import graph_below, leaves_among
from tilewright.pipeline._runner.stage import StageModule
from tilewright.pipeline._runner.tied_weights import WeightName


class _Tie(NamedTuple):
    ranks: list[int]  # the first holds the original
    copies: list[Tensor]  # on this rank


class GradientSync:
    def __init__(
        self,
        comm: Communicator,
        replicas: Communicator | None,
        placement: Sequence[int],
        stages: Mapping[int, StageModule],
        ties: list[list[WeightName]],
        visible: Mapping[Tensor, set[WeightName]],
    ) -> None:
        """Does not communicate, so that a mistake on one rank can still be reported to all.

        `visible` has the weights of all the modules that this rank was given, including other
        ranks' stages.
        """
        self._comm, self._replicas = comm, replicas
        self._owned = nn.ModuleList(stage.owned for stage in stages.values())
        self._captured = [w for stage in stages.values() for w in stage.loss_weights.values()]
        foreign = {w: at for w, at in visible.items() if not any(p.stage in stages for p in at)}
        self._foreign = WeakIdKeyDictionary(foreign)
        self._may_overflow: list[Tensor] = []
        self._placement, self._stages = placement, stages
        self._tied = [places for places in ties if any(each.stage in stages for each in places)]
        for copy in (copy for tie in self._ties.values() for copy in tie.copies):
            if copy.device != comm.device:  # the loss shares it with another rank's stage
                copy.data = copy.data.to(comm.device)

    @property
    def _ties(self) -> dict[str, _Tie]:
        """Looked up each time, since sharding a stage replaces its parameters."""
        ties, stages = {}, self._stages
        for places in self._tied:
            copies = [each.weight_in(stages[each.stage]) for each in places if each.stage in stages]
            ranks = [self._placement[each.stage] for each in places]
            label = " and ".join(map(str, places))
            ties[label] = _Tie(list(dict.fromkeys(ranks)), list(dict.fromkeys(copies)))
        return ties

    def tie_labels(self) -> dict[Tensor, str]:
        """For each local copy of a tied weight, a name that its other copies have too."""
        return {copy: label for label, tie in self._ties.items() for copy in tie.copies}

    def parameters(self) -> list[nn.Parameter]:
        """The parameters of this rank's modules, and its other copies of tied weights."""
        copies = [copy for tie in self._ties.values() for copy in tie.copies]
        found = dict.fromkeys([*self._owned.parameters(), *copies])
        return [each for each in found if isinstance(each, nn.Parameter)]

    def weights(self) -> list[Tensor]:
        """The parameters, and the other tensors of the loss that require gradients."""
        trained = [each for each in self._captured if each.requires_grad]
        return list(dict.fromkeys([*self.parameters(), *trained]))

    def tie_signatures(self) -> dict[str, list[str]]:
        """For each tied weight, the properties of each local copy. All copies must agree."""
        return {
            label: [
                f"{'trained' if each.requires_grad else 'frozen'} {each.dtype}{list(each.shape)}"
                f"{' in shards' if is_sharded(each) else ''}"
                for each in tie.copies
            ]
            for label, tie in self._ties.items()
        }

    def check_reached(self, stage: int, outputs: Iterable[Tensor]) -> None:
        """Refuses outputs that depend on a weight whose gradient would not be summed over ranks."""
        for weight in set(leaves_among(graph_below(outputs))) - set(self.weights()):
            places = self._foreign.get(weight)  # type: ignore[no-untyped-call]
            if places or (self._replicas and isinstance(weight, nn.Parameter)):
                name = min(places) if places else f"a weight of shape {list(weight.shape)}"
                raise ArgumentError(
                    f"stage {stage} or its loss uses {name} without holding it, so the ranks "
                    "cannot add up its gradient; make it a parameter of the stage's module, or of "
                    "a loss that is an nn.Module"
                )

    @torch.no_grad()
    def broadcast_weights(self) -> None:
        """Gives every copy of a weight the value of the original."""
        for ranks, copies in self._ties.values():
            value = local(copies[0]).contiguous()
            if self._comm.rank == ranks[0]:
                self._comm.exchange([(rank, value) for rank in ranks[1:]], [])
            else:
                self._comm.exchange([], [(ranks[0], value)])
            for copy in copies:
                local(copy).copy_(value)
        if self._replicas:
            models = [each.part.unsplit for each in self._stages.values() if each.part is not None]
            buffers = [
                each for each in nn.ModuleList([self._owned, *models]).buffers() if not each.is_meta
            ]
            for tensor in (*self._replicated(), *buffers):
                value = tensor.detach().to(self._comm.device).contiguous()
                self._replicas.broadcast(value, 0)
                tensor.copy_(value)

    def _replicated(self) -> list[Tensor]:
        """The weights of which each replica has a whole copy."""
        return [each for each in self.weights() if not is_sharded(each)]

    def _duplicates(self) -> set[Tensor]:
        """The copies of tied weights that are not the originals."""
        return {
            copy
            for ranks, copies in self._ties.values()
            for copy in (copies[1:] if self._comm.rank == ranks[0] else copies)
        }

    def begin_step(self, *, is_scaled: bool) -> None:
        self._may_overflow = []
        if is_scaled:
            # A network that only the loss holds may have no optimiser to clear an old overflow.
            own = self.parameters()
            others = set(self.weights()) - set(own)
            self._may_overflow = [*own, *(each for each in others if self._are_finite([each]))]
        # Every copy holds the gradient of earlier steps, and the next sum must count it once.
        is_replica = self._replicas is not None and self._replicas.rank > 0
        for weight in self._duplicates().union(self._replicated() if is_replica else ()):
            if weight.requires_grad and weight.grad is not None:
                weight.grad.zero_()

    @torch.no_grad()
    def sum_tied(self) -> None:
        for ranks, copies in self._ties.values():
            if copies[0].requires_grad and (len(ranks) > 1 or len(copies) > 1):
                own = total(local(copy.grad) for copy in copies if copy.grad is not None)
                _set_gradients(copies, sum_over(self._comm, ranks, local(copies[0]), own))

    @torch.no_grad()
    def sum_replicas(self) -> None:
        if not (replicas := self._replicas):
            return
        weights = self._replicated()
        found = [weight.grad if weight.requires_grad else None for weight in weights]
        kinds = [[g is not None and g.is_sparse == s for g in found] for s in (False, True)]
        users = torch.tensor(kinds, dtype=torch.int32, device=replicas.device)
        replicas.all_reduce(users)
        sums = {}
        for weight, own, dense, sparse in zip(weights, found, *users.tolist(), strict=True):
            if dense:
                own = torch.zeros_like(weight) if own is None else own.to_dense()
                sums[weight] = own.to(replicas.device).contiguous()
            elif sparse:  # NCCL cannot reduce these
                _set_gradients([weight], sum_over(replicas, range(replicas.size), weight, own))
        replicas.all_reduce(*sums.values())
        for weight, gradient in sums.items():
            _set_gradients([weight], gradient)

    def _values(self, weights: Iterable[Tensor]) -> list[Tensor]:
        found = [local(weight.grad) for weight in weights if weight.grad is not None]
        values = [each.coalesce().values() if each.is_sparse else each for each in found]
        return [each for each in values if each.numel()]

    @torch.no_grad()
    def _are_finite(self, weights: Iterable[Tensor]) -> bool:
        sums = [each.sum(dtype=_wide(each)).to(self._comm.device) for each in self._values(weights)]
        return not sums or bool(torch.stack([each.isfinite() for each in sums]).all())

    def has_overflowed(self) -> bool:
        """Whether any gradient is not finite. Always false unless the step was scaled."""
        overflowed = not self._are_finite(self._may_overflow)
        if self._replicas and any(map(is_sharded, self._may_overflow)):
            return any(self._replicas.gather_numbers(overflowed)[0])
        return overflowed

    def clip(self, factor: Tensor) -> None:
        _multiply(self.parameters(), factor)

    def fill_with_nan(self) -> None:
        """Makes every gradient NaN, so that any GradScaler on this rank skips the step."""
        _multiply(self.weights(), torch.tensor(math.nan, device=self._comm.device))

    def drop(self) -> None:
        for weight in self.weights():
            weight.grad = None

    @torch.no_grad()
    def norm(self, order: float) -> Tensor:
        """Sorts the tensors' own norms, so that the result does not depend on the cut."""
        duplicates = self._duplicates()
        weights = [each for each in self.parameters() if each not in duplicates]
        norms = self._norms((each for each in weights if not is_sharded(each)), order)
        if shards := list(filter(is_sharded, weights)):
            if not self._replicas:
                raise ArgumentError("the norm of sharded weights needs their data_group")
            norms = torch.cat([norms, self._replicas.concatenate(self._norms(shards, order))])
        norms = self._comm.concatenate(norms)
        terms = torch.cat([norms.new_zeros(1), norms[norms != 0].sort().values])
        result: Tensor = torch.linalg.vector_norm(terms, order)
        return result

    def _norms(self, weights: Iterable[Tensor], order: float) -> Tensor:
        norms = [torch.zeros((), dtype=torch.float64, device=self._comm.device)]
        for values in self._values(weights):
            norm = torch.linalg.vector_norm(values, order, dtype=_wide(values))
            norms.append(norm.to(self._comm.device, torch.float64))
        return torch.stack(norms)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


@torch.no_grad()
def _multiply(weights: Iterable[Tensor], factor: Tensor) -> None:
    for weight in weights:
        if weight.grad is not None:
            local(weight.grad).mul_(factor.to(weight.device))


def _set_gradients(weights: Sequence[Tensor], gradient: Tensor | None) -> None:
    """A dense `.grad` stays the same tensor, since it may be part of the caller's flat buffer."""
    for weight in weights:
        if gradient is None or weight.grad is gradient:
            continue
        if gradient.is_sparse:
            weight.grad = gradient.clone()
        else:
            if weight.grad is None or weight.grad.is_sparse:
                weight.grad = torch.empty_like(weight)
            local(weight.grad).copy_(gradient)
