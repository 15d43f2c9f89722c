"""The forward and backward passes of one microbatch in one stage."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from tilewright._torch_private.edits import editable_alias
from tilewright.pipeline._runner.boundary import Boundary, Values
from tilewright.pipeline._runner.splitting import SplitBackward, find_split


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
        remaining, values = iter(tensors), list[Tensor | None]()
        for spec in boundary.specs:
            value = None if spec is None else next(remaining)
            if value is not None and spec is not None and spec.gradient:
                self._inputs.append(value.detach().requires_grad_())
                value = editable_alias(self._inputs[-1])
            values.append(value)
        return values

    def set_outputs(self, boundary: Boundary, values: Values) -> list[Tensor]:
        """Records the stage's outputs, and returns the tensors to send to the next stage."""
        tensors = [value.contiguous() for value in values if value is not None]
        specs = boundary.tensors
        self._outputs = [each for each, spec in zip(tensors, specs, strict=True) if spec.gradient]
        return [_plain(each) for each in tensors]

    def set_loss(self, loss: Tensor, scale: float) -> list[Tensor]:
        """Records the last stage's loss, and returns the gradient that starts its backward pass."""
        if not scale:  # a mean over no tokens is NaN, and its gradient may be too
            return []
        self._outputs = [loss]
        return [torch.ones_like(loss) * scale]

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
