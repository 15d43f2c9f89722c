"""Training steps on two processes of one thread each, joined by gloo on loopback."""

import copy
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import mse_loss

from benchmarks.harness import Call, print_header, print_row, print_times, repeats, sized
from tilewright import pipeline
from tilewright._timing import format_time

MICROBATCHES = 8


def _join_and_run(rank: int, store: str, function: Callable[[], None]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if rank:
        sys.stdout = None
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    function()
    dist.destroy_process_group()


def on_two_ranks(function: Callable[[], None]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_join_and_run, (f"{folder}/store", function), nprocs=2)


def _seconds(call: Call) -> float:
    """Until both ranks have finished."""
    dist.barrier()
    start = time.perf_counter()
    call()
    dist.barrier()
    return time.perf_counter() - start


def median_times(calls: Sequence[Call], rounds: int) -> list[float]:
    """Both ranks must make the same number of calls, so no clock can decide it."""
    samples = [[_seconds(call) for call in calls] for _ in range(repeats(rounds))]
    return [statistics.median(each) for each in zip(*samples, strict=True)]


def _transformer(width: int, length: int, layers: int):
    """The layers, and a batch with one sequence for each microbatch."""
    model = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        for _ in range(layers)
    ]
    return model, *torch.randn(2, MICROBATCHES, length, width)


def _stages(layers: list[nn.Module], count: int) -> list[nn.Module]:
    size = len(layers) // count
    return [nn.Sequential(*layers[start : start + size]) for start in range(0, len(layers), size)]


def _race_pytorch(width: int, length: int, rounds: int) -> None:
    rank = dist.get_rank()
    layers, x, y = _transformer(width, length, 4)
    stages = _stages(layers, 2)
    module = copy.deepcopy(stages[rank])
    runner = pipeline.Runner(pipeline.build("1f1b", 2, MICROBATCHES), stages, mse_loss)
    peer = Schedule1F1B(PipelineStage(module, rank, 2, x.device), MICROBATCHES, mse_loss)

    def ours() -> None:
        stages[rank].zero_grad()
        runner.step(x, target=y)

    def theirs() -> None:
        module.zero_grad()
        peer.step(target=y, return_outputs=False) if rank else peer.step(x)

    median_times([ours, theirs], 1)
    for weight, other in zip(runner.parameters(), module.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, other.grad)
    print_times(f"width {width}, length {length}", median_times([ours, theirs], rounds))


def _overhead() -> None:
    print_header("1f1b step", "Runner", "PyTorch's `Schedule1F1B`")
    for width, length, rounds in sized([(64, 32, 41), (256, 64, 15), (256, 256, 7)], [(16, 4, 1)]):
        _race_pytorch(width, length, rounds)


def _predict_and_measure(plan, stages, x, y) -> tuple[float, float]:
    """The machine's speed drifts, so each profile is held against the steps around it."""
    runner = pipeline.Runner(plan, stages, mse_loss)
    unsplit = mse_loss(nn.Sequential(*stages)(x), y).item()
    assert math.isclose(runner.step(x, target=y), unsplit, rel_tol=1e-5), "the losses differ"
    before, pairs = _seconds(lambda: runner.step(x, target=y)), []
    for _ in range(repeats(5)):
        costs = pipeline.profile(stages, mse_loss, x[:1], target=y[:1], seconds=0)
        after = _seconds(lambda: runner.step(x, target=y))
        pairs.append((pipeline.simulate(plan, costs).makespan, (before + after) / 2))
        before = after
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]


def _prediction() -> None:
    print_header("Schedule", "Predicted", "Measured", "Error")
    layers, x, y = _transformer(*sized((256, 96), (16, 4)), 4)
    plans = {name: pipeline.build(name, 2, MICROBATCHES) for name in pipeline.NAMES}
    costs = pipeline.profile(_stages(layers, 2), mse_loss, x[:1], target=y[:1])
    plans["search, memory=4"] = pipeline.search(2, MICROBATCHES, costs, memory=4)
    for name, plan in plans.items():
        predicted, measured = _predict_and_measure(plan, _stages(layers, plan.stages), x, y)
        error = f"{predicted / measured - 1:+.1%}"
        print_row(name, format_time(predicted), format_time(measured), error)


def overhead() -> None:
    on_two_ranks(_overhead)


def prediction() -> None:
    on_two_ranks(_prediction)
