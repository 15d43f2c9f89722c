"""Attention residuals, forward plus backward. Every contender allocates its results."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import compiled, print_header, print_row, race, type_name
from tilewright import nn, ops
from tilewright._timing import format_time, median_times
from train_attn_res import BYTES, GPT, AttnResGPT, Trainer

DTYPES = (torch.float32, torch.bfloat16)
SHAPES = ((8, 2048, 1024), (9, 4096, 2048), (4, 512, 7168))  # sources, tokens, width
EPS = 1e-6
STEPS = 16  # of training; the first is not counted


def assert_near(
    found: tuple[Tensor, ...], expected: tuple[Tensor, ...], dtype: torch.dtype
) -> None:
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    for a, b in zip(found, expected, strict=True):
        assert a.float().dist(b.float()) <= tolerance * b.float().norm(), "the results differ"


def _eager(sources: list[Tensor], query: Tensor, norm_weight: Tensor) -> Tensor:
    """In the type of the sources, which is quicker than the reference's float32."""
    stacked = torch.stack(sources)
    scores = torch.nn.functional.rms_norm(stacked, query.shape, norm_weight, EPS) @ query
    return (scores.softmax(0).unsqueeze(-1) * stacked).sum(0)


def _unstacked(sources: list[Tensor], query: Tensor, norm_weight: Tensor) -> Tensor:
    values, query = [source.float() for source in sources], query.float() * norm_weight.float()
    scores = [(v * query).sum(-1) * torch.rsqrt(v.square().mean(-1) + EPS) for v in values]
    weights = torch.stack(scores).softmax(0).unsqueeze(-1)
    return sum(weight * v for weight, v in zip(weights, values, strict=True)).to(sources[0].dtype)


def _operator_case(dtype: torch.dtype, count: int, tokens: int, width: int) -> None:
    sources = [torch.randn(tokens, width).to(dtype).requires_grad_() for _ in range(count)]
    query = (torch.randn(width) / math.sqrt(width)).to(dtype).requires_grad_()
    norm_weight = (1 + torch.randn(width) / 4).to(dtype).requires_grad_()
    upstream = torch.randn(tokens, width).to(dtype)

    def both_ways(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        mix = function(sources, query, norm_weight)
        return mix, *torch.autograd.grad(mix, [*sources, query, norm_weight], upstream)

    # Forward moves n + 1 tensors, and backward 2n + 1. A copy moves two.
    whole, half = divmod(3 * count + 2, 2)
    moved = [sources[i % count].detach() for i in range(whole)] + [upstream[: tokens // 2]] * half
    peer = compiled(_unstacked)
    assert_near(both_ways(ops.attn_res), both_ways(peer), dtype)
    race(
        f"{type_name(dtype)}, {count} x {tokens} x {width}",
        *(functools.partial(both_ways, function) for function in (ops.attn_res, _eager, peer)),
        lambda: [tensor.clone() for tensor in moved],
    )


def operator() -> None:
    print_header("Sources x tokens x width", "`ops.attn_res`", "eager", "`torch.compile`", "copy")
    for dtype, shape in itertools.product(DTYPES, SHAPES):
        _operator_case(dtype, *shape)


def _two_phase(residuals: nn.BlockAttnRes, embedding: Tensor) -> Tensor:
    x = residuals(embedding)
    for _ in range(residuals.layers):
        x = x.add(x.hidden)
    return x.hidden


def _call_by_call(residuals: nn.BlockAttnRes, embedding: Tensor) -> Tensor:
    sources = [embedding]
    for i in range(residuals.layers):
        hidden = residuals.mixes[i](sources)
        sources.append(sources.pop() + hidden if i % residuals.block_size else hidden)
    return residuals.mixes[-1](sources)


def _peak_bytes(call: Callable[[], object]) -> int:
    """The most that the call's own tensors hold at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        call()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def _stack_case(dtype: torch.dtype, tokens: int, width: int) -> None:
    residuals = nn.BlockAttnRes(width, layers=32, block_size=8)
    for mix in residuals.mixes:
        torch.nn.init.normal_(mix.query, std=1 / math.sqrt(width))
    embedding = torch.randn(tokens, width).to(dtype).requires_grad_()
    upstream = torch.randn(tokens, width).to(dtype)

    def both_ways(stack: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        output = stack(residuals, embedding)
        leaves = [embedding, *residuals.parameters()]
        return output, torch.autograd.grad(output, leaves, upstream)[0]

    calls = [functools.partial(both_ways, stack) for stack in (_two_phase, _call_by_call)]
    assert_near(calls[0](), calls[1](), dtype)
    ours, theirs = median_times(calls, 3)
    print_row(
        f"{type_name(dtype)}, {tokens} x {width}",
        format_time(ours),
        f"{format_time(theirs)} ({theirs / ours:.2f}x)",
        *(f"{_peak_bytes(call) >> 20} MiB" for call in calls),
    )


def stack() -> None:
    """32 identity layers in blocks of 8."""
    print_header(
        "Tokens x width", "two-phase", "one call a layer", "peak, two-phase", "peak, calls"
    )
    for dtype, shape in itertools.product(DTYPES, ((2048, 1024), (4096, 2048))):
        _stack_case(dtype, *shape)


def _plain(embedding: Tensor, layers: int) -> Tensor:
    for _ in range(layers):
        embedding = embedding + embedding
    return embedding


def _training_case(dtype: torch.dtype, batch: int, length: int) -> None:
    width, layers = 1024, 16
    trainers = [Trainer(GPT, width, layers, length), Trainer(AttnResGPT, width, layers, length, 4)]
    tokens = torch.randint(BYTES, (batch, length + 1))
    for trainer in trainers:
        trainer.model.to(dtype)
    for _ in range(STEPS):
        for trainer in trainers:
            trainer.step(tokens)
    plain, ours = (statistics.median(trainer.seconds[1:]) for trainer in trainers)

    # Whole steps vary by more than they differ, so the residuals are also timed without layers.
    residuals = trainers[1].model.attn_res
    x = torch.randn(batch, length, width).to(dtype).requires_grad_()
    stacks = (lambda: _plain(x, layers), lambda: _two_phase(residuals, x))
    sums, mixes = median_times([lambda s=s: s().backward(x.detach()) for s in stacks], 1)
    print_row(
        f"{type_name(dtype)}, {batch} x {length} tokens",
        format_time(plain),
        f"{format_time(ours)} ({ours / plain - 1:+.1%})",
        f"{format_time(mixes - sums)} ({(mixes - sums) / plain:+.1%})",
    )


def training() -> None:
    """The example's GPT at width 1024, with 16 layers in blocks of 4."""
    print_header("Training step", "plain residuals", "`nn.BlockAttnRes`", "extra, without layers")
    _training_case(torch.float32, 2, 256)
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        _training_case(torch.bfloat16, 2, 256)
    else:
        print("\nNo bfloat16 step: PyTorch has no fast matrix product for it on this processor.")
