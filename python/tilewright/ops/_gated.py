"""A gated activation. The kernel is in src/ops/layers.cpp, and the compiler writes its backward."""

import functools
from collections.abc import Callable

from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch
from tilewright.ops import _layer_kernels
from tilewright.ops._types import as_matrix, check_float_tensor

#: In the order of C++'s GateActivation.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
}


def _check_activation(activation: str) -> None:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ArgumentError(
            f"activation is {activation!r}, but must be one of {', '.join(ACTIVATIONS)}"
        )


def gated(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`activation(gate) * up`, for tensors of one shape. It saves only its inputs.

    `activation` is "silu", "gelu" or "gelu_tanh".
    """
    _check_activation(activation)
    check_float_tensor("gate", gate)
    check_float_tensor("up", up)
    if (gate.shape, gate.device) != (up.shape, up.device):
        raise ArgumentError(
            f"gate has shape {tuple(gate.shape)} on {gate.device}, but up has "
            f"{tuple(up.shape)} on {up.device}"
        )
    y: Tensor = _layer_kernels.gated(
        as_matrix(gate), as_matrix(up), list(ACTIVATIONS).index(activation)
    )
    return y.view(gate.shape)


def gated_reference(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """What `gated` computes, in plain PyTorch."""
    _check_activation(activation)
    return ACTIVATIONS[activation](gate) * up
