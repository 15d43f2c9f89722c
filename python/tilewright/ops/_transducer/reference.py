"""What the losses compute, in plain PyTorch: a cell at a time, in float64, and very slowly."""

import itertools
import math
from collections.abc import Callable, Sequence

from tilewright._torch import Tensor, torch
from tilewright.ops._transducer import arguments
from tilewright.ops._transducer.joint import ACTIVATIONS
from tilewright.ops._types import real_type

#: For each kind of arc: the frames and labels that it advances, and its weight in each cell (t, u).
Arcs = list[tuple[int, int, Tensor]]
#: The arcs of one sample, given its logits and its labels.
ArcsOf = Callable[[Tensor, Tensor], Arcs]


def rnnt_loss_reference(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str | None = "mean",
    fused_log_softmax: bool = True,
    *,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> Tensor:
    """What `rnnt_loss` computes, in plain PyTorch."""

    def arcs(x: Tensor, labels: Tensor) -> Arcs:
        tokens = x.log_softmax(-1) if fused_log_softmax else x
        return [(1, 0, tokens[..., blank]), (0, 1, _emitted(tokens, labels, fastemit_lambda))]

    batch = (logits, targets, logit_lengths, target_lengths)
    return _loss(*batch, arcs, logits.shape[-1], clamp, reduction, fastemit_lambda, delay_penalty)


def tdt_loss_reference(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    durations: Sequence[int],
    *,
    blank: int = -1,
    sigma: float = 0.0,
    omega: float = 0.0,
    clamp: float = -1,
    reduction: str | None = "mean",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> Tensor:
    """What `tdt_loss` computes, in plain PyTorch."""
    count = logits.shape[-1] - len(durations)
    integers = (targets, logit_lengths, target_lengths)
    if arguments.draw_rnnt(omega):
        return rnnt_loss_reference(
            logits[..., :count],
            *integers,
            blank,
            clamp,
            reduction,
            fastemit_lambda=fastemit_lambda,
            delay_penalty=delay_penalty,
        )
    arcs = _tdt_arcs(durations, blank, sigma, fastemit_lambda)
    return _loss(logits, *integers, arcs, count, clamp, reduction, fastemit_lambda, delay_penalty)


def multiblank_rnnt_loss_reference(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    big_blank_durations: Sequence[int],
    *,
    blank: int = -1,
    sigma: float = 0.0,
    clamp: float = -1,
    reduction: str | None = "mean",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
) -> Tensor:
    """What `multiblank_rnnt_loss` computes, in plain PyTorch."""
    arcs = _multiblank_arcs(big_blank_durations, blank, sigma, fastemit_lambda)
    batch = (logits, targets, logit_lengths, target_lengths)
    return _loss(*batch, arcs, logits.shape[-1], clamp, reduction, fastemit_lambda, delay_penalty)


def joint_rnnt_loss_reference(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    ranges: Tensor | None = None,
    activation: str = "relu",
    dropout: float = 0.0,
    blank: int = -1,
    clamp: float = -1,
    reduction: str | None = "mean",
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    durations: Sequence[int] | None = None,
    big_blank_durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    omega: float = 0.0,
) -> Tensor:
    """What `joint_rnnt_loss` computes, in plain PyTorch. Its dropout mask is different."""
    hidden = ACTIVATIONS[activation](encoder.double()[:, :, None] + predictor.double()[:, None])
    logits = torch.nn.functional.dropout(hidden, dropout) @ weight.double().T
    logits = logits if bias is None else logits + bias
    tokens = logits.shape[-1] - len(durations or ())
    if durations is None:
        arcs = _multiblank_arcs(big_blank_durations or (), blank, sigma, fastemit_lambda)
    elif arguments.draw_rnnt(omega):
        logits, arcs = logits[..., :tokens], _multiblank_arcs((), blank, 0.0, fastemit_lambda)
    else:
        arcs = _tdt_arcs(durations, blank, sigma, fastemit_lambda)
    batch = (logits, targets, logit_lengths, target_lengths)
    loss = _loss(*batch, arcs, tokens, clamp, reduction, fastemit_lambda, delay_penalty, ranges)
    return loss.to(real_type(encoder, predictor, weight, bias))


def _tdt_arcs(durations: Sequence[int], blank: int, sigma: float, fastemit_lambda: float) -> ArcsOf:
    def arcs(x: Tensor, labels: Tensor) -> Arcs:
        count = x.shape[-1] - len(durations)
        tokens, by_duration = x[..., :count].log_softmax(-1), x[..., count:].log_softmax(-1) - sigma
        emitted = _emitted(tokens, labels, fastemit_lambda)
        choices = list(zip(durations, by_duration.unbind(-1), strict=True))
        blanks = [(frames, 0, tokens[..., blank] + w) for frames, w in choices if frames > 0]
        return blanks + [(frames, 1, emitted + w[:, :-1]) for frames, w in choices]

    return arcs


def _multiblank_arcs(
    big_blank_durations: Sequence[int], blank: int, sigma: float, fastemit_lambda: float
) -> ArcsOf:
    def arcs(x: Tensor, labels: Tensor) -> Arcs:
        tokens = x.log_softmax(-1) - sigma
        blanks = [(n, 0, tokens[..., blank - i]) for i, n in enumerate([1, *big_blank_durations])]
        return [*blanks, (0, 1, _emitted(tokens, labels, fastemit_lambda))]

    return arcs


def _adjusted(arcs: Arcs, delay_penalty: float, windows: Tensor | None) -> Arcs:
    """Adds the delay penalty to the labels, and forbids the arcs that start outside a window."""
    adjusted = []
    for frames, labels, weights in arcs:
        t, u = (torch.arange(n, device=weights.device) for n in weights.shape)
        gain = labels * delay_penalty * ((len(t) - 1) / 2 - t[:, None].double())
        if windows is not None:
            inside = (windows[:, :, None].to(u.device) == u).any(1)
            gain = torch.where(inside, gain, -math.inf)
        adjusted.append((frames, labels, weights + gain))
    return adjusted


def _emitted(tokens: Tensor, labels: Tensor, fastemit_lambda: float) -> Tensor:
    """The log-probability of each cell's next label. FastEmit scales its gradient."""
    chosen = tokens[:, torch.arange(len(labels)), labels]
    return chosen.detach() + (1 + fastemit_lambda) * _zero_with_gradient(chosen)


def _zero_with_gradient(x: Tensor) -> Tensor:
    return torch.where(x.isfinite(), x - x.detach(), 0)


def _log_likelihood(arcs: Arcs, frames: int, labels: int) -> Tensor | None:
    """Sums the paths from (0, 0) that end with a blank on (T, U). None if there is no path."""
    tables = [(dt, du, [row.unbind() for row in weights]) for dt, du, weights in arcs]
    alpha = {(0, 0): arcs[0][2].new_zeros(())}
    for t, u in [*itertools.product(range(frames), range(labels + 1)), (frames, labels)]:
        terms = [
            alpha[t - dt, u - du] + weights[t - dt][u - du]
            for dt, du, weights in tables
            if (t - dt, u - du) in alpha and (t < frames or du == 0)
        ]
        if possible := [term for term in terms if term != -math.inf]:
            alpha[t, u] = torch.stack(possible).logsumexp(0)
    return alpha.get((frames, labels))


def _loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    arcs: ArcsOf,
    tokens: int,
    clamp: float,
    reduction: str | None,
    fastemit_lambda: float,
    delay_penalty: float,
    ranges: Tensor | None = None,
) -> Tensor:
    arguments.check_reduction(reduction)
    costs = []
    lengths = zip(logit_lengths.tolist(), target_lengths.tolist(), strict=True)
    for sample, (frames, labels) in enumerate(lengths):
        x = logits[sample, :frames, : labels + 1].double()
        # FastEmit and clamping change the gradient, so it is taken here and attached to the cost.
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            plain = arcs(leaf, targets[sample, :labels].long())
            windows = None if ranges is None else ranges[sample, :frames]
            total = _log_likelihood(_adjusted(plain, delay_penalty, windows), frames, labels)
            gradient = torch.zeros_like(x)
            if total is not None and x.requires_grad:
                gradient -= torch.autograd.grad(total, leaf)[0]
        if clamp > 0:
            gradient[..., :tokens].clamp_(-clamp, clamp)
        cost = math.inf if total is None else -(1 + fastemit_lambda) * total.item()
        costs.append(cost + (gradient * _zero_with_gradient(x)).sum())
    return arguments.reduce(torch.stack(costs), target_lengths, reduction).to(real_type(logits))
