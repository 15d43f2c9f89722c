"""Records an eager call of a kernel in the autograd graph, and runs its generated backward."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright._core import Specialised
from tilewright._errors import ArgumentError, KernelError
from tilewright._operator.autograd import (
    Lengths,
    NoDerivativeError,
    flatten,
    refuse_transforms,
    unflatten,
)
from tilewright._operator.dispatch import tensors_among
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dispatcher

#: Gives a kernel's results as the kernel returns them, from its inputs.
Launch = Callable[[Sequence[Any]], Any]

_MOST_KNOWN = 1024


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


class _Saving(NamedTuple):
    """What the backward needs of a call's inputs, once lists are flattened into leaves."""

    wanted: list[int]  # positions among the inputs
    saved: list[int]  # places among the leaves
    unread: list[int]
    copied: list[int]  # arrays of other libraries, whose changes autograd would not notice
    backwards: dict[object, Specialised]


class EagerKernel:
    """A specialisation, with the facts about it that would slow each call to ask for again."""

    def __init__(self, kernel: Specialised) -> None:
        self.kernel = kernel
        self.run: Launch = kernel.run
        self.name = kernel.name
        self.has_results = bool(kernel.results)
        self.returns_tuple = kernel.returns_tuple
        self._uses_atomics = kernel.uses_atomics
        self._written = kernel.written_inputs
        self._has_lists = kernel.has_lists
        self._savings: dict[object, _Saving] = {}
        self._apply = _function_named(self.name).apply

    def records(self, inputs: Sequence[Any], tensors: list[Tensor]) -> bool:
        """Whether autograd must record a call. Raises if the call cannot be made."""
        if self._uses_atomics and tensors:
            self.refuse_unrepeatable()
        if not needs_gradients(self.name, tensors):
            return False
        refuse_transforms(self.name)
        for position in self._written:
            if any(tensor.requires_grad for tensor in tensors_among([inputs[position]])):
                raise NoDerivativeError(
                    f"{self.name} writes {self.kernel.inputs[position]} in place, which has no "
                    "derivative, but it requires grad; write to a tw.output instead"
                )
        return True

    def refuse_unrepeatable(self) -> None:
        """A generated backward avoids atomics when told to. A kernel's author may not have."""
        if not (self._uses_atomics and torch.are_deterministic_algorithms_enabled()):
            return
        problem = (
            f"{self.name} adds floats with tw.atomic_add, in no fixed order, but "
            "torch.use_deterministic_algorithms is on; use tw.accumulate"
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise ArgumentError(problem)
        warnings.warn(problem, stacklevel=2)

    def __call__(self, inputs: Sequence[Any], tensors: list[Tensor], launch: Launch) -> Any:
        """Calls `launch`, as a node of the graph if one of `tensors` requires grad."""
        if not self.records(inputs, tensors):
            return launch(inputs)
        if self._written:
            # A gradient may later be asked of what it writes, without running its backward.
            wanted = [
                i for i, x in enumerate(inputs) if dispatcher.any_requires_grad(tensors_among([x]))
            ]
            self.kernel.unread_by_backward(wanted)
        if not self._has_lists:
            return self._apply((self, launch, None, None), *inputs)
        leaves, lengths = flatten(inputs)
        result_lengths: Lengths = []
        results = self._apply((self, launch, lengths, result_lengths), *leaves)
        return tuple(unflatten(results, result_lengths)) if self.returns_tuple else results

    def saving(
        self, needs: tuple[bool, ...], leaves: Sequence[Any], lengths: Lengths | None
    ) -> _Saving:
        key = needs, *map(type, leaves), *(lengths or ())
        if known := self._savings.get(key):
            return known
        counts = [1 if n is None else n for n in lengths or [None] * len(leaves)]
        positions = [position for position, count in enumerate(counts) for _ in range(count)]
        wanted = sorted({each for each, need in zip(positions, needs[1:], strict=True) if need})
        unread: list[int] = []
        # With several results, what is read depends on which of them get gradients.
        if len(self.kernel.results) == 1:
            with contextlib.suppress(KernelError):  # the backward raises it, if it is ever run
                unread = self.kernel.unread_by_backward(wanted)
        tensors = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._savings[key] = _Saving(
            wanted,
            [place for place in tensors if positions[place] not in unread],
            [place for place in tensors if positions[place] in unread],
            [
                place
                for place, leaf in enumerate(leaves)
                if hasattr(leaf, "__dlpack__") and place not in tensors
                if positions[place] not in unread
            ],
            {},
        )
        return self._savings[key]


_known: dict[int, EagerKernel] = {}  # each keeps its address from being used again


def eager(kernel: Specialised) -> EagerKernel:
    if known := _known.get(kernel.address):
        return known
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    return _known.setdefault(kernel.address, EagerKernel(kernel))


def differentiate(kernel: Specialised, inputs: Sequence[Any]) -> Any:
    call = eager(kernel)
    return call(inputs, tensors_among(inputs), call.run)


def _in_memory(gradient: Tensor | None) -> Tensor | None:
    """Autograd also passes gradients that are sparse, lazily negated, or zeros without memory."""
    if gradient is None or dispatcher.is_plain_tensor(gradient):
        return gradient
    return gradient.to_dense().clone()


class KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[EagerKernel, Launch, Any, Any], *leaves: Any) -> Any:
        kernel, launch, lengths, result_lengths = call
        results = launch(unflatten(leaves, lengths) if lengths else leaves)
        if kernel.returns_tuple:
            if lengths:
                flat, result_lengths[:] = flatten(results)
                results = tuple(flat)
            # Some of a list's gradients may be missing, and a list needs them all.
            ctx.set_materialize_grads(any(result_lengths or ()))
        saving = kernel.saving(ctx.needs_input_grad, leaves, lengths)
        ctx.save_for_backward(*[leaves[place] for place in saving.saved])
        others = list(leaves)
        for place in saving.saved:
            others[place] = None
        for place in saving.unread:
            others[place] = _Unread(leaves[place].shape, leaves[place].dtype, leaves[place].device)
        for place in saving.copied:
            others[place] = copy.copy(leaves[place])
        ctx.call = kernel, saving, others, lengths, result_lengths
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        kernel, saving, others, lengths, result_lengths = ctx.call
        inputs = list(others)
        for place, tensor in zip(saving.saved, ctx.saved_tensors, strict=True):
            inputs[place] = tensor
        for place in saving.unread:
            inputs[place] = inputs[place].stand_in()
        found: list[Any] = [None] * len(inputs)
        if lengths:
            inputs, found = unflatten(inputs, lengths), unflatten(found, lengths)
        gradients = tuple(map(_in_memory, gradients))
        given = unflatten(gradients, result_lengths) if result_lengths else gradients
        repeatable = torch.are_deterministic_algorithms_enabled()
        # Autograd gives each gradient the type of its result.
        key = repeatable, *[gradient is None for gradient in gradients]
        if not (backward := saving.backwards.get(key)):
            backward = kernel.kernel.backward(saving.wanted, given, repeatable)
            saving.backwards[key] = backward
        inputs += given
        results = (
            differentiate(backward, inputs) if torch.is_grad_enabled() else backward.run(inputs)
        )
        for position, gradient in zip(saving.wanted, results, strict=True):
            found[position] = gradient
        return None, *(flatten(found)[0] if lengths else found)


@functools.cache
def _function_named(name: str) -> type[KernelFunction]:
    """A subclass for each name, which `grad_fn` then shows."""
    return type(name, (KernelFunction,), {})
