"""GELU: a first kernel.

Written as separate PyTorch operations, the formula below makes eight passes over memory, and each
one writes a tensor as large as the input. The kernel reads each element once and writes it once:
everything between the load and the store stays in registers.
"""

import math

import torch

import tilewright as tw


@tw.kernel
def gelu(x: tw.Tensor, y: tw.Tensor) -> None:
    """y = gelu(x), in the tanh form, for vectors."""
    # A condition on shapes is checked before the launch, and costs nothing while the kernel runs.
    assert x.shape == y.shape, f"x has shape {x.shape}, but y has {y.shape}"
    # The iterations run in parallel. Each gets a span of indices, whose size the compiler picks.
    # The last span may be shorter, and needs no mask.
    for i in tw.tiles(x.shape[0]):
        v = x[i]
        y[i] = 0.5 * v * (1 + tw.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)))


def main() -> None:
    x = 3 * torch.randn(100_003)
    y = torch.empty_like(x)
    gelu(x, y)  # the first call compiles; no other length will
    torch.testing.assert_close(y, torch.nn.functional.gelu(x, approximate="tanh"))
    print("gelu matches PyTorch")


if __name__ == "__main__":
    main()
