"""Tensors that have a shape, but whose values are on another rank.

A stage runs the model's own forward, and these stand for the weights and results of the layers
that it skips. Whatever is computed from one is another, so a stage can tell if its output depends
on any. They are full of NaN, in case a kernel reads one without PyTorch's knowledge.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._errors import ArgumentError

# Functions, by name. These hand a tensor's values to Python:
READS = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__dlpack__"),
    *("__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__"),
}
# These use only the shape, type or device of their first argument, or of the others:
_FROM_FIRST = {"zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"}
_FROM_OTHERS = {"to", "type_as", "view_as", "expand_as", "reshape_as"}


def name_of(function: object) -> str:
    return getattr(function, "__name__", "")


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def operands(function: object, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values the result of a call depends on."""
    name, tensors = name_of(function), list(tensors_in((args, kwargs)))
    if name in _FROM_FIRST or name.startswith("new_"):
        return tensors[1:]
    return tensors[:1] if name in _FROM_OTHERS else tensors


class Placeholder(Tensor):
    origin = "a tensor"  # what it stands for, or was computed from

    @staticmethod
    def of(
        shape: Sequence[int], dtype: torch.dtype, device: torch.device, origin: str
    ) -> "Placeholder":
        value = math.nan if dtype.is_floating_point or dtype.is_complex else 0
        made = torch.full(shape, value, dtype=dtype, device=device).as_subclass(Placeholder)
        made.origin = origin
        return made

    def refusal(self) -> ArgumentError:
        return ArgumentError(
            f"the model needs {self.origin} in a way that it did not on the sample, and this rank "
            "does not have it; give pipeline.auto a sample like the batches, and the model as it "
            "will be trained"
        )

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = name_of(func)
        absent = next((t for t in operands(func, args, kwargs or {}) if isinstance(t, cls)), None)
        if absent is not None and name in READS:
            raise absent.refusal()
        # A weight's placeholder has one element for all its positions, so it cannot be written.
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place and args and args[0] is absent and 0 in absent.stride():
            return absent
        result = super().__torch_function__(func, (cls,), args, kwargs)  # type: ignore[no-untyped-call]
        if absent is None:
            return result.as_subclass(Tensor) if isinstance(result, cls) else result
        for each in tensors_in(result):
            each.origin = absent.origin  # type: ignore[attr-defined]
        return result


def require_present(values: Sequence[Any]) -> None:
    for each in values:
        if isinstance(each, Placeholder):
            raise each.refusal()
