"""The operations that a lazy tensor can record, recognised from PyTorch's calls."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright._torch import Tensor, torch


@dataclass(frozen=True)
class Copy:
    """Keeps the values, up to rounding to another float type."""


@dataclass(frozen=True)
class Reshape:
    before: torch.Size
    after: torch.Size


@dataclass(frozen=True)
class Index:
    """Has an integer or a slice for each axis, and None for each new axis."""

    entries: tuple[int | slice | None, ...]


@dataclass(frozen=True)
class Scale:
    factor: float


@dataclass(frozen=True)
class Tanh:
    pass


Step = Copy | Reshape | Index | Scale | Tanh

PRODUCTS = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul}
_QUOTIENTS = {Tensor.div, Tensor.__truediv__, torch.div}
_COPIES = {Tensor.float, Tensor.double, Tensor.contiguous, Tensor.clone}
_RESHAPES = {
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.squeeze, Tensor.unsqueeze),
    *(torch.reshape, torch.flatten, torch.squeeze, torch.unsqueeze),
}


def recognise(
    func: Callable[..., Any], layout: Tensor, device: torch.device, /, *args: Any, **kwargs: Any
) -> tuple[Step, Tensor] | None:
    """What `func(x, *args, **kwargs)` does, and its result's layout.

    A layout is a meta tensor with the shape, strides and type of `x`, which is on `device`.
    """
    values = (*args, *kwargs.values())
    if func in _COPIES:
        return Copy(), func(layout, *args, **kwargs)
    if func is Tensor.to:
        types = [x for x in values if isinstance(x, torch.dtype) and x.is_floating_point]
        places = [x for x in values if isinstance(x, torch.device) and x == device]
        is_copy = len(types) + len(places) == len(values)
        return (Copy(), layout.to(types[0] if types else layout.dtype)) if is_copy else None
    if func in _RESHAPES and all(map(_is_shape, values)):
        result = func(layout, *args, **kwargs)
        return Reshape(layout.shape, result.shape), result
    if func is Tensor.__getitem__:
        entries = args[0] if isinstance(args[0], tuple) else args
        if not all(map(_is_basic, entries)) or entries.count(...) > 1:
            return None
        result = layout[entries]
        return Index(_spelled_out(entries, layout.ndim)), result
    if func in (Tensor.tanh, torch.tanh) and not values:
        return Tanh(), torch.empty_like(layout)
    if (func in PRODUCTS or func in _QUOTIENTS) and not kwargs and type(args[0]) in (int, float):
        factor = args[0] if func in PRODUCTS else args[0] and 1 / args[0]
        if factor and math.isfinite(factor):
            return Scale(factor), torch.empty_like(layout)
    return None


def _is_shape(value: object) -> bool:
    return all(type(x) is int for x in (value if isinstance(value, (tuple, list)) else [value]))


def _is_basic(entry: object) -> bool:
    if isinstance(entry, slice):
        return all(x is None or type(x) is int for x in (entry.start, entry.stop, entry.step))
    return entry is None or entry is ... or type(entry) is int


def _spelled_out(entries: tuple[Any, ...], rank: int) -> tuple[int | slice | None, ...]:
    entries = entries if ... in entries else (*entries, ...)
    at, given = entries.index(...), len(entries) - entries.count(None) - 1
    return (*entries[:at], *[slice(None)] * (rank - given), *entries[at + 1 :])
