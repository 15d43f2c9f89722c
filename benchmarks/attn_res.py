"""Attention residuals, forward plus backward. Every contender allocates its results."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import (
    TOLERANCES,
    assert_near,
    compiled,
    fast_times,
    print_header,
    print_row,
    print_times,
    repeats,
    sized,
    slow_times,
    small_pages,
    time_beside,
    timed,
    type_name,
)
from tilewright import nn, ops
from tilewright._timing import format_time
from train_attn_res import BYTES, GPT, AttnResGPT, Trainer, UnfusedGPT
from whole_stack import EPS, unstacked_attn_res

DTYPES = sized((torch.float32, torch.bfloat16), (torch.bfloat16,))
SHAPES = sized([(8, 2048, 1024), (9, 4096, 2048)], [(2, 16, 64)])  # sources, tokens, width


def _stacked(sources: list[Tensor], query: Tensor, norm_weight: Tensor) -> Tensor:
    """As the paper writes it."""
    stacked = torch.stack(sources)
    scores = torch.nn.functional.rms_norm(stacked, query.shape, norm_weight, EPS) @ query
    return (scores.softmax(0).unsqueeze(-1) * stacked).sum(0)


def for_compiling(sources: list[Tensor], query: Tensor, norm_weight: Tensor) -> Tensor:
    """In float32, as ours is. Once they are fused, the conversions cost no trip through memory."""
    values = [source.float() for source in sources]
    return unstacked_attn_res(values, query.float(), norm_weight.float()).to(sources[0].dtype)


def _operator_case(dtype: torch.dtype, count: int, tokens: int, width: int) -> None:
    sources = [torch.randn(tokens, width).to(dtype).requires_grad_() for _ in range(count)]
    query = (torch.randn(width) / math.sqrt(width)).to(dtype).requires_grad_()
    norm_weight = (1 + torch.randn(width) / 4).to(dtype).requires_grad_()
    upstream = torch.randn(tokens, width).to(dtype)

    def both_ways(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        mix = function(sources, query, norm_weight)
        return mix, *torch.autograd.grad(mix, [*sources, query, norm_weight], upstream)

    def floor() -> list[Tensor]:
        """Fills as many new tensors as there are large results."""
        return [torch.ones_like(upstream) for _ in range(count + 1)]

    peer = compiled(for_compiling, sources, query, norm_weight)
    calls = [functools.partial(both_ways, f) for f in (ops.attn_res, peer, unstacked_attn_res)]
    expected = calls[0]()
    for call in calls[1:]:
        assert_near(call(), expected, TOLERANCES[dtype])
    with small_pages():
        stock, found = timed(lambda: both_ways(_stacked))
    assert_near(found, expected, TOLERANCES[dtype])
    del found, expected
    label = f"{type_name(dtype)}, {count} x {tokens} x {width}"
    print_times(label, [*slow_times([*calls, floor], rounds=5), stock])


def operator() -> None:
    peers = "`torch.compile`", "eager", "floor: `ones_like`", "stock: stacked"
    print_header("Sources x tokens x width", "`ops.attn_res`", *peers)
    for dtype, shape in itertools.product(DTYPES, SHAPES):
        _operator_case(dtype, *shape)


def _identity_layers(residuals: nn.BlockAttnRes, embedding: Tensor, two_phase: bool) -> Tensor:
    residuals.two_phase = two_phase
    x = residuals(embedding)
    for _ in range(residuals.layers):
        x = x.add(x.hidden)
    return x.hidden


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

    def both_ways(two_phase: bool) -> tuple[Tensor, ...]:
        output = _identity_layers(residuals, embedding, two_phase)
        leaves = [embedding, *residuals.parameters()]
        return output, torch.autograd.grad(output, leaves, upstream)[0]

    calls = [functools.partial(both_ways, two_phase) for two_phase in (True, False)]
    assert_near(calls[0](), calls[1](), TOLERANCES[dtype])
    ours, theirs = slow_times(calls, rounds=5)
    print_row(
        f"{type_name(dtype)}, {tokens} x {width}",
        format_time(ours),
        time_beside(theirs, ours),
        *(f"{_peak_bytes(call) >> 20} MiB" for call in calls),
    )


def stack() -> None:
    """32 identity layers in blocks of 8."""
    print_header(
        "Tokens x width", "two-phase", "one call a layer", "peak, two-phase", "peak, calls"
    )
    for dtype in DTYPES:
        _stack_case(dtype, *sized((2048, 1024), (16, 64)))


def _plain(embedding: Tensor, layers: int) -> Tensor:
    for _ in range(layers):
        embedding = embedding + embedding
    return embedding


def _training_case(dtype: torch.dtype, batch: int, length: int) -> None:
    width, layers = sized((1024, 16), (64, 4))
    trainers = [Trainer(GPT, width, layers, length), Trainer(AttnResGPT, width, layers, length, 4)]
    tokens = torch.randint(BYTES, (batch, length + 1))
    for trainer in trainers:
        trainer.model.to(dtype)
    with torch.no_grad():
        unfused = Trainer(UnfusedGPT, width, layers, length, 4).model.to(dtype)(tokens[:, :-1])
        assert_near([trainers[1].model(tokens[:, :-1])], [unfused], TOLERANCES[dtype])
    for _ in range(1 + repeats(3)):
        for trainer in trainers:
            trainer.step(tokens)
    plain, ours = (statistics.median(trainer.seconds[1:]) for trainer in trainers)

    # Whole steps vary by more than they differ, so the residuals are also timed without layers.
    residuals = trainers[1].model.attn_res
    x = torch.randn(batch, length, width).to(dtype).requires_grad_()
    stacks = (lambda: _plain(x, layers), lambda: _identity_layers(residuals, x, False))
    sums, mixes = fast_times([lambda s=s: s().backward(x.detach()) for s in stacks])
    print_row(
        f"{type_name(dtype)}, {batch} x {length} tokens",
        format_time(plain),
        f"{format_time(ours)} ({ours / plain - 1:+.1%})",
        f"{format_time(mixes - sums)} ({(mixes - sums) / plain:+.1%})",
    )


def training() -> None:
    """The example's GPT at width 1024, with 16 layers in blocks of 4."""
    print_header("Training step", "plain residuals", "`nn.BlockAttnRes`", "extra, without layers")
    _training_case(torch.float32, 2, sized(256, 8))
    if "bf16" in Path("/proc/cpuinfo").read_text():
        _training_case(torch.bfloat16, 2, sized(256, 8))
    else:
        print("\nNo bfloat16 step: this processor has no instructions to multiply it.")
