"""The generated backward of a kernel, for users to call, read, check and export."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._frontend import returning
from tilewright._frontend.kernel import Kernel
from tilewright._frontend.tuning import Tuning, progress_bar


class Backward:
    """What `Kernel.vjp` returns. Like a kernel, it has `check`, `source`, `export` and `tune`."""

    def __init__(self, forward: Kernel | Backward, wanted: tuple[str, ...]) -> None:
        if not all(isinstance(name, str) for name in wanted):
            raise ArgumentError(f"vjp takes the names of parameters, not {wanted!r}")
        self._kernel: Kernel = forward if isinstance(forward, Kernel) else forward._kernel
        #: The names that each derivative in turn is taken in.
        self._steps: list[tuple[str, ...]] = [*getattr(forward, "_steps", []), wanted]

    def __call__(self, /, *args: object, **kwargs: object) -> tuple[Any, ...]:
        gradients: tuple[Any, ...] = returning.run(*self._specialise(args, kwargs))
        return gradients

    check: Callable[..., _core.CheckReport] = Kernel.check
    source: Callable[..., str] = Kernel.source
    export: Callable[..., None] = Kernel.export

    def tune(
        self,
        /,
        *args: object,
        seconds: float = 10.0,
        again: bool = False,
        progress: bool = True,
        **kwargs: object,
    ) -> Tuning:
        """As `Kernel.tune`, for the tile sizes on which no result can depend."""
        launcher, inputs = self._launcher(args, kwargs)
        with progress_bar(f"tuning {self!r}", progress) as advance:
            _, sizes, *times = launcher._tune(inputs, 1, lambda _: {}, "", seconds, again, advance)
        return Tuning({}, tuple(sizes), times[0], times[1], int(times[2]))

    def vjp(self, *wanted: str) -> Backward:
        """The backward of this one, whose results are named `grad_<parameter>`."""
        return Backward(self, wanted)

    def __repr__(self) -> str:
        return f"<{'backward of ' * len(self._steps)}{self._kernel._function.__qualname__}>"

    def _specialise(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_core.Specialised, tuple[Any, ...]]:
        own = self._kernel._signature.parameters
        given = {name: value for name, value in kwargs.items() if name not in own}
        kernel, inputs = self._kernel._specialise(
            args, {name: value for name, value in kwargs.items() if name in own}
        )
        taken: list[str] = []
        for wanted in self._steps:
            names = [f"grad_{result}" for result in kernel.results]
            gradients = tuple(given.pop(name, None) for name in names)
            taken += names
            backward = kernel.backward(kernel.positions_of(wanted), gradients, False)
            if all(gradient is None for gradient in gradients):
                raise ArgumentError(f"{self!r} needs {'= or '.join(names)}=")
            kernel, inputs = backward, inputs + gradients
        if given:
            raise ArgumentError(
                f"{self!r} has no parameter {next(iter(given))}; the gradients that it takes are "
                + ", ".join(taken)
            )
        return kernel, inputs

    def _launcher(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_core.Launcher, tuple[Any, ...]]:
        kernel, inputs = self._specialise(args, kwargs)
        return _core.Launcher(kernel), inputs

    # The methods that are borrowed from Kernel call these.

    def _check(self, args: Any, kwargs: Any, *options: Any) -> _core.CheckReport:
        launcher, inputs = self._launcher(args, kwargs)
        return launcher._check(inputs, {}, *options)

    def _source(self, args: Any, kwargs: Any, target: str) -> str:
        launcher, inputs = self._launcher(args, kwargs)
        return launcher._source(inputs, {}, target)

    def _export(self, args: Any, kwargs: Any, path: str, target: str) -> None:
        launcher, inputs = self._launcher(args, kwargs)
        launcher._export(inputs, {}, path, target)
