"""Turns real stages into `Costs`."""

from typing import Any

import torch
import torch.distributed as dist

from tilewright._core.pipeline import Costs
from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.agreement import Agreement, Call
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.links import Links
from tilewright.pipeline._runner.measuring import Figures, Measurer
from tilewright.pipeline._runner.stage import Loss, Modules, Stage, modules_by_stage, settle
from tilewright.pipeline._runner.state import undisturbed
from tilewright.pipeline._runner.step import Rank
from tilewright.pipeline._runner.team import Team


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
        ranks: How many ranks will share the stages, which sets the unit of memory: a microbatch on
            a rank whose stages are all of the largest. By default the size of the group, or
            without one the number of stages.
        in_bytes: Count memory in bytes instead, and include the weights and their gradients.
        seconds: About how long to measure.
    """
    team = Team(group, device)

    def check() -> list[int]:
        if not 0 <= seconds < float("inf"):
            raise ArgumentError(f"seconds must be finite and not negative, not {seconds}")
        if ranks is not None and ranks < 1:
            raise ArgumentError(f"ranks must be positive, not {ranks}")
        return list(modules_by_stage(stages))

    placement = _share_out(team.together(check))
    last, batch = len(placement) - 1, Batch(inputs, target, keywords)
    own: dict[int, Stage] = {}

    def adopt() -> None:
        for index, module in sorted(modules_by_stage(stages).items()):
            if placement[index] == team.rank:
                own[index] = Stage(index, module, loss if index == last else None)
        if last in own and (target is None or not callable(loss)):
            raise ArgumentError("profile needs a loss and a target for the last stage")

    team.together(adopt)
    settle(team, own.values(), device)
    agreement = Agreement(team, placement, own, microbatches=1)
    layout, _ = agreement.reach(lambda: Call.of("profile", batch, own, {}), batch, 1.0)
    rank = Rank(own, Links(team, placement))
    state = [(stage.module, stage.loss, stage.loss_weights) for stage in own.values()]
    objects = [leaf.value for leaf in batch.leaves if not isinstance(leaf.value, torch.Tensor)]
    with torch.enable_grad(), undisturbed(state + objects, team.device):
        figures = _measure(rank, Measurer(rank, batch, layout), seconds)

    ranks = ranks or (team.size if team.size > 1 else len(placement))
    return _costs(figures, None if in_bytes else len(placement) / ranks)


def _share_out(stages_by_rank: list[list[int]]) -> list[int]:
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


def _measure(rank: Rank, measurer: Measurer, seconds: float) -> list[Figures]:
    team = rank.links.team

    def weigh(index: int) -> Figures:
        weights = rank.stages[index].owned.parameters()
        resident = sum(weight.nbytes * (1 + weight.requires_grad) for weight in weights)
        return measurer.memory(index) | {"resident": resident}

    try:
        refusal = measurer.begin()
        times = [] if refusal else team.gather(measurer.pass_times(seconds))
    except BaseException:
        team.hang_up()
        raise
    if refusal:
        raise refusal
    sizes = team.together(lambda: {index: weigh(index) for index in rank.stages})
    transfers = measurer.transfer_times()
    return [
        sizes[holder][index] | times[holder][index] | {"transfer": transfers[index]}
        for index, holder in enumerate(rank.links.placement)
    ]


def _costs(figures: list[Figures], stages_a_rank: float | None) -> Costs:
    """Memory is in bytes if `stages_a_rank` is None."""
    column = {name: [each[name] for each in figures] for name in figures[0]}
    sizes = column["activations"]
    unit = 1.0 if stages_a_rank is None else (max(sizes) or 1.0) * stages_a_rank
    return Costs(
        column["forward"],
        column["backward_input"],
        column["backward_weight"],
        column["transfer"],
        [kept / size if size else 0.0 for kept, size in zip(column["kept"], sizes, strict=True)],
        backward=column["backward"],
        activations=[size / unit for size in sizes],
        resident=column["resident"] if stages_a_rank is None else 0.0,
        per_stage=True,
    )
