"""Causal attention over packed sequences of different lengths.

Padding a batch to its longest sequence wastes work that grows with the square of the padding.
Packing puts the sequences end to end, and `starts` says where each begins. A token then attends to
the earlier tokens of its own sequence.

This is the kernel of attention.py with one change: the loop over queries is ragged. Its extent
comes from `starts`, and differs from sequence to sequence. The tasks are still tiles of queries, so
all threads share one long sequence, and the host never needs to know the lengths.
"""

import math

import torch

import tilewright as tw
from attention import weigh


@tw.kernel
def packed_attention(q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, starts: tw.Tensor) -> tw.Tensor:
    """All but `starts` are (tokens, heads, width). Sequence b is `starts[b]:starts[b + 1]`."""
    assert q.shape == k.shape, f"q has shape {q.shape}, but k has {k.shape}"
    assert q.shape[:2] == v.shape[:2], "q and v need the same tokens and heads"
    out = tw.output(v.shape, v.dtype)
    for b, head in tw.grid(starts.shape[0] - 1, q.shape[1]):
        first, end = starts[b], starts[b + 1]  # each tile of queries loads these for itself
        assert first <= end, f"starts must not decrease, but {first} comes before {end}"
        for i in tw.tiles(tw.span(first, end), 64):
            queries, scale = q[i, head, :], 1 / math.sqrt(q.shape[2])
            largest = tw.full((i, 1), -math.inf)
            total = tw.zeros((i, 1))
            weighted = tw.zeros((i, v.shape[2]))
            for j in tw.steps(tw.span(first, i.stop), 64):
                scores = tw.dot(queries, k[j, head, :].T) * scale
                scores = tw.where(j.index[None, :] <= i.index[:, None], scores, -math.inf)
                new_largest = tw.maximum(largest, tw.max(scores, axis=-1, keepdims=True))
                new_largest = tw.stop_gradient(new_largest)  # it cancels in the result
                weights = tw.exp(scores - new_largest)
                decay = tw.exp(largest - new_largest)
                total = total * decay + tw.sum(weights, axis=-1, keepdims=True)
                weighted = weigh(weighted * decay, weights, v[j, head, :])
                largest = new_largest
            out[i, head, :] = weighted / total
    return out


def reference(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: list[int]
) -> torch.Tensor:
    """One sequence at a time."""
    sequences = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    return torch.cat([attend(*each, is_causal=True) for each in sequences], 1).transpose(0, 1)


def main() -> None:
    lengths = [5, 333, 0, 64, 1]
    starts = torch.tensor([0, *lengths]).cumsum(0)
    q, k, v = torch.randn(3, sum(lengths), 3, 40)
    out = packed_attention(q, k, v, starts)
    torch.testing.assert_close(out, reference(q, k, v, lengths))
    print("packed_attention matches PyTorch")


if __name__ == "__main__":
    main()
