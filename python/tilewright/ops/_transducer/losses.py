"""The losses that take a (B, T, U + 1, classes) tensor of logits."""

from collections.abc import Sequence

from tilewright._operator import operator
from tilewright._torch import Tensor, torch
from tilewright.ops._structs import flat_arguments
from tilewright.ops._transducer import arguments
from tilewright.ops._transducer.lattice import (
    LossOptions,
    Transcripts,
    allocate_lattice,
    lattice_driver,
)
from tilewright.ops._types import real_type


def rnnt_loss(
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
    """The RNN-T loss, as torchaudio.functional.rnnt_loss.

    `logits` is (B, T, U + 1, V), `targets` is (B, U), and the lengths are (B,). A positive `clamp`
    bounds each sample's gradient before the reduction: "mean", "sum", "none", "mean_batch",
    "mean_volume" or "mean_per_label". `delay_penalty` favours paths that emit early. The result is
    float32, or float64 for float64 logits, under autocast too.
    """
    arguments.check_reduction(reduction)
    arguments.check_flag("fused_log_softmax", fused_log_softmax)
    options = LossOptions(
        "rnnt_loss", blank, [], [], 0.0, fastemit_lambda, clamp, fused_log_softmax, delay_penalty
    )
    costs, _ = transducer_loss(logits, targets, logit_lengths, target_lengths, *options)
    return arguments.reduce(costs, target_lengths, reduction)


def tdt_loss(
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
    """The token-and-duration transducer's loss. Otherwise as `rnnt_loss`.

    The last axis of `logits` holds the tokens, `blank` among them, and then one logit for each of
    `durations`. `sigma` is subtracted from each step's log-probability. With probability `omega`,
    a call gives the RNN-T loss of the token logits instead.
    """
    arguments.check_reduction(reduction)
    frames, as_rnnt = arguments.tdt_durations(durations), arguments.draw_rnnt(omega)
    options = LossOptions(
        "tdt_loss", blank, frames, [], sigma, fastemit_lambda, clamp, True, delay_penalty, as_rnnt
    )
    costs, _ = transducer_loss(logits, targets, logit_lengths, target_lengths, *options)
    return arguments.reduce(costs, target_lengths, reduction)


def multiblank_rnnt_loss(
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
    """The multi-blank transducer's loss. Otherwise as `rnnt_loss`.

    Class `blank - 1 - i` is a blank that advances `big_blank_durations[i]` frames. `sigma` is
    subtracted from each step's log-probability.
    """
    arguments.check_reduction(reduction)
    frames = arguments.listed("big_blank_durations", big_blank_durations)
    options = LossOptions(
        "multiblank_rnnt_loss",
        blank,
        [],
        frames,
        sigma,
        fastemit_lambda,
        clamp,
        True,
        delay_penalty,
    )
    costs, _ = transducer_loss(logits, targets, logit_lengths, target_lengths, *options)
    return arguments.reduce(costs, target_lengths, reduction)


def rnnt_align(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    *,
    fused_log_softmax: bool = True,
    durations: Sequence[int] | None = None,
    big_blank_durations: Sequence[int] | None = None,
    sigma: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Forced alignment: the frame at which the best path emits each label, and the path's score.

    The frames are int64, shaped as `targets`, and -1 for padding or where there is no path. The
    scores are log-probabilities, without gradient. `durations` makes it TDT, and
    `big_blank_durations` multi-blank.
    """
    arguments.check_flag("fused_log_softmax", fused_log_softmax)
    frames = arguments.optional_durations(durations)
    big_blanks = arguments.listed("big_blank_durations", big_blank_durations)
    options = LossOptions(
        "rnnt_align", blank, frames, big_blanks, sigma, fused_log_softmax=fused_log_softmax
    )
    with torch.no_grad():
        return transducer_align(logits, targets, logit_lengths, target_lengths, *options)


def _new_costs(logits: Tensor, transcripts: Transcripts) -> Tensor:
    """Checks the inputs, and allocates one number for each sample."""
    arguments.check_floats("logits", logits, "B", "T", "U + 1", "classes")
    arguments.check_batch("logits", logits, *transcripts)
    return logits.new_empty(logits.shape[0], dtype=real_type(logits))


def _cells_of(logits: Tensor, transcripts: Transcripts, options: LossOptions) -> tuple[int, ...]:
    columns = logits.shape[2] if options.ranges is None else transcripts.targets.shape[1] + 1
    return *logits.shape[:2], columns


@flat_arguments
def _run_loss(
    logits: Tensor,
    transcripts: Transcripts,
    options: LossOptions,
    costs: Tensor,
    lattice: list[Tensor],
) -> None:
    driver = lattice_driver(lattice, logits.shape[3], options)
    driver.forward(logits, transcripts.beside(logits), costs, None)


@operator(_run_loss)
@flat_arguments
def transducer_loss(
    logits: Tensor, transcripts: Transcripts, options: LossOptions
) -> tuple[Tensor, list[Tensor]]:
    costs = _new_costs(logits, transcripts)
    return costs, allocate_lattice(costs, _cells_of(logits, transcripts, options), options)


@flat_arguments
def _run_backward(
    logits: Tensor,
    lattice: list[Tensor],
    grad_costs: Tensor,
    options: LossOptions,
    gradient: Tensor,
) -> None:
    driver = lattice_driver(lattice, logits.shape[3], options)
    # The gradient of a sum is expanded, and its strides would compile another kernel.
    driver.backward(logits, grad_costs.contiguous(), gradient)
    if driver.classes < logits.shape[3]:
        gradient[..., driver.classes :] = 0


@operator(_run_backward)
@flat_arguments
def transducer_loss_backward(
    logits: Tensor, lattice: list[Tensor], grad_costs: Tensor, options: LossOptions
) -> Tensor:
    return torch.empty_like(logits)


@transducer_loss.backward
@flat_arguments
def _(
    logits: Tensor, lattice: list[Tensor], grad_costs: Tensor, options: LossOptions
) -> dict[str, Tensor]:
    return {"logits": transducer_loss_backward(logits, lattice, grad_costs, *options)}


@flat_arguments
def _run_align(
    logits: Tensor, transcripts: Transcripts, options: LossOptions, frames: Tensor, scores: Tensor
) -> None:
    lattice = allocate_lattice(scores, logits.shape[:3], options)
    driver = lattice_driver(lattice, logits.shape[3], options)
    driver.forward(logits, transcripts.beside(logits), scores, frames)


@operator(_run_align)
@flat_arguments
def transducer_align(
    logits: Tensor, transcripts: Transcripts, options: LossOptions
) -> tuple[Tensor, Tensor]:
    scores = _new_costs(logits, transcripts)
    return logits.new_empty(transcripts.targets.shape, dtype=torch.int64), scores
