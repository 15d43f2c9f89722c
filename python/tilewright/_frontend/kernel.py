"""The `kernel` decorator."""

from __future__ import annotations

import collections
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from tilewright import _core
from tilewright._errors import ArgumentError, KernelError
from tilewright._frontend import pickling, returning
from tilewright._frontend.bytecode import may_return_a_value
from tilewright._frontend.calls import call, trace_kernel
from tilewright._frontend.captures import Captures, Guards
from tilewright._frontend.frame import Trace
from tilewright._frontend.nesting import explaining_depth
from tilewright._frontend.parameters import Parameter, declaring_function, key_of
from tilewright._frontend.source import source_of, without_type_checks
from tilewright._frontend.tuning import Choices, Tuning, progress_bar
from tilewright._pickling import Reducer

if TYPE_CHECKING:
    from tilewright._frontend.backward import Backward

BackwardFunction = TypeVar("BackwardFunction", bound=Callable[..., dict[str, Any]])

_MOST_SPECIALISATIONS = 256
_CHANGES_BEFORE_WARNING = 64


class Kernel(_core.Launcher):
    """A function in the kernel language. Call it to run it.

    It is compiled on first use for each set of argument types, and again when a global, a closure
    variable or a function that it uses has changed.
    """

    # Its annotations are in the kernel language, so a run-time type checker must leave it alone.
    __no_type_check__ = True

    def __init__(self, function: Callable[..., Any]) -> None:
        # What Nuitka or Cython has compiled is no FunctionType, and fails only when it is called.
        if not hasattr(function, "__code__") or isinstance(function, MethodType):
            raise KernelError(f"@kernel takes a Python function, not {type(function).__name__}")
        self._define(without_type_checks(function))
        try:
            # Now, since the file may be edited before the first call.
            for each in {self._function, declaring_function(self._function)}:
                with explaining_depth(each):
                    source_of(each)
        except KernelError:
            # A library that is shipped without its source can still be imported.
            if not any(map(self._function.__globals__.get, ("__spec__", "__file__"))):
                raise

    def _define(self, function: FunctionType, parameters: list[Parameter] | None = None) -> None:
        functools.update_wrapper(self, function)
        # beartype's import hook replaces a callable object with its `__call__`.
        vars(self)["__call__"] = self
        declaring = declaring_function(function)
        self._function = function
        self._signature = inspect.signature(declaring, follow_wrapped=False)
        declared = self._signature.parameters.values()
        self._declared = parameters or [Parameter.of(each, declaring) for each in declared]
        self._specialisations: list[tuple[Guards, object]] = []
        self._changes: collections.Counter[str] | None = collections.Counter()
        self._active_tunings = 0
        self._tuned_choices: dict[object, dict[str, object]] = {}
        self._reducer = Reducer(
            self,
            function,
            lambda: (pickling.texts_for(function), function, self._declared, self._backward),
        )
        self._key = returning.register(self)
        self._backward: Callable[..., dict[str, Any]] | None = None
        self._has_own_backward = False
        self._defaults = tuple(each.default for each in declared)
        self._required = sum(each.default is each.empty for each in declared)
        # A wrapper that takes *args sees which arguments were given by position and by name. The
        # tracer learns that from a hidden Const parameter.
        self._is_wrapper = declaring is not function
        super().__init__(
            function.__name__,
            [parameter.name for parameter in self._declared] + ["call"] * self._is_wrapper,
            [parameter.constant for parameter in self._declared] + [True] * self._is_wrapper,
            declaring.__code__.co_argcount,
        )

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
        about these sizes use the result, and may leave those parameters out. The cache keeps it,
        so the same call in another process returns at once, unless `again` is set.
        """
        if not isinstance(seconds, Real):
            raise ArgumentError(f"seconds is {seconds!r}, but must be a number")
        given = self._match(args, kwargs, partial=True).arguments
        grid = Choices(choices, [p.name for p in self._declared if p.constant], given)
        self._active_tunings += 1  # the tuner needs every specialisation, so none is evicted
        try:
            with progress_bar(f"tuning {self._function.__name__}", progress) as advance:
                best, sizes, fastest, untuned, trials = self._tune(
                    args,
                    grid.count,
                    lambda i: kwargs | grid[i],
                    repr(grid),
                    seconds,
                    bool(again),
                    advance,
                )
        finally:
            self._active_tunings -= 1
        if chosen := grid[best]:
            self._tuned_choices[self._tuning_key(given)] = chosen
        return Tuning(dict(chosen), tuple(sizes), fastest, untuned, trials)

    def vjp(self, *wanted: str) -> Backward:
        """The backward that the compiler writes, for a kernel that returns tensors.

        It takes this kernel's arguments, and `grad_<result>=` for each result that has a gradient.
        It returns a tuple of the gradients of the `wanted` parameters, or by default of all the
        tensors of floats.
        """
        from tilewright._frontend.backward import Backward  # which imports this module

        return Backward(self, wanted)

    def backward(self, function: BackwardFunction) -> BackwardFunction:
        """Has PyTorch use `function` in place of the generated backward.

        It returns {input name: gradient}. Its parameters are matched by name: an input or a result
        (only these are saved), `grad_<result>`, or `needs_<input>`, as for `tw.operator`.
        """
        if not callable(function):
            raise ArgumentError(f"backward takes a function, not {type(function).__name__}")
        self._backward, self._has_own_backward = function, True
        return function

    @property
    def op(self) -> Any:
        """The torch.library custom op of a kernel that returns tensors, as for `opcheck`.

        It takes every input by position, and returns a list.
        """
        from tilewright._operator.kernels import declared_op

        return declared_op(self)

    def __repr__(self) -> str:
        return f"<kernel {self._function.__qualname__}>"

    def __reduce__(self) -> str:
        """Pickles and copies by name, as a function does."""
        return self._function.__qualname__

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Lets cloudpickle send by value what it would send by value if it were a function."""
        return self._reducer.reduce(protocol)

    def __setstate__(self, get_state: Callable[[], Any]) -> None:
        if state := get_state():
            # The parameters come along, since the annotations may name globals that stayed behind.
            texts, function, parameters, *backward = state
            pickling.receive(texts)
            self._define(function, parameters)
            if any(backward):
                self.backward(*backward)

    def _match(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], partial: bool
    ) -> inspect.BoundArguments:
        bind = self._signature.bind_partial if partial else self._signature.bind
        try:
            return bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self._signature.parameters)
            raise ArgumentError(f"{self._function.__name__}({names}): {error}") from None

    def _tuning_key(self, given: dict[str, Any]) -> object:
        """Calls that have the same key share their tuned choices."""
        names = [p.name for p in self._declared if p.constant and p.name in given]
        with explaining_depth(self._function):
            constants = {name: key_of(name, given[name]) for name in names}
        others = {name: value for name, value in given.items() if name not in constants}
        return *constants.items(), *_core.size_class(others)

    # The C++ launcher calls the methods below.

    def _call_returning(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return returning.call(self, args, kwargs)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        is_plain = not (kwargs or self._tuned_choices or self._is_wrapper)
        by_position = self._function.__code__.co_argcount
        if is_plain and self._required <= len(args) <= by_position == len(self._defaults):
            return args + self._defaults[len(args) :]  # `inspect` would double a small call's time
        if self._tuned_choices:
            key = self._tuning_key(self._match(args, kwargs, partial=True).arguments)
            kwargs = self._tuned_choices.get(key, {}) | kwargs
        bound = self._match(args, kwargs, partial=False)
        bound.apply_defaults()
        how = [(len(args), tuple(kwargs))] if self._is_wrapper else []
        return (*bound.arguments.values(), *how)

    def _trace(self, objects: tuple[Any, ...], traced: list[Any]) -> Guards:
        with explaining_depth(self._function):
            return self._trace_function(objects, traced)

    def _trace_function(self, objects: tuple[Any, ...], traced: list[Any]) -> Guards:
        captures = Captures(objects)
        values = {}
        for position, (parameter, value) in enumerate(zip(self._declared, traced, strict=False)):
            if parameter.constant:
                key_of(parameter.name, value)
                value = captures.argument(position, f"the tw.Const '{parameter.name}'")
            values[parameter.name] = parameter.checked(value)
        count = self._function.__code__.co_argcount
        named: Iterable[str] = list(values)[count:]
        if self._is_wrapper:
            count, named = captures.argument(len(values), "how it is called")
        trace = Trace(captures, call, list(values.values()))
        keywords = {name: values[name] for name in named}
        trace_kernel(trace, self._function, trace.parameters[:count], keywords)
        return captures.guards()

    def _keep(self, specialisation: tuple[Guards, object], changed: str | None) -> None:
        self._specialisations.insert(0, specialisation)
        if self._active_tunings:
            return
        del self._specialisations[_MOST_SPECIALISATIONS:]
        if changed is None or self._changes is None:
            return
        self._changes[changed] += 1
        if self._changes.total() == _CHANGES_BEFORE_WARNING:
            ((commonest, _),), self._changes = self._changes.most_common(1), None
            warnings.warn(
                f"the kernel '{self._function.__name__}' has been compiled again "
                f"{_CHANGES_BEFORE_WARNING} times, since {commonest} keeps changing; pass what "
                "changes as an ordinary argument. Only the "
                f"{_MOST_SPECIALISATIONS} versions that were used last are kept",
                RuntimeWarning,
                stacklevel=2,
            )


class ReturningKernel(Kernel):
    """A kernel whose calls torch.compile can trace, as it cannot those of a C++ class."""

    def _define(self, function: FunctionType, parameters: list[Parameter] | None = None) -> None:
        super()._define(function, parameters)
        if "beartype.claw" not in sys.modules:
            del vars(self)["__call__"]

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return returning.call(self, args, kwargs)


def kernel(function: Callable[..., Any]) -> Kernel:
    """Makes a function a kernel. See docs/language.md for what it may contain."""
    declaring = inspect.unwrap(function) if isinstance(function, FunctionType) else None
    if isinstance(declaring, FunctionType) and may_return_a_value(declaring.__code__):
        return ReturningKernel(function)
    return Kernel(function)
