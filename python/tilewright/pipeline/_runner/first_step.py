"""The first step with a new batch layout, in which receivers learn the shapes that they get.

A header precedes the first message of each shape. Both ends block on the header, which is safe
because a schedule's transfers cannot deadlock even if all of them block.

A stage's first forward pass may refuse the step. The error is then sent in place of a header, on to
the last stage and back to the first, and no further messages are sent. No backward pass can have
run by then, so the gradients are unchanged and training can continue.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright._errors import Error
from tilewright.pipeline._runner.stage_graph import StageGraph
from tilewright.pipeline._runner.step import Program, RankContext, StepData, StepExecutor
from tilewright.pipeline._runner.transfers import TransferKey


class _Stopped(Exception):
    """Exits the forward pass of a stage that has refused the step."""


class FirstStepExecutor(StepExecutor):
    def __init__(self, rank: RankContext, program: Program, work: StepData) -> None:
        super().__init__(rank, program, work)
        self.refusal: Error | None = None  # after `run`, all ranks have one, or none does
        self._stopped_from = self._last + 1  # the first stage that runs no forward passes
        self._started: set[int] = set()
        self._announced: set[tuple[int, int, int]] = set()
        self._closed: set[tuple[int, int]] = set()

    def run(self) -> None:
        super().run()
        self.refusal = self._comm.any_refusal(self.refusal)

    def _stop(self, stage: int, refusal: Error) -> None:
        self.refusal = self.refusal or refusal
        self._stopped_from = min(self._stopped_from, stage)

    def _needs_header(self, message: TransferKey) -> bool:
        sender, receiver, microbatch = message
        # Gradients have known shapes, so their header only says whether they will come.
        key = sender, receiver, self._work.layout.sizes[microbatch] if sender < receiver else 0
        is_new = key not in self._announced and (sender, receiver) not in self._closed
        self._announced.add(key)
        return is_new

    def _send(self, message: TransferKey, position: int) -> None:
        sender, receiver, microbatch = message
        if self._needs_header(message):
            peer = self._rank.links.placement[receiver]
            if message in self._buffers:
                self._comm.send_object(peer, self._before(max(sender, receiver), microbatch))
            else:
                self._comm.send_object(peer, self.refusal)
                self._closed.add((sender, receiver))
        if (sender, receiver) not in self._closed:
            super()._send(message, position)

    def _receive(self, message: TransferKey, position: int) -> None:
        sender, receiver, microbatch = message
        if self._needs_header(message):
            header = self._comm.receive_object(self._rank.links.placement[sender])
            if isinstance(header, Error):
                self._closed.add((sender, receiver))
                self._stop(receiver if sender < receiver else self._last + 1, header)
            else:
                self.boundaries[max(sender, receiver), self._work.layout.sizes[microbatch]] = header
        if (sender, receiver) not in self._closed:
            super()._receive(message, position)

    def _forward(self, stage: int, microbatch: int) -> None:
        if stage < self._stopped_from:
            try:
                return super()._forward(stage, microbatch)
            except _Stopped:
                pass
        elif stage not in self._started:
            self._mark_started(stage)
        self._buffers.pop(TransferKey(stage - 1, stage, microbatch), None)

    def _compute(self, graph: StageGraph, stage: int, microbatch: int) -> Sequence[Any]:
        if stage in self._started:
            return super()._compute(graph, stage, microbatch)
        try:
            results = super()._compute(graph, stage, microbatch)
            self._rank.check_outputs(stage, [each for each in results if isinstance(each, Tensor)])
        except Exception as error:
            # The last stage's own errors keep their types, as they do in any other step.
            if stage == self._last and not isinstance(error, Error):
                raise
            self._stop(stage, self._comm.refusal(error))
        self._mark_started(stage)
        if stage >= self._stopped_from:
            raise _Stopped
        return results

    def _mark_started(self, stage: int) -> None:
        """Marks a stage as started. If one replica's last stage has refused, all replicas stop."""
        self._started.add(stage)
        replicas = self._rank.replicas if stage == self._last else None
        if replicas and (refusal := replicas.any_refusal(self.refusal)):
            self._stop(stage, refusal)

    def _backward(self, kind: str, stage: int, microbatch: int) -> None:
        if self.refusal is None:
            super()._backward(kind, stage, microbatch)
        else:
            self._graphs.pop((stage, microbatch), None)
