"""Turns real stages into `Costs`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from tilewright._core.pipeline import Costs
from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.agreement import Call, check_calls
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.boundary import trial_run
from tilewright.pipeline._runner.measuring import Figures, memory, pass_times, transfer_times
from tilewright.pipeline._runner.passage import Route
from tilewright.pipeline._runner.stage import (
    Loss,
    Modules,
    Stage,
    choose_device,
    modules_by_stage,
    settle,
    undisturbed,
)
from tilewright.pipeline._runner.team import Team
from tilewright.pipeline._runner.torch_private import some_process_group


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
    transfers count as free. Gradients, buffers and random generators are left as they were.

    Args:
        ranks: How many ranks will share the stages, which sets the unit of memory: a microbatch on
            a rank whose stages are all of the largest. By default the size of the group, or
            without one the number of stages.
        in_bytes: Count memory in bytes instead, and include the weights and their gradients.
        seconds: About how long to measure.
    """
    with some_process_group(), torch.enable_grad():
        team = Team(group, choose_device(device, group))

        def check() -> list[int]:
            if not 0 <= seconds < float("inf"):
                raise ArgumentError(f"seconds must be finite and not negative, not {seconds}")
            if ranks is not None and ranks < 1:
                raise ArgumentError(f"ranks must be positive, not {ranks}")
            return list(modules_by_stage(stages))

        placement = _share_out(team.together(check))
        last, batch = len(placement) - 1, Batch(inputs, target, keywords)
        own: dict[int, Stage] = {}

        def adopt() -> Call:
            for index, module in sorted(modules_by_stage(stages).items()):
                if placement[index] == team.rank:
                    own[index] = Stage(index, module, loss if index == last else None)
            settle(own.values(), team.device, move=device is not None)
            if last in own and (target is None or not callable(loss)):
                raise ArgumentError("profile needs a loss and a target for the last stage")
            return Call.of("profile", batch, own, {})

        check_calls(team, own, team.together(adopt))
        with undisturbed(own.values(), team.device), _setting_gradients_aside(list(own.values())):
            figures = _measure(team, placement, own, batch, seconds)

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


@contextlib.contextmanager
def _setting_gradients_aside(stages: list[Stage]) -> Iterator[None]:
    gradients = {weight: weight.grad for stage in stages for weight in stage.owned.parameters()}
    for weight in gradients:
        weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in gradients.items():
            weight.grad = gradient


def _measure(
    team: Team, placement: list[int], stages: dict[int, Stage], batch: Batch, seconds: float
) -> list[Figures]:
    batch = batch.map(lambda each: each.detach().requires_grad_(each.requires_grad))
    boundaries, values = trial_run(team, placement, stages, batch)
    routes = {index: Route(team, placement, stage, boundaries) for index, stage in stages.items()}

    def weigh(index: int) -> Figures:
        weights = stages[index].owned.parameters()
        resident = sum(weight.nbytes * (1 + weight.requires_grad) for weight in weights)
        return memory(routes[index], values[index], batch) | {"resident": resident}

    sizes = team.together(lambda: {index: weigh(index) for index in stages})
    try:
        times = team.gather(pass_times(team, placement, routes, batch, seconds))
    except BaseException:
        team.hang_up()
        raise
    transfers = transfer_times(team, placement, boundaries)
    return [
        sizes[rank][index] | times[rank][index] | {"transfer": transfers[index]}
        for index, rank in enumerate(placement)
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
