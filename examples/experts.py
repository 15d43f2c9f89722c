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
def route(scores: tw.Tensor, gates: tw.Tensor, experts: tw.Tensor) -> None:
    """`scores` is (tokens, experts). Each token's k `gates` are a softmax of its best scores."""
    for i in tw.tiles(scores.shape[0]):
        best, experts[i, :] = tw.topk(scores[i, :], gates.shape[1])
        weights = tw.exp(best - best[:, :1])  # the first is the largest
        gates[i, :] = weights / tw.sum(weights, axis=-1, keepdims=True)


@tw.kernel
def group(experts: tw.Tensor, order: tw.Tensor, starts: tw.Tensor) -> None:
    """Expert e gets the choices `order[starts[e]:starts[e + 1]]`, numbered token * k + slot."""
    chosen = experts[:, :].reshape(-1)
    order[:] = tw.sort(chosen)[1]  # stable, so each expert reads its tokens in order
    for e in tw.grid(starts.shape[0]):
        starts[e] = tw.sum(chosen < e)


@tw.kernel
def apply_experts(
    x: tw.Tensor, w: tw.Tensor, gates: tw.Tensor, order: tw.Tensor, starts: tw.Tensor, y: tw.Tensor
) -> None:
    """Adds gate * (x[token] @ w[expert]) to y[token], for each choice."""
    assert starts.shape[0] == w.shape[0] + 1, "starts needs an entry for each expert, and one more"
    for e in tw.grid(w.shape[0]):
        for i in tw.tiles(tw.span(starts[e], starts[e + 1]), 64):
            token, slot = divmod(order[i], gates.shape[1])
            result = tw.dot(x[token, :], w[e, :, :]) * gates[token, slot][:, None]
            # Several experts add to one token. `accumulate` does that in a fixed order.
            tw.accumulate(y, (token, slice(None)), result)


def mixture(x: torch.Tensor, scores: torch.Tensor, w: torch.Tensor, k: int) -> torch.Tensor:
    tokens = x.shape[0]
    gates, experts = x.new_empty(tokens, k), x.new_empty(tokens, k, dtype=torch.int64)
    order, starts = experts.new_empty(tokens * k), experts.new_empty(w.shape[0] + 1)
    y = x.new_zeros(tokens, w.shape[2])
    route(scores, gates, experts)
    group(experts, order, starts)
    apply_experts(x, w, gates, order, starts, y)
    return y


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
