"""Carries out one rank's part of a schedule, for one batch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor

from tilewright._core.pipeline import Action
from tilewright.offload import Offloader
from tilewright.pipeline._runner.call_checker import BatchLayout
from tilewright.pipeline._runner.communicator import Communicator
from tilewright.pipeline._runner.loss_weighting import LossWeighting
from tilewright.pipeline._runner.microbatches import Microbatches
from tilewright.pipeline._runner.stage import StageModule
from tilewright.pipeline._runner.stage_graph import Boundary, StageGraph, values_of
from tilewright.pipeline._runner.transfers import Links, PendingTransfers, TransferKey

_Key = tuple[str, int, int]  # a kind of action, a stage and a microbatch


class Program:
    def __init__(self, actions: Sequence[Action]) -> None:
        self.actions: list[_Key] = [(each.kind, each.stage, each.microbatch) for each in actions]
        self.positions = {key: position for position, key in enumerate(self.actions)}


class RankContext(NamedTuple):
    """The objects that all the steps of one rank share."""

    stages: Mapping[int, StageModule]
    links: Links
    replicas: Communicator | None = None
    offloader: Offloader | None = None
    # Called with each stage's number and outputs, in the first step of each batch layout.
    check_outputs: Callable[[int, list[Tensor]], None] = lambda *_: None


class StepData(NamedTuple):
    layout: BatchLayout
    microbatches: Microbatches
    weighting: LossWeighting | None  # on the rank of the last stage, unless the step only predicts
    loss_scale: float = 1.0


class StepExecutor:
    """Runs a step in which the shapes that pass between the stages are already known."""

    def __init__(self, rank: RankContext, program: Program, work: StepData) -> None:
        self._rank, self._program, self._work = rank, program, work
        self._comm, self._last = rank.links.comm, len(rank.links.placement) - 1
        self._transfers = PendingTransfers(rank.links)
        self._graphs: dict[tuple[int, int], StageGraph] = {}
        self._buffers: dict[TransferKey, list[Tensor]] = {}  # tensors not yet sent or consumed
        self.boundaries = work.layout.boundaries or {}
        self.outputs: dict[int, Any] = {}  # of the last stage, if there is no loss

    def run(self) -> None:
        offloader = self._rank.offloader
        for position, (kind, stage, microbatch) in enumerate(self._program.actions):
            # Skipping the same microbatches on all ranks cannot cause a deadlock.
            if microbatch >= len(self._work.layout.sizes):
                continue
            if offloader is not None and kind in ("F", "B", "I", "W", "RELOAD"):
                offloader._reach(position)
            if kind in ("F", "B", "I"):
                sender = stage - 1 if kind == "F" else stage + 1
                self._transfers.wait_for(TransferKey(sender, stage, microbatch))
            self.perform(position, kind, stage, microbatch)
        self._transfers.finish()

    def perform(self, position: int, kind: str, stage: int, microbatch: int) -> None:
        """Runs an action whose inputs have arrived."""
        onward = 1 if kind.endswith("F") else -1
        match kind:
            case "RECV_F" | "RECV_B":
                self._receive(TransferKey(stage - onward, stage, microbatch), position)
            case "SEND_F" | "SEND_B":
                self._send(TransferKey(stage, stage + onward, microbatch), position)
            case "F":
                self._forward(stage, microbatch)
            case "B" | "I" | "W":
                self._backward(kind, stage, microbatch)
            case "WAIT_OFFLOAD" if (offloader := self._rank.offloader) is not None:
                offloader._await_offload(self._program.positions["RELOAD", stage, microbatch])

    def _before(self, stage: int, microbatch: int) -> Boundary:
        return self.boundaries[stage, self._work.layout.sizes[microbatch]] if stage else Boundary()

    def _receive(self, message: TransferKey, position: int) -> None:
        sender, receiver, microbatch = message
        boundary = self._before(max(sender, receiver), microbatch)
        specs = boundary.tensors if sender < receiver else boundary.gradients
        self._buffers[message] = [spec.empty(self._comm.device) for spec in specs]
        self._transfers.post(message, position, self._buffers[message])

    def _send(self, message: TransferKey, position: int) -> None:
        self._transfers.post(message, position, self._buffers.pop(message))

    def _forward(self, stage: int, microbatch: int) -> None:
        graph = StageGraph(self._comm.device)
        needed_at = self._first_use(stage, microbatch)
        with self._offloading(stage, microbatch, needed_at):
            results = self._compute(graph, stage, microbatch)
        if stage < self._last:
            self._queue_outputs(graph, stage, microbatch, results)
        elif weighting := self._work.weighting:
            scale = weighting.fraction(microbatch) * self._work.loss_scale
            if needed_at is not None:
                gradients = graph.set_loss(results[0], scale)
                self._buffers[TransferKey(stage + 1, stage, microbatch)] = gradients
        if needed_at is not None:
            self._graphs[stage, microbatch] = graph

    def _compute(self, graph: StageGraph, stage: int, microbatch: int) -> Sequence[Any]:
        """Runs the user's code. Returns the values for the next stage, or the loss alone."""
        layout, microbatches, weighting, _ = self._work
        received = self._buffers.pop(TransferKey(stage - 1, stage, microbatch), [])
        arguments = graph.make_inputs(self._before(stage, microbatch), received)
        if weighting and stage == self._last:
            return [weighting.loss(microbatch, arguments)]
        output = self._rank.stages[stage](arguments, microbatches.parts[microbatch])
        if stage < self._last:
            microbatches.check_edits(microbatch, layout.read_elsewhere[stage])
            return values_of(output, stage, self._comm.device)
        self.outputs[microbatch] = output
        return []

    def _queue_outputs(self, graph: StageGraph, stage: int, microbatch: int, values: Any) -> None:
        key = stage + 1, self._work.layout.sizes[microbatch]
        if key not in self.boundaries:
            self.boundaries[key] = Boundary.of(values)
        self.boundaries[key].check(values, stage)
        tensors = graph.set_outputs(self.boundaries[key], values)
        if stage + 1 in self._rank.stages:  # the next stage may edit its inputs in place
            tensors = [each.clone() for each in tensors]
        self._buffers[TransferKey(stage, stage + 1, microbatch)] = tensors

    def _backward(self, kind: str, stage: int, microbatch: int) -> None:
        if kind == "W":
            self._graphs.pop((stage, microbatch)).backward_weight()
            return
        gradients = self._buffers.pop(TransferKey(stage + 1, stage, microbatch))
        if kind == "B":
            gradients = self._graphs.pop((stage, microbatch)).backward(gradients)
        else:
            gradients = self._graphs[stage, microbatch].backward_input(gradients)
        if stage > 0:
            self._buffers[TransferKey(stage, stage - 1, microbatch)] = gradients

    def _first_use(self, stage: int, microbatch: int) -> int | None:
        """The position of the first action that needs the tensors that a forward pass saves."""
        positions = self._program.positions
        has_input_pass = bool(self._before(stage, microbatch).gradients)
        split = positions.get(("I" if has_input_pass else "W", stage, microbatch))
        return positions.get(("B", stage, microbatch), split)

    def _offloading(
        self, stage: int, microbatch: int, needed_at: int | None
    ) -> AbstractContextManager[Any]:
        if self._rank.offloader is None or needed_at is None:
            return contextlib.nullcontext()
        reload_at = self._program.positions.get(("RELOAD", stage, microbatch))
        return self._rank.offloader._forward(needed_at=needed_at, reload_at=reload_at)
