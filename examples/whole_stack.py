"""Train one transducer six times, switching on one more part of Tilewright each time.

The encoder is a transformer with Block Attention Residuals. Every run starts from the same weights
and sees the same batch of random features and labels, so all must follow the loss curve of the
first, which is plain PyTorch. Each has processes of its own, so that its memory can be measured.

    python examples/whole_stack.py [--small] [--steps 3]

Without --small the batch has the lengths of eight LibriSpeech utterances, and needs 6 GB.
"""

import argparse
import contextlib
import enum
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tilewright import nn, ops, pipeline
from tilewright.offload import Offloader

FEATURES, HEAD, BLOCK_SIZE, CLASSES = 80, 64, 4, 500  # the last class is the blank
LOSS_TOLERANCE = 1e-4  # relative


class Part(enum.IntEnum):
    """A run has its own part and all those before it."""

    NONE, GELU, ATTN_RES, JOINT, OFFLOAD, PIPELINE = range(6)


LABELS = ["plain PyTorch", "+ GELU", "+ Block AttnRes", "+ fused joint", "+ offload", "+ 2 ranks"]


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    lengths: list[tuple[int, int]]  # frames and labels
    budget: str  # for saved activations


FRAMES, COUNTS = (433, 288, 325, 342, 381, 360, 419, 396), (101, 73, 92, 83, 77, 73, 73, 77)
LIBRISPEECH = list(zip(FRAMES, COUNTS, strict=True))
FULL = Size(6, 512, LIBRISPEECH, "96MiB")
SMALL = Size(4, 192, [(frames // 3, labels // 3) for frames, labels in LIBRISPEECH], "8MiB")


class Attention(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, real[:, None, None])
        return self.out(heads.transpose(1, 2).flatten(2))


class MLP(torch.nn.Module):
    def __init__(self, width: int, part: Part) -> None:
        super().__init__()
        self.up, self.down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)
        self.gelu = nn.GELU("tanh") if part >= Part.GELU else torch.nn.GELU("tanh")

    def forward(self, x: Tensor, _real: Tensor) -> Tensor:
        return self.down(self.gelu(self.up(x)))


class Encoder(torch.nn.Module):
    def __init__(self, size: Size, part: Part) -> None:
        super().__init__()
        self.fused = part >= Part.ATTN_RES
        self.embed = torch.nn.Conv1d(FEATURES, size.width, 3, padding=1)
        self.layers = torch.nn.ModuleList()
        for _ in range(size.layers):
            self.layers.extend([Attention(size.width), MLP(size.width, part)])
        self.attn_res = nn.BlockAttnRes(size.width, len(self.layers), BLOCK_SIZE, output_norm=True)

    def forward(self, features: Tensor, frames: Tensor) -> Tensor:
        real = torch.arange(features.shape[1]) < frames[:, None]
        embedding = self.embed(features.mT).mT.contiguous()
        if not self.fused:
            return self.unfused(embedding, real)
        x = self.attn_res(embedding)
        for layer in self.layers:
            x = x.add(layer(x.hidden, real))
        return x.hidden

    def unfused(self, embedding: Tensor, real: Tensor) -> Tensor:
        sources = [embedding]
        for i, mix in enumerate(self.attn_res.mixes):
            hidden = ops.attn_res_reference(
                sources, mix.query, mix.norm_weight, output_weight=mix.output_weight
            )
            if i < len(self.layers):
                output = self.layers[i](hidden, real)
                sources.append(sources.pop() + output if i % BLOCK_SIZE else output)
        return hidden


class Predictor(torch.nn.Module):
    """Gives the joint its two inputs. It remembers only the last label."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.embed = torch.nn.Linear(width, width), torch.nn.Embedding(CLASSES, width)

    def forward(self, encoded: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.project(encoded), self.embed(F.pad(labels, (1, 0), value=CLASSES - 1))


def plain_rnnt_loss(logits: Tensor, labels: Tensor, frames: Tensor, counts: Tensor) -> Tensor:
    """A column of the lattice at a time: a path enters it with a label, and descends by blanks."""
    classes = torch.stack([torch.full_like(labels, CLASSES - 1), labels], -1)
    classes = torch.cat([classes, classes[:, -1:]], 1)[:, None].expand(-1, logits.shape[1], -1, -1)
    blanks, emissions = logits.log_softmax(-1).gather(-1, classes).double().unbind(-1)
    descents = (blanks.cumsum(1) - blanks).unbind(-1)
    columns = [descents[0]]
    for emission, descent in zip(emissions.unbind(-1), descents[1:], strict=False):
        columns.append((columns[-1] + emission - descent).logcumsumexp(1) + descent)
    endings = torch.stack(columns, -1) + blanks
    return -endings[torch.arange(len(labels)), frames - 1, counts].mean().float()


class Loss(torch.nn.Module):
    def __init__(self, width: int, part: Part) -> None:
        super().__init__()
        self.fused, self.joint = part >= Part.JOINT, nn.TransducerJoint(width, CLASSES)

    def forward(self, states: tuple[Tensor, Tensor], target: tuple[Tensor, ...]) -> Tensor:
        if self.fused:
            return self.joint(*states, *target)
        hidden = (states[0][:, :, None] + states[1][:, None]).relu_()
        return plain_rnnt_loss(self.joint.output(hidden), *target)


def random_batch(lengths: list[tuple[int, int]]) -> list[Tensor]:
    """Features, labels, and the lengths of both."""
    frames, counts = torch.tensor(lengths).T.contiguous()
    features = torch.randn(len(lengths), frames.max(), FEATURES)
    return [features, torch.randint(CLASSES - 1, (len(lengths), counts.max())), frames, counts]


def peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@dataclass(frozen=True)
class Result:
    losses: list[float]
    seconds: float  # a step
    growth: int  # of peak resident memory, in bytes

    def distance_from(self, other: "Result") -> float:
        return (torch.tensor(self.losses) / torch.tensor(other.losses) - 1).abs().max().item()


def train(size: Size, part: Part, steps: int, plan: pipeline.Schedule | None = None) -> Result:
    torch.manual_seed(0)
    model = encoder, predictor, loss = modules(size, part)
    tiny, batch = random_batch([(9, 3)] * len(size.lengths)), random_batch(size.lengths)
    offloader = Offloader(size.budget) if part >= Part.OFFLOAD else contextlib.nullcontext()

    def in_one_process(features: Tensor, labels: Tensor, frames: Tensor, counts: Tensor) -> Tensor:
        with offloader:
            value = loss(predictor(encoder(features, frames), labels), (labels, frames, counts))
        value.backward()
        return value

    def in_a_pipeline(features: Tensor, labels: Tensor, frames: Tensor, counts: Tensor) -> Tensor:
        return runner.step(features, target=(labels, frames, counts), frames=frames, labels=labels)

    if plan:
        model = runner = pipeline.Runner(plan, [encoder, predictor], loss, offloader=offloader)
    step = in_a_pipeline if plan else in_one_process
    optimiser = torch.optim.SGD(model.parameters(), lr=2e-4)

    step(*tiny)  # compiles the kernels, and makes the gradients
    before, losses, times = peak_memory(), [], []
    for _ in range(steps):
        start = time.perf_counter()
        optimiser.zero_grad(set_to_none=False)
        losses.append(step(*batch).item())
        optimiser.step()
        times.append(time.perf_counter() - start)
    return Result(losses, statistics.median(times), peak_memory() - before)


def modules(size: Size, part: Part) -> torch.nn.ModuleList:
    return torch.nn.ModuleList([Encoder(size, part), Predictor(size.width), Loss(size.width, part)])


def find_schedule(size: Size) -> pipeline.Schedule:
    """The encoder is one stage and the rest the other. A microbatch is one utterance."""
    *stages, loss = modules(size, Part.PIPELINE)
    features, labels, frames, counts = random_batch(size.lengths[:1])
    target = (labels, frames, counts)
    costs = pipeline.profile(stages, loss, features, target=target, frames=frames, labels=labels)
    return pipeline.search(2, len(size.lengths), costs, memory=2)


def as_rank(rank: int, meeting_place: str, work: Callable[[], object]) -> object:
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
    dist.init_process_group("gloo", meeting_place, rank=rank, world_size=2)
    try:
        return work()
    finally:
        dist.destroy_process_group()


def in_new_processes(count: int, work: Callable[[], object]) -> list:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])  # it is slow to import
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(count, context) as pool:
        if count == 1:
            return [pool.submit(work).result()]
        return list(pool.map(as_rank, range(2), [Path(folder, "ranks").as_uri()] * 2, [work] * 2))


def runs(size: Size, steps: int) -> Iterator[tuple[str, Result]]:
    """Each run's label and result. Of two ranks, that of the one with more memory."""
    for part, label in zip(Part, LABELS, strict=True):
        plan = (
            in_new_processes(2, partial(find_schedule, size))[0] if part == Part.PIPELINE else None
        )
        results = in_new_processes(2 if plan else 1, partial(train, size, part, steps, plan))
        yield label, max(results, key=lambda result: result.growth)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="a smaller model and batch")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be positive")
    print(f"{'':16}{'peak growth':>12}{'step':>9}   loss at each step")
    plain = None
    for label, result in runs(SMALL if options.small else FULL, options.steps):
        curve = "".join(f"{each:10.2f}" for each in result.losses)
        print(
            f"{label:16}{result.growth / 2**20:8.0f} MiB{result.seconds:7.2f} s{curve}", flush=True
        )
        plain = plain or result
        assert result.distance_from(plain) <= LOSS_TOLERANCE, "that is not plain PyTorch's curve"
    print("Every run follows plain PyTorch's loss curve.")


if __name__ == "__main__":
    main()
