"""The joint network and its loss in one, so that the logits never exist."""

from collections.abc import Sequence

from tilewright._errors import ArgumentError
from tilewright._operator import operator
from tilewright._torch import Tensor, torch
from tilewright.ops._transducer import arguments
from tilewright.ops._transducer.blocks import ACTIVATIONS, Joint
from tilewright.ops._transducer.lattice import Lattice, Variant, allocate, real_type

# The host reads how many cells there are, which a CUDA graph cannot record.
_READS_DATA = (torch.Tag.cudagraph_unsafe,)


def joint_rnnt_loss(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    activation: str = "relu",
    dropout: float = 0.0,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fastemit_lambda: float = 0.0,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    omega: float = 0.0,
    skip_below: float = 1e-8,
    workspace: int | None = None,
) -> Tensor:
    """`rnnt_loss`, or with `durations` `tdt_loss`, of logits that are never stored:

        linear(dropout(activation(encoder[:, :, None] + predictor[:, None])), weight, bias)

    `encoder` is (B, T, H), `predictor` (B, U + 1, H) and `weight` (classes, H), of any float types.
    `activation` is "relu", "tanh" or "sigmoid". Cells go through in blocks of `workspace` bytes.
    Backward may skip a cell that the path visits with a probability under `skip_below`; 0 skips
    none. On a GPU, forward and backward each wait for the device once.
    """
    arguments.check_reduction(reduction)
    check_options(activation, dropout, omega, skip_below, durations)
    frames = [] if durations is None else arguments.tdt_durations(durations)
    plain = arguments.draw_plain(omega)
    seed = torch.randint(2**62, (), device="cpu") if dropout > 0 else None
    costs, _ = joint_loss(
        *(encoder, predictor, weight, bias, targets, logit_lengths, target_lengths),
        *(activation, workspace, dropout, seed, plain, blank, frames),
        *(sigma, fastemit_lambda, clamp, skip_below),
    )
    return arguments.reduce(costs, target_lengths, reduction)


def joint_rnnt_align(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    activation: str = "relu",
    blank: int = -1,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    workspace: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`rnnt_align` of the logits that `joint_rnnt_loss` describes, without storing them."""
    arguments.check_choice("activation", activation, ACTIVATIONS)
    frames = [] if durations is None else arguments.tdt_durations(durations)
    batch = (encoder, predictor, weight, bias, targets, logit_lengths, target_lengths)
    with torch.no_grad():
        return joint_align(*batch, activation, workspace, blank, frames, sigma)


def check_options(
    activation: str,
    dropout: float,
    omega: float,
    skip_below: float,
    durations: Sequence[int] | None,
) -> None:
    arguments.check_choice("activation", activation, ACTIVATIONS)
    arguments.check_probability("dropout", dropout)
    arguments.check_probability("omega", omega)
    arguments.check_probability("skip_below", skip_below)
    if omega > 0 and durations is None:
        raise ArgumentError(f"omega is {omega}, but only TDT has one; give durations too")


def check_states(encoder: Tensor, predictor: Tensor, *integers: Tensor) -> None:
    arguments.check_floats("encoder", encoder, "B", "T", "H")
    arguments.check_floats("predictor", predictor, "B", "U + 1", "H")
    arguments.check_batch("encoder", encoder, *integers)
    arguments.check_same("samples", "encoder", encoder.shape[0], "predictor", predictor.shape[0])
    _check_fits(encoder, "predictor", predictor)


def _check_fits(encoder: Tensor, name: str, other: Tensor) -> None:
    if other.ndim > 1:
        arguments.check_same("hidden units", "encoder", encoder.shape[2], name, other.shape[-1])
    if other.device != encoder.device:
        raise ArgumentError(f"encoder is on {encoder.device}, but {name} on {other.device}")


def _check(
    encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor | None, *integers: Tensor
) -> torch.dtype:
    """Gives the type of the costs."""
    check_states(encoder, predictor, *integers)
    arguments.check_floats("weight", weight, "classes", "H")
    _check_fits(encoder, "weight", weight)
    if bias is not None:
        arguments.check_floats("bias", bias, "classes")
        arguments.check_same("classes", "weight", weight.shape[0], "bias", bias.shape[0])
        _check_fits(encoder, "bias", bias)
    return real_type(encoder, predictor, weight, bias)


def allocate_lattice(
    encoder: Tensor, predictor: Tensor, dtype: torch.dtype, durations: list[int]
) -> list[Tensor]:
    return allocate(encoder, (*encoder.shape[:2], predictor.shape[1]), dtype, durations, [])


def _launch_loss(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    activation: str,
    workspace: int | None,
    dropout: float,
    seed: Tensor | None,
    plain: Tensor | None,
    blank: int,
    durations: list[int],
    sigma: float,
    fastemit_lambda: float,
    clamp: float,
    costs: Tensor,
    kept: list[Tensor],
) -> None:
    variant = Variant.checked(len(weight), blank, durations, [], sigma, fastemit_lambda, clamp)
    lattice = Lattice(variant.plain_if(plain), kept)
    joint = Joint((encoder, predictor, weight, bias), lattice, activation, workspace, dropout, seed)
    with lattice.screened(targets, logit_lengths, target_lengths, joint=True):
        joint.score()
        lattice.write_costs(costs)


@operator(_launch_loss, tags=_READS_DATA)
def joint_loss(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    activation: str,
    workspace: int | None,
    dropout: float,
    seed: Tensor | None,
    plain: Tensor | None,
    blank: int,
    durations: list[int],
    sigma: float,
    fastemit_lambda: float,
    clamp: float,
    skip_below: float,
) -> tuple[Tensor, list[Tensor]]:
    dtype = _check(encoder, predictor, weight, bias, targets, logit_lengths, target_lengths)
    kept = allocate_lattice(encoder, predictor, dtype, durations)
    return encoder.new_empty(encoder.shape[0], dtype=dtype), kept


def _launch_backward(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kept: list[Tensor],
    grad_costs: Tensor,
    activation: str,
    workspace: int | None,
    dropout: float,
    seed: Tensor | None,
    plain: Tensor | None,
    blank: int,
    durations: list[int],
    fastemit_lambda: float,
    clamp: float,
    skip_below: float,
    states: list[Tensor],
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    variant = Variant.checked(len(weight), blank, durations, [], 0.0, fastemit_lambda, clamp)
    lattice = Lattice(variant.plain_if(plain), kept)
    joint = Joint((encoder, predictor, weight, bias), lattice, activation, workspace, dropout, seed)
    joint.add_gradients(grad_costs, skip_below, states, grad_weight, grad_bias)


@operator(_launch_backward, tags=_READS_DATA)
def joint_loss_backward(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kept: list[Tensor],
    grad_costs: Tensor,
    activation: str,
    workspace: int | None,
    dropout: float,
    seed: Tensor | None,
    plain: Tensor | None,
    blank: int,
    durations: list[int],
    fastemit_lambda: float,
    clamp: float,
    skip_below: float,
    needs: list[bool],
) -> tuple[list[Tensor], Tensor | None, Tensor | None]:
    states, weights, biases = needs
    return (
        [grad_costs.new_zeros(x.shape) for x in (encoder, predictor) if states],
        grad_costs.new_zeros(weight.shape) if weights else None,
        grad_costs.new_zeros(weight.shape[0]) if biases else None,
    )


@joint_loss.backward
def _(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kept: list[Tensor],
    grad_costs: Tensor,
    activation: str,
    workspace: int | None,
    dropout: float,
    seed: Tensor | None,
    plain: Tensor | None,
    blank: int,
    durations: list[int],
    fastemit_lambda: float,
    clamp: float,
    skip_below: float,
    needs_encoder: bool,
    needs_predictor: bool,
    needs_weight: bool,
    needs_bias: bool,
) -> dict[str, Tensor | None]:
    tensors = encoder, predictor, weight, bias, kept, grad_costs
    options = activation, workspace, dropout, seed, plain, blank, durations, fastemit_lambda, clamp
    needs = [needs_encoder or needs_predictor, needs_weight, needs_bias]
    states, grad_weight, grad_bias = joint_loss_backward(*(tensors + options), skip_below, needs)
    found = dict(zip(("encoder", "predictor"), states, strict=False))
    return {**found, "weight": grad_weight, "bias": grad_bias}


def _launch_align(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    activation: str,
    workspace: int | None,
    blank: int,
    durations: list[int],
    sigma: float,
    frames: Tensor,
    scores: Tensor,
) -> None:
    variant = Variant.checked(len(weight), blank, durations, [], sigma)
    lattice = Lattice(variant, allocate_lattice(encoder, predictor, scores.dtype, durations))
    joint = Joint((encoder, predictor, weight, bias), lattice, activation, workspace)
    with lattice.screened(targets, logit_lengths, target_lengths, joint=True):
        joint.score()
        lattice.write_alignment(frames, scores)


@operator(_launch_align, tags=_READS_DATA)
def joint_align(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    activation: str,
    workspace: int | None,
    blank: int,
    durations: list[int],
    sigma: float,
) -> tuple[Tensor, Tensor]:
    dtype = _check(encoder, predictor, weight, bias, targets, logit_lengths, target_lengths)
    frames = encoder.new_empty(targets.shape, dtype=torch.int64)
    return frames, encoder.new_empty(encoder.shape[0], dtype=dtype)
