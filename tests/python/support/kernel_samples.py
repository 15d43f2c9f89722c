"""Data and comparisons that the tests of the kernel language share."""

import math

import torch

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]

# Around the vector widths of every target, and beyond one tile.
SIZES = [0, 1, 3, 15, 16, 17, 63, 65, 1031]
SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan]


def sample(shape, dtype=torch.float32):
    """Normal floats, or integers from the type's whole range."""
    shape = (shape,) if isinstance(shape, int) else shape
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64).to(dtype)
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def widened(x):
    """`x` in the type in which kernels do arithmetic on it."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def assert_same(actual, expected, label=""):
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{label}: {text}"
    )


def assert_near(actual, expected, label=""):
    """Compares with a float64 oracle, at PyTorch's default tolerance for the result's type."""
    torch.testing.assert_close(
        actual, expected.to(actual.dtype), equal_nan=True, msg=lambda text: f"{label}: {text}"
    )


def transposed(x):
    """The same values, with the last two axes swapped in memory."""
    return x.mT.contiguous().mT
