"""Records an eager call of a kernel in the autograd graph, and runs its generated backward."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright._core import Specialised
from tilewright._errors import ArgumentError, KernelError
from tilewright._operator.autograd import NoDerivativeError, flatten, refuse_transforms, unflatten
from tilewright._operator.dispatch import tensors_among
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dispatcher

#: Gives a kernel's results as the kernel returns them, from its inputs.
Launch = Callable[[Sequence[Any]], Any]


class _Unread(NamedTuple):
    """What a backward needs of a tensor whose elements it does not read."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def stand_in(self) -> Tensor:
        return torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)


def needs_gradients(name: str, tensors: list[Tensor]) -> bool:
    if dispatcher.any_has_tangent(tensors):
        raise NoDerivativeError(f"{name} has no forward-mode derivative")
    return torch.is_grad_enabled() and dispatcher.any_requires_grad(tensors)


def refuse_unrepeatable(kernel: Specialised) -> None:
    """A generated backward avoids atomics when it is told to. A kernel's author may not have."""
    if not (kernel.uses_atomics and torch.are_deterministic_algorithms_enabled()):
        return
    problem = (
        f"{kernel.name} adds floats with tw.atomic_add, in no fixed order, but "
        "torch.use_deterministic_algorithms is on; use tw.accumulate"
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise ArgumentError(problem)
    warnings.warn(problem, stacklevel=2)


def refuse_lost_history(kernel: Specialised, inputs: Sequence[Any]) -> None:
    for position in kernel.written_inputs:
        if any(tensor.requires_grad for tensor in tensors_among([inputs[position]])):
            raise NoDerivativeError(
                f"{kernel.name} writes {kernel.inputs[position]} in place, which has no "
                "derivative, but it requires grad; write to a tw.output instead"
            )


def differentiate(kernel: Specialised, inputs: Sequence[Any], launch: Launch | None = None) -> Any:
    """Runs a kernel, as a node of the graph if an input requires grad."""
    tensors = tensors_among(inputs)
    if tensors:
        refuse_unrepeatable(kernel)
    if not tensors or not needs_gradients(kernel.name, tensors):
        return (launch or kernel.run)(inputs)
    refuse_transforms(kernel.name)
    refuse_lost_history(kernel, inputs)
    leaves, lengths = flatten(inputs)
    call = _Call(kernel, launch or kernel.run, lengths)
    results = _recorder(kernel.name)(call, *leaves)
    return tuple(unflatten(results, call.result_lengths)) if kernel.returns_tuple else results


class _Call:
    """The call that a graph node stands for. The tensors that it reads are saved by autograd."""

    __slots__ = ("kernel", "launch", "leaves", "lengths", "result_lengths", "saved")

    def __init__(self, kernel: Specialised, launch: Launch, lengths: list[int | None]) -> None:
        self.kernel = kernel
        self.launch = launch
        self.lengths = lengths
        self.result_lengths: list[int | None] = [None]
        self.leaves: list[Any] = []  # with None for each that is saved
        self.saved: list[int] = []

    def wanted(self, ctx: Any) -> list[int]:
        needs = unflatten(ctx.needs_input_grad[1:], self.lengths)
        return [i for i, need in enumerate(needs) if need is True or (need and any(need))]

    def unread(self, ctx: Any) -> list[int]:
        # With several results, what is read depends on which of them get gradients.
        if len(self.result_lengths) > 1:
            return []
        try:
            return self.kernel.unread_by_backward(self.wanted(ctx))
        except KernelError:
            return []  # the backward raises it, if a gradient is ever asked for

    def save(self, ctx: Any, leaves: Sequence[Any]) -> None:
        unread = self.unread(ctx)
        positions = (i for i, n in enumerate(self.lengths) for _ in range(1 if n is None else n))
        self.leaves = list(leaves)
        for place, (position, leaf) in enumerate(zip(positions, leaves, strict=True)):
            if not isinstance(leaf, Tensor):
                continue
            if position in unread:
                self.leaves[place] = _Unread(leaf.shape, leaf.dtype, leaf.device)
            else:
                self.leaves[place] = None
                self.saved.append(place)
        ctx.save_for_backward(*[leaves[place] for place in self.saved])

    def restore(self, ctx: Any) -> list[Any]:
        leaves = [leaf.stand_in() if type(leaf) is _Unread else leaf for leaf in self.leaves]
        for place, tensor in zip(self.saved, ctx.saved_tensors, strict=True):
            leaves[place] = tensor
        return unflatten(leaves, self.lengths)


class KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *leaves: Any) -> Any:
        results = call.launch(unflatten(leaves, call.lengths))
        call.launch = call.kernel.run  # another may hold the inputs
        if call.kernel.returns_tuple:
            flat, call.result_lengths = flatten(results)
            results = tuple(flat)
            # Some of a list's gradients may be missing, and a list needs them all.
            ctx.set_materialize_grads(any(call.result_lengths))
        ctx.call = call
        call.save(ctx, leaves)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        found: list[Any] = [None if n is None else [None] * n for n in call.lengths]
        if any(gradient is not None for gradient in gradients):
            wanted = call.wanted(ctx)
            given = unflatten(gradients, call.result_lengths)
            repeatable = torch.are_deterministic_algorithms_enabled()
            backward = call.kernel.backward(wanted, given, repeatable)
            results = differentiate(backward, call.restore(ctx) + given)
            for position, gradient in zip(wanted, results, strict=True):
                found[position] = gradient
        return None, *flatten(found)[0]


@functools.cache
def _recorder(name: str) -> Callable[..., Any]:
    """A subclass for each name, which `grad_fn` then shows."""
    function: Any = type(name, (KernelFunction,), {})
    apply: Callable[..., Any] = function.apply
    return apply
