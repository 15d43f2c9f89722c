"""Measures the time and memory of each pass, by running the Runner's own steps."""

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
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.boundary import Boundary, values_of
from tilewright.pipeline._runner.call_checker import BatchLayout, Boundaries
from tilewright.pipeline._runner.first_step import FirstStepExecutor
from tilewright.pipeline._runner.loss_weighting import LossWeighting
from tilewright.pipeline._runner.microbatches import Microbatches
from tilewright.pipeline._runner.stage import one_number
from tilewright.pipeline._runner.stage_graph import StageGraph
from tilewright.pipeline._runner.step import Program, RankContext, StepData, StepExecutor
from tilewright.pipeline._runner.transfers import TransferKey

Measurements = dict[str, float]

_MIN_ROUNDS = 3
_MICROBATCHES = 4  # enough for the ranks to work, and to send, at the same time
_ROUND_TRIPS = 7


def _now(device: torch.device) -> float:
    """Waits for the compute stream alone: a receive on NCCL's streams waits for another rank."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()
    return time.perf_counter()


class _RecordingStep(FirstStepExecutor):
    """Keeps the inputs that each stage receives, since a stage may fail on made-up values."""

    def __init__(self, rank: RankContext, program: Program, work: StepData) -> None:
        super().__init__(rank, program, work)
        self.received: dict[int, list[Tensor]] = {}

    def _compute(self, graph: StageGraph, stage: int, microbatch: int) -> Sequence[Any]:
        tensors = self._buffers.get(TransferKey(stage - 1, stage, microbatch), [])
        self.received[stage] = [each.clone() for each in tensors]
        return super()._compute(graph, stage, microbatch)


class _TimedStep(StepExecutor):
    """Times each pass together with the posting of its transfers, which also takes CPU time."""

    def __init__(
        self,
        rank: RankContext,
        program: Program,
        work: StepData,
        boundaries: Boundaries,
        backward: str,
    ) -> None:
        super().__init__(rank, program, work, boundaries)
        self._names = {"F": "forward", "B": backward, "I": backward, "W": "backward_weight"}
        self.seconds: dict[tuple[int, str], float] = collections.defaultdict(float)

    def perform(self, position: int, kind: str, stage: int, microbatch: int) -> None:
        start = _now(self._comm.device)
        super().perform(position, kind, stage, microbatch)
        self.seconds[stage, self._names[kind[-1]]] += _now(self._comm.device) - start


class StageProfiler:
    """Measures one microbatch. All ranks call `begin` first, and then the same methods."""

    def __init__(self, rank: RankContext, batch: Batch, layout: BatchLayout) -> None:
        self._rank, self._batch, self._layout = rank, batch, layout
        self._comm, self._placement = rank.links.comm, rank.links.placement
        (self._rows,) = layout.sizes

    def begin(self) -> Exception | None:
        """Runs a first step to record the stages' inputs. Returns an error on all ranks or none."""
        self._first = _RecordingStep(self._rank, self._program(1, "B"), self._work(1))
        self._first.run()
        return self._first.refusal

    def _copy(self) -> Batch:
        """Copies the batch, so that neither in-place edits nor gradients reach the caller's."""
        return self._batch.map(lambda t: t.detach().clone().requires_grad_(t.requires_grad).clone())

    def _work(self, count: int) -> StepData:
        sizes = [self._rows] * count
        microbatches, weighting = Microbatches(self._copy(), [self._rows]), None
        microbatches.parts += [self._copy() for _ in range(count - 1)]
        last = self._rank.stages.get(len(self._placement) - 1)
        if last:
            weighting = LossWeighting(
                last, microbatches, counts=sizes, reduction="sum", replicas=None
            )
        unread: dict[int, list[str]] = {stage: [] for stage in self._rank.stages}
        layout = dataclasses.replace(self._layout, sizes=sizes, read_elsewhere=unread)
        return StepData(layout, microbatches, weighting)

    def _program(self, microbatches: int, backward: str) -> Program:
        """This rank's program in a 1F1B order, for any placement. `backward` is "B" or "IW"."""
        last = 2 * len(self._placement) - 1
        actions = sorted(
            (slot + 2 * microbatch, stage, kind, microbatch)
            for microbatch in range(microbatches)
            for stage in range(len(self._placement))
            for slot, kinds in ((stage, "F"), (last - stage, backward))
            for kind in kinds
        )
        rows: list[list[str]] = [[] for _ in range(self._comm.size)]
        for _, stage, kind, microbatch in actions:
            rows[self._placement[stage]].append(f"{stage}{kind}{microbatch}")
        return Program(Schedule(rows).program(self._comm.rank))

    def _before(self, stage: int) -> Boundary:
        return self._first.boundaries.get((stage, self._rows), Boundary())

    def memory(self, index: int) -> Measurements:
        """The bytes that a microbatch holds after its forward pass, and after its input pass."""
        stage, device, after = self._rank.stages[index], self._comm.device, self._before(index + 1)
        graph, batch = StageGraph(device), self._copy()

        def forward() -> list[Tensor]:
            received = [each.clone() for each in self._first.received[index]]
            output = stage(graph.make_inputs(self._before(index), received), batch)
            if stage.loss is not None:
                return graph.set_loss(one_number(stage.loss(output, batch.target)), 1.0)
            graph.set_outputs(after, values_of(output, index, device))
            return []

        with counting_bytes(device) as first:
            gradients = forward()
        with counting_bytes(device) as second:
            gradients = gradients or [spec.empty(device).zero_() for spec in after.gradients]
            gradients = graph.backward_input(gradients)  # these stay until they have been sent
        return {"activations": max(sum(first), 0), "kept": max(sum(first + second), 0)}

    def pass_times(self, seconds: float) -> dict[int, Measurements]:
        """The median time of each pass, from steps that alternate whole and split backwards."""
        count = _MICROBATCHES if self._comm.size > 1 else 1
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
            (votes,) = self._comm.gather_numbers(
                rounds < _MIN_ROUNDS or time.perf_counter() < deadline
            )
            again = all(votes)

        figures: dict[int, Measurements] = {stage: {} for stage in self._rank.stages}
        for (stage, name), each in samples.items():
            figures[stage][name] = statistics.median(each)
        return figures

    def transfer_times(self) -> list[float]:
        """For each stage, half a round trip of its outputs. The last stage gets its inputs'."""
        comm, own = self._comm, {}
        for index, pair in enumerate(itertools.pairwise(self._placement)):
            if comm.rank in pair and pair[0] != pair[1]:
                peer = pair[pair[0] == comm.rank]
                payload = [
                    (peer, spec.empty(comm.device)) for spec in self._before(index + 1).tensors
                ]
                trips = []
                for _ in range(_ROUND_TRIPS):
                    start = _now(comm.device)
                    for sender in pair:
                        comm.exchange(*((payload, []) if sender == comm.rank else ([], payload)))
                    trips.append(_now(comm.device) - start)
                own[index] = statistics.median(trips) / 2
        gathered = comm.gather(own)
        times = [gathered[rank].get(index, 0.0) for index, rank in enumerate(self._placement[:-1])]
        return times + (times[-1:] or [0.0])
