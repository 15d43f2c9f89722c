"""RMS norm: 16-bit tensors, with arithmetic in float32.

A model in bfloat16 usually converts to float32, squares, averages, scales twice and converts back,
and all but the average write a whole tensor. The kernel reads two bytes an element and writes two.
It needs no conversions either: arithmetic on 16-bit floats is float32, and the store rounds once.
"""

import torch

import tilewright as tw


@tw.kernel
def rms_norm(x: tw.Tensor, weight: tw.Tensor, eps: float = 1e-6) -> tw.Tensor:
    y = tw.output(x.shape, x.dtype)
    for rows in tw.tiles(x.shape[0]):
        v = x[rows, :]
        y[rows, :] = v * tw.rsqrt(tw.mean(v * v, axis=-1, keepdims=True) + eps) * weight[:]
    return y


def main() -> None:
    x, weight = torch.randn(301, 1001).bfloat16(), torch.randn(1001)
    expected = torch.nn.functional.rms_norm(x.float(), (1001,), weight, 1e-6)
    torch.testing.assert_close(rms_norm(x, weight), expected.bfloat16())
    print("rms_norm matches PyTorch")


if __name__ == "__main__":
    main()
