"""Softmax: reductions over a row.

As five PyTorch operations (max, subtract, exp, sum, divide), softmax reads an M x N matrix five
times and writes it three times. The kernel reads it from memory once and writes it once. A row is
still used three times, but by then it is in the core's cache.
"""

import torch

import tilewright as tw


@tw.kernel
def softmax(x: tw.Tensor) -> tw.Tensor:
    """The softmax of each row."""
    y = tw.output(x.shape, x.dtype)
    for rows in tw.tiles(x.shape[0]):
        v = x[rows, :]  # a row may have any length: no padding, and no power of two
        e = tw.exp(v - tw.max(v, axis=-1, keepdims=True))
        y[rows, :] = e / tw.sum(e, axis=-1, keepdims=True)
    return y


def main() -> None:
    x = 10 * torch.randn(1823, 781)
    torch.testing.assert_close(softmax(x), torch.softmax(x, dim=-1))
    print("softmax matches PyTorch")


if __name__ == "__main__":
    main()
