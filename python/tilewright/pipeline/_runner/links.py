"""A communicator for each direction of each of a rank's links.

NCCL runs the transfers of one communicator in order, so a receive that is still waiting would hold
up a send that is ready. The simulator lets them overlap, as gloo does. Several communicators cannot
deadlock here, since all ranks post their transfers in one order, which is safe even for one queue.
"""

import itertools
import weakref
from collections.abc import Sequence

import torch.distributed as dist

from tilewright._torch_private.process_groups import timeout_of
from tilewright.pipeline._runner.team import Team

Link = tuple[int, int]  # the ranks of a sender and a receiver

# Communicators hold memory until the job ends, so the Runners of one group share them.
_copies: weakref.WeakKeyDictionary[dist.ProcessGroup, list[dist.ProcessGroup]]
_copies = weakref.WeakKeyDictionary()


class Links:
    def __init__(self, team: Team, placement: Sequence[int]) -> None:
        """At first, all links use the team's own group."""
        self.team, self.placement = team, placement
        self._teams: dict[Link, Team] = {}

    def separate(self, replicas: Team | None) -> None:
        """Gives the links their own groups, if they need them and every process is here to help."""
        team, colours = self.team, _colours(self.placement)
        members = team.size * (replicas.size if replicas else 1)
        if team.is_gloo or not colours or members != dist.get_world_size():
            return
        groups = _copies_of(team, max(colours.values()) + 1)
        teams = [Team(group, team.device) for group in groups]
        for each in teams:
            each.connect()
        self._teams = {link: teams[colour] for link, colour in colours.items()}

    def route(self, sender: int, receiver: int) -> tuple[dist.ProcessGroup | None, int]:
        """The group for messages between two stages, and the global rank of this rank's peer."""
        link = self.placement[sender], self.placement[receiver]
        peer = link[link[0] == self.team.rank]
        ranks = dist.get_process_group_ranks(self.team.group)
        return self._teams.get(link, self.team).group, ranks[peer]

    def hang_up(self) -> None:
        for team in dict.fromkeys([*self._teams.values(), self.team]):
            team.hang_up()


def _colours(placement: Sequence[int]) -> dict[Link, int]:
    """Numbers the links so that those which meet at a rank differ. A chain of ranks needs four."""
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


def _copies_of(team: Team, count: int) -> list[dist.ProcessGroup]:
    """`new_group` needs every process of the job to make every group, in one order."""
    parent = team.group or dist.group.WORLD
    assert parent is not None
    copies = _copies.setdefault(parent, [])
    members = tuple(dist.get_process_group_ranks(parent))
    wish = members, dist.get_backend(parent), count - len(copies)
    for ranks, backend, missing in sorted(set(Team(None, team.device).gather(wish))):
        for _ in range(missing):
            group = dist.new_group(list(ranks), timeout_of(parent, team.device), backend)
            if ranks == members and isinstance(group, dist.ProcessGroup):
                copies.append(group)
    return copies[:count]
