"""How much each microbatch's loss counts in the batch's."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.batch import TARGET, Batch
from tilewright.pipeline._runner.means import Count, Mean, Watcher
from tilewright.pipeline._runner.stage import Loss, one_number
from tilewright.pipeline._runner.team import Team

_TOLERANCE = 1e-6  # of a share, since counts may be sums in float32
_CURE = "give count=, such as count=lambda labels: (labels != -100).sum()"


class _Seen(NamedTuple):
    """One mean in one microbatch's loss."""

    name: str
    divisor: float
    of_target: bool


class _Record(NamedTuple):
    share: float
    loss: float
    means: list[_Seen]


class Shares:
    """Runs the loss for one step, on the rank of the last stage.

    The shares must be known before the first backward pass. Where the caller gave no counts, the
    first microbatch shows what the loss is a mean over, and the others' counts follow from their
    targets. Failing that they are the rows. Either way, `total` checks them against what happened.
    """

    def __init__(
        self,
        loss: Loss,
        parts: Sequence[Batch],
        sizes: Sequence[int],
        *,
        counts: Sequence[float] | None,
        reduction: str,
        replicas: Team | None,
    ) -> None:
        self._loss, self._parts, self._sizes = loss, parts, sizes
        self._reduction, self._replicas = reduction, replicas
        self._are_given = counts is not None
        self._counts = list(sizes if counts is None else counts)
        self._is_divided = len(parts) > 1 or (replicas is not None and replicas.size > 1)
        self._shares: list[float] | None = None
        self._losses: dict[int, Tensor] = {}
        self._means: dict[int, list[Mean]] = {}

    def loss(self, microbatch: int, output: Any) -> Tensor:
        if self._are_given and not self._counts[microbatch]:
            return torch.zeros(())
        is_first = self._shares is None
        target = self._parts[microbatch].target
        if self._are_given or not self._is_divided or (self._reduction == "sum" and not is_first):
            loss = self._loss(output, target)
        else:
            with Watcher(self._targets(microbatch)) as watcher:
                loss = self._loss(output, target)
            if is_first:
                self._learn(watcher, loss, microbatch)
            if self._reduction == "mean":
                means = watcher.means_in(loss)
                self._means[microbatch] = [Mean(*each[:3]) for each in means]
            watcher.forget()
        loss = one_number(loss)
        self._losses[microbatch] = loss.detach()
        return loss

    def share(self, microbatch: int) -> float:
        """The replicas make their first call together, after their first `loss`."""
        if self._shares is None:
            self._shares = [1.0] * len(self._parts)
            if self._reduction == "mean":
                own = sum(self._counts)
                total = sum(self._replicas.compare(own)[0]) if self._replicas else own
                self._shares = [count / (total or 1) for count in self._counts]
        return self._shares[microbatch]

    def total(self) -> float:
        """The loss of the whole batch, over all replicas. If it refuses, it does on them all."""
        records = [
            _Record(
                self.share(index),
                float(loss),
                [_Seen(m.name, float(m.divisor), m.of_target) for m in self._means.get(index, ())],
            )
            for index, loss in sorted(self._losses.items())
        ]
        if self._replicas:
            records = [record for each in self._replicas.gather(records) for record in each]
        _check(records)
        return sum(share * loss for share, loss, _ in records if share)

    def _targets(self, microbatch: int) -> list[Tensor]:
        rows = (self._sizes[microbatch],)
        return [each for each in self._parts[microbatch].tensors(TARGET) if each.shape[:1] == rows]

    def _learn(self, watcher: Watcher, loss: Tensor, first: int) -> None:
        mean = watcher.mean_that_is(loss)
        if self._reduction == "mean" and watcher.is_stock_sum(loss):
            raise ArgumentError('the loss returns a sum, so give reduction="sum"')
        if self._reduction == "sum" and mean and mean.of_target:
            raise ArgumentError('the loss returns a mean, so give reduction="mean"')
        if mean is None or mean.measure is None or self._reduction == "sum":
            return

        def recount(index: int) -> Count:
            return mean.divisor if index == first else watcher.recount(mean, self._targets(index))

        # The loss may have used sizes that only suit its own microbatch.
        with contextlib.suppress(RuntimeError, IndexError, ValueError, KeyError), torch.no_grad():
            counts = [recount(index) for index in range(len(self._parts))]
            self._counts = [float(each) for each in counts]


def _check(records: list[_Record]) -> None:
    """Refuses a step in which some mean's counts were not in proportion to the shares."""
    for means in itertools.zip_longest(*(record.means for record in records)):
        name = next(each.name for each in means if each)
        counts = [each.divisor if each else 0.0 for each in means]
        if len(set(counts)) == 1 and not any(each and each.of_target for each in means):
            continue  # it has nothing to do with the batch, as a penalty on the weights does not
        total = sum(counts)
        if total and any(
            abs(count / total - share) > _TOLERANCE or (not share and loss and not math.isnan(loss))
            for count, (share, loss, _) in zip(counts, records, strict=True)
        ):
            raise ArgumentError(
                f"the loss takes a mean ({name}) over {[round(each, 4) for each in counts]} things "
                f"in the microbatches, which the Runner could not foresee; {_CURE}"
            )
