"""Checks of the callers' arguments, and the types that follow from them."""

import math
from collections.abc import Iterable, Sequence

from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch
from tilewright.ops._types import check_float_type


def result_type(tensors: Iterable[Tensor]) -> torch.dtype:
    """The type that the sum of `tensors` would have."""
    dtype, *others = [tensor.dtype for tensor in tensors]
    for other in others:
        if other != dtype:
            dtype = torch.promote_types(dtype, other)
    return dtype


def check_float(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise ArgumentError(f"{name} is a {type(value).__name__}, but must be a torch.Tensor")
    if value.is_nested or value.layout != torch.strided:
        raise ArgumentError(f"{name} is nested or sparse, but must be a dense tensor")
    check_float_type(name, value)


def check_rows(name: str, value: Tensor) -> None:
    check_float(name, value)
    if value.ndim == 0 or value.shape[-1] == 0:
        raise ArgumentError(
            f"{name} has shape {tuple(value.shape)}, but needs a last axis of one or more features"
        )


def check_fits(name: str, value: Tensor, shape: Sequence[int], owner: str, model: Tensor) -> None:
    """`value` must have `shape` and the device of `model`, which errors call `owner`."""
    check_float(name, value)
    if value.shape != shape:
        raise ArgumentError(
            f"{name} has shape {tuple(value.shape)}, but needs {tuple(shape)} to go with {owner}"
        )
    if value.device != model.device:
        raise ArgumentError(f"{name} is on {value.device}, but {owner} is on {model.device}")


def check_eps(eps: float) -> None:
    if isinstance(eps, bool) or not isinstance(eps, (int, float)) or not 0 <= eps < math.inf:
        raise ArgumentError(f"eps is {eps!r}, but must be a finite number that is not negative")


def checked_sources(sources: Sequence[Tensor] | Tensor) -> list[Tensor]:
    """Checks `sources`. Returns the members of a list, or a list of the one stacked tensor."""
    if isinstance(sources, Tensor):
        check_rows("sources", sources)
        if sources.ndim < 2 or sources.shape[0] == 0:
            raise ArgumentError(
                f"sources has shape {tuple(sources.shape)}, but one tensor must be (n, ..., d) "
                "with at least one source"
            )
        return [sources]
    if not isinstance(sources, (Sequence, torch.nn.ParameterList)):
        raise ArgumentError(
            f"sources is a {type(sources).__name__}, but must be a list of tensors or one tensor"
        )
    members = list(sources)
    if not members:
        raise ArgumentError("sources is empty, but there must be at least one source")
    check_rows("sources[0]", members[0])
    for i, source in enumerate(members[1:], 1):
        check_fits(f"sources[{i}]", source, members[0].shape, "sources[0]", members[0])
    return members
