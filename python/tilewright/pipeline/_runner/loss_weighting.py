"""Weights each microbatch's loss by its fraction of the whole batch's loss."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.batch import TARGET, Batch
from tilewright.pipeline._runner.communicator import Communicator
from tilewright.pipeline._runner.loss_check import LossCheck
from tilewright.pipeline._runner.means import Mean, MeanTracer, TracingMode
from tilewright.pipeline._runner.microbatches import Microbatches
from tilewright.pipeline._runner.stage import StageModule, one_number
from tilewright.pipeline._runner.stage_graph import Values

_TOLERANCE = 1e-6  # of a fraction, since counts may be sums in float32
_PADDING = -100  # the label that PyTorch's losses ignore by default
_CURE = "give count=, such as count=lambda labels: (labels != -100).sum(), or count=len for rows"


class _ObservedMean(NamedTuple):
    """One mean in one microbatch's loss."""

    name: str
    divisor: float
    of_target: bool
    is_certain: bool


class _Record(NamedTuple):
    fraction: float
    loss: float
    means: list[_ObservedMean]


def check_reduction(loss: object, reduction: str, count: object) -> None:
    if reduction not in ("mean", "sum"):
        raise ArgumentError(f'reduction must be "mean" or "sum", not {reduction!r}')
    if reduction == "sum" and count is not None:
        raise ArgumentError('count weights means, so it has no use with reduction="sum"')
    declared = getattr(loss, "reduction", None)
    if declared in ("mean", "sum") and declared != reduction:
        raise ArgumentError(f'the loss returns a {declared}, so give reduction="{declared}"')


class LossWeighting:
    """Runs the last stage and its loss for one step.

    Each microbatch's fraction must be known before the first backward pass. If the caller gave no
    counts, a trace of the first microbatch shows what the loss is a mean over, and the other counts
    follow from their targets. Failing that, the counts are the rows. In both cases `total` checks
    the fractions against the divisors that the loss really used.
    """

    def __init__(
        self,
        stage: StageModule,
        microbatches: Microbatches,
        *,
        counts: Sequence[float] | None,
        reduction: str,
        replicas: Communicator | None,
        check: LossCheck | None = None,
    ) -> None:
        assert stage.loss is not None
        self._stage, self._loss = stage, stage.loss
        self._parts, self._targets = microbatches.parts, microbatches.divided_targets
        self._reduction, self._replicas, self._check = reduction, replicas, check
        self._has_counts = counts is not None
        self._counts = list(microbatches.sizes if counts is None else counts)
        self._is_split = len(self._parts) > 1 or (replicas is not None and replicas.size > 1)
        self._fractions: list[float] | None = None
        self._losses: dict[int, Tensor] = {}
        self._means: dict[int, list[Mean]] = {}
        self._reduction_error: str | None = None  # set if `reduction` contradicts the loss

    def loss(self, microbatch: int, arguments: Values) -> Tensor:
        part, is_first = self._parts[microbatch], self._fractions is None
        if self._has_counts or not self._is_split or (self._reduction == "sum" and not is_first):
            output = self._stage(arguments, part)
            if not self._counts[microbatch]:
                return torch.zeros(())
            self._sample(microbatch, output)
            loss = one_number(self._loss(output, part.target))
        else:
            loss = self._traced_loss(microbatch, arguments)
        self._losses[microbatch] = loss.detach()
        return loss

    def fraction(self, microbatch: int) -> float:
        """The weight of a microbatch's loss. The first call is a collective over the replicas."""
        if self._fractions is None:
            self._fractions = [1.0] * len(self._parts)
            if self._reduction == "mean":
                own = sum(self._counts)
                total = sum(self._replicas.gather_numbers(own)[0]) if self._replicas else own
                self._fractions = [count / (total or 1) for count in self._counts]
        return self._fractions[microbatch]

    def total(self) -> float:
        """The loss of the whole batch over all replicas, every one of which must call this."""
        records = [
            _Record(self.fraction(i), float(loss), list(map(_observed, self._means.get(i, ()))))
            for i, loss in sorted(self._losses.items())
        ]
        if self._replicas:
            records = [record for each in self._replicas.gather(records) for record in each]
        if self._reduction_error:
            raise ArgumentError(self._reduction_error)
        _check_divisors(records)
        if self._check and self._fractions:
            self._check.run(self._fractions, self._reduction)
        return sum(fraction * loss for fraction, loss, _ in records if fraction)

    def _traced_loss(self, microbatch: int, arguments: Values) -> Tensor:
        part, means = self._parts[microbatch], MeanTracer(self._targets(microbatch))
        # A stage that is given the target may take the mean itself, as transformers' models do.
        targets = set(part.tensors(TARGET))
        is_given = self._stage.takes_target or not targets.isdisjoint(self._keywords(part))
        has_target = self._reduction == "mean" and is_given
        mode = TracingMode(means)
        with mode if has_target else contextlib.nullcontext():
            output = self._stage(arguments, part)
        self._sample(microbatch, output)
        with mode:
            loss = self._loss(output, part.target)
        compiled, number = mode.finish(), one_number(loss)
        if self._fractions is None:
            self._infer_counts(means, loss, microbatch)
        if self._reduction == "mean":
            self._means[microbatch] = means.within(loss) + compiled
            if means.is_opaque(loss) and not compiled:
                self._means[microbatch] += self._assumed_means(microbatch)
        return number

    def _sample(self, microbatch: int, output: object) -> None:
        if self._check and self._counts[microbatch]:
            self._check.sample(microbatch, output, self._parts[microbatch].target)

    def _keywords(self, part: Batch) -> list[Tensor]:
        names = filter(self._stage.takes, part.keywords)
        return [each for name in names for each in part.tensors(name)]

    def _assumed_means(self, microbatch: int) -> list[Mean]:
        """Assumes that code that cannot be traced leaves padding out of its mean."""
        tensors = self._targets(microbatch) + self._keywords(self._parts[microbatch])
        labels = [each for each in tensors if each.dtype in (torch.int32, torch.int64)]
        return [Mean("in untraced code", (each != _PADDING).sum()) for each in labels]

    def _infer_counts(self, means: MeanTracer, loss: Tensor, first: int) -> None:
        mean = means.mean_that_is(loss)
        if self._reduction == "mean" and means.is_plain_sum(loss):
            self._reduction_error = 'the loss returns a sum, so give reduction="sum"'
        if mean is None or (count := mean.over) is None:
            return
        if self._reduction == "sum":
            if mean.is_plain:
                self._reduction_error = 'the loss returns a mean, so give reduction="mean"'
            return
        # The replay fails if the loss used sizes that suit only the traced microbatch.
        with contextlib.suppress(RuntimeError, IndexError, ValueError, KeyError), torch.no_grad():
            counts = [
                count.value if index == first else means.recount(count, self._targets(index))
                for index in range(len(self._parts))
            ]
            self._counts = [float(each) for each in counts]


def _observed(mean: Mean) -> _ObservedMean:
    return _ObservedMean(mean.name, float(mean.divisor), mean.over is not None, mean.is_certain)


def _check_divisors(records: list[_Record]) -> None:
    """Refuses a step in which some mean's divisors were not in proportion to the fractions."""
    rows = [record.means for record in records]
    if len(set(map(len, rows))) > 1:  # the loss took different branches
        rows = [[each for each in row if each.is_certain] for row in rows]
    for means in itertools.zip_longest(*rows):
        divisors = [each.divisor if each else 0.0 for each in means]
        if len(set(divisors)) == 1 and not all(each and each.of_target for each in means):
            continue  # a constant, as in a penalty on the weights
        if not _are_in_proportion(divisors, records):
            name = next(each.name for each in means if each)
            raise ArgumentError(
                f"the loss takes a mean ({name}) over {[round(each, 4) for each in divisors]} "
                f"things in the microbatches, which the Runner could not foresee; {_CURE}"
            )


def _are_in_proportion(divisors: list[float], records: list[_Record]) -> bool:
    # A divisor is not finite if its term was multiplied by zero, and then any fraction will do.
    pairs = [pair for pair in zip(divisors, records, strict=True) if math.isfinite(pair[0])]
    total, covered = sum(each for each, _ in pairs), sum(record.fraction for _, record in pairs)
    return not total or all(
        abs(divisor / total * covered - fraction) <= _TOLERANCE
        and (fraction or not loss or math.isnan(loss))
        for divisor, (fraction, loss, _) in pairs
    )
