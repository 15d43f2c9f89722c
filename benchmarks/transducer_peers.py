"""Transducer losses without Tilewright: the best that we can write in PyTorch, and the stock ones.

Each takes the arguments of its counterpart in `ops`. examples/whole_stack.py has the RNN-T lattice
and the chunked joint.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import compiled
from whole_stack import (
    Pick,
    blank_and_label,
    chunked_joint,
    lattice_loss,
    without_subnormal_gradients,
)

Loss = Callable[..., Tensor]

DURATIONS = [0, 1, 2, 3, 4]  # Parakeet's
IMPOSSIBLE = -1e30  # -inf would make gradients NaN


def _tdt_classes(labels: Tensor, last: int) -> Tensor:
    """The blank, the next label and every duration."""
    blank = last - len(DURATIONS)
    durations = torch.arange(blank + 1, last + 1, device=labels.device)
    tokens = blank_and_label(labels, blank)
    return torch.cat([tokens, durations.expand(*tokens.shape[:2], -1)], -1)


def _tdt_lattice(scores: Tensor, frames: Tensor, counts: Tensor) -> Tensor:
    """A frame at a time. Labels that last no time move along a frame, which is one scan.

    The scores come from one softmax over tokens and durations, since a slice of the logits would
    cost a copy each way. Each of the two parts is normalised again here.
    """
    tokens, durations = without_subnormal_gradients(scores).double().tensor_split([2], -1)
    tokens = tokens - torch.log1p(-durations.exp().sum(-1, keepdim=True))
    durations = durations.log_softmax(-1)
    stays = tokens[..., 1] + durations[..., 0]
    blanks, labels = (tokens[..., None] + durations[..., None, 1:]).unbind(-2)
    runs = (stays.cumsum(-1) - stays).unbind(1)

    alphas, arrivals = [], []  # arrivals[t][d - 1] is what comes from frame t to frame t + d
    for run, blank, label in zip(runs, blanks.unbind(1), labels.unbind(1), strict=True):
        alpha = run
        if arrivals:
            recent = arrivals[: -len(DURATIONS) : -1]
            entering = torch.stack([each[d] for d, each in enumerate(recent)]).logsumexp(0)
            alpha = (entering - run).logcumsumexp(-1) + run
        moved = F.pad(alpha[..., None] + label, (0, 0, 1, -1), value=IMPOSSIBLE)
        arrivals.append(torch.logaddexp(alpha[..., None] + blank, moved).unbind(-1))
        alphas.append(alpha)
    endings, samples = torch.stack(alphas, 1)[..., None] + blanks, torch.arange(len(frames))
    last = [endings[samples, frames - d, counts, d - 1] for d in DURATIONS[1:]]
    return -torch.stack(last).logsumexp(0).mean().float()


class Lattice(NamedTuple):
    """Which classes a path can take, and the loss given their log-probabilities."""

    classes_of: Callable[[Tensor, int], Tensor]
    loss: Loss

    def of_logits(self, pick: Loss, logits: Tensor, labels: Tensor, *lengths: Tensor) -> Tensor:
        classes = self.classes_of(labels, logits.shape[-1] - 1)
        return self.loss(pick(logits, classes[:, None].expand(*logits.shape[:3], -1)), *lengths)

    def eager(self) -> Loss:
        return partial(self.of_logits, Pick.apply)

    def compiled(self, logits: Tensor) -> Loss:
        """Like ours, it reads the logits once each way and writes only their gradient."""
        log_totals = compiled(lambda x: x.logsumexp(-1, keepdim=True), logits.detach())

        def gradient(x: Tensor, totals: Tensor, flows: Tensor) -> Tensor:
            return (x - totals).exp() * -flows

        class CompiledPick(torch.autograd.Function):
            @staticmethod
            def forward(ctx, logits: Tensor, classes: Tensor) -> Tensor:
                totals = log_totals(logits.detach())
                ctx.save_for_backward(logits, totals, classes)
                return logits.gather(-1, classes) - totals

            @staticmethod
            def backward(ctx, grad: Tensor) -> tuple[Tensor, None]:
                logits, totals, classes = ctx.saved_tensors
                dense = fast_gradient(logits.detach(), totals, grad.sum(-1, keepdim=True))
                return dense.scatter_add_(-1, classes, grad), None

        fast_gradient = torch.compile(gradient, dynamic=False, fullgraph=True)
        return partial(self.of_logits, CompiledPick.apply)

    def joint(self, chunk: int, recompute: bool) -> Loss:
        parts = {"classes_of": self.classes_of, "lattice": self.loss}
        return partial(chunked_joint, chunk=chunk, recompute=recompute, **parts)


RNNT, TDT = Lattice(blank_and_label, lattice_loss), Lattice(_tdt_classes, _tdt_lattice)


def stock_rnnt_loss(*batch: Tensor) -> Tensor:
    """With PyTorch's own operators and derivatives."""
    return RNNT.of_logits(
        lambda logits, classes: logits.log_softmax(-1).gather(-1, classes), *batch
    )


def torchaudio_loss(*batch: Tensor) -> Tensor:
    from torchaudio.functional import rnnt_loss

    return rnnt_loss(*batch)


def transformers_loss(logits: Tensor, *integers: Tensor) -> Tensor:
    """As `ParakeetForTDT` calls it."""
    from transformers.loss.loss_tdt import tdt_loss

    tokens = logits.shape[-1] - len(DURATIONS)
    parts = logits[..., :tokens], logits[..., tokens:]
    return tdt_loss(*parts, *integers, tokens - 1, DURATIONS, reduction="mean_batch")


def padded_joint(loss: Loss, *batch: Tensor) -> Tensor:
    encoder, predictor, weight, bias, *integers = batch
    hidden = (encoder[:, :, None] + predictor[:, None]).relu_()
    return loss(F.linear(hidden, weight, bias), *integers)
