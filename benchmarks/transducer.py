"""The transducer losses and the fused joint, forward plus backward."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks import transducer_peers as peers
from benchmarks.harness import (
    Call,
    assert_near,
    memory_beside,
    print_header,
    print_row,
    print_times,
    sized,
    slow_times,
    small_pages,
    time_beside,
    timed,
)
from benchmarks.transducer_peers import DURATIONS, RNNT, TDT, Lattice, Loss
from tilewright import ops
from whole_stack import LIBRISPEECH, in_new_processes, peak_memory, reset_peak_memory, set_heap

Lengths = Sequence[tuple[int, int]]  # each sample's frames and labels
Batch = tuple[list[Tensor], list[Tensor]]  # floats and integers
Inputs = Callable[[Lengths], Batch]

LOSS_SHAPES = sized([(8, 200, 50, 512), (16, 150, 40, 28), (4, 1500, 300, 50)], [(2, 9, 4, 40)])
CHUNKS = sized((256, 1024, 4096), (16,))  # cells
TINY = [(9, 4), (7, 3)]

TOLERANCE = 1e-4
STOCK_TOLERANCE = 1e-2  # a float32 lattice is this far off on the longest samples


def transcripts(lengths: Lengths, classes: int, device: str) -> list[Tensor]:
    """Targets and both lengths. Labels leave room for the blank and for durations."""
    frames, labels = torch.tensor(lengths, dtype=torch.int32).T.contiguous()
    targets = torch.randint(classes - 1 - len(DURATIONS), (len(lengths), int(labels.max())))
    return [x.to(device, torch.int32) for x in (targets, frames, labels)]


def loss_inputs(lengths: Lengths, classes: int, device: str = "cpu") -> Batch:
    frames, labels = map(max, zip(*lengths, strict=True))
    logits = torch.randn(len(lengths), frames, labels + 1, classes, device=device)
    return [logits.requires_grad_()], transcripts(lengths, classes, device)


def joint_inputs(lengths: Lengths, units: int, classes: int, device: str = "cpu") -> Batch:
    frames, labels = map(max, zip(*lengths, strict=True))
    states = [torch.randn(len(lengths), n, units, device=device) for n in (frames, labels + 1)]
    layer = torch.nn.Linear(units, classes, device=device)
    floats = [x.requires_grad_() for x in (*states, layer.weight, layer.bias)]
    return floats, transcripts(lengths, classes, device)


def step(loss: Loss, floats: Sequence[Tensor], integers: Sequence[Tensor]) -> Call:
    def call() -> tuple[Tensor, ...]:
        value = loss(*floats, *integers)
        return value.detach(), *torch.autograd.grad(value, floats)

    return call


def checked_steps(losses: Sequence[Loss], batch: Batch) -> list[Call]:
    """Each has run once, and agrees with the first."""
    first, *others = steps = [step(each, *batch) for each in losses]
    expected = first()
    for other in others:
        assert_near(other(), expected, TOLERANCE)
    return steps


def _stock_seconds(loss: Loss, ours: Call, inputs: Inputs, batch: Batch) -> float:
    """It is slow, so one call is both timed and checked."""
    step(loss, *inputs(TINY))()
    with small_pages():
        seconds, found = timed(step(loss, *batch))
    assert_near(found, ours(), STOCK_TOLERANCE)
    return seconds


def _measure_growth(loss: Loss, inputs: Inputs, lengths: Lengths) -> int:
    set_heap(gives_back=True)
    step(loss, *inputs(TINY))()
    call = step(loss, *inputs(lengths))
    before = reset_peak_memory()
    call()
    return peak_memory() - before


def growth(loss: Loss, inputs: Inputs, lengths: Lengths) -> int:
    """Peak bytes beyond the inputs, in a new process, which has no freed memory to use."""
    return in_new_processes(1, partial(_measure_growth, loss, inputs, lengths))[0]


def _loss_times(ours: Loss, lattice: Lattice, stock: Loss, shape: Sequence[int]) -> list[float]:
    samples, frames, labels, classes = shape
    inputs = partial(loss_inputs, classes=classes)
    (logits,), _ = batch = inputs([(frames, labels)] * samples)
    steps = checked_steps([ours, lattice.compiled(logits), lattice.eager()], batch)
    times = slow_times([*steps, logits.detach().clone], rounds=5)
    return [*times, _stock_seconds(stock, steps[0], inputs, batch)]


def _print_loss_memory(ours: Loss, lattice: Lattice, stock: Loss, shape: Sequence[int]) -> None:
    samples, frames, labels, classes = shape
    batch = partial(loss_inputs, classes=classes), [(frames, labels)] * samples
    first, eager, last = (growth(each, *batch) for each in (ours, lattice.eager(), stock))
    gradient = samples * frames * (labels + 1) * classes * 4
    cells = [memory_beside(each, first) for each in (eager, gradient, last)]
    print_row(f"peak growth, {shape}", f"{first / 2**20:.0f} MiB", "not measured", *cells)


def _loss_table(title: str, stock_name: str, shapes: Sequence[Sequence[int]], *losses) -> None:
    columns = "Tilewright", "`torch.compile`", "eager", "floor: `clone`", f"stock: {stock_name}"
    print_header(f"{title} loss, (B, T, U, V)", *columns)
    for shape in shapes:
        print_times(str(shape), _loss_times(*losses, shape))
    _print_loss_memory(*losses, shapes[0])


def tuned_chunk(lattice: Lattice, recompute: bool, batch: Batch, chunks: Sequence[int]) -> int:
    """The fastest. With `recompute`, whose aim is memory, the smallest within 5% of that."""
    times = slow_times([step(lattice.joint(chunk, recompute), *batch) for chunk in chunks], 2)
    limit = min(times) * (1.05 if recompute else 1)
    return min(chunk for chunk, time in zip(chunks, times, strict=True) if time <= limit)


def bare_products(cells: int, units: int, classes: int, block: int, count: int) -> Call:
    """The first `count` of a layer's three products, into memory that is already there."""
    hidden, logits = torch.randn(block, units), torch.randn(block, classes)
    weight, grad_weight = torch.randn(2, classes, units)
    grad_hidden = torch.zeros_like(hidden)

    def call() -> None:
        for row in range(0, cells, block):
            x, y, grad_x = (each[: cells - row] for each in (hidden, logits, grad_hidden))
            for a, b, out in [(x, weight.T, y), (y.T, x, grad_weight), (y, weight, grad_x)][:count]:
                torch.mm(a, b, out=out)

    return call


def _joint_table(
    ours: Loss,
    lattice: Lattice,
    stock: tuple[str, Loss],
    lengths: Lengths,
    units: int,
    classes: int,
) -> None:
    inputs = partial(joint_inputs, units=units, classes=classes)
    batch, sample = inputs(lengths), inputs([(min(lengths[0][0], 160), lengths[0][1])])
    losses = {"`joint_rnnt_loss`, exact": partial(ours, skip_below=0), "the same, skipping": ours}
    chunks = [tuned_chunk(lattice, recompute, sample, CHUNKS) for recompute in (False, True)]
    losses[f"PyTorch, in chunks of {chunks[0]}"] = lattice.joint(chunks[0], recompute=False)
    losses[f"checkpointed, in chunks of {chunks[1]}"] = lattice.joint(chunks[1], recompute=True)
    steps = checked_steps(list(losses.values()), batch)

    cells = sum(t * (u + 1) for t, u in lengths)
    floors = {"floor when exact: three products": 3, "floor when skipping: one product": 1}
    bare = [bare_products(cells, units, classes, chunks[0], count) for count in floors.values()]
    times = dict(zip([*losses, *floors], slow_times([*steps, *bare]), strict=True))
    name = f"stock: padded joint and {stock[0]}"
    losses[name] = partial(peers.padded_joint, stock[1])
    times[name] = _stock_seconds(losses[name], steps[0], inputs, batch)
    growths = {name: growth(loss, inputs, lengths) for name, loss in losses.items()}

    print_header(f"Joint and loss, H {units}, V {classes}", "time", "peak growth")
    exact = next(iter(losses))
    for name, seconds in times.items():
        memory = memory_beside(growths[name], growths[exact]) if name in growths else ""
        print_row(name, time_beside(seconds, times[exact]), memory)


def loss() -> None:
    _loss_table("RNN-T", "torchaudio", LOSS_SHAPES, ops.rnnt_loss, RNNT, peers.torchaudio_loss)


def joint() -> None:
    sizes = sized((LIBRISPEECH, 512, 500), (TINY, 16, 40))
    _joint_table(ops.joint_rnnt_loss, RNNT, ("torchaudio", peers.torchaudio_loss), *sizes)


def parakeet() -> None:
    """The head of Parakeet TDT: its loss given the logits, and then with its joint."""
    samples, frames, labels, units, classes = sized((2, 100, 30, 640, 8198), (2, 9, 4, 16, 40))
    stock = "transformers", peers.transformers_loss
    ours, shape = partial(ops.tdt_loss, durations=DURATIONS), (samples, frames, labels, classes)
    _loss_table("TDT", stock[0], [shape], ours, TDT, stock[1])
    print()
    ours = partial(ops.joint_rnnt_loss, durations=DURATIONS)
    _joint_table(ours, TDT, stock, [(frames, labels)] * samples, units, classes)
