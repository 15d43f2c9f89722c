"""Finds the writes to an operator's inputs that PyTorch has not been told about."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tilewright._errors import ArgumentError
from tilewright._frontend.kernel import Kernel, ReturningKernel
from tilewright._operator.dispatch import Result, tensors_among
from tilewright._operator.signature import Names, Signature
from tilewright._torch import Tensor, torch
from tilewright._torch_private import aliases, version_counters

#: Gives the error for a write to a named tensor, or None if that write is harmless.
ErrorForWrite = Callable[[str, Tensor], ArgumentError | None]


@dataclass(slots=True)
class WriteGuard:
    """Refuses writes to some named values, which may be tensors or lists of them.

    Writes to the `declared` values are allowed, and so are writes to views of their memory.
    """

    names: Sequence[str]
    values: Sequence[Any]
    error_for_write: ErrorForWrite
    declared: Sequence[str] = ()

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `function`, and then checks version counters for writes that were not foreseen."""
        if torch.compiler.is_dynamo_compiling():  # compiled autograd: each operator has a guard
            return function(*arguments)
        tensors = tensors_among(self.values)
        before = version_counters.versions(tensors)
        previous = _active_guard.set(self)
        try:
            result = function(*arguments)
        finally:
            _active_guard.reset(previous)
        if (after := version_counters.versions(tensors)) != before:
            self._refuse(old != new for old, new in zip(before, after, strict=True))
        return result

    def refuse_writing(self, targets: Sequence[Any]) -> None:
        """Raises if a write to `targets`, which is about to be made, is not allowed."""
        roots = {id(aliases.root(tensor)) for tensor in tensors_among(targets)}
        written = [id(aliases.root(each)) in roots for each in tensors_among(self.values)]
        if any(written):
            self._refuse(written)

    def _refuse(self, written: Iterable[bool]) -> None:
        named = [
            (name, tensor)
            for name, value in zip(self.names, self.values, strict=True)
            for tensor in tensors_among([value])
        ]
        allowed = [tensor.untyped_storage() for name, tensor in named if name in self.declared]
        for (name, tensor), is_written in zip(named, written, strict=True):
            if not is_written or any(each is tensor.untyped_storage() for each in allowed):
                continue
            if error := self.error_for_write(name, tensor):
                raise error


#: The innermost guard whose `run` has not returned.
_active_guard: ContextVar[WriteGuard | None] = ContextVar("guard", default=None)


def refuse_if_guarded(targets: Sequence[Any]) -> None:
    if guard := _active_guard.get():
        guard.refuse_writing(targets)


def guarded(kernel: Callable[..., None]) -> Callable[..., None]:
    """`kernel`, refused before it writes a guarded tensor.

    What a Python function writes is not known in advance, so it is returned as it is.
    """
    plain_calls = (Kernel.__call__, ReturningKernel.__call__)
    if not isinstance(kernel, Kernel) or type(kernel).__call__ not in plain_calls:
        return kernel

    @functools.wraps(kernel, updated=())
    def launch(*args: Any, **kwargs: Any) -> None:
        if guard := _active_guard.get():
            kernel._launch_unless(args, kwargs, guard.refuse_writing)
        else:
            kernel(*args, **kwargs)

    return launch


def undeclared_write(signature: Names, name: str, harm: str) -> ArgumentError:
    return ArgumentError(
        f"{signature.name} writes its input {name} without declaring it, so {harm}; write to an "
        f"output instead, or give tw.operator mutates_args={[*signature.mutated, name]}"
    )


def run_refusing_undeclared(
    signature: Signature, run: Callable[..., Result], inputs: tuple[Any, ...]
) -> Result:
    """Runs a call from a graph or a transform, which has relied on the schema."""

    def with_counter(value: Any) -> Any:
        if isinstance(value, list):
            return [with_counter(member) for member in value]
        return version_counters.with_counter(value) if isinstance(value, Tensor) else value

    def error_for_write(name: str, _: Tensor) -> ArgumentError:
        return undeclared_write(
            signature, name, "compiled, traced or transformed code may miss the write"
        )

    inputs = tuple(map(with_counter, inputs))
    with version_counters.counting():
        guard = WriteGuard(signature.inputs, inputs, error_for_write, signature.mutated)
        return guard.run(run, inputs, tensors_among(inputs))
