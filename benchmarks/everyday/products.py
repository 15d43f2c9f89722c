"""Matrix products, with the tile sizes left to the compiler."""

import itertools

import torch
from torch import Tensor

import tilewright as tw
from benchmarks.everyday.cases import Case, compare, filling, randn, size
from benchmarks.harness import print_header, race, sized


@tw.kernel
def product(a: tw.Tensor, b: tw.Tensor, c: tw.Tensor) -> None:
    for i, j in tw.tiles(c.shape):
        total = tw.zeros((i, j))
        for k in tw.steps(a.shape[1]):
            total += tw.dot(a[i, k], b[k, j])
        c[i, j] = total


@tw.kernel
def weight_gradient(x: tw.Tensor, dy: tw.Tensor, dw: tw.Tensor) -> None:
    for i, j in tw.tiles(dw.shape):
        total = tw.zeros((i, j))
        for k in tw.steps(x.shape[0]):
            total += x[k, i].T @ dy[k, j]
        dw[i, j] = total


@tw.kernel
def linear_relu(x: tw.Tensor, w: tw.Tensor, bias: tw.Tensor, y: tw.Tensor) -> None:
    for i, j in tw.tiles(y.shape):
        y[i, j] = tw.maximum(x[i, :] @ w[j, :].T + bias[j], 0)


@tw.kernel
def batched(a: tw.Tensor, b: tw.Tensor, c: tw.Tensor) -> None:
    for n in tw.tiles(a.shape[0]):
        c[n] = a[n] @ b[n]


@tw.kernel
def grouped(x: tw.Tensor, w: tw.Tensor, starts: tw.Tensor, y: tw.Tensor) -> None:
    for g in tw.grid(w.shape[0]):
        for i in tw.steps(tw.span(starts[g], starts[g + 1])):
            y[i, :] = x[i, :] @ w[g, :, :]


def _grouped_inputs() -> tuple[Tensor, ...]:
    x, w = randn(4096, 256), randn(16, 256, 512)
    cuts = torch.randint(len(x), (len(w) - 1,)).sort().values
    return x, w, torch.cat([torch.tensor([0]), cuts, torch.tensor([len(x)])])


def _product_by_product(x: Tensor, w: Tensor, starts: Tensor) -> Tensor:
    y = _result(x, w)
    for weight, (start, stop) in zip(w, itertools.pairwise(starts.tolist()), strict=True):
        torch.mm(x[start:stop], weight, out=y[start:stop])
    return y


@tw.kernel
def int8_linear(x: tw.Tensor, w: tw.Tensor, scale: tw.Tensor, y: tw.Tensor) -> None:
    for i, j in tw.tiles(y.shape):
        total = tw.zeros((i, j))
        for k in tw.steps(x.shape[1]):
            total += tw.dot(x[i, k], (w[j, k].to(tw.float32) * scale[j, None]).T)
        y[i, j] = total


@tw.kernel
def int4_linear(x: tw.Tensor, w: tw.Tensor, scale: tw.Tensor, y: tw.Tensor) -> None:
    """Each byte holds a weight of the first half of its row, and one of the second."""
    for i, j in tw.tiles(y.shape):
        packed, half = w[j, :].to(tw.int32), w.shape[1]
        low, high = ((packed & 15) - 8) * scale[j, None], ((packed >> 4) - 8) * scale[j, None]
        y[i, j] = x[i, :half] @ low.T + x[i, half:] @ high.T


def _result(a: Tensor, b: Tensor, *_: object) -> Tensor:
    return torch.empty(len(a), b.shape[-1])


def _linear_result(x: Tensor, w: Tensor, *_: object) -> Tensor:
    return torch.empty(len(x), len(w))


def _quantised(bits: int) -> tuple[Tensor, ...]:
    """One row, the packed weights and their scales, and the same weights in float32."""
    x, scale = randn(1, 4096), randn(4096)
    w = torch.randint(-(1 << bits - 1), 1 << bits - 1, (size(4096), size(4096)), dtype=torch.int8)
    low, high = (w + 8).to(torch.uint8).chunk(2, dim=1)
    return x, w if bits == 8 else low | high << 4, scale, w * scale[:, None]


def _quantised_case(bits: int, kernel: tw.Kernel) -> Case:
    return Case(
        f"one row by int{bits} weights, 4096 x 4096; PyTorch's are float32",
        lambda: _quantised(bits),
        lambda x, w, scale, _: filling(kernel, _linear_result)(x, w, scale),
        [lambda x, _w, _scale, w: x @ w.T],
    )


CASES = [
    Case(
        "x.T @ y, 4096 x 768 by 4096 x 500",
        lambda: (randn(4096, 768), randn(4096, 500)),
        filling(weight_gradient, lambda x, dy: _result(x.T, dy)),
        [lambda x, dy: x.T @ dy],
    ),
    Case(
        "relu(x @ w.T + bias), 1000 x 768 by 1536",
        lambda: (randn(1000, 768), randn(1536, 768), randn(1536)),
        filling(linear_relu, _linear_result),
        [lambda x, w, bias: torch.addmm(bias, x, w.T).relu_()],
    ),
    Case(
        "4096 products of 16 x 16",
        lambda: (randn(4096, 16, 16), randn(4096, 16, 16)),
        filling(batched),
        [torch.bmm],
    ),
    Case(
        "grouped product, 16 groups of 4096 x 256 by 512",
        _grouped_inputs,
        filling(grouped, _result),
        [_product_by_product],
    ),
    _quantised_case(8, int8_linear),
    _quantised_case(4, int4_linear),
]


def _transposed_case(m: int, k: int, n: int, transposes: str) -> Case:
    def operand(rows: int, columns: int, letter: str) -> Tensor:
        return randn(columns, rows).T if letter == "T" else randn(rows, columns)

    return Case(
        f"{m} x {k} by {k} x {n}, {transposes}",
        lambda: (operand(m, k, transposes[0]), operand(k, n, transposes[1])),
        filling(product, _result),
        [torch.matmul],
    )


def transposes() -> None:
    """N is a row-major operand, and T a transposed one."""
    squares = [(n, n, n) for n in sized((256, 1000, 2048, 4096), [256])]
    skinny = sized([(1, 4096, 4096), (16, 4096, 4096), (4096, 4096, 16), (4096, 64, 4096)], [])
    cases = itertools.product([*squares, *skinny], ("NN", "NT", "TN", "TT"))
    gains = compare(_transposed_case(*shape, letters) for shape, letters in cases)
    print(f"\nFrom {min(gains):.2f}x to {max(gains):.2f}x.\n")

    x, w, scale, wide = _quantised(8)
    y = _linear_result(x, w)
    print_header("One row by 4096 x 4096", "int8 weights", "float32 weights")
    race("Tilewright", lambda: int8_linear(x, w, scale, y), lambda: product(x, wide.T, y))
