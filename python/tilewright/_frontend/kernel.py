"""The `kernel` decorator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from types import FunctionType
from typing import Any

from tilewright import _core
from tilewright._errors import ArgumentError, KernelError
from tilewright._frontend.calls import trace_kernel
from tilewright._frontend.captures import Captures, Guard
from tilewright._frontend.frame import Trace
from tilewright._frontend.parameters import Parameter
from tilewright._frontend.source import source_of


def _identity(value: Any) -> object:
    """A key that tells 1 from True and 1.0, and 0.0 from -0.0."""
    if isinstance(value, tuple | list):
        return type(value), *map(_identity, value)
    if hasattr(type(value), "__dlpack__"):
        raise TypeError("a tensor's contents are not constant")
    return type(value), value.hex() if isinstance(value, float) else value


class Kernel(_core.Launcher):
    """A function in the kernel language. Call it to run it; outputs are passed in.

    It is compiled on first use for each set of argument types, and again when a global, a closure
    variable or a function that it uses has changed.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        if not isinstance(function, FunctionType):
            raise KernelError(f"@kernel takes a Python function, not {type(function).__name__}")
        self._function = function
        self._signature = inspect.signature(function, follow_wrapped=False)
        declared = self._signature.parameters.values()
        if inspect.iscoroutinefunction(function) or any(
            p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in declared
        ):
            code = function.__code__
            raise KernelError(
                f"{code.co_filename}:{code.co_firstlineno}: a kernel is a plain function with "
                "named parameters: not async, and without *args or **kwargs; pass several tensors "
                "as a list"
            )
        self._text = source_of(function)
        self._parameters = [Parameter.of(parameter, function) for parameter in declared]
        self._guards: list[Guard] = []
        self._tokens: dict[object, int] = {}
        super().__init__(
            function.__name__,
            [parameter.name for parameter in self._parameters],
            [parameter.constant for parameter in self._parameters],
            function.__code__.co_argcount,
        )
        functools.update_wrapper(self, function)

    def check(
        self,
        /,
        *args: object,
        expect: Mapping[str, object] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        finite: bool = False,
        device: _core.Device | None = None,
        **kwargs: object,
    ) -> _core.CheckReport:
        """Runs the kernel on a model of a multi-core `device`, writing the same outputs.

        Raises CheckError at the first stray access, race, deadlock or other mistake. `expect` gives
        golden values for outputs and probes, by name, to be met within `atol + rtol * abs(golden)`.
        With `finite`, the first operation that makes a NaN or an infinity is a mistake too.
        """
        for name, value, kind, needed in (
            ("expect", expect, Mapping, "a dict of names and tensors"),
            ("rtol", rtol, Real, "a number"),
            ("atol", atol, Real, "a number"),
            ("device", device, _core.Device, "a tw.Device"),
        ):
            if value is not None and not isinstance(value, kind):
                raise ArgumentError(f"{name} is {value!r}, but must be {needed}")
        goldens = dict(expect or {})
        return self._check(
            args, kwargs, goldens, rtol, atol, bool(finite), device or _core.Device()
        )

    def source(self, /, *args: object, target: str = "cpu", **kwargs: object) -> str:
        """The code for these arguments: C++ for "cpu" or "cuda", or the "ir". Runs nothing."""
        return self._source(args, kwargs, target)

    def __repr__(self) -> str:
        return f"<kernel {self._function.__qualname__}>"

    def __reduce__(self) -> str:
        """Pickles and copies by name, as a function does."""
        return self._function.__qualname__

    # The rest is called by the launcher.

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self._signature.parameters)
            raise ArgumentError(f"{self._function.__name__}({names}): {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def _token(self, position: int, value: Any) -> int:
        """A number that stands for the value of a constant."""
        try:
            return self._tokens.setdefault(_identity(value), len(self._tokens))
        except TypeError as error:
            name = self._parameters[position].name
            raise ArgumentError(
                f"{name} is a tw.Const, so it must be a hashable value: {error}"
            ) from None

    def _record(self, values: list[Any]) -> None:
        captures = Captures(self._guards)
        names: dict[str, Any] = {}
        for parameter, value in zip(self._parameters, values, strict=True):
            if parameter.constant and isinstance(value, list):
                value = list(value)  # its token covers its contents
            names[parameter.name] = parameter.admit(
                captures.watch(value) if parameter.constant else value
            )
        trace_kernel(Trace(captures), self._function, self._text, names)


def kernel(function: Callable[..., None]) -> Kernel:
    """Makes a function a kernel. See docs/language.md for what it may contain."""
    return Kernel(function)
