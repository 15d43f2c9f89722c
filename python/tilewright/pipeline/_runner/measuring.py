"""The time and memory of each pass, taken from the code that the Runner runs."""

import collections
import dataclasses
import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._core.pipeline import Schedule
from tilewright._torch_private.allocations import counting_bytes
from tilewright.pipeline._runner.agreement import Boundaries, Layout
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.boundary import Boundary, values_of
from tilewright.pipeline._runner.division import Division
from tilewright.pipeline._runner.first_step import FirstStep
from tilewright.pipeline._runner.passage import Passage
from tilewright.pipeline._runner.shares import Shares
from tilewright.pipeline._runner.stage import one_number
from tilewright.pipeline._runner.step import Program, Rank, Step, Work
from tilewright.pipeline._runner.traffic import Message

Figures = dict[str, float]

_FEWEST_ROUNDS = 3
_MICROBATCHES = 4  # enough for the ranks to work, and to send, at the same time
_ROUND_TRIPS = 7


def _now(device: torch.device) -> float:
    """Waits for the compute stream alone: a receive on NCCL's streams waits for another rank."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()
    return time.perf_counter()


class _RecordingStep(FirstStep):
    """Keeps what each stage receives, since a stage need not survive made-up values."""

    def __init__(self, rank: Rank, program: Program, work: Work) -> None:
        super().__init__(rank, program, work)
        self.received: dict[int, list[Tensor]] = {}

    def _compute(self, passage: Passage, stage: int, microbatch: int) -> Sequence[Any]:
        tensors = self._mail.get(Message(stage - 1, stage, microbatch), [])
        self.received[stage] = [each.clone() for each in tensors]
        return super()._compute(passage, stage, microbatch)


class _TimedStep(Step):
    """Charges each pass for posting its transfers, which takes a processor's time too."""

    def __init__(
        self, rank: Rank, program: Program, work: Work, boundaries: Boundaries, backward: str
    ) -> None:
        super().__init__(rank, program, work, boundaries)
        self._names = {"F": "forward", "B": backward, "I": backward, "W": "backward_weight"}
        self.seconds: dict[tuple[int, str], float] = collections.defaultdict(float)

    def perform(self, position: int, kind: str, stage: int, microbatch: int) -> None:
        start = _now(self._team.device)
        super().perform(position, kind, stage, microbatch)
        self.seconds[stage, self._names[kind[-1]]] += _now(self._team.device) - start


class Measurer:
    """Measures one microbatch. All ranks call `begin` first, and then the same methods."""

    def __init__(self, rank: Rank, batch: Batch, layout: Layout) -> None:
        self._rank, self._batch, self._layout = rank, batch, layout
        self._team, self._placement = rank.links.team, rank.links.placement
        (self._rows,) = layout.sizes

    def begin(self) -> Exception | None:
        """Finds what passes between the stages. Returns a refusal on all ranks, or on none."""
        self._first = _RecordingStep(self._rank, self._program(1, "B"), self._work(1))
        self._first.run()
        return self._first.refusal

    def _copy(self) -> Batch:
        """A stage may change its batch in place, and backward must not reach the caller's."""
        return self._batch.map(lambda t: t.detach().clone().requires_grad_(t.requires_grad).clone())

    def _work(self, count: int) -> Work:
        sizes = [self._rows] * count
        division, shares = Division(self._copy(), [self._rows]), None
        division.parts += [self._copy() for _ in range(count - 1)]
        last = self._rank.stages.get(len(self._placement) - 1)
        if last:
            shares = Shares(
                last, division.parts, sizes, counts=sizes, reduction="sum", replicas=None
            )
        unread: dict[int, list[str]] = {stage: [] for stage in self._rank.stages}
        layout = dataclasses.replace(self._layout, sizes=sizes, read_elsewhere=unread)
        return Work(layout, division, shares)

    def _program(self, microbatches: int, backward: str) -> Program:
        """One forward, one backward, for any placement. `backward` is "B" or "IW"."""
        last = 2 * len(self._placement) - 1
        actions = sorted(
            (slot + 2 * microbatch, stage, kind, microbatch)
            for microbatch in range(microbatches)
            for stage in range(len(self._placement))
            for slot, kinds in ((stage, "F"), (last - stage, backward))
            for kind in kinds
        )
        rows: list[list[str]] = [[] for _ in range(self._team.size)]
        for _, stage, kind, microbatch in actions:
            rows[self._placement[stage]].append(f"{stage}{kind}{microbatch}")
        return Program(Schedule(rows).program(self._team.rank))

    def _before(self, stage: int) -> Boundary:
        return self._first.boundaries.get((stage, self._rows), Boundary())

    def memory(self, index: int) -> Figures:
        """The bytes that a microbatch holds after its forward pass, and after its input pass."""
        stage, device, after = self._rank.stages[index], self._team.device, self._before(index + 1)
        passage, batch = Passage(device), self._copy()

        def forward() -> list[Tensor]:
            received = [each.clone() for each in self._first.received[index]]
            output = stage(passage.enter(self._before(index), received), batch)
            if stage.loss is not None:
                return passage.conclude(one_number(stage.loss(output, batch.target)), 1.0)
            passage.leave(after, values_of(output, index, device))
            return []

        with counting_bytes(device) as first:
            gradients = forward()
        with counting_bytes(device) as second:
            gradients = gradients or [spec.empty(device).zero_() for spec in after.gradients]
            gradients = passage.backward_input(gradients)  # these stay until they have been sent
        return {"activations": max(sum(first), 0), "kept": max(sum(first + second), 0)}

    def pass_times(self, seconds: float) -> dict[int, Figures]:
        """From real steps, with whole and with split backward passes in turn."""
        count = _MICROBATCHES if self._team.size > 1 else 1
        programs = {"backward": self._program(count, "B")}
        programs["backward_input"] = self._program(count, "IW")
        samples = collections.defaultdict(list)
        rounds, deadline, again = 0, time.perf_counter() + seconds, True
        while again:
            for backward, program in programs.items():
                work = self._work(count)
                step = _TimedStep(self._rank, program, work, self._first.boundaries, backward)
                step.run()
                for key, total in step.seconds.items():
                    samples[key].append(total / count)
            rounds += 1
            (wishes,) = self._team.compare(
                rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline
            )
            again = all(wishes)

        figures: dict[int, Figures] = {stage: {} for stage in self._rank.stages}
        for (stage, name), each in samples.items():
            figures[stage][name] = statistics.median(each)
        return figures

    def transfer_times(self) -> list[float]:
        """For each stage, half a round trip of what it sends forward, or the last one back."""
        team, own = self._team, {}
        for index, pair in enumerate(itertools.pairwise(self._placement)):
            if team.rank in pair and pair[0] != pair[1]:
                peer = pair[pair[0] == team.rank]
                load = [(peer, spec.empty(team.device)) for spec in self._before(index + 1).tensors]
                trips = []
                for _ in range(_ROUND_TRIPS):
                    start = _now(team.device)
                    for sender in pair:
                        team.exchange(*((load, []) if sender == team.rank else ([], load)))
                    trips.append(_now(team.device) - start)
                own[index] = statistics.median(trips) / 2
        gathered = team.gather(own)
        times = [gathered[rank].get(index, 0.0) for index, rank in enumerate(self._placement[:-1])]
        return times + (times[-1:] or [0.0])
