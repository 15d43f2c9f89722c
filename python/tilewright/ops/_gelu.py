"""GELU and its first two derivatives. The kernels are in src/ops/gelu.cpp."""

import math

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._operator import operator
from tilewright._torch import Tensor, torch
from tilewright.ops._layout import in_memory_order

_FORMS = {"none": 0, "tanh": 1}  # GeluForm
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_approximate(approximate: str) -> None:
    if not isinstance(approximate, str) or approximate not in _FORMS:
        raise ArgumentError(f"approximate is {approximate!r}, but must be 'none' or 'tanh'")


def gelu_reference(x: Tensor, approximate: str = "none") -> Tensor:
    """What `gelu` computes, in plain PyTorch."""
    check_approximate(approximate)
    if approximate == "tanh":
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def _launch(x: Tensor, approximate: str, y: Tensor) -> None:
    _core.gelu(*in_memory_order(x, y), _FORMS[approximate])


def _launch_backward(x: Tensor, dy: Tensor, approximate: str, dx: Tensor) -> None:
    _core.gelu_backward(*in_memory_order(x, dy, dx), _FORMS[approximate])


def _launch_double_backward(
    x: Tensor, dy: Tensor, ddx: Tensor, approximate: str, dx: Tensor, ddy: Tensor
) -> None:
    _core.gelu_double_backward(*in_memory_order(x, dy, ddx, dx, ddy), _FORMS[approximate])


@operator(_launch)
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """As torch.nn.functional.gelu. It can be differentiated twice.

    The result has the type and the memory layout of `x`, under autocast too.
    """
    check_approximate(approximate)
    if x.dtype not in _FLOATS:
        raise ArgumentError(f"x is {x.dtype}, but gelu needs float64, float32, float16 or bfloat16")
    return torch.empty_like(x)


@operator(_launch_backward)
def gelu_backward(x: Tensor, dy: Tensor, approximate: str) -> Tensor:
    return torch.empty_like(x)


@operator(_launch_double_backward)
def gelu_double_backward(
    x: Tensor, dy: Tensor, ddx: Tensor, approximate: str
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x)


@gelu.backward
def _(x: Tensor, approximate: str, grad_y: Tensor) -> dict[str, Tensor]:
    return {"x": gelu_backward(x, grad_y, approximate)}


@gelu_backward.backward
def _(x: Tensor, dy: Tensor, approximate: str, grad_dx: Tensor) -> dict[str, Tensor]:
    dx, ddy = gelu_double_backward(x, dy, grad_dx, approximate)
    return {"x": dx, "dy": ddy}
