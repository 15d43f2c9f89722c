"""Measures real stages, with the code that the Runner would run them with."""

import collections
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from tilewright._core.pipeline import Costs
from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.agreement import Call, check_calls
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.boundary import Boundary, Values, trial_run
from tilewright.pipeline._runner.passage import Passage, Route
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
from tilewright.pipeline._runner.torch_private import counting_bytes, some_process_group

_FEWEST_ROUNDS = 3
_ROUND_TRIPS = 7

_Meter = Callable[[str], AbstractContextManager[Any]]  # measures a block, under a name
_Figures = dict[str, float]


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
            boundaries, values = zip(*trial_run(team, placement, own, batch), strict=True)
            trials = [
                _Trial(Route(team, placement, own[i], boundaries), values[i], batch) for i in own
            ]
            measured = team.together(lambda: _measure(trials, team.device, seconds))
        transfers = _transfer_times(team, placement, boundaries)

    figures = [measured[rank][index] for index, rank in enumerate(placement)]
    ranks = ranks or (team.size if team.size > 1 else len(placement))
    return _costs(figures, transfers, None if in_bytes else len(placement) / ranks)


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


class _Trial:
    """A stage with its real inputs, and no neighbours."""

    def __init__(self, route: Route, values: Values, batch: Batch) -> None:
        self.stage, self._route = route.stage, route
        variables, constants = route.before.separate(values, route.stage.index - 1)
        self._inputs = [each.detach() for each in variables + constants]
        self._batch = batch.map(lambda each: each.detach().requires_grad_(each.requires_grad))

    def run(self, meter: _Meter, *, split: bool) -> None:
        with meter("forward"):
            passage = Passage(self._route)
            for receive, value in zip(passage.receive_inputs(), self._inputs, strict=True):
                receive.tensor.detach().copy_(value)
            passage.forward(self._batch, 1.0)
        with meter("backward_input" if split else "backward"):
            for receive in passage.receive_gradients():
                receive.tensor.fill_(1e-3)
            (Passage.backward_input if split else Passage.backward)(passage)
        if split:
            with meter("backward_weight"):
                passage.backward_weight()
                del passage


def _measure(trials: list[_Trial], device: torch.device, seconds: float) -> dict[int, _Figures]:
    for trial in trials:  # warms up, and allocates the gradients
        trial.run(lambda name: contextlib.nullcontext(), split=True)
    times = _times(trials, device, seconds)
    figures = {}
    for trial, own_times in zip(trials, times, strict=True):
        growth = _memory_growth(trial, device)
        weights = list(trial.stage.owned.parameters())
        figures[trial.stage.index] = own_times | {
            "activations": max(growth["forward"], 0),
            "kept": max(growth["forward"] + growth["backward_input"], 0),
            "resident": sum(weight.nbytes * (1 + weight.requires_grad) for weight in weights),
        }
    return figures


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _times(trials: list[_Trial], device: torch.device, seconds: float) -> list[_Figures]:
    samples: list[dict[str, list[float]]] = [collections.defaultdict(list) for _ in trials]

    @contextlib.contextmanager
    def stopwatch(own: dict[str, list[float]], name: str) -> Iterator[None]:
        start = _now(device)
        yield
        own[name].append(_now(device) - start)

    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for trial, own in zip(trials, samples, strict=True):
            for split in (False, True):
                trial.run(functools.partial(stopwatch, own), split=split)
        rounds += 1
    return [{name: statistics.median(each) for name, each in own.items()} for own in samples]


def _memory_growth(trial: _Trial, device: torch.device) -> _Figures:
    """The bytes that each pass allocates, less those that it frees."""
    growth: _Figures = {}

    @contextlib.contextmanager
    def gauge(name: str) -> Iterator[None]:
        with counting_bytes(device) as changes:
            yield
        growth[name] = sum(changes)

    trial.run(gauge, split=True)
    return growth


def _transfer_times(
    team: Team, placement: Sequence[int], boundaries: Sequence[Boundary]
) -> list[float]:
    """For each stage, half a round trip of what it sends forward, or the last one back."""
    own = {}
    for index, boundary in enumerate(boundaries[1:]):
        pair = placement[index : index + 2]
        if team.rank in pair and pair[0] != pair[1]:
            peer = pair[pair[0] == team.rank]
            load = [(peer, spec.empty(team.device).detach()) for spec in boundary.specs if spec]
            trips = []
            for _ in range(_ROUND_TRIPS):
                start = _now(team.device)
                for sender in pair:
                    team.exchange(*((load, []) if sender == team.rank else ([], load)))
                trips.append(_now(team.device) - start)
            own[index] = statistics.median(trips) / 2
    gathered = team.gather(own)
    times = [gathered[rank].get(index, 0.0) for index, rank in enumerate(placement[:-1])]
    return times + (times[-1:] or [0.0])


def _costs(figures: list[_Figures], transfers: list[float], stages_a_rank: float | None) -> Costs:
    """Memory is in bytes if `stages_a_rank` is None."""
    column = {name: [each[name] for each in figures] for name in figures[0]}
    sizes = column["activations"]
    unit = 1.0 if stages_a_rank is None else (max(sizes) or 1.0) * stages_a_rank
    return Costs(
        column["forward"],
        column["backward_input"],
        column["backward_weight"],
        transfers,
        [kept / size if size else 0.0 for kept, size in zip(column["kept"], sizes, strict=True)],
        backward=column["backward"],
        activations=[size / unit for size in sizes],
        resident=column["resident"] if stages_a_rank is None else 0.0,
        per_stage=True,
    )
