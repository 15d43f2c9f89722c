"""The joint network fused with its loss, so that the logits are never stored."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._operator import operator
from tilewright._torch import Tensor, torch
from tilewright.ops._blocks import padded_weight, workspace_bytes, workspace_text
from tilewright.ops._structs import flat_arguments
from tilewright.ops._transducer import arguments
from tilewright.ops._transducer.lattice import (
    LossOptions,
    Transcripts,
    allocate_lattice,
    lattice_driver,
)
from tilewright.ops._types import real_type

#: In the order of C++'s JointActivation.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
    "leaky_relu": torch.nn.functional.leaky_relu,
}

# The host reads how many cells there are, which a CUDA graph cannot record.
_READS_DATA = (torch.Tag.cudagraph_unsafe,)


class Network(NamedTuple):
    encoder: Tensor
    predictor: Tensor
    weight: Tensor
    bias: Tensor | None


class JointOptions(NamedTuple):
    activation: str
    workspace: str | None
    dropout: float = 0.0
    seed: Tensor | None = None
    skip_below: float = 0.0


def joint_rnnt_loss(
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
    skip_below: float = 1e-8,
    workspace: int | str | None = None,
) -> Tensor:
    """`rnnt_loss`, `tdt_loss` or `multiblank_rnnt_loss` of logits that are never stored:

        linear(dropout(activation(encoder[:, :, None] + predictor[:, None])), weight, bias)

    `encoder` is (B, T, H), `predictor` (B, U + 1, H) and `weight` (classes, H), of any float types.
    `activation` is "relu", "tanh", "sigmoid", "gelu", "silu" or "leaky_relu". `ranges` (B, T, S),
    from `pruned.get_rnnt_prune_ranges`, keeps only the cells in each frame's window.

    Cells go through in blocks that fit `workspace`, which is bytes or a size such as "64MiB".
    Backward may skip a cell that the path visits with a probability under `skip_below`; 0 skips
    none. On a GPU, forward and backward each wait for the device once.
    """
    arguments.check_reduction(reduction)
    check_options(activation, dropout, omega, skip_below, durations)
    frames, as_rnnt = arguments.optional_durations(durations), arguments.draw_rnnt(omega)
    big_blanks = arguments.listed("big_blank_durations", big_blank_durations)
    loss = LossOptions("joint_rnnt_loss", blank, frames, big_blanks, sigma, fastemit_lambda, clamp)
    seed = torch.randint(2**62, (), device="cpu") if dropout > 0 else None
    costs, _ = joint_loss(
        *Network(encoder, predictor, weight, bias),
        *Transcripts(targets, logit_lengths, target_lengths),
        *loss._replace(delay_penalty=delay_penalty, as_rnnt=as_rnnt, ranges=ranges),
        *JointOptions(activation, workspace_text(workspace), dropout, seed, skip_below),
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
    ranges: Tensor | None = None,
    activation: str = "relu",
    blank: int = -1,
    durations: Sequence[int] | None = None,
    big_blank_durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    workspace: int | str | None = None,
) -> tuple[Tensor, Tensor]:
    """`rnnt_align` of the logits that `joint_rnnt_loss` describes, without storing them."""
    arguments.check_choice("activation", activation, ACTIVATIONS)
    frames = arguments.optional_durations(durations)
    big_blanks = arguments.listed("big_blank_durations", big_blank_durations)
    with torch.no_grad():
        return joint_align(
            *Network(encoder, predictor, weight, bias),
            *Transcripts(targets, logit_lengths, target_lengths),
            *LossOptions("joint_rnnt_align", blank, frames, big_blanks, sigma, ranges=ranges),
            *JointOptions(activation, workspace_text(workspace)),
        )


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


def check_states(
    encoder: Tensor, predictor: Tensor, transcripts: Transcripts, ranges: Tensor | None
) -> None:
    arguments.check_floats("encoder", encoder, "B", "T", "H")
    arguments.check_floats("predictor", predictor, "B", "U + 1", "H")
    arguments.check_batch("encoder", encoder, *transcripts)
    arguments.check_same("samples", "encoder", encoder.shape[0], "predictor", predictor.shape[0])
    _check_fits(encoder, "predictor", predictor)
    if ranges is not None:
        arguments.check_ranges("encoder", encoder, ranges)


def _check_fits(encoder: Tensor, name: str, other: Tensor) -> None:
    if other.ndim > 1:
        arguments.check_same("hidden units", "encoder", encoder.shape[2], name, other.shape[-1])
    arguments.check_device("encoder", encoder, name, other)


def _new_costs(network: Network, transcripts: Transcripts, loss: LossOptions) -> Tensor:
    """Checks the inputs, and allocates one number for each sample."""
    encoder, predictor, weight, bias = network
    check_states(encoder, predictor, transcripts, loss.ranges)
    arguments.check_floats("weight", weight, "classes", "H")
    _check_fits(encoder, "weight", weight)
    if bias is not None:
        arguments.check_floats("bias", bias, "classes")
        arguments.check_same("classes", "weight", weight.shape[0], "bias", bias.shape[0])
        _check_fits(encoder, "bias", bias)
    return encoder.new_empty(encoder.shape[0], dtype=real_type(*network))


def cells_of(encoder: Tensor, predictor: Tensor) -> tuple[int, ...]:
    return *encoder.shape[:2], predictor.shape[1]


def product_type(network: Network) -> torch.dtype:
    """16-bit states are multiplied in 16 bits on a GPU. Most CPUs are very slow at that."""
    real = real_type(*network)
    if network.encoder.is_cpu or real is torch.float64:
        return real
    return torch.promote_types(network.encoder.dtype, network.predictor.dtype)


def _joint_driver(
    network: Network, lattice: list[Tensor], loss: LossOptions, options: JointOptions
) -> "_core.transducer.JointDriver":
    """Gives the driver the network in the types and layouts that suit PyTorch's products."""
    encoder, predictor, weight, bias = network
    driver = lattice_driver(lattice, len(weight), loss)
    classes = driver.classes
    weight = padded_weight(weight[:classes], product_type(network))
    bias = weight.new_zeros(classes) if bias is None else bias[:classes]
    states = encoder.contiguous(), predictor.contiguous()  # each row is read many times
    return _core.transducer.JointDriver(
        driver,
        (*states, weight, bias.to(real_type(*network)).contiguous()),
        list(ACTIVATIONS).index(options.activation),
        float(options.dropout),
        0 if options.seed is None else int(options.seed),
        workspace_bytes(options.workspace),
    )


@flat_arguments
def _run_loss(
    network: Network,
    transcripts: Transcripts,
    loss: LossOptions,
    options: JointOptions,
    costs: Tensor,
    lattice: list[Tensor],
) -> None:
    _joint_driver(network, lattice, loss, options).forward(transcripts.beside(costs), costs, None)


@operator(_run_loss, tags=_READS_DATA)
@flat_arguments
def joint_loss(
    network: Network, transcripts: Transcripts, loss: LossOptions, options: JointOptions
) -> tuple[Tensor, list[Tensor]]:
    costs = _new_costs(network, transcripts, loss)
    return costs, allocate_lattice(costs, cells_of(network.encoder, network.predictor), loss)


class _BackwardInputs(NamedTuple):
    lattice: list[Tensor]
    grad_costs: Tensor
    needs_encoder: bool
    needs_predictor: bool
    needs_weight: bool
    needs_bias: bool


class _Gradients(NamedTuple):
    grad_encoder: Tensor | None
    grad_predictor: Tensor | None
    grad_weight: Tensor | None
    grad_bias: Tensor | None


@flat_arguments
def _run_backward(
    network: Network,
    loss: LossOptions,
    options: JointOptions,
    inputs: _BackwardInputs,
    gradients: _Gradients,
) -> None:
    driver = _joint_driver(network, inputs.lattice, loss, options)
    driver.backward(inputs.grad_costs.contiguous(), float(options.skip_below), *gradients)


@operator(_run_backward, tags=_READS_DATA)
@flat_arguments
def joint_loss_backward(
    network: Network, loss: LossOptions, options: JointOptions, inputs: _BackwardInputs
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    zeros = inputs.grad_costs.new_zeros
    needs_states = inputs.needs_encoder or inputs.needs_predictor  # one kernel writes both
    return (
        zeros(network.encoder.shape) if needs_states else None,
        zeros(network.predictor.shape) if needs_states else None,
        zeros(network.weight.shape) if inputs.needs_weight else None,
        zeros(network.weight.shape[0]) if inputs.needs_bias else None,
    )


@joint_loss.backward
@flat_arguments
def _(
    network: Network, loss: LossOptions, options: JointOptions, inputs: _BackwardInputs
) -> dict[str, Tensor | None]:
    gradients = joint_loss_backward(*network, *loss, *options, *inputs)
    return dict(zip(Network._fields, gradients, strict=True))


@flat_arguments
def _run_align(
    network: Network,
    transcripts: Transcripts,
    loss: LossOptions,
    options: JointOptions,
    frames: Tensor,
    scores: Tensor,
) -> None:
    lattice = allocate_lattice(scores, cells_of(network.encoder, network.predictor), loss)
    driver = _joint_driver(network, lattice, loss, options)
    driver.forward(transcripts.beside(scores), scores, frames)


@operator(_run_align, tags=_READS_DATA)
@flat_arguments
def joint_align(
    network: Network, transcripts: Transcripts, loss: LossOptions, options: JointOptions
) -> tuple[Tensor, Tensor]:
    scores = _new_costs(network, transcripts, loss)
    return scores.new_empty(transcripts.targets.shape, dtype=torch.int64), scores
