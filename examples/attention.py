"""Causal attention with an online softmax.

The plain formula writes a tokens x tokens matrix of scores for each head, and reads it back several
times: 64 MiB a head at 4096 tokens. The kernel holds only 64 x 64 scores at a time. For each query
it carries the largest score so far, and rescales its running sums when that grows (Milakov and
Gimelshein's online softmax, as in FlashAttention). Keys that lie in the future are never loaded.
"""

import math

import torch

import tilewright as tw


def weigh(total: tw.Tile, weights: tw.Tile, values: tw.Tile, precise: bool = True) -> tw.Tile:
    """total + weights @ values.

    A GPU's tensor cores need both operands in 16 bits. FlashAttention rounds the weights. If that
    is not precise enough, a second product adds what the rounding lost.
    """
    if values.dtype not in (tw.float16, tw.bfloat16):
        return total + tw.dot(weights, values)
    rounded = weights.to(values.dtype)
    total = total + tw.dot(rounded, values)
    return total + tw.dot((weights - rounded).to(values.dtype), values) if precise else total


@tw.kernel
def attention(
    q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, precise: tw.Const[bool] = True
) -> tw.Tensor:
    """All three are (heads, tokens, width). The values may have a width of their own."""
    assert q.shape == k.shape, f"q has shape {q.shape}, but k has {k.shape}"
    assert q.shape[:2] == v.shape[:2], "q and v need the same heads and tokens"
    out = tw.output(v.shape, v.dtype)
    for head in tw.grid(q.shape[0]):
        for i in tw.tiles(q.shape[1], 64):  # nested parallel loops count as one
            queries, scale = q[head, i, :], 1 / math.sqrt(q.shape[2])
            largest = tw.full((i, 1), -math.inf)
            total = tw.zeros((i, 1))
            weighted = tw.zeros((i, v.shape[2]))
            for j in tw.steps(i.stop, 64):
                # Scaled afterwards, so that 16-bit operands reach a GPU's tensor cores.
                scores = tw.dot(queries, k[head, j, :].T) * scale
                scores = tw.where(j.index[None, :] <= i.index[:, None], scores, -math.inf)
                new_largest = tw.maximum(largest, tw.max(scores, axis=-1, keepdims=True))
                new_largest = tw.stop_gradient(new_largest)  # it cancels in the result
                weights = tw.exp(scores - new_largest)
                decay = tw.exp(largest - new_largest)
                total = total * decay + tw.sum(weights, axis=-1, keepdims=True)
                weighted = weigh(weighted * decay, weights, v[head, j, :], precise)
                largest = new_largest
            out[head, i, :] = weighted / total
    return out


def main() -> None:
    q, k, v = torch.randn(3, 5, 333, 40)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(attention(q, k, v), expected)
    print("attention matches PyTorch")


if __name__ == "__main__":
    main()
