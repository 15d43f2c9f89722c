"""Attention residuals on a GPU, in bfloat16 at width 7168."""

import math

import torch

from benchmarks.attn_res import for_compiling
from benchmarks.gpu_kernels import queued_times
from benchmarks.harness import (
    TOLERANCES,
    assert_near,
    compiled,
    print_header,
    print_row,
    sized,
    time_beside,
)
from tilewright import ops
from tilewright._timing import format_time

WIDTH = sized(7168, 64)
# The best published forward times on an H100, by sources and tokens (flagos-ai/FlagGems-vllm#737).
PUBLISHED = {(5, 1024): 30.4e-6, (9, 8192): 398.4e-6}
TARGET_SHAPE, TARGET = (9, 8192), 398e-6


def _case(count: int, tokens: int) -> float:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    sources, upstream = [random(tokens, WIDTH) for _ in range(count)], random(tokens, WIDTH)
    query, norm_weight = random(WIDTH) / math.sqrt(WIDTH), 1 + random(WIDTH) / 4
    leaves = [tensor.detach().requires_grad_() for tensor in (*sources, query, norm_weight)]

    def both_ways(attn_res=ops.attn_res) -> tuple[torch.Tensor, ...]:
        mix = attn_res(leaves[:count], *leaves[count:])
        return mix, *torch.autograd.grad(mix, leaves, upstream)

    peer = compiled(for_compiling, leaves[:count], *leaves[count:])
    expected = both_ways(ops.attn_res_reference)
    for each in (ops.attn_res, peer):
        assert_near(both_ways(each), expected, TOLERANCES[torch.bfloat16])
    forward, both, theirs, floor = queued_times(
        [
            lambda: ops.attn_res(sources, query, norm_weight),
            both_ways,
            lambda: both_ways(peer),
            lambda: [tensor.clone() for tensor in (*sources, upstream)],
        ],
        sized(20, 1),
    )
    print_row(
        f"{count} x {tokens} x {WIDTH}",
        format_time(forward),
        f"{(count + 1) * upstream.nbytes / forward / 1e9:.0f}",
        format_time(PUBLISHED[count, tokens]),
        format_time(both),
        *(time_beside(each, both) for each in (theirs, floor)),
    )
    return forward


def main() -> None:
    both_ways = "with backward", "`torch.compile`, with backward", "floor: `clone`"
    print_header("Sources x tokens x width", "forward", "GB/s", "published, H100", *both_ways)
    times = {shape: _case(*shape) for shape in PUBLISHED}
    verdict = "met" if times[TARGET_SHAPE] < TARGET else "missed"
    print(f"\nThe target for an H100, {format_time(TARGET)} at {TARGET_SHAPE}: {verdict}")
