"""The ranks of a process group, which succeed or fail together."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright._errors import ArgumentError, Error, ScheduleError

T = TypeVar("T")

_UNUSED_TAG = 0x7117E


class Team:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ArgumentError(f"rank {dist.get_rank()} is not in the process group that it gave")

    def _on_device(self) -> AbstractContextManager[Any]:
        """NCCL sends objects through the current device."""
        if self.device.type == "cuda":
            return torch.cuda.device(self.device)
        return contextlib.nullcontext()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with self._on_device():
                dist.all_gather_object(values, value, group=self.group)
        return values

    def tell(self, peer: int, value: object) -> None:
        dist.send_object_list(
            [value], group=self.group, device=self.device, group_dst=peer, use_batch=True
        )

    def hear(self, peer: int) -> Any:
        values = [None]
        dist.recv_object_list(
            values, group=self.group, device=self.device, group_src=peer, use_batch=True
        )
        return values[0]

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, along a new first axis."""
        if self.size == 1:
            return tensor[None]
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor, group=self.group)
        return torch.stack(parts)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=source)

    def add_up(self, *tensors: Tensor) -> None:
        """Replaces each tensor by its sum over the ranks."""
        if self.size > 1:
            for work in [dist.all_reduce(t, group=self.group, async_op=True) for t in tensors]:
                work.wait()

    def exchange(self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]) -> None:
        """Each entry is a peer and a contiguous tensor. Returns when all have moved."""
        operations = [
            dist.P2POp(move, tensor, group=self.group, group_peer=peer)
            for move, entries in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in entries
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()

    def together(self, function: Callable[[], T]) -> list[T]:
        """Every rank's result. If `function` raises on any rank, this raises an `Error` on all."""
        try:
            result = function()
        except Exception as error:
            kind = ScheduleError if isinstance(error, ScheduleError) else ArgumentError
            cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            refusal = kind(f"on rank {dist.get_rank()}: {cause}" if self.size > 1 else cause)
            self.gather(refusal)
            raise refusal from (None if isinstance(error, Error) else error)
        results = self.gather(result)
        for each in results:
            if isinstance(each, Error):
                raise each
        return results

    @contextlib.contextmanager
    def sharing_refusals(self) -> Iterator[None]:
        """If the block raises an `Error` on any rank, it does on all. Cheap where none does."""
        refusal = None
        try:
            yield
        except Error as error:
            refusal = error
        if self.stack(torch.tensor(int(refusal is not None), device=self.device)).any():
            refusals = self.gather(refusal)
            raise refusal or next(each for each in refusals if each is not None)

    def hang_up(self) -> None:
        """Breaks the group, so that ranks that wait for this one fail instead.

        Messages pair by their order, so a group with some left over would mix up later steps.
        """
        if self.size == 1:
            return
        if self.device.type != "cpu":
            (self.group or dist.group.WORLD).abort()  # type: ignore[union-attr]
            return
        # gloo has no call for it, but closes all its connections when a wait times out.
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                work = dist.irecv(torch.empty(1), group=self.group, tag=_UNUSED_TAG, group_src=peer)
                assert work is not None
                work.wait(datetime.timedelta(milliseconds=1))
