"""The error of the float32 functions, against float64 PyTorch."""

from collections.abc import Callable

import torch

import tilewright as tw
from benchmarks.harness import print_header, print_row, sized

STRIDE = sized(101, 100_001)  # between the bit patterns that are tried
CHUNK = 1 << 16


@tw.kernel
def apply(x: tw.Tensor, y: tw.Tensor, function: tw.Const[Callable[[tw.Tile], tw.Tile]]) -> None:
    for i in tw.tiles(x.shape[0]):
        y[i] = function(x[i])


def _worst_error(name: str) -> float:
    """In units of the last place of the exact result."""
    worst = 0.0
    for first in range(-(1 << 31), 1 << 31, STRIDE * CHUNK):
        bits = torch.arange(first, min(first + STRIDE * CHUNK, 1 << 31), STRIDE)
        x = bits.int().view(torch.float32)
        y = torch.empty_like(x)
        apply(x, y, getattr(tw, name))
        exact = getattr(torch, name)(x.double())
        power = (exact.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
        errors = (y - exact).abs() / (power.clamp(min=2.0**-126) * 2.0**-23)
        same = (y == exact.float()) | (y.isnan() & exact.isnan())
        worst = max(worst, errors.nan_to_num(torch.inf).masked_fill(same, 0).max().item())
    return worst


def transcendentals() -> None:
    names = ("exp", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos")
    print_header(f"Every {STRIDE}st float32", *(f"`{name}`" for name in names))
    print_row("worst error, ULP", *(f"{_worst_error(name):.2f}" for name in names))
