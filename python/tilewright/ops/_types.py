"""The types and shapes that the operators take, and that they compute in."""

from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


def check_float_type(name: str, x: Tensor) -> None:
    if x.dtype not in FLOATS:
        raise ArgumentError(
            f"{name} is {x.dtype}, but must be float64, float32, float16 or bfloat16"
        )


def check_float_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise ArgumentError(f"{name} is a {type(x).__name__}, but must be a tensor")
    check_float_type(name, x)


def as_matrix(x: Tensor) -> Tensor:
    """The rows along the last axis, as a view if the strides allow."""
    return x.flatten(0, -2) if x.ndim > 1 else x.reshape(1, x.numel())


def real_type(*tensors: Tensor | None) -> torch.dtype:
    """The type of arithmetic on `tensors`."""
    wide = any(x is not None and x.dtype is torch.float64 for x in tensors)
    return torch.float64 if wide else torch.float32
