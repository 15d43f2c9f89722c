"""One microbatch in one stage: the tensors that enter and leave it, and its backward passes."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._errors import ArgumentError
from tilewright._torch_private.aliases import editable_alias
from tilewright.pipeline._runner.splitting import SplitBackward, find_split


@dataclass(frozen=True)
class Constant:
    """A value that depends only on the shapes of the batch, and so travels with the shapes."""

    value: Any = field(repr=False)


Values = Sequence[Tensor | Constant | None]


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    gradient: bool

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def __repr__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"{name}{list(self.shape)}{' with a gradient' if self.gradient else ''}"


@dataclass(frozen=True)
class Boundary:
    """Describes the values that one stage returns as the next stage's arguments."""

    specs: tuple[TensorSpec | Constant | None, ...] = ()

    @staticmethod
    def of(values: Values) -> "Boundary":
        return Boundary(
            tuple(
                TensorSpec(tuple(v.shape), v.dtype, v.requires_grad) if isinstance(v, Tensor) else v
                for v in values
            )
        )

    @property
    def tensors(self) -> list[TensorSpec]:
        """The tensors that are sent to the next stage."""
        return [spec for spec in self.specs if isinstance(spec, TensorSpec)]

    @property
    def gradients(self) -> list[TensorSpec]:
        """The gradients that the next stage sends back."""
        return [spec for spec in self.tensors if spec.gradient]

    def check(self, values: Values, stage: int) -> None:
        found = Boundary.of(values).specs
        if len(found) != len(self.specs) or not all(map(_fits, found, self.specs)):
            raise ArgumentError(
                f"stage {stage} returned {list(found)}, where it returned {list(self.specs)} for "
                "another microbatch of the same shapes; what passes between stages must not "
                "depend on the data, so pad it to a size that does not"
            )


def _fits(found: object, expected: object) -> bool:
    """A value may stop requiring a gradient, as when a layer is dropped."""
    return found == expected or (
        isinstance(found, TensorSpec) and found._replace(gradient=True) == expected
    )


def values_of(output: Any, stage: int, device: torch.device) -> Values:
    values = output if isinstance(output, tuple | list) else [output]
    for value in values:
        if not isinstance(value, Tensor | Constant | None):
            raise ArgumentError(
                f"stage {stage} returned a {type(value).__name__}; all stages but the last must "
                "return a tensor, or a tuple of tensors and None"
            )
        if isinstance(value, Tensor) and (value.device != device or value.layout != torch.strided):
            raise ArgumentError(
                f"stage {stage} returned a {value.layout} tensor on {value.device}; only dense "
                f"tensors on {device} can be sent"
            )
    return values


class StageGraph:
    """Holds the inputs and outputs of a stage's autograd graph. Tensors cross it detached."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._inputs: list[Tensor] = []  # the leaves whose gradients are sent back
        self._outputs: list[Tensor] = []  # the outputs that receive gradients
        self._waiting_gradients: Sequence[Tensor] | None = None
        self._split: SplitBackward | None = None

    def make_inputs(self, boundary: Boundary, tensors: Sequence[Tensor]) -> Values:
        """Turns received tensors into the stage's arguments, which the stage may edit in place."""
        remaining, values = iter(tensors), list[Tensor | Constant | None]()
        for spec in boundary.specs:
            if isinstance(spec, TensorSpec) and spec.gradient:
                self._inputs.append(next(remaining).detach().requires_grad_())
                values.append(editable_alias(self._inputs[-1]))
            else:
                values.append(next(remaining) if isinstance(spec, TensorSpec) else spec)
        return values

    def set_outputs(self, boundary: Boundary, values: Values) -> list[Tensor]:
        """Records the stage's outputs, and returns the tensors to send to the next stage."""
        tensors = [value.contiguous() for value in values if isinstance(value, Tensor)]
        specs = boundary.tensors
        self._outputs = [each for each, spec in zip(tensors, specs, strict=True) if spec.gradient]
        return [_plain(each) for each in tensors]

    def set_loss(self, loss: Tensor, scale: float) -> list[Tensor]:
        """Records the last stage's loss, and returns the gradient that starts its backward pass."""
        if not scale:  # a mean over no tokens is NaN, and its gradient may be too
            return []
        self._outputs = [loss]
        return [torch.ones_like(loss) * scale]

    def unit_gradients(self) -> list[Tensor]:
        return [torch.ones_like(each) for each in self._outputs]

    def backward(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """The whole backward pass. Returns the gradients of the inputs."""
        outputs, gradients = self._roots(gradients)
        with self._backward_mode():
            torch.autograd.backward(outputs, gradients)
        return self._input_gradients()

    def backward_input(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        if not self._inputs:  # the first stage, or one that follows frozen ones
            self._waiting_gradients = gradients
            return []
        outputs, kept = self._roots(gradients)
        self._split = find_split(outputs, self._inputs)
        if self._split is None:
            return self.backward(gradients)
        with self._backward_mode():
            self._split.backward_input(outputs, kept)
        return self._input_gradients()

    def backward_weight(self) -> None:
        if self._waiting_gradients is not None:
            self.backward(self._waiting_gradients)
        elif self._split is not None:
            with self._backward_mode():
                self._split.backward_weight()

    def _roots(self, gradients: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        pairs = [
            pair for pair in zip(self._outputs, gradients, strict=True) if pair[0].requires_grad
        ]
        return [output for output, _ in pairs], [gradient for _, gradient in pairs]

    def _input_gradients(self) -> list[Tensor]:
        # An unused input has no gradient, but the stage before waits for one.
        found = [
            torch.zeros_like(each) if each.grad is None else each.grad for each in self._inputs
        ]
        for each in self._inputs:
            each.grad = None
        self._inputs, self._outputs = [], []
        return [_plain(each.to_dense().contiguous()) for each in found]

    def _backward_mode(self) -> AbstractContextManager[Any]:
        """Turns autocast off, since a backward pass must use the types of its forward pass."""
        if torch.is_autocast_enabled(self._device.type):
            return torch.autocast(self._device.type, enabled=False)
        return contextlib.nullcontext()


def _plain(tensor: Tensor) -> Tensor:
    """Only memory is sent, so a lazy conjugation or negation must be carried out."""
    return tensor.detach().resolve_conj().resolve_neg()
