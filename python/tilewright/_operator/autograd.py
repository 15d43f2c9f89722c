"""Records an operator's call in the autograd graph, and runs its backward."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright._errors import ArgumentError, Error
from tilewright._operator import writes
from tilewright._operator.dispatch import Run, tensors_among
from tilewright._operator.signature import Names, Signature, by_position, named_parameters
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dispatcher

#: The length of each value that `flatten` expanded, and None for each that was no list.
Lengths = list[int | None]


class NoDerivativeError(Error, NotImplementedError):
    """A derivative that an operator does not have. It must not silently become zero."""


def refuse_transforms(name: str) -> None:
    if dispatcher.is_transformed():
        raise NoDerivativeError(
            f"{name} cannot be differentiated by torch.func; use torch.autograd"
        )


def refuse_lost_gradients(signature: Signature, inputs: tuple[Any, ...]) -> None:
    """For a call with an input that requires grad. In-place writes get no history."""
    for name, value in zip(signature.mutated, signature.mutated_in(inputs), strict=True):
        for tensor in tensors_among([value]):
            if tensor.requires_grad or (not signature.outputs and tensor.is_floating_point()):
                raise NoDerivativeError(
                    f"{signature.name} writes {name} in place, which has no derivative, but "
                    f"{name if tensor.requires_grad else 'an input'} requires grad; detach it, "
                    "call the operator under torch.no_grad(), or write to an output instead"
                )


def flatten(values: Sequence[Any]) -> tuple[list[Any], Lengths]:
    """Flattens the lists among `values`, since autograd does not look inside them."""
    leaves: list[Any] = []
    lengths: Lengths = []
    for value in values:
        if isinstance(value, (list, tuple)):
            leaves += value
            lengths.append(len(value))
        else:
            leaves.append(value)
            lengths.append(None)
    return leaves, lengths


def unflatten(leaves: Sequence[Any], lengths: Lengths) -> list[Any]:
    rest = iter(leaves)
    return [next(rest) if n is None else list(itertools.islice(rest, n)) for n in lengths]


class BackwardSpec:
    """A user's backward function. The names of its parameters choose its arguments."""

    def __init__(self, function: Callable[..., dict[str, Any]], signature: Names) -> None:
        if not signature.outputs:
            raise ArgumentError(f"{signature.name} returns nothing, so it cannot have a backward")
        values = (*signature.inputs, *signature.outputs)
        gradients = tuple(f"grad_{name}" for name in signature.outputs)
        self.extra_names = (*gradients, *(f"needs_{name}" for name in signature.inputs))
        self.parameters = [parameter.name for parameter in named_parameters(function)]
        self.function = by_position(function)

        available = values + self.extra_names
        for name in self.parameters:
            if (matches := available.count(name)) != 1:
                raise ArgumentError(
                    f"the backward of {signature.name} takes {name}, which is "
                    f"{'ambiguous' if matches else 'not'} among {', '.join(available)}"
                )
        self.differentiable = [name in self.parameters for name in gradients]
        if not any(self.differentiable):
            raise ArgumentError(
                f"the backward of {signature.name} must take {' or '.join(gradients)}"
            )
        #: The names of the inputs and outputs to keep, and their places in inputs + outputs.
        self.saved = {name: i for i, name in enumerate(values) if name in self.parameters}
        #: The outputs that the function reads without taking their gradients.
        self.auxiliary_outputs = [
            name
            for name in signature.outputs
            if name in self.parameters and f"grad_{name}" not in self.parameters
        ]


@dataclass(slots=True)
class RecordedCall:
    """The call that a graph node stands for. Its tensors are saved by autograd, and not here."""

    signature: Names
    backward: BackwardSpec | None
    run: Run[Any]
    input_lengths: Lengths
    output_lengths: Lengths

    def error_in_forward(self, name: str, written: Tensor) -> ArgumentError | None:
        if written.requires_grad or (self.backward and name in self.backward.saved):
            return writes.undeclared_write(self.signature, name, "its gradients may be wrong")
        return None

    def error_in_backward(self, name: str, _: Tensor) -> ArgumentError | None:
        """Backward may overwrite an auxiliary output. Autograd refuses to unpack it again."""
        if self.backward and name in self.backward.auxiliary_outputs:
            return None
        return ArgumentError(
            f"the backward of {self.signature.name} writes {name}, which other code may still "
            "read; write to a new tensor, or to a clone"
        )


class OperatorFunction(torch.autograd.Function):
    """Each operator has a subclass, which gives its name to `grad_fn`."""

    @classmethod
    def record(
        cls,
        signature: Names,
        backward: BackwardSpec | None,
        run: Run[Any],
        inputs: Sequence[Any],
    ) -> Any:
        """Calls `run`, as a node of the graph."""
        refuse_transforms(signature.name)
        leaves, lengths = flatten(inputs)
        call = RecordedCall(signature, backward, run, lengths, [])
        outputs = unflatten(cls.apply(call, *leaves), call.output_lengths)
        return tuple(outputs) if signature.returns_tuple else outputs[0]

    @staticmethod
    def forward(ctx: Any, call: RecordedCall, *leaves: Any) -> tuple[Tensor | None, ...]:
        inputs = tuple(unflatten(leaves, call.input_lengths))
        signature = call.signature
        guard = writes.WriteGuard(
            signature.inputs, inputs, call.error_in_forward, signature.mutated
        )
        result = guard.run(call.run, inputs, tensors_among(leaves))
        outputs = result if signature.returns_tuple else (result,)
        results, call.output_lengths = flatten(outputs)
        ctx.call = call
        if backward := call.backward:
            values = (*inputs, *outputs)
            save(ctx, [values[i] for i in backward.saved.values()])
            if not all(backward.differentiable):
                pairs = zip(outputs, backward.differentiable, strict=True)
                others = tensors_among([output for output, wanted in pairs if not wanted])
                ctx.mark_non_differentiable(*others)
                # A gradient can be missing only if another exists. Only then are zeros needed.
                ctx.set_materialize_grads(len(tensors_among(results)) - len(others) > 1)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call: RecordedCall = ctx.call
        signature, backward = call.signature, call.backward
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        if backward is None:
            raise NoDerivativeError(
                f"{signature.name} has no backward, so this derivative is unknown"
            )

        known = dict(zip(backward.saved, restore(ctx), strict=True))
        if torch.is_grad_enabled():
            _refuse_second_derivative(signature, backward, known)
        needs = unflatten(ctx.needs_input_grad[1:], call.input_lengths)
        extras = unflatten(gradients, call.output_lengths) + needs
        known.update(zip(backward.extra_names, extras, strict=True))
        arguments = [known[name] for name in backward.parameters]
        guard = writes.WriteGuard(backward.parameters, arguments, call.error_in_backward)
        found = guard.run(dispatcher.without_autocast, backward.function, arguments)
        return None, *_gradients_of_leaves(signature, found, needs)


def save(ctx: Any, values: list[Any]) -> None:
    leaves, ctx.saved_lengths = flatten(values)
    ctx.save_for_backward(*[leaf if isinstance(leaf, Tensor) else None for leaf in leaves])
    ctx.saved_constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def restore(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.saved_constants, strict=True)
    leaves = [constant if tensor is None else tensor for tensor, constant in pairs]
    return unflatten(leaves, ctx.saved_lengths)


def _refuse_second_derivative(
    signature: Names, backward: BackwardSpec, saved: dict[str, Any]
) -> None:
    """Autograd would take an auxiliary output for a constant, though it varies with the inputs."""
    for name in backward.auxiliary_outputs:
        if any(tensor.is_floating_point() for tensor in tensors_among([saved[name]])):
            raise NoDerivativeError(
                f"{signature.name} has no second derivative (create_graph=True), because its "
                f"backward reads {name} but does not take grad_{name}"
            )


def _gradients_of_leaves(signature: Names, found: Any, needs: list[Any]) -> list[Tensor | None]:
    """One gradient for each leaf of the inputs, from a backward function's result."""
    if not isinstance(found, dict) or not found.keys() <= set(signature.inputs):
        what = f"the keys {list(found)}" if isinstance(found, dict) else f"a {type(found).__name__}"
        raise ArgumentError(
            f"the backward of {signature.name} returned {what}, but must return a dict from "
            f"inputs ({', '.join(signature.inputs)}) to their gradients"
        )
    gradients: list[Tensor | None] = []
    for name, need in zip(signature.inputs, needs, strict=True):
        wanted = need if isinstance(need, list) else [need]
        if any(wanted) and name not in found:
            raise NoDerivativeError(
                f"{name} requires grad, but {signature.name} has no gradient for it; "
                "detach it if it is a constant"
            )
        gradient = found.get(name) if any(wanted) else None
        given = [None] * len(wanted) if gradient is None else flatten([gradient])[0]
        if len(given) != len(wanted):
            raise ArgumentError(
                f"the backward of {signature.name} returned {len(given)} gradient(s) for {name}, "
                f"which has {len(wanted)} tensor(s)"
            )
        gradients += given
    return gradients
