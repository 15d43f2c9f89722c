"""Matrix multiplication: tiles in two dimensions, and a value that a loop carries.

Computing one element of the result at a time loads two numbers for each multiplication. A 64 x 64
tile of the result uses each number that it loads 64 times, and is written to memory only once.
"""

import torch

import tilewright as tw


@tw.kernel
def matmul(a: tw.Tensor, b: tw.Tensor) -> tw.Tensor:
    """a @ b, summed in float32."""
    # Without this, a `b` with too many rows would be accepted, and its last rows ignored.
    assert a.shape[1] == b.shape[0], f"cannot multiply {a.shape} by {b.shape}"
    c = tw.output((a.shape[0], b.shape[1]), a.dtype)
    for i, j in tw.tiles(c.shape, (64, 64)):
        acc = tw.zeros((i, j), tw.float32)  # in a shape, a span stands for its size
        for k in tw.steps(a.shape[1], 128):  # sequential, so it may carry `acc`
            acc += tw.dot(a[i, k], b[k, j])
        c[i, j] = acc
    return c


def main() -> None:
    a = torch.randn(257, 301) / 301**0.5
    b = torch.randn(131, 301).T  # any strides will do, and nothing is copied
    torch.testing.assert_close(matmul(a, b), a @ b)
    print("matmul matches PyTorch")


if __name__ == "__main__":
    main()
