"""Carries out one rank's part of a schedule, for one batch."""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import P2POp

from tilewright._core.pipeline import Action
from tilewright.offload import Offloader
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.passage import Passage, Route, deliver

_Key = tuple[str, int, int]  # a kind of action, a stage and a microbatch

_AWAITED = {"F": "RECV_F", "B": "RECV_B", "I": "RECV_B"}


class Microbatch(NamedTuple):
    batch: Batch
    routes: Mapping[int, Route]  # through the stages of this rank
    scale: float | None  # of its loss; None asks for its output


class Program:
    def __init__(self, actions: Sequence[Action]) -> None:
        self.actions: list[_Key] = [(each.kind, each.stage, each.microbatch) for each in actions]
        self.positions = {key: position for position, key in enumerate(self.actions)}


class _Posted(NamedTuple):
    position: int
    transfers: list[P2POp]  # they keep their tensors alive
    works: list[dist.Work]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


class _Traffic:
    """The transfers that are under way."""

    def __init__(self) -> None:
        self._receives: dict[_Key, _Posted] = {}
        self._sends: dict[int, collections.deque[_Posted]] = collections.defaultdict(
            collections.deque
        )

    def send(self, position: int, transfers: list[P2POp]) -> None:
        if transfers:
            posted = _Posted(position, transfers, dist.batch_isend_irecv(transfers))
            self._sends[transfers[0].peer].append(posted)

    def receive(self, key: _Key, position: int, transfers: list[P2POp]) -> None:
        if transfers:
            self._receives[key] = _Posted(position, transfers, dist.batch_isend_irecv(transfers))

    def wait_for(self, key: _Key) -> None:
        if posted := self._receives.pop(key, None):
            posted.wait()
            # Two ranks post their transfers in one order, so the peer has by now asked for all
            # that we sent earlier. Waiting for that costs little, and frees its memory.
            sends = self._sends[posted.transfers[0].peer]
            while sends and sends[0].position < posted.position:
                sends.popleft().wait()

    def finish(self) -> None:
        for sends in self._sends.values():
            while sends:
                sends.popleft().wait()


class Step:
    def __init__(
        self, program: Program, microbatches: Sequence[Microbatch], offloader: Offloader | None
    ) -> None:
        self._program, self._microbatches, self._offloader = program, microbatches, offloader
        self._traffic = _Traffic()
        self._passages: dict[tuple[int, int], Passage] = {}
        self._unsent: dict[_Key, list[P2POp]] = {}
        self._results: dict[int, Any] = {}

    def run(self) -> list[Any]:
        """On the rank of the last stage, returns each microbatch's loss or output."""
        for position, (kind, stage, microbatch) in enumerate(self._program.actions):
            # Whatever part of a proven order is left out on all ranks, the rest cannot deadlock.
            if microbatch >= len(self._microbatches):
                continue
            if self._offloader is not None and kind in ("F", "B", "I", "W", "RELOAD"):
                self._offloader._reach(position)
            if kind in _AWAITED:
                self._traffic.wait_for((_AWAITED[kind], stage, microbatch))
            self.perform(position, kind, stage, microbatch)
        self._traffic.finish()
        return [result for _, result in sorted(self._results.items())]

    def _passage(self, stage: int, microbatch: int) -> Passage:
        if (stage, microbatch) not in self._passages:
            route = self._microbatches[microbatch].routes[stage]
            self._passages[stage, microbatch] = Passage(route)
        return self._passages[stage, microbatch]

    def perform(self, position: int, kind: str, stage: int, microbatch: int) -> None:
        """An action whose inputs have arrived."""
        key = kind, stage, microbatch
        match kind:
            case "RECV_F":
                transfers = self._passage(stage, microbatch).receive_inputs()
                self._traffic.receive(key, position, transfers)
            case "RECV_B":
                transfers = self._passage(stage, microbatch).receive_gradients()
                self._traffic.receive(key, position, transfers)
            case "SEND_F" | "SEND_B":
                self._traffic.send(position, self._unsent.pop(key))
            case "F":
                self._forward(stage, microbatch)
            case "B" | "I":
                self._backward(stage, microbatch, whole=kind == "B")
            case "W":
                self._passages.pop((stage, microbatch)).backward_weight()
            case "WAIT_OFFLOAD" if self._offloader is not None:
                self._offloader._await_offload(self._program.positions["RELOAD", stage, microbatch])

    def _forward(self, stage: int, microbatch: int) -> None:
        passage = self._passage(stage, microbatch)
        batch, routes, scale = self._microbatches[microbatch]
        needed_at = self._first_use(stage, microbatch)
        with self._offloading(stage, microbatch, needed_at):
            sends = passage.forward(batch, scale)
        if needed_at is None:
            del self._passages[stage, microbatch]

        if stage + 1 in routes:
            deliver(sends, self._passage(stage + 1, microbatch).receive_inputs())
        elif not routes[stage].is_last:
            self._unsent["SEND_F", stage, microbatch] = sends
        else:
            self._results[microbatch] = passage.result

    def _backward(self, stage: int, microbatch: int, *, whole: bool) -> None:
        if whole:
            sends = self._passages.pop((stage, microbatch)).backward()
        else:
            sends = self._passages[stage, microbatch].backward_input()
        if stage - 1 in self._microbatches[microbatch].routes:
            deliver(sends, self._passages[stage - 1, microbatch].receive_gradients())
        elif stage > 0:
            self._unsent["SEND_B", stage, microbatch] = sends

    def _first_use(self, stage: int, microbatch: int) -> int | None:
        """The position of the action that first needs what a forward pass saves, if any does."""
        positions = self._program.positions
        has_input_pass = self._microbatches[microbatch].routes[stage].has_input_gradients
        split = positions.get(("I" if has_input_pass else "W", stage, microbatch))
        return positions.get(("B", stage, microbatch), split)

    def _offloading(
        self, stage: int, microbatch: int, needed_at: int | None
    ) -> AbstractContextManager[Any]:
        if self._offloader is None or needed_at is None:
            return contextlib.nullcontext()
        reload_at = self._program.positions.get(("RELOAD", stage, microbatch))
        return self._offloader._forward(needed_at=needed_at, reload_at=reload_at)
