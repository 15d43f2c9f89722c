"""The peers, written as Triton's users write them: a power of two for a row, and masks."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra import libdevice


@triton.jit
def _chunk(count: tensor, block: constexpr) -> tuple[tensor, tensor]:
    at = tl.program_id(0) * block + tl.arange(0, block)
    return at, at < count


@triton.jit
def _row(
    x: tensor, stride: tensor, width: tensor, block: constexpr, other: constexpr = 0
) -> tensor:
    at = tl.arange(0, block)
    return tl.load(x + tl.program_id(0) * stride + at, at < width, other).to(tl.float32)


@triton.jit
def _put_row(y: tensor, stride: tensor, width: tensor, row: tensor) -> None:
    at = tl.arange(0, row.shape[0])
    tl.store(y + tl.program_id(0) * stride + at, row, at < width)


@triton.jit
def swiglu(gate: tensor, up: tensor, y: tensor, count: tensor, block: constexpr) -> None:
    at, inside = _chunk(count, block)
    g = tl.load(gate + at, inside).to(tl.float32)
    tl.store(y + at, g * tl.sigmoid(g) * tl.load(up + at, inside).to(tl.float32), inside)


@triton.jit
def gelu(x: tensor, y: tensor, count: tensor, block: constexpr) -> None:
    at, inside = _chunk(count, block)
    v = tl.load(x + at, inside).to(tl.float32)
    inner = 0.7978845608028654 * (v + 0.044715 * v * v * v)
    tl.store(y + at, 0.5 * v * (1 + libdevice.tanh(inner)), inside)


@triton.jit
def exact_gelu(x: tensor, y: tensor, count: tensor, block: constexpr) -> None:
    at, inside = _chunk(count, block)
    v = tl.load(x + at, inside).to(tl.float32)
    tl.store(y + at, 0.5 * v * (1 + tl.erf(v * 0.7071067811865476)), inside)


@triton.jit
def exact_gelu_backward(x: tensor, dy: tensor, dx: tensor, count: tensor, block: constexpr) -> None:
    at, inside = _chunk(count, block)
    v = tl.load(x + at, inside).to(tl.float32)
    slope = (
        0.5 * (1 + tl.erf(v * 0.7071067811865476)) + v * tl.exp(-0.5 * v * v) * 0.3989422804014327
    )
    tl.store(dx + at, tl.load(dy + at, inside) * slope, inside)


@triton.jit
def square(x: tensor, y: tensor, count: tensor, block: constexpr) -> None:
    at, inside = _chunk(count, block)
    v = tl.load(x + at, inside).to(tl.float32)
    tl.store(y + at, v * v, inside)


@triton.jit
def softmax(x: tensor, y: tensor, width: tensor, block: constexpr) -> None:
    v = _row(x, width, width, block, -float("inf"))
    e = tl.exp(v - tl.max(v, 0))
    _put_row(y, width, width, e / tl.sum(e, 0))


@triton.jit
def rms_norm(
    x: tensor, weight: tensor, y: tensor, eps: tensor, width: tensor, block: constexpr
) -> None:
    v = _row(x, width, width, block)
    scale = tl.rsqrt(tl.sum(v * v, 0) / width + eps)
    _put_row(y, width, width, v * scale * _row(weight, 0, width, block))


@triton.jit
def layer_norm(
    x: tensor, weight: tensor, bias: tensor, y: tensor, eps: tensor, width: tensor, block: constexpr
) -> None:
    v = _row(x, width, width, block)
    centred = tl.where(tl.arange(0, block) < width, v - tl.sum(v, 0) / width, 0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred, 0) / width + eps)
    _put_row(y, width, width, normal * _row(weight, 0, width, block) + _row(bias, 0, width, block))


@triton.jit
def cross_entropy(
    logits: tensor,
    targets: tensor,
    losses: tensor,
    log_totals: tensor,
    width: tensor,
    block: constexpr,
) -> None:
    row = tl.program_id(0)
    v, target = _row(logits, width, width, block, -float("inf")), tl.load(targets + row)
    largest = tl.max(v, 0)
    log_total = largest + tl.log(tl.sum(tl.exp(v - largest), 0))
    chosen = tl.load(logits + row * width + target, target != -100)
    tl.store(losses + row, tl.where(target != -100, log_total - chosen, 0))
    tl.store(log_totals + row, log_total)


@triton.jit
def cross_entropy_backward(
    logits: tensor,
    targets: tensor,
    log_totals: tensor,
    dlosses: tensor,
    dlogits: tensor,
    width: tensor,
    block: constexpr,
) -> None:
    row = tl.program_id(0)
    target = tl.load(targets + row)
    p = tl.exp(_row(logits, width, width, block) - tl.load(log_totals + row))
    gradient = tl.where(tl.arange(0, block) == target, p - 1, p) * tl.load(dlosses + row)
    _put_row(dlogits, width, width, tl.where(target != -100, gradient, 0))


@triton.jit
def _rotate(x: tensor, cos: tensor, sin: tensor, heads: constexpr, half: constexpr) -> None:
    rows = tl.program_id(0) * heads + tl.arange(0, heads)
    at = x + rows[:, None] * 2 * half + tl.arange(0, half)
    first, second = tl.load(at).to(tl.float32), tl.load(at + half).to(tl.float32)
    tl.store(at, first * cos - second * sin)
    tl.store(at + half, second * cos + first * sin)


@triton.jit
def rope(q: tensor, k: tensor, cos: tensor, sin: tensor, heads: constexpr, half: constexpr) -> None:
    c, s = _row(cos, half, half, half), _row(sin, half, half, half)
    _rotate(q, c, s, heads, half)
    _rotate(k, c, s, heads, half)


@triton.jit
def matmul(
    a: tensor,
    b: tensor,
    c: tensor,
    a_row: tensor,
    a_column: tensor,
    b_row: tensor,
    b_column: tensor,
    size: tensor,
    height: constexpr,
    width: constexpr,
    step: constexpr,
) -> None:
    """Of square matrices of whole tiles, which is its best case."""
    i = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    j = tl.program_id(1) * width + tl.arange(0, width)[None, :]
    left = a + i * a_row + tl.arange(0, step)[None, :] * a_column
    right = b + tl.arange(0, step)[:, None] * b_row + j * b_column
    total = tl.zeros((height, width), tl.float32)
    for _ in range(0, size, step):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left, right = left + step * a_column, right + step * b_row
    tl.store(c + i * size + j, total)


@triton.jit
def attention(
    q: tensor,
    k: tensor,
    v: tensor,
    out: tensor,
    tokens: tensor,
    width: constexpr,
    height: constexpr,
    step: constexpr,
) -> None:
    """examples/attention.py with rounded weights, for whole tiles."""
    rows, columns = tl.arange(0, height), tl.arange(0, step)
    first_row = tl.program_id(1) * tokens * width + tl.arange(0, width)[None, :]
    tile, key_tile = first_row + rows[:, None] * width, first_row + columns[:, None] * width
    i = tl.program_id(0) * height
    queries = tl.load(q + tile + i * width)
    largest, total = tl.full((height,), -float("inf"), tl.float32), tl.zeros((height,), tl.float32)
    weighted = tl.zeros((height, width), tl.float32)
    for j in range(0, i + height, step):
        scores = tl.dot(queries, tl.load(k + key_tile + j * width).T) * width**-0.5
        scores = tl.where(j + columns[None, :] <= i + rows[:, None], scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total = total * decay + tl.sum(weights, 1)
        values = tl.load(v + key_tile + j * width)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])
        largest = new_largest
    tl.store(out + tile + i * width, weighted / total[:, None])
