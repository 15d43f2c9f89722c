"""One microbatch on its way through one stage, there and back."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.distributed import P2POp

from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.boundary import Boundary, Load, values_of
from tilewright.pipeline._runner.splitting import find_split
from tilewright.pipeline._runner.stage import Stage
from tilewright.pipeline._runner.team import Team
from tilewright.pipeline._runner.torch_private import Lane


class Route:
    """What all the microbatches of one shape have in common, in one stage."""

    def __init__(
        self, team: Team, placement: Sequence[int], stage: Stage, boundaries: Mapping[int, Boundary]
    ) -> None:
        self.stage, self.device = stage, team.device
        self.is_last = stage.index == len(placement) - 1
        self.before = boundaries[stage.index]
        self.after = Boundary() if self.is_last else boundaries[stage.index + 1]
        lane = functools.partial(Lane, stage.index, placement, team.group, team.device)
        inputs, outputs = self.before.examples(), self.after.examples()
        self.has_input_gradients = bool(inputs.variables)
        self.lane = lane(inputs.variables, outputs.variables, gradients=torch.is_grad_enabled())
        self.side_lane = None
        if inputs.constants or outputs.constants:
            self.side_lane = lane(inputs.constants, outputs.constants, gradients=False)


class Passage:
    """Its methods return the transfers that they need, and leave it to the caller to post them."""

    def __init__(self, route: Route) -> None:
        self._route, self._lane = route, route.lane.open()
        self._side_lane = route.side_lane and route.side_lane.open()
        self._constants: tuple[Tensor, ...] = ()
        self._inputs: Sequence[Tensor] = ()
        self._outputs: tuple[Tensor, ...] = ()
        self._scaled_loss: Tensor | None = None
        self._left_for_weight_pass = "nothing"
        self.result: Any = None  # of the last stage: the loss, or without one the output

    def receive_inputs(self) -> list[P2POp]:
        side = self._side_lane.receive_inputs() if self._side_lane else []
        self._constants = tuple(transfer.tensor for transfer in side)
        return self._lane.receive_inputs() + side

    def forward(self, batch: Batch, scale: float | None) -> list[P2POp]:
        """`scale` multiplies the gradient of the loss. None asks for the output instead."""
        route, index = self._route, self._route.stage.index

        def compute(*inputs: Tensor) -> tuple[Tensor, ...]:
            output = route.stage(route.before.merge(Load(inputs, self._constants)), batch)
            self._inputs, self._constants = inputs, ()
            if route.is_last:
                self._conclude(output, batch, scale)
                return ()
            values = values_of(output, index, route.device)
            self._outputs, self._constants = route.after.separate(values, index)
            return self._outputs

        sends = self._lane.forward(compute)
        if self._side_lane:
            sends += self._side_lane.forward(lambda *_: self._constants)
        self._side_lane, self._constants = None, ()
        return sends

    def _conclude(self, output: Any, batch: Batch, scale: float | None) -> None:
        if scale is None:
            self.result = output
            return
        # The mean over no tokens is NaN, so a microbatch that counts for nothing has no loss.
        route = self._route
        loss = route.stage.loss_of(output, batch) if scale else torch.zeros((), device=route.device)
        self.result = loss.detach()
        if torch.is_grad_enabled():
            self._scaled_loss = (loss * scale).requires_grad_()
            self._outputs = (self._scaled_loss,)
            self._lane.receive_gradients()  # of which there are none, but it readies the lane

    def receive_gradients(self) -> list[P2POp]:
        return self._lane.receive_gradients()

    def _backward_mode(self) -> AbstractContextManager[Any]:
        """A backward pass follows the types of its forward pass, not an autocast around it."""
        kind = self._route.device.type
        if torch.is_autocast_enabled(kind):
            return torch.autocast(kind, enabled=False)
        return contextlib.nullcontext()

    def backward(self) -> list[P2POp]:
        with self._backward_mode():
            return self._lane.backward(self._scaled_loss)

    def backward_input(self) -> list[P2POp]:
        if not self._route.has_input_gradients:  # the first stage, or one that follows frozen ones
            self._left_for_weight_pass = "all"
            return []
        split = find_split(self._outputs, self._inputs)
        if split is None:
            sends = self.backward()
        else:
            split.prepare()
            self._left_for_weight_pass = "weights"
            with self._backward_mode():
                sends = self._lane.backward_input(self._scaled_loss, split.weights)
        self._inputs, self._outputs, self._scaled_loss = (), (), None
        return sends

    def backward_weight(self) -> None:
        if self._left_for_weight_pass == "all":
            self.backward()
        elif self._left_for_weight_pass == "weights":
            with self._backward_mode():
                self._lane.backward_weight()


def deliver(sends: Sequence[P2POp], receives: Sequence[P2POp]) -> None:
    """Carries out transfers between two stages of one rank."""
    for send, receive in zip(sends, receives, strict=True):
        receive.tensor.detach().copy_(send.tensor.detach())
