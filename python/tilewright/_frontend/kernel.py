"""The `kernel` decorator."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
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
from tilewright._frontend.tuning import Choices, Tuning, progress_bar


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
        self._winners: dict[object, dict[str, object]] = {}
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

    def export(
        self,
        path: str | os.PathLike[str],
        /,
        *args: object,
        target: str | None = None,
        **kwargs: object,
    ) -> None:
        """Writes `path`.h and `path`.cpp: a C function of that name, which needs no Tilewright.

        It takes arguments of the types of these, and has their constants compiled in. `target` is
        "avx512", "avx2" or "baseline", and by default this processor's. Runs nothing.
        """
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError('export takes a path first, as in export("out/softmax", x, y)')
        self._export(args, kwargs, os.fspath(path), "" if target is None else str(target))

    def tune(
        self,
        /,
        *args: object,
        choices: Mapping[str, Iterable[object]] | None = None,
        seconds: float = 10.0,
        again: bool = False,
        progress: bool = True,
        **kwargs: object,
    ) -> Tuning:
        """Finds the fastest tile sizes, and the best of `choices` for Const parameters.

        It writes only to copies of the outputs, and starts no trial after `seconds`. Later calls of
        about these sizes use the winner, and may leave those parameters out. The cache keeps it,
        so the same call in another process returns at once, unless `again` is set.
        """
        if not isinstance(seconds, Real):
            raise ArgumentError(f"seconds is {seconds!r}, but must be a number")
        given = self._given(args, kwargs)
        grid = Choices(choices, [p.name for p in self._parameters if p.constant], given)
        with progress_bar(f"tuning {self._function.__name__}", progress) as advance:
            best, sizes, *measured = self._tune(
                args,
                grid.count,
                lambda i: kwargs | grid[i],
                repr(grid),
                seconds,
                bool(again),
                advance,
            )
        if winner := grid[best]:
            self._winners[self._call_class(given)] = winner
        return Tuning(dict(winner), tuple(sizes), measured[0], measured[1], int(measured[2]))

    def __repr__(self) -> str:
        return f"<kernel {self._function.__qualname__}>"

    def __reduce__(self) -> str:
        """Pickles and copies by name, as a function does."""
        return self._function.__qualname__

    def _match(
        self,
        bind: Callable[..., inspect.BoundArguments],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> inspect.BoundArguments:
        try:
            return bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self._signature.parameters)
            raise ArgumentError(f"{self._function.__name__}({names}): {error}") from None

    def _given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self._match(self._signature.bind_partial, args, kwargs).arguments

    def _call_class(self, given: dict[str, Any]) -> object:
        """What the calls that share a winner have in common."""
        constants = {
            p.name: self._token(i, given[p.name])
            for i, p in enumerate(self._parameters)
            if p.constant and p.name in given
        }
        others = {name: value for name, value in given.items() if name not in constants}
        return *constants.items(), *_core.size_class(others)

    # The rest is called by the launcher.

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if self._winners:
            kwargs = self._winners.get(self._call_class(self._given(args, kwargs)), {}) | kwargs
        bound = self._match(self._signature.bind, args, kwargs)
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
