"""Attention residuals on a GPU, in bfloat16 at width 7168."""

import math

import torch

from benchmarks.attn_res import assert_near
from benchmarks.gpu_kernels import _seconds
from benchmarks.harness import print_header, print_row
from tilewright import ops
from tilewright._timing import format_time

WIDTH = 7168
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

    assert_near(both_ways(), both_ways(ops.attn_res_reference), torch.bfloat16)
    forward, both = _seconds([lambda: ops.attn_res(sources, query, norm_weight), both_ways], 20)
    print_row(
        f"{count} x {tokens} x {WIDTH}",
        format_time(forward),
        f"{(count + 1) * upstream.nbytes / forward / 1e9:.0f}",
        format_time(PUBLISHED[count, tokens]),
        format_time(both),
    )
    return forward


def main() -> None:
    print_header("Sources x tokens x width", "forward", "GB/s", "published, H100", "with backward")
    times = {shape: _case(*shape) for shape in PUBLISHED}
    verdict = "met" if times[TARGET_SHAPE] < TARGET else "missed"
    print(f"\nThe target for an H100, {format_time(TARGET)} at {TARGET_SHAPE}: {verdict}")
