"""What the losses of `torch.nn.functional` divide by."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright._errors import ArgumentError
from tilewright.ops import linear_cross_entropy

Number = Tensor | float
Measure = Callable[..., Number]


def _parameters(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(function).parameters.items()}


# Each loss with its default arguments. ctc_loss is left out: its first axis is time, not the rows.
LOSSES = {
    function: _parameters(function)
    for name, function in vars(functional).items()
    if inspect.isfunction(function) and "reduction" in _parameters(function)
    if name != "ctc_loss" and not name.startswith("_")
} | {linear_cross_entropy: _parameters(linear_cross_entropy)}
_CLASS_LOSSES = {"cross_entropy", "linear_cross_entropy", "nll_loss"}
_DIVIDED_BY_WEIGHTS = {"l1_loss", "mse_loss"}


def named_arguments(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    call = {**LOSSES[function], **dict(zip(LOSSES[function], args, strict=False)), **kwargs}
    if call.get("size_average") is False:
        call["reduction"] = "sum"
    return call


def divisor_of(name: str, call: dict[str, Any]) -> tuple[Measure, tuple[Any, ...]]:
    """A function and its operands, whose result is the loss's divisor up to a constant."""
    first, weight = next(iter(call.values())), call.get("weight")
    target = call.get("target", first)
    if name in _CLASS_LOSSES and not target.is_floating_point():
        if weight is not None and call.get("z_loss"):
            raise ArgumentError(
                "with both weight and z_loss, linear_cross_entropy adds two means with different "
                'divisors; give it and the Runner reduction="sum"'
            )
        ignored = -100 if call["ignore_index"] is None else call["ignore_index"]
        return functools.partial(_count_labels, weight, ignored), (target,)
    if name in _DIVIDED_BY_WEIGHTS and weight is not None:
        return _total, (weight,)
    if call["reduction"] == "batchmean":
        return len, (first if target.shape[:1] != first.shape[:1] else target,)
    is_broadcast = target.ndim == 0 or (target.ndim == first.ndim and len(target) != len(first))
    return torch.numel, (first if is_broadcast else target,)


def _total(weights: Tensor) -> Tensor:
    return weights.detach().sum(dtype=torch.float64)


def _count_labels(weight: Tensor | None, ignored: int, labels: Tensor) -> Tensor:
    kept = labels != ignored
    return kept.sum() if weight is None else _total(weight[labels.long() * kept] * kept)
