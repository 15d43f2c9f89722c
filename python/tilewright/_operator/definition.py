"""The `operator` decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from tilewright._errors import ArgumentError
from tilewright._operator import dispatch, fingerprint
from tilewright._operator.autograd import Backward, Node, refuse_tangents
from tilewright._operator.signature import Signature, by_position
from tilewright._torch import Tensor, torch

Inputs = ParamSpec("Inputs")
Outputs = TypeVar("Outputs")
BackwardFunction = TypeVar("BackwardFunction", bound=Callable[..., dict[str, Any]])


class Operator(Generic[Inputs, Outputs]):
    """A PyTorch operator whose outputs are written by a kernel. `operator` makes one."""

    #: The torch.library custom op, for torch.library.opcheck. It takes every input by position.
    op: torch._ops.OpOverload

    def __init__(self, declaration: Callable[Inputs, Outputs], kernel: Callable[..., None]) -> None:
        functools.update_wrapper(self, declaration)
        self._declaration = declaration
        self._signature = Signature(declaration, kernel)
        self._allocate: Callable[..., Outputs] = by_position(declaration)
        self._kernel = by_position(kernel)
        self._backward: Backward | None = None
        self._digest = fingerprint.digest_of(declaration)
        self._node: type[Node] = type(declaration.__name__, (Node,), {})
        self.op = dispatch.register(
            declaration,
            self._signature.schema,
            allocate=self._allocate,
            compute=self._compute,
            differentiate=self._differentiate,
        )

    def backward(self, function: BackwardFunction) -> BackwardFunction:
        """Makes `function` the operator's backward. It returns {input name: gradient}.

        Its parameters are matched by name: an input or an output (only these are saved),
        `grad_<output>`, or `needs_<input>`, which says whether that gradient is wanted.
        """
        self._backward = Backward(function, self._signature)
        self._digest = fingerprint.digest_of(self._declaration, function)
        return function

    def __call__(self, /, *args: Inputs.args, **kwargs: Inputs.kwargs) -> Outputs:
        signature = self._signature
        inputs: tuple[Any, ...] = args
        if kwargs or len(inputs) != len(signature.inputs):
            inputs = signature.bind(args, kwargs)
        tensors = signature.tensors_in(inputs)
        # The dispatcher's round trips through Python cost more than a small kernel does.
        if not torch.compiler.is_compiling() and dispatch.is_plain(tensors):
            return self._differentiate(self._compute, inputs, tensors)
        fingerprint.mark_graph(self._digest)
        outputs: Outputs = self.op(*inputs)
        return outputs

    def __repr__(self) -> str:
        return f"<operator {self.op._schema.name}>"

    def __reduce__(self) -> str:
        """Pickles and copies by name, as a function does."""
        return self._declaration.__qualname__

    def _differentiate(
        self, run: dispatch.Run[Outputs], inputs: tuple[Any, ...], tensors: list[Tensor]
    ) -> Outputs:
        refuse_tangents(self._signature, tensors)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(tensors):
            outputs: Outputs = self._node.record(self._signature, self._backward, run, inputs)
            return outputs
        return run(inputs, tensors)

    def _compute(self, inputs: tuple[Any, ...], tensors: list[Tensor]) -> Outputs:
        if torch._C._is_any_autocast_enabled():
            return dispatch.without_autocast(self._compute, (inputs, tensors))
        signature = self._signature
        result = self._allocate(*inputs)
        values = inputs + signature.outputs_in(result, tensors) + signature.kernel_defaults
        self._kernel(*[values[i] for i in signature.kernel_order])
        return result


def operator(
    kernel: Callable[..., None],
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
    parameters. Autocast casts no input, and is off inside. See docs/operators.md.
    """
    if not callable(kernel):
        raise ArgumentError(f"operator takes a kernel or a function, not {type(kernel).__name__}")
    return lambda declaration: Operator(declaration, kernel)
