"""The types that the operators take, and that they compute in."""

from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


def check_float_type(name: str, x: Tensor) -> None:
    if x.dtype not in FLOATS:
        raise ArgumentError(
            f"{name} is {x.dtype}, but must be float64, float32, float16 or bfloat16"
        )


def real_type(*tensors: Tensor | None) -> torch.dtype:
    """The type of arithmetic on `tensors`."""
    wide = any(x is not None and x.dtype is torch.float64 for x in tensors)
    return torch.float64 if wide else torch.float32
