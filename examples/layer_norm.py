"""Layer norm and its backward pass: helper functions, and sums across parallel iterations.

The backward kernel reads x and dy once, and writes dx once. It computes each row's mean and
variance again while the row is in cache, so the forward pass saves nothing but its input. The
gradients of the weight and the bias come from the same pass, where separate operations would write
an M x N product and then read it back to sum its columns.
"""

import torch

import tilewright as tw


def standardise(v: tw.Tile, eps: float) -> tuple[tw.Tile, tw.Tile]:
    """Rows with mean 0 and variance 1, and their scales. A kernel inlines a plain function."""
    centred = v - tw.mean(v, axis=-1, keepdims=True)
    scale = tw.rsqrt(tw.mean(centred * centred, axis=-1, keepdims=True) + eps)
    return centred * scale, scale


@tw.kernel
def layer_norm(x: tw.Tensor, weight: tw.Tensor, bias: tw.Tensor, y: tw.Tensor, eps: float) -> None:
    assert x.shape == y.shape, f"x has shape {x.shape}, but y has {y.shape}"
    for rows in tw.tiles(x.shape[0]):
        normal, _ = standardise(x[rows, :], eps)
        y[rows, :] = normal * weight[:] + bias[:]


@tw.kernel
def layer_norm_backward(
    x: tw.Tensor,
    weight: tw.Tensor,
    dy: tw.Tensor,
    dx: tw.Tensor,
    dweight: tw.Tensor,
    dbias: tw.Tensor,
    eps: float,
) -> None:
    """Writes dx, and adds to dweight and dbias."""
    assert x.shape == dy.shape == dx.shape, "x, dy and dx need one shape"
    for rows in tw.tiles(x.shape[0]):
        normal, scale = standardise(x[rows, :], eps)
        upstream = dy[rows, :]
        dnormal = upstream * weight[:]
        along = tw.mean(dnormal * normal, axis=-1, keepdims=True)
        dx[rows, :] = scale * (dnormal - tw.mean(dnormal, axis=-1, keepdims=True) - normal * along)
        # Every iteration adds to the same elements, so `+=` would be a race. `accumulate` sums in
        # an order that the shapes fix: the result has the same bits on any number of threads.
        tw.accumulate(dweight, ..., tw.sum(upstream * normal, axis=0))
        tw.accumulate(dbias, ..., tw.sum(upstream, axis=0))


def main() -> None:
    rows, width, eps = 301, 1001, 1e-5
    x, dy = torch.randn(rows, width, requires_grad=True), torch.randn(rows, width) / rows
    weight = torch.randn(width, requires_grad=True)
    bias = torch.randn(width, requires_grad=True)
    expected = torch.nn.functional.layer_norm(x, (width,), weight, bias, eps)
    expected.backward(dy)

    y, dx = torch.empty_like(x), torch.empty_like(x)
    dweight, dbias = torch.zeros(width), torch.zeros(width)
    layer_norm(x, weight, bias, y, eps)
    layer_norm_backward(x, weight, dy, dx, dweight, dbias, eps)
    torch.testing.assert_close((y, dx, dweight, dbias), (expected, x.grad, weight.grad, bias.grad))
    print("layer_norm and its three gradients match PyTorch")


if __name__ == "__main__":
    main()
