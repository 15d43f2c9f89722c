"""`pipeline.profile`, which measures the `Costs` of a model's stages."""

from typing import Any

import torch
import torch.distributed as dist

from tilewright._core.pipeline import Costs
from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.call_checker import CallChecker, CallDescription
from tilewright.pipeline._runner.communicator import Communicator
from tilewright.pipeline._runner.links import Links
from tilewright.pipeline._runner.measuring import Measurements, StageProfiler
from tilewright.pipeline._runner.stage import (
    Loss,
    Modules,
    StageModule,
    choose_device,
    modules_by_stage,
)
from tilewright.pipeline._runner.state import restoring_state
from tilewright.pipeline._runner.step import RankContext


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
        figures = _measure(rank, StageProfiler(rank, batch, layout), seconds)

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


def _measure(rank: RankContext, profiler: StageProfiler, seconds: float) -> list[Measurements]:
    comm = rank.links.comm

    def measure_memory(index: int) -> Measurements:
        weights = rank.stages[index].owned.parameters()
        resident = sum(weight.nbytes * (1 + weight.requires_grad) for weight in weights)
        return profiler.memory(index) | {"resident": resident}

    try:
        refusal = profiler.begin()
        times = [] if refusal else comm.gather(profiler.pass_times(seconds))
    except BaseException:
        comm.abort()
        raise
    if refusal:
        raise refusal
    sizes = comm.run_on_all(lambda: {index: measure_memory(index) for index in rank.stages})
    transfers = profiler.transfer_times()
    return [
        sizes[holder][index] | times[holder][index] | {"transfer": transfers[index]}
        for index, holder in enumerate(rank.links.placement)
    ]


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
