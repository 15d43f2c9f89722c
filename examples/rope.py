"""Rotary position embedding: in place, on views of one buffer.

A fused projection leaves each token's queries, keys and values side by side. The usual
`x * cos + rotate_half(x) * sin` writes five temporaries for the queries and five for the keys. The
kernel rotates both where they lie: one read, one write, and no new memory.

Their views interleave, but share no element. The launch checks that, and so allows the call.
"""

import torch

import tilewright as tw


def rotate(x: tw.Tensor, tokens: tw.Span, cos: tw.Tile, sin: tw.Tile) -> None:
    half = x.shape[2] // 2
    # A load is a snapshot: `first` keeps its value when the first store overwrites its source.
    first, second = x[tokens, :, :half], x[tokens, :, half:]
    x[tokens, :, :half] = first * cos - second * sin
    x[tokens, :, half:] = second * cos + first * sin


@tw.kernel
def rope(q: tw.Tensor, k: tw.Tensor, cos: tw.Tensor, sin: tw.Tensor) -> None:
    """q and k are (tokens, heads, width), and may differ in heads. The tables are half as wide."""
    assert q.shape[0] == k.shape[0], f"q has {q.shape[0]} tokens, but k has {k.shape[0]}"
    for tokens in tw.tiles(q.shape[0]):
        c, s = cos[tokens, None, :], sin[tokens, None, :]
        rotate(q, tokens, c, s)
        rotate(k, tokens, c, s)


def reference(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """The same rotation, as a product of complex numbers."""
    turned = torch.complex(*x.chunk(2, dim=-1)) * torch.complex(cos, sin)[:, None, :]
    return torch.cat([turned.real, turned.imag], dim=-1)


def main() -> None:
    tokens, width = 131, 72
    angles = torch.outer(torch.arange(tokens), 10_000 ** -(torch.arange(0, width, 2) / width))
    cos, sin = angles.cos(), angles.sin()
    qkv = torch.randn(tokens, 6 + 2 + 2, width)
    q, k, v = qkv.split([6, 2, 2], dim=1)
    expected = torch.cat([reference(q, cos, sin), reference(k, cos, sin), v], dim=1)
    rope(q, k, cos, sin)
    torch.testing.assert_close(qkv, expected)
    print("rope matches PyTorch, and leaves the values alone")


if __name__ == "__main__":
    main()
