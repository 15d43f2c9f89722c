"""A head fused with its cross-entropy. The driver and the kernels are in src/ops/cross_entropy.

Forward makes the gradients while it has each block's logits, and backward only scales them. That
takes three matrix products, as the unfused loss does. Where scaling afterwards would be wrong,
backward computes the logits again.
"""

from numbers import Integral, Real
from typing import NamedTuple

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._operator import operator
from tilewright._torch import Tensor, torch
from tilewright._torch_private import backward_pass
from tilewright.ops._blocks import padded_weight, workspace_bytes, workspace_text
from tilewright.ops._executor import Executor
from tilewright.ops._structs import flat_arguments
from tilewright.ops._types import INTEGERS, check_float_type, real_type

# The host reads how many rows are kept, which a CUDA graph cannot record.
_READS_DATA = (torch.Tag.cudagraph_unsafe,)


class Head(NamedTuple):
    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    target: Tensor
    weight: Tensor | None


class Options(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    z_loss: float
    workspace: str | None
    product_type: torch.dtype = torch.float32


class _Needs(NamedTuple):
    needs_input: bool
    needs_linear_weight: bool
    needs_linear_bias: bool


class _Gradients(NamedTuple):
    of_input: Tensor | None
    of_weight: Tensor | None
    of_bias: Tensor | None


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    workspace: int | str | None = None,
) -> Tensor:
    """The cross-entropy of logits that are never stored:

        z = logit_scale * linear(input, linear_weight, linear_bias)
        z = softcap * tanh(z / softcap)

    `input` is (..., H), `linear_weight` (V, H) and `target` (...). `weight`, `reduction`,
    `ignore_index` and `label_smoothing` are as in torch.nn.functional.cross_entropy. Each row that
    is not ignored also adds `z_loss * logsumexp(z) ** 2`. The loss is float32, or float64 if an
    input is. Rows go through in blocks that fit `workspace`, which is bytes or a size such as
    "64MiB". On a GPU, the call waits for the device once.
    """
    head = Head(input, linear_weight, linear_bias, target, weight)
    # As for PyTorch's own losses. The Runner learns in this way what a mean divides by.
    if torch.overrides.has_torch_function(tensors := tuple(head)):
        result: Tensor = torch.overrides.handle_torch_function(
            linear_cross_entropy,
            tensors,
            input,
            linear_weight,
            target,
            linear_bias=linear_bias,
            weight=weight,
            reduction=reduction,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
            workspace=workspace,
        )
        return result
    _check_head(head)
    options = checked_options(
        reduction, ignore_index, label_smoothing, logit_scale, softcap, z_loss, workspace
    )
    product = product_type(head)
    # Unscaled gradients would underflow in float16, and a sum over rows cannot be scaled by row.
    is_early = torch.is_grad_enabled() and product is not torch.float16
    sums_are_early = is_early and reduction != "none"
    needs = _Needs(
        is_early and input.requires_grad,
        sums_are_early and linear_weight.requires_grad,
        sums_are_early and linear_bias is not None and linear_bias.requires_grad,
    )
    rows = input.reshape(target.numel(), input.shape[-1])
    targets = target.flatten().to(input.device)
    loss: Tensor = head_loss(
        *Head(rows, linear_weight, linear_bias, targets, weight), *options[:-1], product, *needs
    )[0]
    return loss.view(target.shape) if reduction == "none" else loss


def linear_cross_entropy_reference(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """What `linear_cross_entropy` computes, in plain PyTorch."""
    z = logit_scale * torch.nn.functional.linear(input, linear_weight, linear_bias)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    z, targets = z.reshape(-1, z.shape[-1]), target.flatten().long()
    loss = torch.nn.functional.cross_entropy(
        z, targets, weight, None, ignore_index, None, reduction, label_smoothing
    )
    is_kept = targets != ignore_index
    squares = z_loss * is_kept.to(z.dtype) * z.logsumexp(-1) ** 2
    if reduction == "none":
        return (loss + squares).view(target.shape)
    return loss + squares.sum() / (is_kept.sum().clamp(min=1) if reduction == "mean" else 1)


def checked_options(
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    workspace: int | str | None,
) -> Options:
    """Checks the types. The driver checks the values."""
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction is {reduction!r}, but must be one of mean, sum, none")
    if not isinstance(ignore_index, Integral) or not -(2**63) <= ignore_index < 2**63:
        raise ArgumentError(f"ignore_index is {ignore_index!r}, but must be a 64-bit integer")
    return Options(
        reduction,
        int(ignore_index),
        _number("label_smoothing", label_smoothing),
        _number("logit_scale", logit_scale),
        None if softcap is None else _number("softcap", softcap),
        _number("z_loss", z_loss),
        workspace_text(workspace),
    )


def _number(name: str, value: float) -> float:
    if not isinstance(value, Real):
        raise ArgumentError(f"{name} is a {type(value).__name__}, but must be a number")
    return float(value)


def _check_head(head: Head) -> None:
    input, linear_weight, _, target, _ = head
    for name, x in zip(Head._fields, head, strict=True):
        if x is None and name in ("linear_bias", "weight"):
            continue
        if not isinstance(x, Tensor):
            raise ArgumentError(f"{name} is a {type(x).__name__}, but must be a tensor")
        if x.device != input.device and not (name == "target" and x.is_cpu):
            raise ArgumentError(f"input is on {input.device}, but {name} on {x.device}")
        if name != "target":
            check_float_type(name, x)
    if target.dtype not in INTEGERS:
        raise ArgumentError(f"target is {target.dtype}, but must hold class indices, as integers")
    if input.ndim == 0 or linear_weight.shape[1:] != input.shape[-1:]:
        raise ArgumentError(
            f"input has shape {tuple(input.shape)} and linear_weight "
            f"{tuple(linear_weight.shape)}, but they must be (..., H) and (V, H)"
        )
    for name, x, shape in (
        ("target", target, input.shape[:-1]),
        ("linear_bias", head.linear_bias, linear_weight.shape[:1]),
        ("weight", head.weight, linear_weight.shape[:1]),
    ):
        if x is not None and x.shape != shape:
            raise ArgumentError(f"{name} has shape {tuple(x.shape)}, but must be {tuple(shape)}")


def product_type(head: Head) -> torch.dtype:
    """A GPU multiplies in 16 bits wherever `linear` would. Most CPUs are very slow at that."""
    real, device = real_type(*head), head.input.device.type
    if device != "cuda" or real is torch.float64:
        return real
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return torch.promote_types(head.input.dtype, head.linear_weight.dtype)


def _new_loss(head: Head, options: Options) -> Tensor:
    shape = head.target.shape if options.reduction == "none" else ()
    return head.input.new_empty(shape, dtype=real_type(*head))


def _new_gradients(head: Head, needs: _Needs) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    def zeros(is_needed: bool, *shape: int) -> Tensor | None:
        return head.input.new_zeros(shape, dtype=real_type(*head)) if is_needed else None

    return (
        zeros(needs.needs_input, *head.input.shape),
        zeros(needs.needs_linear_weight, *head.linear_weight.shape),
        zeros(needs.needs_linear_bias, head.linear_weight.shape[0]),
    )


def _run(
    head: Head, options: Options, loss: Tensor, gradients: _Gradients, upstream: Tensor | None
) -> None:
    input, weight, *others = head
    classes = len(weight)
    if not input.is_cpu or options.product_type.itemsize == 2:  # else it is converted in pieces
        head = Head(input, padded_weight(weight, options.product_type), *others)  # type: ignore[arg-type]
    workspace = workspace_bytes(options.workspace)
    _core.cross_entropy.run(
        Executor(input), head, classes, options, workspace, loss, (*gradients, upstream)
    )


@flat_arguments
def _run_forward(head: Head, options: Options, loss: Tensor, early: _Gradients) -> None:
    _run(head, options, loss, early, None)


class _Early(NamedTuple):
    makes_input: bool
    makes_weight: bool
    makes_bias: bool


@operator(_run_forward, tags=_READS_DATA)
@flat_arguments
def head_loss(
    head: Head, options: Options, early: _Early
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    return _new_loss(head, options), *_new_gradients(head, _Needs(*early))


@flat_arguments
def _run_backward(head: Head, options: Options, upstream: Tensor, late: _Gradients) -> None:
    _run(head, options, _new_loss(head, options), late, upstream.expand(head.target.shape))


@operator(_run_backward, tags=_READS_DATA)
@flat_arguments
def head_loss_backward(
    head: Head, options: Options, upstream: Tensor, needs: _Needs
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    return _new_gradients(head, needs)


@head_loss.backward
@flat_arguments
def _(
    head: Head, options: Options, early: _Gradients, grad_loss: Tensor, needs: _Needs
) -> dict[str, Tensor | None]:
    missing = [need and made is None for need, made in zip(needs, early, strict=True)]
    late = head_loss_backward(*head, *options, grad_loss, *missing) if any(missing) else (None,) * 3
    # An ignored row's gradient is 0 whatever comes from upstream, such as the inf of a division by
    # a count of 0 tokens.
    is_kept = head.target.long() != options.ignore_index
    by_row = torch.where(is_kept, grad_loss, 0)[:, None]
    overall = torch.where(is_kept.any(), grad_loss, 0)
    # A gradient may be as large as the weight, so the last backward scales it in place.
    scale = Tensor.mul_ if backward_pass.is_last([grad_loss]) else Tensor.mul
    return {
        name: again if made is None else scale(made, factor)
        for name, made, again, factor in zip(
            Head._fields, early, late, (by_row, overall, overall), strict=False
        )
    }
