"""The messages between neighbouring stages on different ranks.

NCCL runs the transfers of one communicator in order, so a receive that is still waiting would hold
up a send that is ready. The simulator lets them overlap, as gloo does, so each direction of each
link gets a communicator. Several communicators cannot deadlock here, since all ranks post their
transfers in one order, which is safe even for one queue.
"""

import functools
import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from tilewright._torch_private.process_groups import timeout_of
from tilewright.pipeline._runner.communicator import Communicator

Link = tuple[int, int]  # the ranks of a sender and a receiver

# Communicators hold memory until the job ends, so the Runners of one group share them.
_copies: weakref.WeakKeyDictionary[dist.ProcessGroup, list[dist.ProcessGroup]]
_copies = weakref.WeakKeyDictionary()


class Links:
    def __init__(self, comm: Communicator, placement: Sequence[int]) -> None:
        """All links use the pipeline's process group until `separate` is called."""
        self.comm, self.placement = comm, placement
        self._comms: dict[Link, Communicator] = {}

    def separate(self, replicas: Communicator | None) -> None:
        """Gives NCCL links their own groups, if every process of the job is there to make them."""
        comm, colours = self.comm, _colours(self.placement)
        members = comm.size * (replicas.size if replicas else 1)
        if comm.is_gloo or not colours or members != dist.get_world_size():
            return
        groups = _copies_of(comm, max(colours.values()) + 1)
        comms = [Communicator(group, comm.device) for group in groups]
        for each in comms:
            each.connect()
        self._comms = {link: comms[colour] for link, colour in colours.items()}

    def route(self, sender: int, receiver: int) -> tuple[dist.ProcessGroup | None, int]:
        """The group for messages between two stages, and the global rank of this rank's peer."""
        link = self.placement[sender], self.placement[receiver]
        peer = link[link[0] == self.comm.rank]
        ranks = dist.get_process_group_ranks(self.comm.group)
        return self._comms.get(link, self.comm).group, ranks[peer]

    def abort(self) -> None:
        for comm in dict.fromkeys([*self._comms.values(), self.comm]):
            comm.abort()


def _colours(placement: Sequence[int]) -> dict[Link, int]:
    """An edge colouring: links that share a rank get different numbers. A chain needs four."""
    colours: dict[Link, int] = {}
    used: dict[int, set[int]] = {rank: set() for rank in placement}
    for pair in itertools.pairwise(placement):
        for link in (pair, pair[::-1]):
            if link[0] != link[1] and link not in colours:
                taken = used[link[0]] | used[link[1]]
                colours[link] = next(each for each in itertools.count() if each not in taken)
                for rank in link:
                    used[rank].add(colours[link])
    return colours


def _copies_of(comm: Communicator, count: int) -> list[dist.ProcessGroup]:
    """`new_group` needs every process of the job to make every group, in one order."""
    parent = comm.group or dist.group.WORLD
    assert parent is not None
    copies = _copies.setdefault(parent, [])
    members = tuple(dist.get_process_group_ranks(parent))
    request = members, dist.get_backend(parent), count - len(copies)
    for ranks, backend, missing in sorted(set(Communicator(None, comm.device).gather(request))):
        for _ in range(missing):
            group = dist.new_group(list(ranks), timeout_of(parent, comm.device), backend)
            if ranks == members and isinstance(group, dist.ProcessGroup):
                copies.append(group)
    return copies[:count]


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
        self._links, self._route = links, functools.cache(links.route)
        self._receives: dict[TransferKey, _Posted] = {}
        self._sends: dict[int, deque[_Posted]] = defaultdict(deque)

    def post(self, message: TransferKey, position: int, tensors: Sequence[Tensor]) -> None:
        """Starts to send `tensors`, or to receive into them if the message is for this rank."""
        is_send = self._links.placement[message.sender] == self._links.comm.rank
        group, peer = self._route(message.sender, message.receiver)
        move = dist.isend if is_send else dist.irecv
        if transfers := [dist.P2POp(move, each, peer, group) for each in tensors if each.numel()]:
            posted = _Posted(position, transfers, dist.batch_isend_irecv(transfers))
            if is_send:
                self._sends[peer].append(posted)
            else:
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
