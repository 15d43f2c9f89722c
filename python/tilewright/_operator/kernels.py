"""Makes a kernel that returns tensors a PyTorch operator, with no declaration.

A plain eager call skips the dispatcher. Any other goes to a custom op. A kernel gets one of those
for each way in which it is called, since it need not say what its parameters are.
"""

from __future__ import annotations

import functools
import hashlib
import threading
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._frontend import returning
from tilewright._frontend.kernel import Kernel
from tilewright._operator import constants, dispatch, fingerprint, generated, symbolic
from tilewright._operator.autograd import (
    BackwardSpec,
    NoDerivativeError,
    OperatorFunction,
    flatten,
    refuse_transforms,
    restore,
    save,
    unflatten,
)
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dispatcher, dynamo, launches

#: For each argument of a call: its keyword or None, and its type in a schema. What a schema cannot
#: hold has the type None, and its value is part of the op.
Form = tuple[tuple[str | None, str | None], ...]

_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str"}


def call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = (*args, *kwargs.values())
    tensors = dispatch.tensors_among(values)
    if tensors and (torch.compiler.is_compiling() or _needs_op(kernel, args, kwargs, tensors)):
        return _dispatch(kernel, args, kwargs, tensors)
    specialised, inputs = kernel._specialise(args, kwargs)
    if len(inputs) > len(values):  # a default may be a tensor
        tensors = dispatch.tensors_among(inputs)
    return _differentiate(kernel, generated.eager(specialised), inputs, tensors)


class BuiltinKernel(Kernel):
    """A kernel that is written in C++, as an operator. It takes every argument by position."""

    def __init__(self, launcher: _core.Launcher, declaration: Callable[..., Any]) -> None:
        """`declaration` has the kernel's name and parameters, and is never called."""
        self._define(typing.cast(FunctionType, declaration))
        del vars(self)["__call__"]
        self._launcher = launcher

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return call(self, args, kwargs)

    def _specialise(
        self, args: tuple[object, ...], kwargs: dict[str, object], /
    ) -> tuple[_core.Specialised, tuple[Any, ...]]:
        return self._launcher._specialise(args, kwargs)


def _is_observed(tensors: list[Tensor]) -> bool:
    """Whether the tensors are real, and at most the profiler or a mode watches the call."""
    return dispatcher.is_plain_but_for_modes(tensors) and not launches.is_traced()


def _needs_op(
    kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
) -> bool:
    if dispatcher.is_plain(tensors):
        return False
    # A kernel that writes an input has no op, and is still allowed under the profiler.
    return not (_is_observed(tensors) and kernel._specialise(args, kwargs)[0].written_inputs)


def _differentiate(
    kernel: Kernel,
    eager: generated.EagerKernel,
    inputs: Sequence[Any],
    tensors: list[Tensor],
    launch: generated.Launch | None = None,
) -> Any:
    run = launch or eager.run
    if not eager.has_results:
        return run(inputs)
    if kernel._backward is None:
        return eager(inputs, tensors, run)
    if not eager.records(inputs, tensors):
        return run(inputs)
    results = tuple(map(str, eager.kernel.results))
    names = _Names(eager.name, eager.kernel.inputs, results, eager.returns_tuple)
    function, backward = _own_backward(kernel._backward, names)
    return function.record(names, backward, lambda inputs, _: run(inputs), inputs)


@dataclass(frozen=True)
class _Names:
    """What a hand-written backward is matched against, as with an operator's signature."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    returns_tuple: bool
    mutated: tuple[str, ...] = ()


@functools.lru_cache(maxsize=256)
def _own_backward(
    function: Callable[..., dict[str, Any]], names: _Names
) -> tuple[type[OperatorFunction], BackwardSpec]:
    return type(names.name, (OperatorFunction,), {}), BackwardSpec(function, names)


def _schema_type(value: Any) -> str | None:
    if value is None or isinstance(value, Tensor):
        return "Tensor?"
    if isinstance(value, (list, tuple)):
        return "Tensor[]" if dispatch.tensors_among(value) else None
    if isinstance(value, torch.dtype):
        return "ScalarType"
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return "SymInt" if isinstance(value, torch.SymInt) else "float"
    return _SCHEMA_TYPES.get(type(value))


def _dispatch(
    kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
) -> Any:
    values = (*args, *kwargs.values())
    types = [_schema_type(value) for value in values]
    form = tuple(zip([None] * len(args) + list(kwargs), types, strict=True))
    fixed = tuple([value for value, kind in zip(values, types, strict=True) if kind is None])
    sent = constants.encoded(fixed) if torch.compiler.is_dynamo_compiling() else ("value", fixed)
    namespace, name = _op_name(kernel._key, form, sent)
    results = getattr(getattr(torch.ops, namespace), name).default(
        *[value for value, kind in zip(values, types, strict=True) if kind is not None]
    )
    present, is_tuple, digest = _latest_results()
    if not present:  # it only seemed to return something
        return _core.Launcher.__call__(kernel, *args, **kwargs)
    fingerprint.mark_graph(digest)
    if not is_tuple:
        return results[0]
    rest = iter(results)
    return tuple([next(rest) if is_present else None for is_present in present])


_ops: dict[tuple[str, Form], list[_KernelOp]] = {}
_latest = threading.local()


def _op_for(kernel: Kernel, form: Form, fixed: tuple[Any, ...]) -> _KernelOp:
    known = _ops.setdefault((kernel._key, form), [])
    for op in known:
        if all(map(constants.are_alike, op.fixed, fixed)):
            return op
    known.append(_KernelOp(kernel, form, fixed))
    return known[-1]


@dynamo.constant_when_traced
def _op_name(key: str, form: Form, sent: tuple[Any, ...]) -> tuple[str, str]:
    fixed = constants.decoded(*sent)
    namespace, name = _op_for(returning.kernels[key], form, fixed).op.name().split("::")  # type: ignore[no-untyped-call]
    return namespace, name


@dynamo.constant_when_traced
def _latest_results() -> tuple[tuple[bool, ...], bool, str]:
    """Which results of this thread's latest op are not None, if they are a tuple, and a digest.

    An op returns a list, and only specialising its kernel shows what that stands for.
    """
    specialised, backward = _latest.call
    digest = ""
    if torch.compiler.is_compiling():
        own = fingerprint.digest_of(backward) if backward else ""
        digest = hashlib.sha256((specialised.ir() + own).encode()).hexdigest()[:16]
    present = tuple(name is not None for name in specialised.results)
    return present, specialised.returns_tuple, digest


def declared_op(kernel: Kernel) -> dispatcher.Op:
    """The op for the parameters as they are annotated. One that is not takes a tensor."""
    form = []
    for parameter, declared in zip(
        kernel._declared, kernel._signature.parameters.values(), strict=True
    ):
        kind = next((each for each in parameter.allowed if each is not type(None)), None)
        by_default = None if declared.default is declared.empty else _schema_type(declared.default)
        named = "Tensor[]" if kind is list else _SCHEMA_TYPES.get(kind or object, by_default)
        if named is None and parameter.constant:
            raise ArgumentError(
                f"{kernel!r} has no one op, since {parameter.name} is a tw.Const that a schema may "
                "not hold; give it a type or a default that is an int, a float, a bool or a str"
            )
        by_name = declared.kind is declared.KEYWORD_ONLY
        form.append((parameter.name if by_name else None, named or "Tensor?"))
    return _op_for(kernel, tuple(form), ()).op


class _KernelOp:
    """The custom op of a kernel for one form of call, and the op of its generated backward."""

    def __init__(self, kernel: Kernel, form: Form, fixed: tuple[Any, ...]) -> None:
        self.kernel, self.form, self.fixed = kernel, form, fixed
        #: The kernels that graphs have run. Their backward must be of one of those.
        self._ran: dict[int, _core.Specialised] = {}
        types = [kind for _, kind in form if kind]
        inputs = ", ".join(f"{kind} input{i}" for i, kind in enumerate(types))
        self.op, _ = dispatch.register(
            kernel._function,
            f"({inputs}) -> Tensor[]",
            (),
            allocate=self._allocate,
            compute=self._compute,
            differentiate=self._differentiate,
        )

        torch.library.register_vmap(self.op, self._map)

        def backward() -> None: ...

        backward.__name__ = f"{self.op.name().partition('::')[2]}_backward"  # type: ignore[no-untyped-call]
        backward.__module__ = kernel._function.__module__
        self.backward_op, _ = dispatch.register(
            backward,
            f"(int[] wanted, Tensor?[] gradients, {inputs}) -> Tensor[]",
            (),
            allocate=self._allocate_gradients,
            compute=self._compute_gradients,
            differentiate=self._refuse_second_derivative,
        )

    def _arguments(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given, fixed = iter(values), iter(self.fixed)
        pairs = [(name, next(given if kind else fixed)) for name, kind in self.form]
        by_name = {name: value for name, value in pairs if name}
        return tuple(value for name, value in pairs if not name), by_name

    def positions(self) -> list[int]:
        """For each input of the op, which parameter of the kernel it is."""
        names = [parameter.name for parameter in self.kernel._declared]
        return [
            names.index(name) if name else i for i, (name, kind) in enumerate(self.form) if kind
        ]

    def _specialise(
        self, values: Sequence[Any], has_data: bool
    ) -> tuple[_core.Specialised, list[Any]]:
        positions = self.positions()
        constants = [i for i, each in enumerate(self.kernel._declared) if each.constant]
        examples = (
            values
            if has_data
            else [
                int(value)
                if position in constants and isinstance(value, torch.SymInt)
                else symbolic.example(value)
                for position, value in zip(positions, values, strict=True)
            ]
        )
        specialised, bound = self.kernel._specialise(*self._arguments(examples))
        inputs = list(bound)
        for position, value in zip(positions, values, strict=True):
            inputs[position] = value
        if specialised.results and (written := specialised.written_inputs):
            raise ArgumentError(
                f"{specialised.name} writes its input {specialised.inputs[written[0]]}, which "
                "compiled, traced or transformed code would miss; return a tw.output instead, or "
                "make it a tw.operator with mutates_args"
            )
        _latest.call = specialised, self.kernel._backward
        return specialised, inputs

    def _allocate(self, *values: Any) -> list[Tensor]:
        return symbolic.results_for(*self._specialise(values, has_data=False))

    def _map(self, info: Any, axes: Sequence[Any], *values: Any) -> tuple[list[Tensor], list[int]]:
        """torch.vmap's own loop over the samples takes no op that returns a list."""

        def sample(value: Any, axis: Any, i: int) -> Any:
            if isinstance(axis, list):
                return [sample(*pair, i) for pair in zip(value, axis, strict=True)]
            return value if axis is None else value.select(axis, i)

        samples = [self.op(*sample(values, list(axes), i)) for i in range(info.batch_size)]
        results = [torch.stack(each) for each in zip(*samples, strict=True)]
        return results, [0] * len(results)

    def _compute(self, values: tuple[Any, ...], _: list[Tensor]) -> list[Tensor]:
        specialised, inputs = self._specialise(values, has_data=True)
        if not specialised.results:
            return []
        generated.eager(specialised).refuse_unrepeatable()
        self._ran.setdefault(specialised.identity, specialised)
        return dispatch.tensors_among([specialised.run(inputs)])

    def _differentiate(
        self, run: dispatch.Run[list[Tensor]], values: tuple[Any, ...], tensors: list[Tensor]
    ) -> list[Tensor]:
        if not generated.needs_gradients(self.kernel._function.__name__, tensors):
            return run(values, tensors)
        is_observed = _is_observed(tensors)
        specialised, inputs = self._specialise(values, has_data=is_observed)
        if not specialised.results:
            return run(values, tensors)

        def launch(inputs: Sequence[Any]) -> Any:
            own = tuple(inputs[position] for position in self.positions())
            results = iter(run(own, dispatch.tensors_among(own)))
            found = tuple(None if name is None else next(results) for name in specialised.results)
            return found if specialised.returns_tuple else found[0]

        if is_observed or self.kernel._backward:
            return dispatch.tensors_among(
                [_differentiate(self.kernel, generated.eager(specialised), inputs, tensors, launch)]
            )
        refuse_transforms(specialised.name)
        leaves, lengths = flatten(values)
        return list(_TracedFunction.apply(self, run, lengths, *leaves))

    def _allocate_gradients(self, wanted: list[int], _: Any, *values: Any) -> list[Tensor]:
        return [
            torch.empty_like(each) for each in dispatch.tensors_among([values[i] for i in wanted])
        ]

    def _compute_gradients(self, arguments: tuple[Any, ...], _: list[Tensor]) -> list[Tensor]:
        wanted, flat, *values = arguments
        specialised, inputs = self._specialise(values, has_data=True)
        if specialised.identity not in self._ran:
            raise ArgumentError(
                f"a global or an object that {specialised.name} reads has changed between a "
                "compiled call and its backward; pass what changes as an argument"
            )
        rest = iter(flat)
        gradients = [None if name is None else next(rest) for name in specialised.results]
        backward = specialised.backward(
            [self.positions()[i] for i in wanted],
            gradients,
            torch.are_deterministic_algorithms_enabled(),
        )
        return dispatch.tensors_among(backward.run(inputs + gradients))

    def _refuse_second_derivative(
        self, run: dispatch.Run[list[Tensor]], values: tuple[Any, ...], tensors: list[Tensor]
    ) -> list[Tensor]:
        name = self.kernel._function.__name__
        if generated.needs_gradients(name, tensors):
            raise NoDerivativeError(f"{name} has a second derivative only in an eager call")
        return run(values, tensors)


class _TracedFunction(torch.autograd.Function):
    """A call in a graph, whose backward is an op too."""

    @staticmethod
    def forward(
        ctx: Any, op: _KernelOp, run: dispatch.Run[list[Tensor]], lengths: Any, *leaves: Any
    ) -> tuple[Tensor, ...]:
        results = run(tuple(unflatten(leaves, lengths)), dispatch.tensors_among(leaves))
        ctx.op, ctx.lengths = op, lengths
        ctx.set_materialize_grads(False)
        save(ctx, list(leaves))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        values = unflatten(restore(ctx), ctx.lengths)
        needs = unflatten(ctx.needs_input_grad[3:], ctx.lengths)
        wanted = [i for i, need in enumerate(needs) if any(flatten([need])[0])]
        found: list[Any] = [None if n is None else [None] * n for n in ctx.lengths]
        results = ctx.op.backward_op(wanted, list(gradients), *values)
        for i, result in zip(
            wanted, unflatten(results, [ctx.lengths[i] for i in wanted]), strict=True
        ):
            found[i] = result
        return None, None, None, *flatten(found)[0]
