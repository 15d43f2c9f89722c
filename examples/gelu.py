"""GELU: a first kernel.

Written as separate PyTorch operations, the formula below makes eight passes over memory, and each
one writes a tensor as large as the input. The kernel reads each element once and writes it once:
everything between the load and the store stays in registers.
"""

import math

import torch

import tilewright as tw


@tw.kernel
def gelu(x: tw.Tensor) -> tw.Tensor:
    """GELU in the tanh form, for vectors."""
    y = tw.output(x.shape, x.dtype)
    # The iterations run in parallel. Each gets a span of indices, whose size the compiler picks.
    # The last span may be shorter, and needs no mask.
    for i in tw.tiles(x.shape[0]):
        v = x[i]
        y[i] = 0.5 * v * (1 + tw.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)))
    return y


def main() -> None:
    x = torch.randn(100_003).mul(3).requires_grad_()
    y = gelu(x)  # the first call compiles; no other length will
    expected = torch.nn.functional.gelu(x, approximate="tanh")
    torch.testing.assert_close(y, expected)
    # The compiler writes the backward, which is one pass over memory too.
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, expected)))
    print("gelu and its gradient match PyTorch")


if __name__ == "__main__":
    main()
