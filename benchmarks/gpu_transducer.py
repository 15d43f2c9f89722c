"""The transducer loss and the fused joint on a GPU, forward plus backward."""

from functools import partial
from importlib.util import find_spec

import torch

from benchmarks import transducer
from benchmarks.gpu_offload import peak_growth
from benchmarks.harness import (
    Call,
    assert_near,
    fast_times,
    memory_beside,
    print_header,
    print_row,
    race,
    sized,
    time_beside,
)
from benchmarks.transducer_peers import RNNT, torchaudio_loss
from tilewright import ops

# The "medium" batch of Flash RNN-T (arXiv:2610.23409), and its best speed and memory on an H100.
SAMPLES, UNITS, CLASSES = sized((128, 640, 1024), (2, 16, 40))
DROPOUT = 0.1
FRAMES, LABELS = (227, 244), (40, 96)
PUBLISHED_RATE, PUBLISHED_GIB, PUBLISHED_CELLS = 4230, 1.84, 2_300_131

HALF_TOLERANCE = 1e-2


def _waited(call: Call) -> Call:
    return lambda: (call(), torch.cuda.synchronize())


def loss() -> None:
    stock = [torchaudio_loss] if find_spec("torchaudio") else []
    peers = "`torch.compile`", "eager", "floor: `clone`", *["stock: torchaudio"] * len(stock)
    print_header("RNN-T loss, (B, T, U, V)", "`ops.rnnt_loss`", *peers)
    for shape in [*transducer.LOSS_SHAPES, *sized([(32, 188, 90, 1024)], [])]:
        samples, frames, labels, classes = shape
        batch = transducer.loss_inputs([(frames, labels)] * samples, classes, "cuda")
        (logits,), _ = batch
        losses = [ops.rnnt_loss, RNNT.compiled(logits), RNNT.eager()]
        steps = [*transducer.checked_steps(losses, batch), logits.detach().clone]
        for each in stock:
            steps.append(transducer.step(each, *batch))
            assert_near(steps[-1](), steps[0](), transducer.STOCK_TOLERANCE)
        race(str(shape), *map(_waited, steps))


def _beside_pytorch(halves: list[torch.Tensor], integers: list[torch.Tensor]) -> None:
    """Without dropout, so that the results can be compared. A chunk is a sample, or nearly."""
    losses = {
        "`joint_rnnt_loss`, exact": partial(ops.joint_rnnt_loss, skip_below=0),
        "the same, skipping": ops.joint_rnnt_loss,
        "PyTorch, in chunks": RNNT.joint(1 << 15, recompute=False),
        "checkpointed, in chunks": RNNT.joint(1 << 15, recompute=True),
    }
    steps = [_waited(transducer.step(each, halves, integers)) for each in losses.values()]
    costs = [each(*(x.detach() for x in halves), *integers) for each in losses.values()]
    assert_near(costs, costs[:1] * len(costs), HALF_TOLERANCE)
    times, peaks = fast_times(steps), [peak_growth(step) for step in steps]
    print_header("Joint and loss, float16", "time", "peak growth")
    for name, time, peak in zip(losses, times, peaks, strict=True):
        print_row(name, time_beside(time, times[0]), memory_beside(peak, peaks[0]))


def joint() -> None:
    # Long transcripts are the more common, which gives about as many cells as the published batch.
    frames = torch.randint(FRAMES[0], FRAMES[1] + 1, (SAMPLES,))
    labels = LABELS[0] + (LABELS[1] - LABELS[0]) * torch.linspace(0, 1, SAMPLES) ** 0.58
    lengths = list(zip(frames.tolist(), labels.round().int().tolist(), strict=True))
    floats, integers = transducer.joint_inputs(lengths, UNITS, CLASSES, "cuda")
    halves = [x.detach().half().requires_grad_() for x in floats]
    exact = partial(ops.joint_rnnt_loss, reduction="sum")
    assert_near(*(transducer.step(exact, x, integers)() for x in (halves, floats)), HALF_TOLERANCE)
    del floats
    _beside_pytorch(halves, integers)

    print()
    print_header("The same with dropout", "cells", "samples/s", "peak GiB")
    for skip_below in (0, 1e-8):
        fused = partial(ops.joint_rnnt_loss, dropout=DROPOUT, skip_below=skip_below)
        torch.cuda.reset_peak_memory_stats()
        (seconds,) = fast_times([_waited(transducer.step(fused, halves, integers))])
        cells = sum(t * (u + 1) for t, u in lengths)
        peak = torch.cuda.max_memory_allocated() / 2**30
        print_row(f"`skip_below={skip_below}`", cells, f"{SAMPLES / seconds:.0f}", f"{peak:.2f}")
    print_row("best published, on an H100", PUBLISHED_CELLS, PUBLISHED_RATE, PUBLISHED_GIB)


def main() -> None:
    torch.manual_seed(0)
    joint()
    print()
    loss()


if __name__ == "__main__":
    main()
