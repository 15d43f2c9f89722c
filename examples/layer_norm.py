"""Layer norm: helper functions, and the backward that the compiler writes.

That backward reads x and dy once, and writes dx once. It computes each row's mean and variance
again while the row is in cache, so the forward saves nothing but its inputs. The gradients of the
weight and the bias come from the same pass, where separate operations would write an M x N product
and then read it back to sum its columns. They have the same bits on any number of threads.
"""

import torch

import tilewright as tw


def standardise(v: tw.Tile, eps: float) -> tuple[tw.Tile, tw.Tile]:
    """Rows with mean 0 and variance 1, and their scales. A kernel inlines a plain function."""
    centred = v - tw.mean(v, axis=-1, keepdims=True)
    scale = tw.rsqrt(tw.mean(centred * centred, axis=-1, keepdims=True) + eps)
    return centred * scale, scale


@tw.kernel
def layer_norm(x: tw.Tensor, weight: tw.Tensor, bias: tw.Tensor, eps: float = 1e-5) -> tw.Tensor:
    y = tw.output(x.shape, x.dtype)
    for rows in tw.tiles(x.shape[0]):
        normal, _ = standardise(x[rows, :], eps)
        y[rows, :] = normal * weight[:] + bias[:]
    return y


def main() -> None:
    rows, width = 301, 1001
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(rows, width), width, width]]
    dy = torch.randn(rows, width) / rows
    expected = torch.nn.functional.layer_norm(inputs[0], (width,), *inputs[1:])
    results = [(y, torch.autograd.grad(y, inputs, dy)) for y in (layer_norm(*inputs), expected)]
    torch.testing.assert_close(*results)

    # The backward is a kernel like any other: it can be read, and checked for races.
    layer_norm.vjp("weight").check(*inputs, grad_y=dy, expect={"grad_weight": results[1][1][1]})
    print("layer_norm and its three gradients match PyTorch")


if __name__ == "__main__":
    main()
