"""RMS norm. The kernel is in src/ops/layers.cpp, and the compiler writes its backward."""

import math
from numbers import Real

from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch
from tilewright.ops import _layer_kernels
from tilewright.ops._types import as_matrix, check_float_tensor


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last axis. It saves only its inputs.

    The result has the type of `x`, under autocast too.
    """
    check_float_tensor("x", x)
    if x.ndim == 0:
        raise ArgumentError("x has no axes, but rms_norm works over the last")
    if weight is not None:
        check_float_tensor("weight", weight)
        if (weight.shape, weight.device) != (x.shape[-1:], x.device):
            raise ArgumentError(
                f"weight has shape {tuple(weight.shape)} on {weight.device}, but must be "
                f"{tuple(x.shape[-1:])} on {x.device}"
            )
    if not isinstance(eps, Real) or not 0 <= eps < math.inf:
        raise ArgumentError(f"eps is {eps!r}, but must be a finite number that is not negative")
    y: Tensor = _layer_kernels.rms_norm(as_matrix(x), weight, float(eps))
    return y.view(x.shape)


def rms_norm_reference(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """What `rms_norm` computes, in plain PyTorch."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (unit if weight is None else unit * weight).to(x.dtype)
