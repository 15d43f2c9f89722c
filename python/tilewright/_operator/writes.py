"""Finds the writes to an operator's inputs that PyTorch has not been told about."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright._errors import ArgumentError
from tilewright._operator.dispatch import Result, tensors_among
from tilewright._operator.signature import Signature
from tilewright._torch import Tensor
from tilewright._torch_private import write_counters


class Watch:
    """Tells which of some named values, tensors or lists of them, are written from now on."""

    __slots__ = ("_before", "_names", "_tensors", "_values")

    def __init__(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self._names, self._values = names, values
        self._tensors = tensors_among(values)
        self._before = write_counters.counts(self._tensors)

    def written(self, declared: Sequence[str] = ()) -> list[tuple[str, Tensor]]:
        """Leaves out the `declared`, and views of the same memory, which share their counters."""
        after = write_counters.counts(self._tensors)
        if after == self._before:
            return []
        named = [
            (name, tensor)
            for name, value in zip(self._names, self._values, strict=True)
            for tensor in tensors_among([value])
        ]
        allowed = [tensor.untyped_storage() for name, tensor in named if name in declared]
        return [
            (name, tensor)
            for (name, tensor), old, new in zip(named, self._before, after, strict=True)
            if old != new and not any(storage is tensor.untyped_storage() for storage in allowed)
        ]


def undeclared(signature: Signature, name: str, harm: str) -> ArgumentError:
    return ArgumentError(
        f"{signature.name} wrote its input {name} without declaring it, so {harm}; write to an "
        f"output instead, or give tw.operator mutates_args={[*signature.mutated, name]}"
    )


def refusing_undeclared(
    signature: Signature, run: Callable[..., Result], inputs: tuple[Any, ...]
) -> Result:
    """Runs a call from a graph or a transform, which has relied on the schema."""

    def counted(value: Any) -> Any:
        if isinstance(value, list):
            return [counted(member) for member in value]
        return write_counters.counted(value) if isinstance(value, Tensor) else value

    inputs = tuple(map(counted, inputs))
    watch = Watch(signature.inputs, inputs)
    with write_counters.counting():
        result = run(inputs, tensors_among(inputs))
    for name, _ in watch.written(signature.mutated):
        raise undeclared(signature, name, "compiled, traced or transformed code may miss the write")
    return result
