"""The transducer loss and the fused joint on a GPU, forward plus backward."""

from functools import partial
from importlib.util import find_spec

import torch

from benchmarks import transducer
from benchmarks.harness import Call, print_header, print_row, race
from tilewright import ops
from tilewright._timing import median_times

# The "medium" batch of Flash RNN-T (arXiv:2610.23409), and its best speed and memory on an H100.
SAMPLES, UNITS, CLASSES, DROPOUT = 128, 640, 1024, 0.1
FRAMES, LABELS = (227, 244), (40, 96)
PUBLISHED_RATE, PUBLISHED_GIB, PUBLISHED_CELLS = 4230, 1.84, 2_300_131


def _waited(call: Call) -> Call:
    return lambda: (call(), torch.cuda.synchronize())


def loss() -> None:
    losses = {"`ops.rnnt_loss`": ops.rnnt_loss}
    if find_spec("torchaudio"):
        losses["torchaudio"] = transducer.peer()
    else:
        print("torchaudio is not installed, so it is left out.\n")
    print_header("RNN-T loss, (B, T, U, V)", *losses, "`logits.clone()`")
    for shape in [*transducer.LOSS_SHAPES, (32, 188, 90, 1024)]:
        floats, integers = transducer.loss_inputs(shape, "cuda")
        steps = [transducer.step(each, floats, integers) for each in losses.values()]
        on_cpu = transducer.step(ops.rnnt_loss, [floats[0].cpu()], [x.cpu() for x in integers])
        transducer.check(steps[0], on_cpu)
        race(str(shape), *map(_waited, [*steps, floats[0].detach().clone]))


def joint() -> None:
    # Long transcripts are the more common, which gives about as many cells as the published batch.
    frames = torch.randint(FRAMES[0], FRAMES[1] + 1, (SAMPLES,))
    labels = LABELS[0] + (LABELS[1] - LABELS[0]) * torch.linspace(0, 1, SAMPLES) ** 0.58
    lengths = list(zip(frames.tolist(), labels.round().int().tolist(), strict=True))
    floats, integers = transducer.joint_inputs(lengths, UNITS, CLASSES, "cuda")
    halves = [x.detach().half().requires_grad_() for x in floats]
    exact = partial(ops.joint_rnnt_loss, reduction="sum")
    transducer.check(*(transducer.step(exact, x, integers) for x in (halves, floats)))
    del floats

    print_header("Joint and loss, float16", "cells", "samples/s", "peak GiB")
    for skip_below in (1e-8, 0):
        fused = partial(ops.joint_rnnt_loss, dropout=DROPOUT, skip_below=skip_below)
        torch.cuda.reset_peak_memory_stats()
        (seconds,) = median_times([_waited(transducer.step(fused, halves, integers))])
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
