"""Carries out one rank's part of a schedule, for one batch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor

from tilewright._core.pipeline import Action
from tilewright.offload import Offloader
from tilewright.pipeline._runner.agreement import Boundaries, Layout
from tilewright.pipeline._runner.boundary import Boundary, values_of
from tilewright.pipeline._runner.division import Division
from tilewright.pipeline._runner.links import Links
from tilewright.pipeline._runner.passage import Passage
from tilewright.pipeline._runner.shares import Shares
from tilewright.pipeline._runner.stage import Stage
from tilewright.pipeline._runner.team import Team
from tilewright.pipeline._runner.traffic import Message, Traffic

_Key = tuple[str, int, int]  # a kind of action, a stage and a microbatch


class Program:
    def __init__(self, actions: Sequence[Action]) -> None:
        self.actions: list[_Key] = [(each.kind, each.stage, each.microbatch) for each in actions]
        self.positions = {key: position for position, key in enumerate(self.actions)}


class Rank(NamedTuple):
    """What all the steps of one rank have in common."""

    stages: Mapping[int, Stage]
    links: Links
    replicas: Team | None = None
    offloader: Offloader | None = None
    # Is shown a stage and its results, in the first step of each layout.
    inspect: Callable[[int, list[Tensor]], None] = lambda *_: None


class Work(NamedTuple):
    """What one step does."""

    layout: Layout
    division: Division
    shares: Shares | None  # on the rank of the last stage, unless the step only predicts
    loss_scale: float = 1.0


class Step:
    """A step whose boundaries are known."""

    def __init__(self, rank: Rank, program: Program, work: Work, boundaries: Boundaries) -> None:
        self._rank, self._program, self._work = rank, program, work
        self._team, self._last = rank.links.team, len(rank.links.placement) - 1
        self._traffic = Traffic(rank.links)
        self._passages: dict[tuple[int, int], Passage] = {}
        self._mail: dict[Message, list[Tensor]] = {}  # until it is sent, or used
        self.boundaries = boundaries
        self.outputs: dict[int, Any] = {}  # of the last stage, if there is no loss

    def run(self) -> None:
        offloader = self._rank.offloader
        for position, (kind, stage, microbatch) in enumerate(self._program.actions):
            # Whatever part of a proven order is left out on all ranks, the rest cannot deadlock.
            if microbatch >= len(self._work.layout.sizes):
                continue
            if offloader is not None and kind in ("F", "B", "I", "W", "RELOAD"):
                offloader._reach(position)
            if kind in ("F", "B", "I"):
                sender = stage - 1 if kind == "F" else stage + 1
                self._traffic.wait_for(Message(sender, stage, microbatch))
            self.perform(position, kind, stage, microbatch)
        self._traffic.finish()

    def perform(self, position: int, kind: str, stage: int, microbatch: int) -> None:
        """An action whose inputs have arrived."""
        onward = 1 if kind.endswith("F") else -1
        match kind:
            case "RECV_F" | "RECV_B":
                self._receive(Message(stage - onward, stage, microbatch), position)
            case "SEND_F" | "SEND_B":
                self._send(Message(stage, stage + onward, microbatch), position)
            case "F":
                self._forward(stage, microbatch)
            case "B" | "I" | "W":
                self._backward(kind, stage, microbatch)
            case "WAIT_OFFLOAD" if (offloader := self._rank.offloader) is not None:
                offloader._await_offload(self._program.positions["RELOAD", stage, microbatch])

    def _before(self, stage: int, microbatch: int) -> Boundary:
        return self.boundaries[stage, self._work.layout.sizes[microbatch]] if stage else Boundary()

    def _receive(self, message: Message, position: int) -> None:
        sender, receiver, microbatch = message
        boundary = self._before(max(sender, receiver), microbatch)
        specs = boundary.tensors if sender < receiver else boundary.gradients
        self._mail[message] = [spec.empty(self._team.device) for spec in specs]
        self._traffic.receive(message, position, self._mail[message])

    def _send(self, message: Message, position: int) -> None:
        self._traffic.send(message, position, self._mail.pop(message))

    def _forward(self, stage: int, microbatch: int) -> None:
        passage = Passage(self._team.device)
        needed_at = self._first_use(stage, microbatch)
        with self._offloading(stage, microbatch, needed_at):
            results = self._compute(passage, stage, microbatch)
        if stage < self._last:
            self._pass_on(passage, stage, microbatch, results)
        elif shares := self._work.shares:
            scale = shares.share(microbatch) * self._work.loss_scale
            if needed_at is not None:
                gradients = passage.conclude(results[0], scale)
                self._mail[Message(stage + 1, stage, microbatch)] = gradients
        if needed_at is not None:
            self._passages[stage, microbatch] = passage

    def _compute(self, passage: Passage, stage: int, microbatch: int) -> Sequence[Any]:
        """Runs the user's code. Returns the values for the next stage, or the loss alone."""
        layout, division, shares, _ = self._work
        received = self._mail.pop(Message(stage - 1, stage, microbatch), [])
        arguments = passage.enter(self._before(stage, microbatch), received)
        if shares and stage == self._last:
            return [shares.loss(microbatch, arguments)]
        output = self._rank.stages[stage](arguments, division.parts[microbatch])
        if stage < self._last:
            division.check_edits(microbatch, layout.read_elsewhere[stage])
            return values_of(output, stage, self._team.device)
        self.outputs[microbatch] = output
        return []

    def _pass_on(self, passage: Passage, stage: int, microbatch: int, values: Any) -> None:
        key = stage + 1, self._work.layout.sizes[microbatch]
        if key not in self.boundaries:
            self.boundaries[key] = Boundary.of(values)
        self.boundaries[key].check(values, stage)
        tensors = passage.leave(self.boundaries[key], values)
        if stage + 1 in self._rank.stages:  # which may change them in place
            tensors = [each.clone() for each in tensors]
        self._mail[Message(stage, stage + 1, microbatch)] = tensors

    def _backward(self, kind: str, stage: int, microbatch: int) -> None:
        if kind == "W":
            self._passages.pop((stage, microbatch)).backward_weight()
            return
        gradients = self._mail.pop(Message(stage + 1, stage, microbatch))
        if kind == "B":
            gradients = self._passages.pop((stage, microbatch)).backward(gradients)
        else:
            gradients = self._passages[stage, microbatch].backward_input(gradients)
        if stage > 0:
            self._mail[Message(stage, stage - 1, microbatch)] = gradients

    def _first_use(self, stage: int, microbatch: int) -> int | None:
        """The position of the action that first needs what a forward pass saves, if any does."""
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
