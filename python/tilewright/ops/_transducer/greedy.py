"""Greedy decoding of a batch.

Each round lets every sample take blanks until it finds its next label, and then steps the predictor
once for all of them. A sample that finds none has ended, so no state needs to be masked or merged.
This is the label looping of Bataev et al., arXiv:2406.06220.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dynamo
from tilewright.ops._executor import Executor
from tilewright.ops._transducer import arguments
from tilewright.ops._transducer.lattice import LossOptions, whole_number


class Network(NamedTuple):
    step: Callable[[Tensor, Any], tuple[Tensor, Any]]
    activation: Callable[[Tensor], Tensor]
    layer: Callable[[Tensor], Tensor]
    classes: int


@dynamo.untraced
@torch.no_grad()
def decode(
    network: Network,
    encoder: Tensor,
    logit_lengths: Tensor,
    state: object,
    options: LossOptions,
    max_symbols: int,
) -> tuple[Tensor, Tensor, Tensor]:
    lengths = _checked_lengths(encoder, logit_lengths)
    if (max_symbols := whole_number("max_symbols", max_symbols)) < 1:
        raise ArgumentError(f"max_symbols is {max_symbols}, but must be at least 1")
    options = options.checked(network.classes)
    blank = _core.transducer.checked_blank(options, network.classes)
    tables = [
        Executor(encoder).from_values(each) if each else None
        for each in (options.durations, options.big_blanks)
    ]
    progress = lengths.new_zeros(2, len(lengths))  # src/ops/transducer/greedy.cpp describes these
    rounds = [torch.full_like(progress, -1)]
    while len(samples := (progress[0] < lengths).nonzero()[:, 0]):
        labels = rounds[-1][0]
        predicted, state = _step(network, torch.where(labels < 0, blank, labels), state, encoder)
        rounds.append(found := torch.full_like(progress, -1))
        while len(samples):
            frames = encoder[samples, progress[0, samples]]
            logits = network.layer(network.activation(frames + predicted[samples]))
            arguments.check_floats("the result of the joint's output layer", logits, "rows", "V")
            if logits.shape[1] != network.classes:
                raise ArgumentError(
                    f"the joint's output layer gave {logits.shape[1]} classes, not "
                    f"{network.classes}; set its out_features"
                )
            searching = torch.empty_like(samples, dtype=torch.bool)
            _core.transducer.greedy_step(
                logits, samples, lengths, *tables, blank, max_symbols, progress, found, searching
            )
            samples = samples[searching]
    emitted = torch.stack(rounds, -1)
    is_label = emitted[0] >= 0
    labels, frames = emitted[:, :, is_label.any(0)].contiguous()
    return labels, frames, is_label.sum(1)


def _checked_lengths(encoder: Tensor, logit_lengths: Tensor) -> Tensor:
    arguments.check_floats("encoder", encoder, "B", "T", "H")
    arguments.check_integers("encoder", encoder, "logit_lengths", logit_lengths, "B")
    for sample, frames in enumerate(logit_lengths.tolist()):
        if not 0 <= frames <= encoder.shape[1]:
            raise ArgumentError(
                f"sample {sample}: logit_lengths is {frames}, but must be from 0 to the encoder's "
                f"{encoder.shape[1]} frames"
            )
    return logit_lengths.to(encoder.device, torch.int64)


def _step(network: Network, labels: Tensor, state: object, encoder: Tensor) -> tuple[Tensor, Any]:
    result, expected = network.step(labels, state), (len(encoder), encoder.shape[2])
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise ArgumentError("step must return two things: the predictor's output and its state")
    arguments.check_floats("the output of step", result[0], "B", "H")
    if result[0].shape != expected:
        shape = tuple(result[0].shape)
        raise ArgumentError(
            f"the output of step has shape {shape}, but must be (B, H) = {expected}"
        )
    return result
