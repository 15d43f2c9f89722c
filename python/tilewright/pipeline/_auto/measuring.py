"""Measures the time and the memory of each part of a model that no cut can divide."""

import contextlib
import functools
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from tilewright._core.pipeline import Costs
from tilewright._torch_private.allocations import counting_bytes
from tilewright.pipeline._auto.chain import ForwardPass, Message
from tilewright.pipeline._auto.layers import tensor_in
from tilewright.pipeline._auto.model_stage import ModelStage
from tilewright.pipeline._auto.split_model import SplitModel
from tilewright.pipeline._runner.communicator import Communicator
from tilewright.pipeline._runner.profiling import now
from tilewright.pipeline._runner.stage_graph import StageGraph

Samples = dict[str, list[float]]  # of one part
_Part = tuple[ModelStage, Samples]
# Runs consecutive parts on a message, adds to their samples, and returns what the last one sends.
_Probe = Callable[[Sequence[_Part], Message], Message]

_SECONDS = 0.5
_MIN_SAMPLES = 3  # of each backward pass, over all ranks
_MAX_ROUNDS = 8
_MOST_UNDER_A_CAP = 4  # parts whose activations a measurement holds at once
_TRANSFERS = 3
_COPIES = 4  # of a trained weight: itself, its gradient, and Adam's two moments


class Measurements(NamedTuple):
    """The arguments of `partition`, in seconds and bytes."""

    costs: Costs
    checkpoint: list[float]
    temporary: list[float]


def sample_parts(
    split: SplitModel, starts: list[int], ranks: int, *, may_recompute: bool
) -> list[Samples]:
    """Every rank measures every part, so that they compete for the machine as they will later."""
    parts: list[_Part] = [
        (ModelStage(split, start, end), defaultdict(list)) for start, end in split.ranges(starts)
    ]

    def sweep(probe: _Probe, together: int = 1) -> None:
        message = Message()
        with split.trial():
            for start in range(0, len(parts), together):
                some = parts[start : start + together]
                with _having_gradients([stage for stage, _ in some]):
                    message = probe(some, message)

    sweep(_count_memory)  # this also warms up
    together = math.ceil(len(parts) / ranks)
    if may_recompute:
        sweep(_count_checkpoint)
        together = min(together, _MOST_UNDER_A_CAP)
    deadline = time.perf_counter() + _SECONDS
    for done in range(_MAX_ROUNDS):
        if done * ranks >= _MIN_SAMPLES and time.perf_counter() > deadline:
            break
        for is_split in (False, True):
            sweep(functools.partial(_time_passes, is_split=is_split), together)
    return [dict(samples) for _, samples in parts]


@contextlib.contextmanager
def _having_gradients(stages: list[ModelStage]) -> Iterator[None]:
    """All microbatches but the first add to gradients that are already there."""
    weights = [each for each in nn.ModuleList(stages).parameters() if each.requires_grad]
    for each in weights:
        each.grad = torch.zeros_like(each)
    yield
    for each in weights:
        each.grad = None


def _count_memory(parts: Sequence[_Part], received: Message) -> Message:
    ((stage, samples),) = parts
    split, batch = stage.split_model, stage.split_model.sample.copy()
    with counting_bytes(split.device) as forward:
        run = ForwardPass(stage, received, batch)
        run.results = None
    with counting_bytes(split.device) as first_half:
        gradients = run.graph.backward_input(run.graph.unit_gradients())
    with counting_bytes(split.device) as second_half:
        run.graph.backward_weight()
        del gradients
    # The next part counts the output as its input.
    saved, held = (max(sum(each) - run.sent.nbytes, 1) for each in (forward, forward + first_half))
    peak = max(itertools.accumulate(forward + first_half + second_half, initial=0))
    weights = [
        tensor_in(split.slots[n]) for n in split.flow.weights(stage.first_layer, stage.end_layer)
    ]
    figures = {
        "activations": saved,
        "held": held / saved,
        "temporary": max(peak - max(saved, held), 0),
        "resident": sum(w.nbytes * (_COPIES if w.requires_grad else 1) for w in weights),
        "sent": run.sent.nbytes,
    }
    for name, value in figures.items():
        samples[name].append(value)
    return run.sent


def _count_checkpoint(parts: Sequence[_Part], received: Message) -> Message:
    ((stage, samples),) = parts
    split, batch = stage.split_model, stage.split_model.sample.copy()
    layers = set(range(stage.first_layer, stage.end_layer))
    is_pure = layers.isdisjoint(split.flow.impure)
    recomputing = ModelStage(split, stage.first_layer, stage.end_layer, layers if is_pure else ())
    with counting_bytes(split.device) as forward:
        run = ForwardPass(recomputing, received, batch)
        run.results = None
    if is_pure:
        samples["checkpoint"].append(max(sum(forward) - run.sent.nbytes, 1))
    return run.sent


def _time_passes(parts: Sequence[_Part], message: Message, *, is_split: bool) -> Message:
    """Each kind of pass goes through all the parts, so the caches are as cold as in a stage."""
    device = parts[0][0].split_model.device
    runs: list[tuple[StageGraph, Samples]] = []
    marks: list[float] = []
    for stage, samples in parts:
        stage.mark_time = lambda: marks.append(now(device))
        run = ForwardPass(stage, message, stage.split_model.sample.copy())
        run.results, message = None, run.sent
        samples["forward"].append(marks[-1] - marks[0])
        marks.clear()
        runs.insert(0, (run.graph, samples))
    for name in ("backward_input", "backward_weight") if is_split else ("backward",):
        for graph, samples in runs:
            arguments = [] if name == "backward_weight" else [graph.unit_gradients()]
            start = now(device)
            getattr(graph, name)(*arguments)
            samples[name].append(now(device) - start)
    return message


def combine(comm: Communicator, by_rank: Sequence[list[Samples]]) -> Measurements:
    """The medians over all ranks' samples, and the times of transfers. All ranks call this."""
    parts = [
        {name: statistics.median(x for own in each for x in own[name]) for name in each[0]}
        for each in zip(*by_rank, strict=True)
    ]
    sizes = sorted({int(part["sent"]) for part in parts})
    own = [_time_transfer(comm, size) for size in sizes]
    transfers = dict(zip(sizes, map(max, comm.gather_numbers(*own)), strict=True))

    def column(name: str) -> list[float]:
        return [part[name] for part in parts]

    costs = Costs(
        column("forward"),
        column("backward_input"),
        column("backward_weight"),
        transfer=[transfers[int(size)] for size in column("sent")],
        held=column("held"),
        backward=column("backward"),
        activations=column("activations"),
        resident=column("resident"),
    )
    checkpoint = [part.get("checkpoint", part["activations"]) for part in parts]
    return Measurements(costs, checkpoint, column("temporary"))


def _time_transfer(comm: Communicator, size: int) -> float:
    """Every rank sends to the next at once. The quickest time has the least waiting in it."""
    sent, received = torch.zeros(2, size, dtype=torch.uint8, device=comm.device)
    sends = [(comm.rank + 1, sent)] if comm.rank + 1 < comm.size else []
    receives = [(comm.rank - 1, received)] if comm.rank > 0 else []
    times = []
    for _ in range(_TRANSFERS):
        start = now(comm.device)
        comm.exchange(sends, receives)
        times.append(now(comm.device) - start)
    return min(times)
