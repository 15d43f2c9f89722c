"""The transducer losses and the fused joint, forward plus backward, beside torchaudio."""

import multiprocessing
import pathlib
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Call, print_header, print_row, print_times, process_bytes
from tilewright import ops
from tilewright._timing import format_time, median_times
from whole_stack import LIBRISPEECH

LOSS_SHAPES = [(8, 200, 50, 512), (4, 150, 20, 5000), (16, 150, 40, 28), (4, 1500, 300, 50)]
UNITS, CLASSES = 512, 500

Loss = Callable[..., Tensor]


def peer() -> Loss:
    try:
        from torchaudio.functional import rnnt_loss
    except ImportError:
        raise SystemExit("this benchmark needs its peer: pip install torchaudio") from None
    return rnnt_loss


def transcripts(lengths: Sequence[tuple[int, int]], classes: int, device: str) -> list[Tensor]:
    """Targets and both lengths. The last class is the blank."""
    frames, labels = torch.tensor(lengths, dtype=torch.int32).T.contiguous()
    targets = torch.randint(classes - 1, (len(lengths), int(labels.max())), dtype=torch.int32)
    return [x.to(device) for x in (targets, frames, labels)]


def step(loss: Loss, floats: Sequence[Tensor], integers: Sequence[Tensor]) -> Call:
    def call() -> tuple[Tensor, ...]:
        value = loss(*floats, *integers)
        return value.detach(), *torch.autograd.grad(value, floats)

    return call


def loss_inputs(shape: Sequence[int], device: str = "cpu") -> tuple[list[Tensor], list[Tensor]]:
    samples, frames, labels, classes = shape
    logits = torch.randn(samples, frames, labels + 1, classes, device=device, requires_grad=True)
    return [logits], transcripts([(frames, labels)] * samples, classes, device)


def joint_inputs(
    lengths: Sequence[tuple[int, int]], units: int, classes: int, device: str = "cpu"
) -> tuple[list[Tensor], list[Tensor]]:
    frames, labels = map(max, zip(*lengths, strict=True))
    states = [torch.randn(len(lengths), n, units, device=device) for n in (frames, labels + 1)]
    layer = torch.nn.Linear(units, classes, device=device)
    floats = [x.requires_grad_() for x in (*states, layer.weight, layer.bias)]
    return floats, transcripts(lengths, classes, device)


def unfused_joint(
    encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor, *integers: Tensor
) -> Tensor:
    hidden = (encoder[:, :, None] + predictor[:, None]).relu_()
    return peer()(torch.nn.functional.linear(hidden, weight, bias), *integers)


def _timed(call: Call) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def check(ours: Call, theirs: Call) -> float:
    """Gives the seconds that theirs took, which are too many to throw away."""
    seconds, expected = _timed(theirs)
    # torchaudio's float32 lattice is this far off on the longest samples.
    for a, b in zip(ours(), expected, strict=True):
        assert (a.to(b.device).float() - b).norm() <= 1e-2 * b.float().norm()
    return seconds


def loss() -> None:
    print_header("RNN-T loss, (B, T, U, V)", "`ops.rnnt_loss`", "torchaudio", "`logits.clone()`")
    for shape in LOSS_SHAPES:
        floats, integers = loss_inputs(shape)
        ours, theirs = (step(each, floats, integers) for each in (ops.rnnt_loss, peer()))
        slow = min(check(ours, theirs), _timed(theirs)[0])
        first, floor = median_times([ours, floats[0].detach().clone])
        print_times(str(shape), [first, slow, floor])


def _bare_products(cells: int, block: int) -> Call:
    """One layer's three products, `block` rows at a time, into memory that is already there."""
    hidden, logits = torch.randn(block, UNITS), torch.randn(block, CLASSES)
    weight, grad_weight = torch.randn(CLASSES, UNITS) / UNITS**0.5, torch.empty(CLASSES, UNITS)
    grad_hidden = torch.zeros_like(hidden)

    def call() -> None:
        for row in range(0, cells, block):
            x, y, grad_x = (each[: cells - row] for each in (hidden, logits, grad_hidden))
            torch.mm(x, weight.T, out=y)
            torch.mm(y.T, x, out=grad_weight)
            torch.mm(y, weight, out=grad_x)

    return call


def joint() -> None:
    floats, integers = joint_inputs(LIBRISPEECH, UNITS, CLASSES)
    cells = sum(t * (u + 1) for t, u in LIBRISPEECH)
    ours = step(ops.joint_rnnt_loss, floats, integers)
    slow = check(ours, step(unfused_joint, floats, integers))
    calls = {
        "`ops.joint_rnnt_loss`": ours,
        "with `skip_below=0`": step(partial(ops.joint_rnnt_loss, skip_below=0), floats, integers),
        "three bare matmuls": _bare_products(cells, cells),
        "the same in blocks that stay in the cache": _bare_products(cells, 1024),
    }
    rounds = [[_timed(call)[0] for call in calls.values()] for _ in range(5)]
    times = [*map(statistics.median, zip(*rounds, strict=True)), slow]
    print_header("Joint and loss", "time", "over the first", "over the bare matmuls")
    for name, each in zip([*calls, "PyTorch joint and torchaudio"], times, strict=True):
        print_row(name, format_time(each), f"{each / times[0]:.2f}x", f"{each / times[2]:.2f}x")


def _peak_growth(work: str, ours: bool, threads: int) -> int:
    """Bytes beyond the inputs. It runs in a fresh process, which has no freed memory to use."""
    torch.set_num_threads(threads)
    if work == "joint":
        function = ops.joint_rnnt_loss if ours else unfused_joint
        small, large = (joint_inputs(n, UNITS, CLASSES) for n in ([(30, 9)], LIBRISPEECH))
    else:
        function = ops.rnnt_loss if ours else peer()
        small, large = loss_inputs((1, 3, 2, 5)), loss_inputs(LOSS_SHAPES[0])
    step(function, *small)()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = process_bytes("VmRSS")
    if work == "no_grad":
        with torch.no_grad():
            function(*large[0], *large[1])
    else:
        step(function, *large)()
    return process_bytes("VmHWM") - before


def memory() -> None:
    samples, frames, labels, classes = LOSS_SHAPES[0]
    logits = samples * frames * (labels + 1) * classes * 4 / 2**20
    works = {
        "loss": f"loss of {logits:.0f} MiB of logits",
        "no_grad": "the same under `no_grad`",
        "joint": "joint and loss",
    }
    print_header("Peak memory beyond the inputs", "Tilewright", "with torchaudio")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for work, label in works.items():
            ours, theirs = (
                pool.apply(_peak_growth, (work, side, torch.get_num_threads())) / 2**20
                for side in (True, False)
            )
            print_row(label, f"{ours:.1f} MiB", f"{theirs:.0f} MiB ({theirs / ours:.1f}x)")
