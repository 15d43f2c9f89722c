"""The language's types and conversions, in NumPy. A type is given by its name."""

import numpy as np

INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
ALL = ("bool", *INTEGERS, *FLOATS)


def arithmetic(dtype):
    return "float32" if dtype in HALVES else dtype


def real(dtype):
    return arithmetic(dtype) if dtype in FLOATS else "float32"


def width(dtype):
    return 2 if dtype in HALVES else np.dtype(dtype).itemsize


def promote(a, b):
    """The type of arithmetic on two tiles, or on a tile and a Python `int` or `float`."""
    if a in (int, float):
        a, b = b, a
    if b is float:
        return real(a)
    if b is int:
        return "int64" if a == "bool" else arithmetic(a)
    if {a, b} == {"uint8", "int8"}:
        return "int16"
    return arithmetic(max(a, b, key=ALL.index))


def convert(values, dtype):
    """`values` as `dtype`. The 16-bit floats are held as float32."""
    values = np.asarray(values)
    if dtype == "bfloat16":
        values = values.astype(np.float64)
        last_place = np.maximum(np.frexp(values)[1], -125) - 8
        return np.asarray(np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place), np.float32)
    if dtype in INTEGERS and values.dtype.kind == "f":
        limits = np.iinfo(dtype)
        values = values.astype(np.float64)
        high, low = values >= limits.max, values <= limits.min
        result = np.where(high | low | np.isnan(values), 0, values).astype(dtype)
        result[high], result[low] = limits.max, limits.min
        return result
    return values.astype(dtype).astype(arithmetic(dtype))


def encode(values, dtype):
    """`values` as they are stored in memory. NumPy has no bfloat16, so that type is uint16."""
    values = convert(values, dtype)
    if dtype == "bfloat16":
        return np.asarray(values.view(np.uint32) >> 16, np.uint16)
    return values.astype(dtype)


def decode(stored, dtype):
    if dtype == "bfloat16":
        return np.asarray(np.asarray(stored, np.uint32) << 16, np.uint32).view(np.float32)
    return np.array(stored, arithmetic(dtype))
