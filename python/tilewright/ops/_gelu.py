"""GELU and its first two derivatives. The kernels are in src/ops/gelu.cpp."""

import math

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._operator import operator
from tilewright._torch import Tensor, torch
from tilewright.ops._types import FLOATS

_FORMS = {"none": 0, "tanh": 1}  # GeluForm
_MAX_RANK = 8  # of a kernel's argument


def check_approximate(approximate: str) -> None:
    if not isinstance(approximate, str) or approximate not in _FORMS:
        raise ArgumentError(f"approximate is {approximate!r}, but must be 'none' or 'tanh'")


def gelu_reference(x: Tensor, approximate: str = "none") -> Tensor:
    """What `gelu` computes, in plain PyTorch."""
    check_approximate(approximate)
    if approximate == "tanh":
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def in_memory_order(*tensors: Tensor) -> list[Tensor]:
    """Views of tensors of one shape, with as few axes as their strides allow.

    The last tensor must be dense, and sets the order of the axes. A tensor is copied only if it
    would still have too many axes for a kernel.
    """
    if all(map(Tensor.is_contiguous, tensors)):
        return [tensor.flatten() for tensor in tensors]

    output = tensors[-1]
    order = sorted(range(output.ndim), key=output.stride, reverse=True)
    shape: list[int] = []
    outer = None
    for axis in order:
        size = output.shape[axis]
        if size == 1:
            continue
        if outer is not None and all(t.stride(outer) == t.stride(axis) * size for t in tensors):
            shape[-1] *= size
        else:
            shape.append(size)
        outer = axis
    return [t.permute(order).reshape(shape if len(shape) <= _MAX_RANK else -1) for t in tensors]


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
    if x.dtype not in FLOATS:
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
