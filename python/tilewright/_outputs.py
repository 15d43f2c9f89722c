"""Allocates a kernel's outputs in the library, and on the device, of its inputs."""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tilewright._core import DType
from tilewright._errors import ArgumentError


@functools.cache
def _type_in(library: Any, dtype: DType) -> Any:
    if library is np and dtype is DType.bool:
        return np.bool_
    if (found := getattr(library, dtype.name, None)) is None:
        raise ArgumentError(
            f"the kernel makes a tensor of {dtype.name}, but {library.__name__} has no such type"
        )
    return found


def _tensors_in(inputs: Sequence[Any]) -> Iterator[Any]:
    for value in inputs:
        for each in value if isinstance(value, list | tuple) else (value,):
            if hasattr(each, "__dlpack__"):
                yield each


def allocate(inputs: Sequence[Any], like: int, shape: Sequence[int], dtype: DType) -> Any:
    """A tensor that holds anything. `like` is the position of an input of that shape, or -1.

    PyTorch comes before any other library, since only its tensors have gradients.
    """
    model = inputs[like] if like >= 0 else None
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.Tensor):
        return torch.empty_like(model, dtype=_type_in(torch, dtype))
    if isinstance(model, list | tuple):
        return [allocate([each, *inputs], 0, each.shape, dtype) for each in model]
    if torch:
        for tensor in _tensors_in(inputs):
            if isinstance(tensor, torch.Tensor):
                return tensor.new_empty(shape, dtype=_type_in(torch, dtype))
    if isinstance(model, np.ndarray):
        return np.empty_like(model, _type_in(np, dtype), subok=False)
    first = next(_tensors_in(inputs), None)
    if first is None or isinstance(first, np.ndarray):
        return np.empty(shape, _type_in(np, dtype))
    if not hasattr(first, "__array_namespace__"):
        raise ArgumentError(
            f"a {type(first).__name__} has no __array_namespace__ with which to make the kernel's "
            "results; pass PyTorch or NumPy tensors, or pass the outputs in"
        )
    library = first.__array_namespace__()
    return library.empty(tuple(shape), dtype=_type_in(library, dtype), device=first.device)
