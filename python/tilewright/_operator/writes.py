"""Finds the writes to an operator's inputs that PyTorch has not been told about."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from tilewright._errors import ArgumentError
from tilewright._frontend.kernel import Kernel
from tilewright._operator.dispatch import Result, tensors_among
from tilewright._operator.signature import Signature, by_position, named_parameters
from tilewright._torch import Tensor, torch
from tilewright._torch_private import aliases, version_counters

#: Gives the error for a write to a named tensor, or None if that write is harmless.
ErrorForWrite = Callable[[str, Tensor], ArgumentError | None]

_STORE = re.compile(r"^ *store (\w+)", re.MULTILINE)


class WriteGuard:
    """Refuses writes to some named values, which may be tensors or lists of them.

    Writes to the `declared` values are allowed, and so are writes to views of their memory.
    """

    __slots__ = ("_declared", "_error_for_write", "_names", "_values")

    def __init__(
        self,
        names: Sequence[str],
        values: Sequence[Any],
        error_for_write: ErrorForWrite,
        declared: Sequence[str] = (),
    ) -> None:
        self._names, self._values = names, values
        self._error_for_write, self._declared = error_for_write, declared

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `function`, and then checks version counters for writes that were not foreseen."""
        if torch.compiler.is_dynamo_compiling():  # compiled autograd: each operator has a guard
            return function(*arguments)
        tensors = tensors_among(self._values)
        before = version_counters.versions(tensors)
        previous = _active_guard.set(self)
        try:
            result = function(*arguments)
        finally:
            _active_guard.reset(previous)
        if (after := version_counters.versions(tensors)) != before and (
            error := self._error(old != new for old, new in zip(before, after, strict=True))
        ):
            raise error
        return result

    def error_for(self, targets: Sequence[Any]) -> ArgumentError | None:
        """The error for a write to `targets` that is about to be made, if it is not allowed."""
        roots = {id(aliases.root(tensor)) for tensor in tensors_among(targets)}
        return self._error(id(aliases.root(each)) in roots for each in tensors_among(self._values))

    def _error(self, written: Iterable[bool]) -> ArgumentError | None:
        named = [
            (name, tensor)
            for name, value in zip(self._names, self._values, strict=True)
            for tensor in tensors_among([value])
        ]
        allowed = [tensor.untyped_storage() for name, tensor in named if name in self._declared]
        for (name, tensor), is_written in zip(named, written, strict=True):
            is_suspect = is_written and all(
                each is not tensor.untyped_storage() for each in allowed
            )
            if is_suspect and (error := self._error_for_write(name, tensor)):
                return error
        return None


#: The innermost guard whose `run` has not returned.
_active_guard: ContextVar[WriteGuard | None] = ContextVar("guard", default=None)


class KnownWrites:
    """The inputs that an operator is known to write: `mutates_args`, and its kernel's stores.

    If the kernel is a Python function, only `mutates_args` is known.
    """

    def __init__(self, signature: Signature, kernel: Callable[..., None]) -> None:
        self._signature, self._kernel = signature, kernel
        self._parameters = [parameter.name for parameter in named_parameters(kernel)]
        self._by_types: dict[object, list[int]] = {}

    def refuse_if_guarded(self, inputs: Sequence[Any], arguments: Sequence[Any]) -> None:
        """Raises if running the kernel on `arguments` would write a guarded tensor."""
        if (guard := _active_guard.get()) is None:
            return
        if self._signature.mutated and (
            error := guard.error_for(self._signature.mutated_in(inputs))
        ):
            raise error
        if not isinstance(self._kernel, Kernel):
            return
        # Constants and globals choose the code too, so a remembered answer is only a hint.
        types = _types_of(arguments)
        hint = self._by_types.get(types)
        if hint is None or (hint and guard.error_for([arguments[i] for i in hint])):
            stored = self._by_types[types] = self._stored_inputs(self._kernel, arguments)
            if error := guard.error_for([arguments[i] for i in stored]):
                raise error

    def _stored_inputs(self, kernel: Kernel, arguments: Sequence[Any]) -> list[int]:
        """The indices in `arguments` of the inputs that the kernel's IR stores to."""

        @functools.wraps(kernel, updated=())
        def ir(*args: Any, **kwargs: Any) -> str:
            return kernel._source(args, kwargs, "ir")

        names = set(_STORE.findall(by_position(ir)(*arguments))) & set(self._signature.inputs)
        return [i for i, name in enumerate(self._parameters) if name in names]


def _types_of(value: Any) -> object:
    """A cache key. Numbers may differ at every call, so the key has only their types."""
    if isinstance(value, Tensor):
        return value.dtype, value.ndim
    if isinstance(value, (list, tuple)):
        return tuple(map(_types_of, value))
    return value if isinstance(value, (bool, str)) else type(value)


def undeclared_write(signature: Signature, name: str, harm: str) -> ArgumentError:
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
