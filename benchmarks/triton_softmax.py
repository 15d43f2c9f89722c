"""Softmax for Triton's interpreter: a row to each program, and no masks, which is its best case."""

import triton
import triton.language as tl


@triton.jit
def softmax_row(x: tl.tensor, y: tl.tensor, width: tl.constexpr) -> None:
    places = tl.program_id(0) * width + tl.arange(0, width)
    row = tl.load(x + places)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(y + places, weights / tl.sum(weights, 0))
