"""RMS norm: 16-bit tensors, with arithmetic in float32.

A model in bfloat16 usually converts to float32, squares, averages, scales twice and converts back,
and all but the average write a whole tensor. The kernel reads two bytes an element and writes two.
It needs no conversions either: arithmetic on 16-bit floats is float32, and the store rounds once.
"""

import torch

import tilewright as tw


@tw.kernel
def rms_norm(x: tw.Tensor, weight: tw.Tensor, y: tw.Tensor, eps: float) -> None:
    assert x.shape == y.shape, f"x has shape {x.shape}, but y has {y.shape}"
    for rows in tw.tiles(x.shape[0]):
        v = x[rows, :]
        y[rows, :] = v * tw.rsqrt(tw.mean(v * v, axis=-1, keepdims=True) + eps) * weight[:]


def main() -> None:
    x, weight = torch.randn(301, 1001).bfloat16(), torch.randn(1001)
    y = torch.empty_like(x)
    rms_norm(x, weight, y, 1e-6)
    expected = torch.nn.functional.rms_norm(x.float(), (1001,), weight, 1e-6)
    torch.testing.assert_close(y, expected.bfloat16())
    print("rms_norm matches PyTorch")


if __name__ == "__main__":
    main()
