"""A mixture of experts: routing, and a grouped product.

A router scores each token against every expert, and the token goes to the best few. So each expert
gets a different number of tokens, which only the data decides. Padding every group to the largest
would multiply zeros, and a loop over experts would launch one small product after another.

Three kernels do it here. `route` picks the experts with `tw.topk`. `group` sorts the choices by
expert with `tw.sort`, so that each expert's are adjacent. `apply_experts` is a ragged loop: its
tasks are tiles of one expert's choices, so all threads share the work of a popular expert.
"""

import torch

import tilewright as tw


@tw.kernel
def route(scores: tw.Tensor, k: int) -> tuple[tw.Tensor, tw.Tensor]:
    """`scores` is (tokens, experts). Each token's k gates are a softmax of its best scores."""
    gates = tw.output((scores.shape[0], k), scores.dtype)
    experts = tw.output(gates.shape, tw.int64)
    for i in tw.tiles(scores.shape[0]):
        best, experts[i, :] = tw.topk(scores[i, :], k)
        weights = tw.exp(best - best[:, :1])  # the first is the largest
        gates[i, :] = weights / tw.sum(weights, axis=-1, keepdims=True)
    return gates, experts


@tw.kernel
def group(experts: tw.Tensor, count: int) -> tuple[tw.Tensor, tw.Tensor]:
    """Expert e gets the choices `order[starts[e]:starts[e + 1]]`, numbered token * k + slot."""
    chosen = experts[:, :].reshape(-1)
    order, starts = tw.output(chosen.shape, tw.int64), tw.output(count + 1, tw.int64)
    order[:] = tw.sort(chosen)[1]  # stable, so each expert reads its tokens in order
    for e in tw.grid(count + 1):
        starts[e] = tw.sum(chosen < e)
    return order, starts


@tw.kernel
def apply_experts(
    x: tw.Tensor, w: tw.Tensor, gates: tw.Tensor, order: tw.Tensor, starts: tw.Tensor
) -> tw.Tensor:
    """For each token, the sum of gate * (x[token] @ w[expert]) over its choices."""
    assert starts.shape[0] == w.shape[0] + 1, "starts needs an entry for each expert, and one more"
    y = tw.output((x.shape[0], w.shape[2]), x.dtype)
    for e in tw.grid(w.shape[0]):
        for i in tw.tiles(tw.span(starts[e], starts[e + 1]), 64):
            token, slot = divmod(order[i], gates.shape[1])
            result = tw.dot(x[token, :], w[e, :, :]) * gates[token, slot][:, None]
            # Several experts add to one token. `accumulate` does that in a fixed order.
            tw.accumulate(y, (token, slice(None)), result)
    return y


def mixture(x: torch.Tensor, scores: torch.Tensor, w: torch.Tensor, k: int) -> torch.Tensor:
    gates, experts = route(scores, k)
    return apply_experts(x, w, gates, *group(experts, w.shape[0]))


def reference(x: torch.Tensor, scores: torch.Tensor, w: torch.Tensor, k: int) -> torch.Tensor:
    """Sends every token to every expert, and gives most of them no weight."""
    best, experts = scores.topk(k)
    gates = torch.zeros_like(scores).scatter(1, experts, best.softmax(-1))
    return torch.einsum("te,ti,eio->to", gates, x, w)


def main() -> None:
    x, w = torch.randn(333, 40), torch.randn(8, 40, 24) / 40**0.5
    scores = torch.randn(333, 8) + torch.arange(8)  # the last experts are popular
    torch.testing.assert_close(mixture(x, scores, w, 2), reference(x, scores, w, 2))
    print("experts match PyTorch")


if __name__ == "__main__":
    main()
