"""The messages between neighbouring stages on different ranks."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from tilewright.pipeline._runner.links import Links


class TransferKey(NamedTuple):
    sender: int  # a stage
    receiver: int
    microbatch: int


class _Posted(NamedTuple):
    position: int  # in the rank's program
    transfers: list[dist.P2POp]  # they keep their tensors alive
    works: list[dist.Work]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


class PendingTransfers:
    """The transfers that are under way."""

    def __init__(self, links: Links) -> None:
        self._route = functools.cache(links.route)
        self._receives: dict[TransferKey, _Posted] = {}
        self._sends: dict[int, collections.deque[_Posted]] = collections.defaultdict(
            collections.deque
        )

    def _post(
        self,
        move: Callable[..., Any],
        message: TransferKey,
        position: int,
        tensors: Sequence[Tensor],
    ) -> _Posted | None:
        group, peer = self._route(message.sender, message.receiver)
        transfers = [dist.P2POp(move, each, peer, group) for each in tensors if each.numel()]
        return (
            _Posted(position, transfers, dist.batch_isend_irecv(transfers)) if transfers else None
        )

    def send(self, message: TransferKey, position: int, tensors: Sequence[Tensor]) -> None:
        if posted := self._post(dist.isend, message, position, tensors):
            self._sends[posted.transfers[0].peer].append(posted)

    def receive(self, message: TransferKey, position: int, tensors: Sequence[Tensor]) -> None:
        if posted := self._post(dist.irecv, message, position, tensors):
            self._receives[message] = posted

    def wait_for(self, message: TransferKey) -> None:
        if posted := self._receives.pop(message, None):
            posted.wait()
            # Two ranks post their transfers in the same order, so the peer has by now posted
            # receives for all our earlier sends. Waiting for those sends is quick, and frees their
            # tensors.
            sends = self._sends[posted.transfers[0].peer]
            while sends and sends[0].position < posted.position:
                sends.popleft().wait()

    def finish(self) -> None:
        for sends in self._sends.values():
            while sends:
                sends.popleft().wait()
