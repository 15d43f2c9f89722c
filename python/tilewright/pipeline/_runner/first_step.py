"""The first step with some shapes, in which each receiver learns what its sender sends.

A header goes before the first message of each shape. Both ends wait for it, which is safe, since
the order of a schedule's transfers cannot deadlock even if all of them block.

A stage's first forward pass may refuse the step. The refusal then takes the place of a header, on
to the last stage and back to the first, and nothing follows it. No backward pass can have run by
then, so the gradients are as they were, and training can go on.
"""

from collections.abc import Sequence
from typing import Any

from tilewright._errors import Error
from tilewright.pipeline._runner.passage import Passage
from tilewright.pipeline._runner.step import Program, Rank, Step, Work
from tilewright.pipeline._runner.traffic import Message


class _Stopped(Exception):
    """Leaves the forward pass of a stage that has refused."""


class FirstStep(Step):
    def __init__(self, rank: Rank, program: Program, work: Work) -> None:
        super().__init__(rank, program, work, {})
        self.refusal: Error | None = None  # after `run`, all ranks have one, or none does
        self._stopped_from = self._last + 1  # the first stage that runs no forward passes
        self._begun: set[int] = set()
        self._announced: set[tuple[int, int, int]] = set()
        self._closed: set[tuple[int, int]] = set()

    def run(self) -> None:
        super().run()
        self.refusal = self._team.any_refusal(self.refusal)

    def _stop(self, stage: int, refusal: Error) -> None:
        self.refusal = self.refusal or refusal
        self._stopped_from = min(self._stopped_from, stage)

    def _needs_header(self, message: Message) -> bool:
        sender, receiver, microbatch = message
        # Gradients have known shapes, so their header only says whether they will come.
        key = sender, receiver, self._work.layout.sizes[microbatch] if sender < receiver else 0
        is_new = key not in self._announced and (sender, receiver) not in self._closed
        self._announced.add(key)
        return is_new

    def _send(self, message: Message, position: int) -> None:
        sender, receiver, microbatch = message
        if self._needs_header(message):
            peer = self._rank.links.placement[receiver]
            if message in self._mail:
                self._team.tell(peer, self._before(max(sender, receiver), microbatch))
            else:
                self._team.tell(peer, self.refusal)
                self._closed.add((sender, receiver))
        if (sender, receiver) not in self._closed:
            super()._send(message, position)

    def _receive(self, message: Message, position: int) -> None:
        sender, receiver, microbatch = message
        if self._needs_header(message):
            header = self._team.hear(self._rank.links.placement[sender])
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
        elif stage not in self._begun:
            self._begin(stage)
        self._mail.pop(Message(stage - 1, stage, microbatch), None)

    def _compute(self, passage: Passage, stage: int, microbatch: int) -> Sequence[Any]:
        if stage in self._begun:
            return super()._compute(passage, stage, microbatch)
        try:
            results = super()._compute(passage, stage, microbatch)
            self._rank.inspect(stage, [each for each in results if each is not None])
        except Exception as error:
            # The last stage's own errors keep their types, as they do in any other step.
            if stage == self._last and not isinstance(error, Error):
                raise
            self._stop(stage, self._team.refusal(error))
        self._begin(stage)
        if stage >= self._stopped_from:
            raise _Stopped
        return results

    def _begin(self, stage: int) -> None:
        """The last stages of the replicas all go on, or all stop."""
        self._begun.add(stage)
        replicas = self._rank.replicas if stage == self._last else None
        if replicas and (refusal := replicas.any_refusal(self.refusal)):
            self._stop(stage, refusal)

    def _backward(self, kind: str, stage: int, microbatch: int) -> None:
        if self.refusal is None:
            super()._backward(kind, stage, microbatch)
        else:
            self._passages.pop((stage, microbatch), None)
