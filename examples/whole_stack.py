"""Train one transducer in tuned PyTorch, and then with more and more of Tilewright.

The encoder is a transformer with Block Attention Residuals. Every run starts from the same weights
and sees the same batch of random features and labels, so all must follow one loss curve. Each has
processes of its own, so that its memory can be measured.

The first two runs are PyTorch at its fastest and at its leanest. Their joint leaves out the padding
and works in chunks, and they get the huge pages and the small heap that Tilewright arranges itself.

    python examples/whole_stack.py [--small] [--steps 3] [--threads N] [--compile]

Without --small the batch has the lengths of four LibriSpeech utterances, and needs 2 GB.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tilewright import nn, ops, pipeline
from tilewright.offload import Offloader

FEATURES, HEAD, BLOCK_SIZE, CLASSES = 80, 64, 4, 500  # the last class is the blank
EPS = 1e-6
LOSS_TOLERANCE = 1e-4  # relative


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    lengths: list[tuple[int, int]]  # frames and labels
    budget: str  # for saved activations


LIBRISPEECH = [(433, 101), (288, 73), (325, 92), (342, 83)]
FULL = Size(6, 512, LIBRISPEECH, "32MiB")
SMALL = Size(4, 192, [(frames // 2, labels // 3) for frames, labels in LIBRISPEECH], "6MiB")


# What it takes to do well without Tilewright. The benchmarks use these as peers too.


def unstacked_attn_res(
    sources: list[Tensor], query: Tensor, norm_weight: Tensor, output_weight: Tensor | None = None
) -> Tensor:
    """Attention residuals that make no stacked or normalised copy of the sources."""
    query, width = query * norm_weight, len(query)
    if torch.compiler.is_compiling():  # which fuses these sums, and would not fuse a product
        moments = [((v * query).sum(-1), v.square().sum(-1)) for v in sources]
    else:
        moments = [(v @ query, v.norm(dim=-1).square()) for v in sources]
    scores = [product * torch.rsqrt(squares / width + EPS) for product, squares in moments]
    weights = torch.stack(scores).softmax(0).unsqueeze(-1).unbind()
    mix = weights[0] * sources[0]
    for weight, source in zip(weights[1:], sources[1:], strict=True):
        mix = mix.addcmul_(weight, source)
    return mix if output_weight is None else F.rms_norm(mix, (width,), output_weight, EPS)


class Pick(torch.autograd.Function):
    """`logits.log_softmax(-1).gather(-1, classes)`, whose gradient reuses the saved tensor."""

    @staticmethod
    def forward(ctx, logits: Tensor, classes: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1)
        ctx.save_for_backward(log_probs, classes)
        return log_probs.gather(-1, classes)

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, None]:
        log_probs, classes = ctx.saved_tensors
        return log_probs.exp_().mul_(-grad.sum(-1, True)).scatter_add_(-1, classes, grad), None


def blank_and_label(labels: Tensor, blank: int) -> Tensor:
    """(B, U + 1, 2): the classes by which a path can leave each column of the lattice."""
    following = F.pad(labels.long(), (0, 1))
    return torch.stack([torch.full_like(following, blank), following], -1)


def without_subnormal_gradients(scores: Tensor) -> Tensor:
    """Unlikely cells have tiny gradients, and many processors are very slow on subnormals."""
    if scores.requires_grad:
        scores.register_hook(lambda grad: F.hardshrink(grad, 1e-25))
    return scores


def lattice_loss(scores: Tensor, frames: Tensor, counts: Tensor) -> Tensor:
    """RNN-T from the (B, T, U + 1, 2) log-probabilities of `blank_and_label`.

    It goes a column at a time: a path enters one with a label, and descends it by blanks.
    """
    blanks, emissions = without_subnormal_gradients(scores).double().unbind(-1)
    descents = (blanks.cumsum(1) - blanks).unbind(-1)
    columns = [descents[0]]
    for emission, descent in zip(emissions.unbind(-1), descents[1:], strict=False):
        columns.append((columns[-1] + emission - descent).logcumsumexp(1) + descent)
    endings = torch.stack(columns, -1) + blanks
    return -endings[torch.arange(len(frames)), frames - 1, counts].mean().float()


def chunked_joint(
    *batch: Tensor,
    chunk: int = 1024,
    recompute: bool = False,
    classes_of: Callable[[Tensor, int], Tensor] = blank_and_label,
    lattice: Callable[..., Tensor] = lattice_loss,
) -> Tensor:
    """Takes what `ops.joint_rnnt_loss` takes, and goes through the real cells `chunk` at a time."""
    encoder, predictor, weight, bias, labels, frames, counts = batch

    def score(encoded: Tensor, predicted: Tensor, classes: Tensor) -> Tensor:
        logits = F.linear((encoded[:, None] + predicted).relu_(), weight, bias)
        return Pick.apply(logits, classes.expand(len(encoded), -1, -1))

    if recompute:
        score = partial(checkpoint, score, use_reentrant=False, preserve_rng_state=False)
    samples, lengths = [], (frames.tolist(), (counts + 1).tolist())
    for encoded, predicted, classes, rows, columns in zip(
        encoder, predictor, classes_of(labels, len(weight) - 1), *lengths, strict=True
    ):
        chunks = encoded[:rows].split(max(chunk // columns, 1))
        scores = torch.cat([score(each, predicted[:columns], classes[:columns]) for each in chunks])
        samples.append(F.pad(scores, (0, 0, 0, len(predicted) - columns, 0, len(encoded) - rows)))
    return lattice(torch.stack(samples), frames, counts)


@dataclass(frozen=True)
class Run:
    label: str
    gelu: type[torch.nn.Module] = torch.nn.GELU
    mix: Callable[..., Tensor] | None = unstacked_attn_res  # None leaves it to nn.BlockAttnRes
    joint: Callable[..., Tensor] = chunked_joint
    checkpointed: bool = False
    offloaded: bool = False
    stock_heap: bool = False
    ranks: int = 1


FASTEST = Run("PyTorch")
LEANEST = Run("checkpointed", joint=partial(chunked_joint, recompute=True), checkpointed=True)
KERNELS = Run("GELU, AttnRes", gelu=nn.GELU, mix=None)
FUSED = replace(KERNELS, label="+ exact joint", joint=partial(ops.joint_rnnt_loss, skip_below=0))
OFFLOADED = replace(FUSED, label="+ offload", offloaded=True, stock_heap=True)
SKIPPING = replace(OFFLOADED, label="+ skipping", joint=ops.joint_rnnt_loss)
PIPELINED = replace(SKIPPING, label="+ 2 ranks", ranks=2)
RUNS = [FASTEST, LEANEST, KERNELS, FUSED, OFFLOADED, SKIPPING, PIPELINED]


class Attention(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, real[:, None, None])
        return self.out(heads.transpose(1, 2).flatten(2))


class MLP(torch.nn.Module):
    def __init__(self, width: int, run: Run) -> None:
        super().__init__()
        self.up, self.down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)
        self.gelu = run.gelu("tanh")

    def forward(self, x: Tensor, _real: Tensor) -> Tensor:
        return self.down(self.gelu(self.up(x)))


class Encoder(torch.nn.Module):
    def __init__(self, size: Size, run: Run) -> None:
        super().__init__()
        self.run = run
        self.embed = torch.nn.Conv1d(FEATURES, size.width, 3, padding=1)
        self.layers = torch.nn.ModuleList()
        for _ in range(size.layers):
            self.layers.extend([Attention(size.width), MLP(size.width, run)])
        self.attn_res = nn.BlockAttnRes(
            size.width, len(self.layers), BLOCK_SIZE, output_norm=True, two_phase=True
        )

    def forward(self, features: Tensor, frames: Tensor) -> Tensor:
        real = torch.arange(features.shape[1]) < frames[:, None]
        embedding = self.embed(features.mT).mT.contiguous()
        if self.run.mix:
            return self.unfused(embedding, real)
        x = self.attn_res(embedding)
        for layer in self.layers:
            x = x.add(layer(x.hidden, real))
        return x.hidden

    def unfused(self, embedding: Tensor, real: Tensor) -> Tensor:
        def mixed(i: int, *sources: Tensor) -> Tensor:
            mix = self.attn_res.mixes[i]
            return self.run.mix(sources, mix.query, mix.norm_weight, mix.output_weight)

        def layer(i: int, *sources: Tensor) -> Tensor:
            return self.layers[i](mixed(i, *sources), real)

        if self.run.checkpointed:
            layer = partial(checkpoint, layer, use_reentrant=False, preserve_rng_state=False)
        sources = [embedding]
        for i in range(len(self.layers)):
            output = layer(i, *sources)
            sources.append(sources.pop() + output if i % BLOCK_SIZE else output)
        return mixed(-1, *sources)


class Predictor(torch.nn.Module):
    """Gives the joint its two inputs. It remembers only the last label."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.embed = torch.nn.Linear(width, width), torch.nn.Embedding(CLASSES, width)

    def forward(self, encoded: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.project(encoded), self.embed(F.pad(labels, (1, 0), value=CLASSES - 1))


class Loss(torch.nn.Module):
    def __init__(self, width: int, run: Run) -> None:
        super().__init__()
        self.joint, self.output = run.joint, torch.nn.Linear(width, CLASSES)

    def forward(self, states: tuple[Tensor, Tensor], target: tuple[Tensor, ...]) -> Tensor:
        return self.joint(*states, self.output.weight, self.output.bias, *target)


def modules(size: Size, run: Run) -> torch.nn.ModuleList:
    return torch.nn.ModuleList([Encoder(size, run), Predictor(size.width), Loss(size.width, run)])


def random_batch(lengths: list[tuple[int, int]]) -> list[Tensor]:
    """Features, labels, and the lengths of both."""
    frames, counts = torch.tensor(lengths).T.contiguous()
    features = torch.randn(len(lengths), frames.max(), FEATURES)
    return [features, torch.randint(CLASSES - 1, (len(lengths), counts.max())), frames, counts]


def set_heap(gives_back: bool) -> None:
    """Has glibc give freed blocks back, which saves memory, or keep them, which saves time.

    The first is `MALLOC_MMAP_THRESHOLD_=131072`. The second is where its stock setting drifts to.
    """
    if sys.platform == "linux":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 128 << 10 if gives_back else 32 << 20)
        libc.mallopt(trim_threshold, 128 << 10 if gives_back else 64 << 20)


def peak_memory() -> int:
    if sys.platform == "linux":  # where getrusage also counts the program that started this one
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_memory() -> int:
    """Lowers the peak to what is in use, where the system can, and returns it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


@dataclass(frozen=True)
class Result:
    losses: list[float]
    seconds: float  # a step
    growth: int  # of peak resident memory, in bytes

    def distance_from(self, other: "Result") -> float:
        expected = torch.tensor(other.losses[: len(self.losses)])
        return (torch.tensor(self.losses) / expected - 1).abs().max().item()


def train(size: Size, run: Run, steps: int, plan: pipeline.Schedule | None = None) -> Result:
    """The time is that of the best step after the first.

    The offloader trims the heap. To match that, a run without it has its memory measured in the
    first step, with a heap that gives blocks back, and is then timed with one that keeps them.
    """
    if not run.stock_heap:
        set_heap(gives_back=True)
    torch.manual_seed(0)
    model = encoder, predictor, loss = modules(size, run)
    tiny, batch = random_batch([(9, 3)] * len(size.lengths)), random_batch(size.lengths)
    offloader = Offloader(size.budget) if run.offloaded else contextlib.nullcontext()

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
    optimiser = torch.optim.SGD(model.parameters(), lr=2e-4, fused=True)

    torch.compiler.set_stance("force_eager")  # the compiler's memory is not the step's
    step(*tiny)  # compiles the kernels, and makes the gradients
    before, losses, times, peaks = reset_peak_memory(), [], [], []
    for _ in range(steps):
        start = time.perf_counter()
        optimiser.zero_grad(set_to_none=False)
        losses.append(step(*batch).item())
        optimiser.step()
        times.append(time.perf_counter() - start)
        peaks.append(peak_memory())
        torch.compiler.set_stance("default")
        if not run.stock_heap:
            set_heap(gives_back=False)
    return Result(losses, min(times[1:] or times), peaks[-1 if run.stock_heap else 0] - before)


def find_schedule(size: Size, run: Run) -> pipeline.Schedule:
    """The encoder is one stage and the rest the other. A microbatch is one utterance."""
    *stages, loss = modules(size, run)
    features, labels, frames, counts = random_batch(size.lengths[:1])
    target = (labels, frames, counts)
    costs = pipeline.profile(stages, loss, features, target=target, frames=frames, labels=labels)
    return pipeline.search(2, len(size.lengths), costs, memory=2)


def as_rank(meeting_place: str, work: Callable[[], object], rank: int) -> object:
    dist.init_process_group("gloo", meeting_place, rank=rank, world_size=2)
    try:
        return work()
    finally:
        dist.destroy_process_group()


def in_new_processes(count: int, work: Callable[[], object]) -> list:
    """One process or two ranks, which share this one's number of threads."""
    # A launch asks for huge pages for its outputs. This has PyTorch do so for all large tensors.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])  # it is slow to import
    threads = max(torch.get_num_threads() // count, 1)
    pool = ProcessPoolExecutor(count, context, torch.set_num_threads, (threads,))
    with tempfile.TemporaryDirectory() as folder, pool:
        if count == 1:
            return [pool.submit(work).result()]
        return list(pool.map(partial(as_rank, Path(folder, "ranks").as_uri(), work), range(2)))


def compile_and_train(size: Size, run: Run, steps: int) -> Result:
    return train(size, replace(run, mix=torch.compile(run.mix, dynamic=False)), steps)


def runs(size: Size, steps: int, compiled: bool = False) -> Iterator[tuple[str, Result]]:
    """Each run's label and result. Of two ranks, that of the one with more memory."""
    for run in RUNS:
        work = partial(compile_and_train if compiled and run.mix else train, size, run, steps)
        if run.ranks == 2:
            work = partial(work, in_new_processes(2, partial(find_schedule, size, run))[0])
        yield run.label, max(in_new_processes(run.ranks, work), key=lambda result: result.growth)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="a smaller model and batch")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--compile", action="store_true", help="PyTorch's attention residuals")
    options = parser.parse_args(arguments)
    if min(options.steps, options.threads) < 1:
        parser.error("--steps and --threads must be positive")
    if options.compile and options.steps < 3:
        parser.error("--compile needs 3 steps: one for memory, one to compile and one to time")
    torch.set_num_threads(options.threads)
    print(f"{'':16}{'peak growth':>12}{'step':>9}   loss at each step")
    first = None
    for label, result in runs(SMALL if options.small else FULL, options.steps, options.compile):
        curve = "".join(f"{each:10.2f}" for each in result.losses)
        print(
            f"{label:16}{result.growth / 2**20:8.0f} MiB{result.seconds:7.2f} s{curve}", flush=True
        )
        first = first or result
        assert result.distance_from(first) <= LOSS_TOLERANCE, "that is not PyTorch's curve"
    print("Every run follows PyTorch's loss curve.")


if __name__ == "__main__":
    main()
