"""A pruned RNN-T step, forward plus backward: the smoothed loss, the windows, and the joint."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import transducer
from benchmarks.harness import (
    memory_beside,
    print_header,
    print_row,
    sized,
    slow_times,
    time_beside,
)
from tilewright import ops
from tilewright.ops import pruned
from whole_stack import LIBRISPEECH, Pick, blank_and_label

WINDOW = sized(5, 3)
LM_ONLY = 0.25  # icefall's
FORBIDDEN = -1e4  # -inf would not survive a running sum


def inputs(lengths: transducer.Lengths, units: int, classes: int) -> transducer.Batch:
    """`am` and `lm`, and then the joint's inputs."""
    floats, integers = transducer.joint_inputs(lengths, units, classes)
    simple = [torch.randn(*x.shape[:2], classes, requires_grad=True) for x in floats[:2]]
    return [*simple, *floats], integers


def _simple_and_windows(am: Tensor, lm: Tensor, *integers: Tensor) -> tuple[Tensor, ...]:
    labels, frames, counts = integers
    boundary = F.pad(torch.stack([counts, frames], 1), (2, 0))
    loss, occupancies = pruned.rnnt_loss_smoothed(
        lm, am, labels, -1, LM_ONLY, 0.0, boundary, return_grad=True
    )
    return loss, pruned.get_rnnt_prune_ranges(*occupancies, boundary, WINDOW), boundary


def fused(am: Tensor, lm: Tensor, *batch: Tensor, **options: float) -> Tensor:
    loss, ranges, _ = _simple_and_windows(am, lm, *batch[4:])
    return loss + ops.joint_rnnt_loss(*batch, ranges=ranges, **options)


def unfused(am: Tensor, lm: Tensor, *batch: Tensor) -> Tensor:
    encoder, predictor, weight, bias, *integers = batch
    loss, ranges, boundary = _simple_and_windows(am, lm, *integers)
    hidden = torch.add(*pruned.do_rnnt_pruning(encoder, predictor, ranges)).relu_()
    logits = F.linear(hidden, weight, bias)
    return loss + pruned.rnnt_loss_pruned(logits, integers[0], ranges, -1, boundary)


@torch.no_grad()
def _posteriors(scores: Tensor, frames: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The costs and the arcs' posteriors, from (B, U + 1, T, 2) scores of blanks and labels.

    Free arcs lead each sample to the padded corner, so one scan by columns serves both directions.
    """
    u, t = torch.arange(scores.shape[1])[:, None], torch.arange(scores.shape[2] + 1)
    is_frame, has_label = t < frames[:, None, None], u < counts[:, None, None]
    blanks, labels = F.pad(scores.double(), (0, 0, 0, 1)).unbind(-1)
    blanks = blanks.where(is_frame, 0)[..., :-1]
    labels = labels.where(is_frame & has_label, FORBIDDEN * (has_label | (t < t[-1])))[:, :-1]
    both_blanks, both_labels = (torch.cat([x, x.flip(1, 2)]) for x in (blanks, labels))
    descents = F.pad(both_blanks.cumsum(2), (1, 0))
    entries = (both_labels + descents[:, :-1] - descents[:, 1:]).unbind(1)
    columns = [torch.zeros_like(descents[:, 0])]
    for entry in entries:
        columns.append((columns[-1] + entry).logcumsumexp(1))
    alpha, beta = (torch.stack(columns, 1) + descents).chunk(2)
    total, beta = alpha[:, -1, -1], beta.flip(1, 2)
    alpha = alpha - total[:, None, None]
    by_blank = alpha[..., :-1] + blanks + beta[..., 1:]
    by_label = F.pad(alpha[:, :-1] + labels + beta[:, 1:], (0, -1, 0, 1), value=FORBIDDEN)
    posteriors = torch.stack([by_blank, by_label], -1).float().clamp_(min=-60).exp_()
    return -total.float(), F.hardshrink(posteriors * is_frame[..., :-1, None], 1e-25)


def _with_gradient(costs: Tensor, scores: Tensor, posteriors: Tensor) -> Tensor:
    expected = (scores * posteriors).sum() / len(costs)
    return costs.mean() + (expected.detach() - expected)


def _plain_windows(posteriors: Tensor, frames: Tensor, counts: Tensor) -> Tensor:
    blanks, labels = posteriors.unbind(-1)
    inside = blanks.unfold(1, WINDOW, 1).sum(-1)
    starts = (inside - F.pad(labels, (0, 0, 1, -WINDOW))).argmax(1)
    t = torch.arange(starts.shape[1])
    starts = starts.where(t < frames[:, None] - 1, (counts[:, None] - WINDOW + 1).clamp(min=0))
    steepest = (WINDOW - 1) * t
    slack = (steepest.flip(0) - starts.flip(1).cummin(1).values).cummin(1).values.flip(1)
    return (steepest - slack.clamp(min=0))[..., None] + torch.arange(WINDOW)


def plain(am: Tensor, lm: Tensor, *batch: Tensor) -> Tensor:
    """The best that we can write in PyTorch. Its joint leaves out the frames that are padding."""
    encoder, predictor, weight, bias, labels, frames, counts = batch
    classes = blank_and_label(labels, len(weight) - 1)
    am, lm = am - am.detach().amax(-1, keepdim=True), lm.log_softmax(-1)
    totals = (lm.exp() @ am.exp().mT).log()
    heard = am.gather(2, classes.flatten(1)[:, None].expand(-1, am.shape[1], -1))
    heard = heard.unflatten(2, (-1, 2)).transpose(1, 2)
    scores = (1 - LM_ONLY) * (heard - totals[..., None]) + lm.gather(2, classes)[:, :, None]
    costs, posteriors = _posteriors(scores, frames, counts)
    simple = _with_gradient(costs, scores, posteriors)

    sample, t = (torch.arange(encoder.shape[1]) < frames[:, None]).nonzero().T
    u = _plain_windows(posteriors, frames, counts)[sample, t]
    rows = (sample[:, None] * predictor.shape[1] + u).flatten()
    hidden = predictor.flatten(0, 1).index_select(0, rows).unflatten(0, u.shape)
    encoded = encoder.flatten(0, 1).index_select(0, sample * encoder.shape[1] + t)
    logits = F.linear((hidden + encoded[:, None]).relu_().flatten(0, 1), weight, bias)
    kept = Pick.apply(logits, classes.flatten(0, 1)[rows]).unflatten(0, u.shape)
    cells = sample[:, None], u, t[:, None]
    scores = torch.full_like(scores, FORBIDDEN).index_put_(cells, kept.detach())
    costs, posteriors = _posteriors(scores, frames, counts)
    return simple + _with_gradient(costs, kept, posteriors[cells])


def training_step() -> None:
    lengths, units, classes = sized((LIBRISPEECH, 512, 500), (transducer.TINY, 16, 40))
    make = partial(inputs, units=units, classes=classes)
    floats, integers = batch = make(lengths)
    losses = {
        "`joint_rnnt_loss` with `ranges`, exact": partial(fused, skip_below=0),
        "the same, skipping": fused,
        "`ops.pruned` alone, as k2 is used": unfused,
        "PyTorch": plain,
    }
    steps = transducer.checked_steps(list(losses.values()), batch)
    whole = {"no pruning: the exact joint": 0.0, "no pruning, skipping": 1e-8}
    full = [partial(ops.joint_rnnt_loss, skip_below=each) for each in whole.values()]
    cells = sum(t * min(u + 1, WINDOW) for t, u in lengths)
    products = transducer.bare_products(cells, units, classes, sized(1024, 16), 3)
    *times, floor = slow_times([*steps, products], rounds=15)
    times += slow_times(transducer.checked_steps(full, (floats[2:], integers)))
    growths = [transducer.growth(loss, make, lengths) for loss in losses.values()]

    print_header(f"Pruned step, H {units}, V {classes}, S {WINDOW}", "time", "peak growth")
    for i, name in enumerate([*losses, *whole]):
        memory = memory_beside(growths[i], growths[0]) if name in losses else ""
        print_row(name, time_beside(times[i], times[0]), memory)
    print_row("floor: three products", time_beside(floor, times[0]), "")
    print_row("floor: the gradients", "", memory_beside(sum(x.nbytes for x in floats), growths[0]))
