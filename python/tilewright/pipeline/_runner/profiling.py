"""`pipeline.profile`, which measures the `Costs` of a model's stages."""

import collections
import dataclasses
import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright._core.pipeline import Costs, Schedule
from tilewright._errors import ArgumentError
from tilewright._torch_private.allocations import counting_bytes
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.call_checker import BatchLayout, CallChecker, CallDescription
from tilewright.pipeline._runner.communicator import Communicator
from tilewright.pipeline._runner.first_step import FirstStepExecutor
from tilewright.pipeline._runner.loss_weighting import LossWeighting
from tilewright.pipeline._runner.microbatches import Microbatches
from tilewright.pipeline._runner.stage import (
    Loss,
    Modules,
    StageModule,
    choose_device,
    modules_by_stage,
    one_number,
)
from tilewright.pipeline._runner.stage_graph import Boundary, StageGraph, values_of
from tilewright.pipeline._runner.state import restoring_state
from tilewright.pipeline._runner.step import Program, RankContext, StepData, StepExecutor
from tilewright.pipeline._runner.transfers import Links, TransferKey

Measurements = dict[str, float]

_MIN_ROUNDS = 3
_MICROBATCHES = 4  # enough for the ranks to work, and to send, at the same time
_ROUND_TRIPS = 7


def profile(
    stages: Modules,
    loss: Loss,
    /,
    *inputs: Any,
    target: Any = None,
    group: dist.ProcessGroup | None = None,
    device: torch.device | str | None = None,
    ranks: int | None = None,
    in_bytes: bool = False,
    seconds: float = 1.0,
    **keywords: Any,
) -> Costs:
    """Measures the `Costs` of each stage, in seconds, for one microbatch.

    `stages`, `loss`, `group` and `device` are those of a `Runner`, and `inputs`, `target` and
    `keywords` are one microbatch of what its `step` takes. All ranks of the group share the work,
    and get the same result. Without a process group, this process measures all stages, and
    transfers count as free. Modules, batch and random generators are left as they were.

    Args:
        ranks: How many ranks will share the stages, which sets the unit of memory: the activations
            of one microbatch on a rank whose stages are each as large as the largest. By default
            the size of the group, or without a group the number of stages.
        in_bytes: Count memory in bytes instead, and include the weights and their gradients.
        seconds: About how long to measure.
    """
    comm = Communicator(group, device)

    def check() -> list[int]:
        if not 0 <= seconds < float("inf"):
            raise ArgumentError(f"seconds must be finite and not negative, not {seconds}")
        if ranks is not None and ranks < 1:
            raise ArgumentError(f"ranks must be positive, not {ranks}")
        return list(modules_by_stage(stages))

    placement = _assign_stages(comm.run_on_all(check))
    last, batch = len(placement) - 1, Batch(inputs, target, keywords)
    own: dict[int, StageModule] = {}

    def make_stages() -> None:
        for index, module in sorted(modules_by_stage(stages).items()):
            if placement[index] == comm.rank:
                own[index] = StageModule(index, module, loss if index == last else None)
        if last in own and (target is None or not callable(loss)):
            raise ArgumentError("profile needs a loss and a target for the last stage")

    comm.run_on_all(make_stages)
    choose_device(comm, own.values(), device)
    calls = CallChecker(comm, placement, own, microbatches=1)
    layout, _ = calls.check(lambda: CallDescription.of("profile", batch, own, {}), batch, 1.0)
    rank = RankContext(own, Links(comm, placement))
    state = [(stage.module, stage.loss, stage.loss_weights) for stage in own.values()]
    objects = [leaf.value for leaf in batch.leaves if not isinstance(leaf.value, torch.Tensor)]
    with torch.enable_grad(), restoring_state(state + objects, comm.device):
        figures = _Profiler(rank, batch, layout).measure(seconds)

    ranks = ranks or (comm.size if comm.size > 1 else len(placement))
    return _costs(figures, None if in_bytes else len(placement) / ranks)


def _assign_stages(stages_by_rank: list[list[int]]) -> list[int]:
    """The rank that measures each stage. Ranks that have the same stages take turns."""
    placement = []
    for index in range(1 + max(max(each, default=0) for each in stages_by_rank)):
        holders = [rank for rank, each in enumerate(stages_by_rank) if index in each]
        if not holders:
            raise ArgumentError(f"no rank was given a module for stage {index}")
        placement.append(holders[index % len(holders)])
    if idle := set(range(len(stages_by_rank))) - set(placement):
        raise ArgumentError(f"rank {min(idle)} has none of the {len(placement)} stages to measure")
    return placement


def _costs(figures: list[Measurements], stages_per_rank: float | None) -> Costs:
    """Memory is in bytes if `stages_per_rank` is None."""
    column = {name: [each[name] for each in figures] for name in figures[0]}
    sizes = column["activations"]
    unit = 1.0 if stages_per_rank is None else (max(sizes) or 1.0) * stages_per_rank
    return Costs(
        column["forward"],
        column["backward_input"],
        column["backward_weight"],
        column["transfer"],
        [kept / size if size else 0.0 for kept, size in zip(column["kept"], sizes, strict=True)],
        backward=column["backward"],
        activations=[size / unit for size in sizes],
        resident=column["resident"] if stages_per_rank is None else 0.0,
        per_stage=True,
    )


def now(device: torch.device) -> float:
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

    def __init__(self, rank: RankContext, program: Program, work: StepData, backward: str) -> None:
        super().__init__(rank, program, work)
        self._names = {"F": "forward", "B": backward, "I": backward, "W": "backward_weight"}
        self.seconds: dict[tuple[int, str], float] = collections.defaultdict(float)

    def perform(self, position: int, kind: str, stage: int, microbatch: int) -> None:
        start = now(self._comm.device)
        super().perform(position, kind, stage, microbatch)
        self.seconds[stage, self._names[kind[-1]]] += now(self._comm.device) - start


class _Profiler:
    """Measures the time and memory of one microbatch's passes, by running the Runner's steps."""

    def __init__(self, rank: RankContext, batch: Batch, layout: BatchLayout) -> None:
        self._rank, self._batch, self._layout = rank, batch, layout
        self._comm, self._placement = rank.links.comm, rank.links.placement
        (self._rows,) = layout.sizes

    def measure(self, seconds: float) -> list[Measurements]:
        """The figures of every stage. All ranks call this."""
        comm = self._comm
        try:
            self._first = first = _RecordingStep(self._rank, self._program(1, "B"), self._work(1))
            first.run()
            self._layout.boundaries = first.boundaries
            times = [] if first.refusal else comm.gather(self._pass_times(seconds))
        except BaseException:
            comm.abort()
            raise
        if first.refusal:
            raise first.refusal
        sizes = comm.run_on_all(lambda: {index: self._memory(index) for index in self._rank.stages})
        transfers = self._transfer_times()
        return [
            sizes[holder][index] | times[holder][index] | {"transfer": transfers[index]}
            for index, holder in enumerate(self._placement)
        ]

    def _work(self, count: int) -> StepData:
        sizes = [self._rows] * count
        microbatches, weighting = Microbatches(self._batch.copy(), [self._rows]), None
        microbatches.parts += [self._batch.copy() for _ in range(count - 1)]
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

    def _memory(self, index: int) -> Measurements:
        """The bytes of the weights, and of a microbatch after its forward and its input pass."""
        stage, device, after = self._rank.stages[index], self._comm.device, self._before(index + 1)
        graph, batch = StageGraph(device), self._batch.copy()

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
        return {
            "activations": max(sum(first), 0),
            "kept": max(sum(first + second), 0),
            "resident": sum(w.nbytes * (1 + w.requires_grad) for w in stage.owned.parameters()),
        }

    def _pass_times(self, seconds: float) -> dict[int, Measurements]:
        """The median time of each pass, from steps that alternate whole and split backwards."""
        count = _MICROBATCHES if self._comm.size > 1 else 1
        programs = {"backward": self._program(count, "B")}
        programs["backward_input"] = self._program(count, "IW")
        samples = collections.defaultdict(list)
        rounds, deadline, again = 0, time.perf_counter() + seconds, True
        while again:
            for backward, program in programs.items():
                step = _TimedStep(self._rank, program, self._work(count), backward)
                step.run()
                for key, total in step.seconds.items():
                    samples[key].append(total / count)
            rounds += 1
            wants_more = rounds < _MIN_ROUNDS or time.perf_counter() < deadline
            again = all(self._comm.gather_numbers(wants_more)[0])

        figures: dict[int, Measurements] = {stage: {} for stage in self._rank.stages}
        for (stage, name), each in samples.items():
            figures[stage][name] = statistics.median(each)
        return figures

    def _transfer_times(self) -> list[float]:
        """For each stage, half a round trip of its outputs. The last stage gets its inputs'."""
        comm, own = self._comm, {}
        for index, pair in enumerate(itertools.pairwise(self._placement)):
            if comm.rank in pair and pair[0] != pair[1]:
                peer = pair[pair[0] == comm.rank]
                specs = self._before(index + 1).tensors
                payload = [(peer, spec.empty(comm.device)) for spec in specs]
                trips = []
                for _ in range(_ROUND_TRIPS):
                    start = now(comm.device)
                    for sender in pair:
                        comm.exchange(*((payload, []) if sender == comm.rank else ([], payload)))
                    trips.append(now(comm.device) - start)
                own[index] = statistics.median(trips) / 2
        gathered = comm.gather(own)
        times = [gathered[rank].get(index, 0.0) for index, rank in enumerate(self._placement[:-1])]
        return times + (times[-1:] or [0.0])
