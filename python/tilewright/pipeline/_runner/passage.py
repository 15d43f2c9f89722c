"""One microbatch on its way through one stage, there and back."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import P2POp

from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.boundary import Boundary, values_of
from tilewright.pipeline._runner.splitting import find_split
from tilewright.pipeline._runner.stage import Stage
from tilewright.pipeline._runner.team import Team
from tilewright.pipeline._runner.torch_private import Lane


class Passage:
    """Its methods return the transfers that they need, and leave it to the caller to post them."""

    def __init__(
        self, team: Team, placement: Sequence[int], stage: Stage, boundaries: Sequence[Boundary]
    ) -> None:
        self._stage, self._device = stage, team.device
        self._is_last = stage.index == len(placement) - 1
        self._before = boundaries[stage.index]
        self._after = Boundary() if self._is_last else boundaries[stage.index + 1]
        lane = functools.partial(Lane, stage.index, placement, team.group, team.device)
        before, after = self._before.examples, self._after.examples
        self._lane = lane(before[True], after[True], gradients=torch.is_grad_enabled())
        self._side_lane = None
        if before[False] or after[False]:
            self._side_lane = lane(before[False], after[False], gradients=False)

        self._constants: Sequence[Tensor] = ()
        self._inputs: Sequence[Tensor] = ()
        self._outputs: Sequence[Tensor] = ()
        self._scaled_loss: Tensor | None = None
        self._left_for_weight_pass = "nothing"
        self.result: Any = None  # of the last stage: the loss, or without one the output

    def receive_inputs(self) -> list[P2POp]:
        side = self._side_lane.receive_inputs() if self._side_lane else []
        self._constants = [transfer.tensor for transfer in side]
        return self._lane.receive_inputs() + side

    def forward(self, batch: Batch, scale: float | None) -> list[P2POp]:
        """`scale` multiplies the gradient of the loss. None asks for the output instead."""
        stage = self._stage

        def compute(*inputs: Tensor) -> tuple[Tensor, ...]:
            output = stage(self._before.merge(self._constants, inputs), batch)
            self._inputs = inputs
            if self._is_last:
                self._conclude(output, batch, scale)
                return ()
            ways = self._after.separate(values_of(output, stage.index, self._device), stage.index)
            self._constants, self._outputs = ways[False], ways[True]
            return ways[True]

        sends = self._lane.forward(compute)
        if self._side_lane:
            sends += self._side_lane.forward(
                lambda *_: () if self._is_last else (*self._constants,)
            )
        self._side_lane, self._constants = None, ()
        return sends

    def _conclude(self, output: Any, batch: Batch, scale: float | None) -> None:
        if scale is None:
            self.result = output
            return
        # The mean over no tokens is NaN, so a microbatch that counts for nothing has no loss.
        loss = self._stage.loss_of(output, batch) if scale else torch.zeros((), device=self._device)
        self.result = loss.detach()
        if torch.is_grad_enabled():
            self._scaled_loss = (loss * scale).requires_grad_()
            self._outputs = [self._scaled_loss]
            self._lane.receive_gradients()

    def receive_gradients(self) -> list[P2POp]:
        return self._lane.receive_gradients()

    def _backward_mode(self) -> torch.autocast:
        return torch.autocast(self._device.type, enabled=False)

    def backward(self) -> list[P2POp]:
        with self._backward_mode():
            return self._lane.backward(self._scaled_loss)

    def backward_input(self) -> list[P2POp]:
        if not self._inputs:  # the first stage, or one that follows frozen ones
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
