"""The losses that take a (B, T, U + 1, classes) tensor of logits."""

from collections.abc import Sequence

from tilewright import _core
from tilewright._operator import operator
from tilewright._torch import Tensor, torch
from tilewright.ops._transducer import arguments
from tilewright.ops._transducer.lattice import Lattice, Variant, allocate, real_type


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    fastemit_lambda: float = 0.0,
) -> Tensor:
    """The RNN-T loss, as torchaudio.functional.rnnt_loss.

    `logits` is (B, T, U + 1, V), `targets` is (B, U), and the lengths are (B,). A positive `clamp`
    bounds each sample's gradient before the reduction: "mean", "sum", "none", "mean_batch" or
    "mean_volume". The result is float32, or float64 for float64 logits, under autocast too.
    """
    arguments.check_reduction(reduction)
    arguments.check_flag("fused_log_softmax", fused_log_softmax)
    batch = (logits, targets, logit_lengths, target_lengths)
    options = (0.0, fastemit_lambda, clamp)
    costs, _ = transducer_loss(*batch, fused_log_softmax, None, blank, [], [], *options)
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
    reduction: str = "mean",
    fastemit_lambda: float = 0.0,
) -> Tensor:
    """The token-and-duration transducer's loss. Otherwise as `rnnt_loss`.

    The last axis of `logits` holds the tokens, `blank` among them, and then one logit for each of
    `durations`. `sigma` is subtracted from each step's log-probability. With probability `omega`,
    a call gives the RNN-T loss of the token logits instead.
    """
    arguments.check_reduction(reduction)
    frames, plain = arguments.tdt_durations(durations), arguments.draw_plain(omega)
    batch = (logits, targets, logit_lengths, target_lengths)
    costs, _ = transducer_loss(
        *batch, True, plain, blank, frames, [], sigma, fastemit_lambda, clamp
    )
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
    reduction: str = "mean",
    fastemit_lambda: float = 0.0,
) -> Tensor:
    """The multi-blank transducer's loss. Otherwise as `rnnt_loss`.

    Class `blank - 1 - i` is a blank that advances `big_blank_durations[i]` frames. `sigma` is
    subtracted from each step's log-probability.
    """
    arguments.check_reduction(reduction)
    frames = arguments.listed("big_blank_durations", big_blank_durations)
    batch = (logits, targets, logit_lengths, target_lengths)
    costs, _ = transducer_loss(*batch, True, None, blank, [], frames, sigma, fastemit_lambda, clamp)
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
    frames = [] if durations is None else arguments.tdt_durations(durations)
    big_blanks = arguments.listed("big_blank_durations", big_blank_durations)
    batch = (logits, targets, logit_lengths, target_lengths)
    with torch.no_grad():
        return transducer_align(*batch, fused_log_softmax, blank, frames, big_blanks, sigma)


def _check(logits: Tensor, *integers: Tensor) -> None:
    arguments.check_floats("logits", logits, "B", "T", "U + 1", "classes")
    arguments.check_batch("logits", logits, *integers)


def _described(logits: Tensor, lattice: Lattice) -> tuple[object, ...]:
    """What both kernels on the logits take first."""
    return (
        logits[..., : lattice.variant.classes],
        *(lattice.sizes, lattice.labels, lattice.durations, lattice.big_blanks),
        lattice.variant.blank,
    )


def _score(logits: Tensor, lattice: Lattice) -> None:
    _core.transducer.score(
        *_described(logits, lattice), lattice.variant.sigma, lattice.normalisers, lattice.weights
    )


def _launch_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    plain: Tensor | None,
    blank: int,
    durations: list[int],
    big_blanks: list[int],
    sigma: float,
    fastemit_lambda: float,
    clamp: float,
    costs: Tensor,
    kept: list[Tensor],
) -> None:
    options = (blank, durations, big_blanks, sigma, fastemit_lambda, clamp)
    lattice = Lattice(Variant.checked(logits.shape[3], *options).plain_if(plain), kept)
    with lattice.screened(targets, logit_lengths, target_lengths):
        _score(logits, lattice)
        lattice.write_costs(costs)


@operator(_launch_loss)
def transducer_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    fused: bool,
    plain: Tensor | None,
    blank: int,
    durations: list[int],
    big_blanks: list[int],
    sigma: float,
    fastemit_lambda: float,
    clamp: float,
) -> tuple[Tensor, list[Tensor]]:
    _check(logits, targets, logit_lengths, target_lengths)
    dtype = real_type(logits)
    kept = allocate(logits, logits.shape[:3], dtype, durations, big_blanks, fused)
    return logits.new_empty(logits.shape[0], dtype=dtype), kept


def _launch_backward(
    logits: Tensor,
    kept: list[Tensor],
    grad_costs: Tensor,
    plain: Tensor | None,
    blank: int,
    durations: list[int],
    big_blanks: list[int],
    fastemit_lambda: float,
    clamp: float,
    gradient: Tensor,
) -> None:
    options = (blank, durations, big_blanks, 0.0, fastemit_lambda, clamp)
    variant = Variant.checked(logits.shape[3], *options).plain_if(plain)
    lattice = Lattice(variant, kept)
    _core.transducer.gradient(
        *_described(logits, lattice),
        lattice.normalisers,
        *lattice.flows(grad_costs),
        variant.fastemit_lambda,
        variant.clamp,
        gradient[..., : variant.classes],
    )
    if variant.classes < logits.shape[3]:
        gradient[..., variant.classes :] = 0


@operator(_launch_backward)
def transducer_loss_backward(
    logits: Tensor,
    kept: list[Tensor],
    grad_costs: Tensor,
    plain: Tensor | None,
    blank: int,
    durations: list[int],
    big_blanks: list[int],
    fastemit_lambda: float,
    clamp: float,
) -> Tensor:
    return torch.empty_like(logits)


@transducer_loss.backward
def _(
    logits: Tensor,
    kept: list[Tensor],
    grad_costs: Tensor,
    plain: Tensor | None,
    blank: int,
    durations: list[int],
    big_blanks: list[int],
    fastemit_lambda: float,
    clamp: float,
) -> dict[str, Tensor]:
    options = (plain, blank, durations, big_blanks, fastemit_lambda, clamp)
    return {"logits": transducer_loss_backward(logits, kept, grad_costs, *options)}


def _launch_align(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    fused: bool,
    blank: int,
    durations: list[int],
    big_blanks: list[int],
    sigma: float,
    frames: Tensor,
    scores: Tensor,
) -> None:
    lattice = Lattice(
        Variant.checked(logits.shape[3], blank, durations, big_blanks, sigma),
        allocate(logits, logits.shape[:3], scores.dtype, durations, big_blanks, fused),
    )
    with lattice.screened(targets, logit_lengths, target_lengths):
        _score(logits, lattice)
        lattice.write_alignment(frames, scores)


@operator(_launch_align)
def transducer_align(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    fused: bool,
    blank: int,
    durations: list[int],
    big_blanks: list[int],
    sigma: float,
) -> tuple[Tensor, Tensor]:
    _check(logits, targets, logit_lengths, target_lengths)
    frames = logits.new_empty(targets.shape, dtype=torch.int64)
    return frames, logits.new_empty(logits.shape[0], dtype=real_type(logits))
