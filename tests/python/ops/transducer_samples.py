"""Batches for the transducer tests, and an oracle that lists every path."""

import math

import torch


def transcripts(lengths, labels_below, width=None, device="cpu"):
    """Targets padded with -1, and both lengths, for samples of (T, U)."""
    frames, labels = torch.tensor(lengths).T.contiguous()
    width = int(labels.max()) if width is None else width
    targets = torch.randint(labels_below, (len(lengths), width))
    targets[torch.arange(width) >= labels[:, None]] = -1
    return [x.to(device) for x in (targets, frames, labels)]


def batch(lengths, classes, labels_below=None, dtype=torch.float32):
    frames, labels = map(max, zip(*lengths, strict=True))
    logits = 2 * torch.randn(len(lengths), frames, labels + 1, classes)
    return [logits.to(dtype), *transcripts(lengths, labels_below or classes - 1)]


def real_cells(logits, frames, labels):
    t, u = torch.arange(logits.shape[1])[:, None], torch.arange(logits.shape[2])
    return (t < frames[:, None, None]) & (u <= labels[:, None, None])


def differentiate(loss, *arguments, **options):
    """The costs, then each float argument's gradient with another weight on each cost."""
    floats = [torch.is_tensor(x) and x.is_floating_point() for x in arguments]
    leaves = [
        x.detach().requires_grad_() if f else x for x, f in zip(arguments, floats, strict=True)
    ]
    costs = loss(*leaves, reduction="none", **options)
    weights = torch.linspace(1, -2.5, len(costs)).to(costs)
    wanted = [x for x, f in zip(leaves, floats, strict=True) if f]
    return costs.detach(), *torch.autograd.grad(costs, wanted, weights)


def assert_agree(loss, reference, *arguments, **options):
    found = differentiate(loss, *arguments, **options)
    torch.testing.assert_close(found, differentiate(reference, *arguments, **options))
    return found


def constant_cost(frames, labels, classes):
    paths = math.comb(frames + labels - 1, labels)
    return (frames + labels) * math.log(classes) - math.log(paths)


def every_path(logits, labels, durations=None, big_blank_durations=(), sigma=0.0):
    """For one unpadded sample, each path's log-probability and the frames of its labels."""
    frames, blank = len(logits), logits.shape[-1] - len(durations or ()) - 1
    tokens = logits[..., : blank + 1].double().log_softmax(-1)
    lasting = logits[..., blank + 1 :].double().log_softmax(-1)

    def moves(t, u):
        label = labels[u] if u < len(labels) else None
        if durations is None:
            for i, step in enumerate([1, *big_blank_durations]):
                yield step, False, tokens[t, u, blank - i]
        for i, step in enumerate(durations or [0]):
            chance = lasting[t, u, i] if durations else 0
            if step > 0:
                yield step, False, tokens[t, u, blank] + chance
            if label is not None:
                yield step, True, tokens[t, u, label] + chance

    def walk(t, emitted, score):
        for step, emits, weight in moves(t, len(emitted)):
            if t + step < frames:
                yield from walk(t + step, emitted + [t] * emits, score + weight - sigma)
            elif t + step == frames and not emits and len(emitted) == len(labels):
                yield score + weight - sigma, emitted

    return list(walk(0, [], 0))
