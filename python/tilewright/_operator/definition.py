"""The `operator` decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, SupportsIndex, TypeVar

from tilewright._errors import ArgumentError
from tilewright._operator import dispatch, fingerprint, writes
from tilewright._operator.autograd import (
    BackwardSpec,
    NoDerivativeError,
    OperatorFunction,
    refuse_lost_gradients,
)
from tilewright._operator.signature import Signature, by_position
from tilewright._pickling import Reducer
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dispatcher, launches, version_counters

Inputs = ParamSpec("Inputs")
Outputs = TypeVar("Outputs")
BackwardFunction = TypeVar("BackwardFunction", bound=Callable[..., dict[str, Any]])

#: The operator whose eager call uses the dispatcher only so that a mode or the profiler sees it.
_observed: ContextVar[object] = ContextVar("observed", default=None)


class Operator(Generic[Inputs, Outputs]):
    """A PyTorch operator whose outputs are written by a kernel. `operator` returns it."""

    #: The torch.library custom op, for torch.library.opcheck. It takes every input by position.
    op: dispatcher.Op

    def __init__(
        self,
        declaration: Callable[Inputs, Outputs],
        kernel: Callable[..., None],
        *,
        mutates_args: Iterable[str] = (),
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        if not isinstance(tags, Sequence) or not all(isinstance(tag, torch.Tag) for tag in tags):
            raise ArgumentError(f"tags is {tags!r}, but must be a list of torch.Tag")
        self._define(declaration, kernel, Signature(declaration, kernel, mutates_args), tags)

    def _define(
        self,
        declaration: Callable[Inputs, Outputs],
        kernel: Callable[..., None],
        signature: Signature,
        tags: Sequence[torch.Tag],
    ) -> None:
        def state() -> object:
            return (declaration, kernel, signature, tags), self._backward, self._digest

        functools.update_wrapper(self, declaration)
        self._reducer = Reducer(self, declaration, state)
        self._declaration = declaration
        self._signature = signature
        self._allocate: Callable[..., Outputs] = by_position(declaration)
        self._kernel = by_position(writes.guarded(kernel))
        self._backward: BackwardSpec | None = None
        self._digest = fingerprint.digest_of(declaration)
        self._function: type[OperatorFunction] = type(declaration.__name__, (OperatorFunction,), {})
        self.op, self._op_across_devices = dispatch.register(
            declaration,
            self._signature.schema,
            tags,
            allocate=self._allocate,
            compute=self._compute_dispatched,
            differentiate=self._differentiate,
        )

    def backward(self, function: BackwardFunction) -> BackwardFunction:
        """Makes `function` the operator's backward. It returns {input name: gradient}.

        Its parameters are matched by name: an input or an output (only these are saved),
        `grad_<output>`, or `needs_<input>`, which says whether that gradient is wanted.
        """
        self._backward = BackwardSpec(function, self._signature)
        self._digest = fingerprint.digest_of(self._declaration, function)
        return function

    def __call__(self, /, *args: Inputs.args, **kwargs: Inputs.kwargs) -> Outputs:
        signature = self._signature
        inputs: tuple[Any, ...] = args
        if kwargs or len(inputs) != len(signature.inputs):
            inputs = signature.bind(args, kwargs)
        tensors = signature.tensors_in(inputs)
        if not torch.compiler.is_compiling():
            # The dispatcher's round trips through Python cost more than a small kernel does.
            if dispatcher.is_plain(tensors):
                return self._differentiate(self._compute, inputs, tensors)
            if dispatcher.is_plain_but_for_modes(tensors) and not launches.is_traced():
                previous = _observed.set(self)
                try:
                    return self._dispatch(inputs, tensors)
                finally:
                    _observed.reset(previous)
        fingerprint.mark_graph(self._digest)
        return self._dispatch(inputs, tensors)

    def __repr__(self) -> str:
        return f"<operator {self.op.name()}>"  # type: ignore[no-untyped-call]

    def __reduce__(self) -> str:
        """Pickles and copies by name, as a function does."""
        return self._declaration.__qualname__

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Lets cloudpickle send the operator by value wherever it would send a function so."""
        return self._reducer.reduce(protocol)

    def __setstate__(self, get_state: Callable[[], Any]) -> None:
        if state := get_state():
            definition, backward, digest = state
            self._define(*definition)
            self._backward, self._digest = backward, digest

    def _dispatch(self, inputs: tuple[Any, ...], tensors: list[Tensor]) -> Outputs:
        op = self._op_across_devices if dispatch.spans_devices(tensors) else self.op
        outputs: Outputs = op(*inputs)
        return outputs

    def _differentiate(
        self, run: dispatch.Run[Outputs], inputs: tuple[Any, ...], tensors: list[Tensor]
    ) -> Outputs:
        signature = self._signature
        if dispatcher.any_has_tangent(tensors):
            raise NoDerivativeError(f"{signature.name} has no forward-mode derivative")
        records = torch.is_grad_enabled() and dispatcher.any_requires_grad(tensors)
        if signature.mutated:
            if records:
                refuse_lost_gradients(signature, inputs)
            self._bump_versions(inputs)  # `_compute` never sees a tracer's tensors
        if records and signature.outputs:
            outputs: Outputs = self._function.record(signature, self._backward, run, inputs)
            return outputs
        return run(inputs, tensors)

    def _bump_versions(self, inputs: tuple[Any, ...]) -> None:
        mutated = dispatch.tensors_among(self._signature.mutated_in(inputs))
        torch.autograd.graph.increment_version(mutated)

    def _compute_dispatched(self, inputs: tuple[Any, ...], tensors: list[Tensor]) -> Outputs:
        if self._signature.mutated:
            self._bump_versions(inputs)  # inference mode skips `_differentiate`
        if _observed.get() is self:
            with version_counters.counting():
                return self._compute(inputs, tensors)
        return writes.run_refusing_undeclared(self._signature, self._compute, inputs)

    def _compute(self, inputs: tuple[Any, ...], tensors: list[Tensor]) -> Outputs:
        if dispatcher.is_autocasting():
            return dispatcher.without_autocast(self._compute, (inputs, tensors))
        signature = self._signature
        result = self._allocate(*inputs)
        values = inputs + signature.outputs_in(result, tensors) + signature.kernel_defaults
        if signature.mutated:
            writes.refuse_if_guarded(signature.mutated_in(inputs))
        self._kernel(*[values[i] for i in signature.kernel_order])
        return result


def operator(
    kernel: Callable[..., None],
    *,
    mutates_args: Iterable[str] = (),
    tags: Sequence[torch.Tag] = (),
) -> Callable[[Callable[Inputs, Outputs]], Operator[Inputs, Outputs]]:
    """Makes a PyTorch operator from a kernel, or from a Python function that launches kernels.

        @tw.operator(softmax_kernel)  # whose parameters are x and y
        def softmax(x: torch.Tensor) -> torch.Tensor:
            return torch.empty_like(x)

        @softmax.backward
        def _(y, grad_y):
            return {"x": softmax_backward(y, grad_y)}

    The decorated function checks the inputs and allocates the outputs, reading no tensor's data.
    The kernel then gets the inputs that it names, and the outputs, in order, as its other
    parameters. Autocast casts no input, and is off inside.

    `mutates_args` names the inputs that the kernel writes; with any, the function may return None.
    `tags` go to the custom op. Both are as in torch.library.custom_op. See docs/operators.md.
    """
    if not callable(kernel):
        raise ArgumentError(f"operator takes a kernel or a function, not {type(kernel).__name__}")
    return lambda declaration: Operator(declaration, kernel, mutates_args=mutates_args, tags=tags)
