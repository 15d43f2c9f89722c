"""Collectives on a process group, including some that raise an error on every rank or on none."""

import contextlib
import datetime
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright._errors import ArgumentError, Error, ScheduleError

T = TypeVar("T")

_UNUSED_TAG = 0x7117E


def require_process_group() -> None:
    if not dist.is_initialized():
        raise ArgumentError(
            "a Runner needs a process group: start the program with torchrun, and call "
            "torch.distributed.init_process_group first"
        )


class Communicator:
    """A process group and its device. Without torch.distributed, the group is this process."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device | str | None) -> None:
        self.group, self.rank, self.size = group, 0, 1
        self.backends = {"cpu": "gloo", "cuda": "gloo"}  # by the type of device
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise ArgumentError(
                    f"rank {dist.get_rank()} is not in the process group that it gave"
                )
            # The group's own name for its back end may be "undefined", or name several.
            pairs = [each.split(":") for each in dist.get_backend_config(group).split(",")]
            self.backends = {kind: backend for kind, backend in pairs}
        if device is None:
            device = "cpu" if "cpu" in self.backends else next(iter(self.backends))
        self.set_device(device)

    @staticmethod
    def alone(device: torch.device) -> "Communicator":
        """A group of only this process, whose collectives send nothing."""
        comm = Communicator(None, device)
        comm.rank, comm.size = 0, 1
        return comm

    def set_device(self, device: torch.device | str) -> None:
        self.device = torch.empty(0, device=device).device  # with its index

    @property
    def is_gloo(self) -> bool:
        return self.backends.get(self.device.type) == "gloo"

    def can_send(self, kind: str) -> bool:
        """Whether tensors on that type of device can go from one stage to another."""
        if kind not in self.backends:
            return False
        return self.size == 1 or kind == "cpu" or self.backends[kind] != "gloo"

    def connect(self) -> None:
        """Initialises NCCL, whose first call needs all ranks. Earlier calls may have used gloo."""
        self.all_reduce(torch.zeros(1, device=self.device))

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            # NCCL sends objects through the current device.
            is_cuda = self.device.type == "cuda"
            with torch.cuda.device(self.device) if is_cuda else contextlib.nullcontext():
                dist.all_gather_object(values, value, group=self.group)
        return values

    def send_object(self, peer: int, value: object) -> None:
        dist.send_object_list(
            [value], group=self.group, device=self.device, group_dst=peer, use_batch=True
        )

    def receive_object(self, peer: int) -> Any:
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

    def concatenate(self, vector: Tensor) -> Tensor:
        """Every rank's `vector`, of any length, one after another."""
        lengths = [int(each) for each in self.gather_numbers(len(vector))[0]]
        rows = self.stack(torch.nn.functional.pad(vector, (0, max(lengths) - len(vector))))
        return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])

    def gather_numbers(self, *numbers: float) -> list[tuple[float, ...]]:
        """For each of `numbers`, its value on every rank."""
        own = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        return list(zip(*self.stack(own).tolist(), strict=True))

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=source)

    def all_reduce(self, *tensors: Tensor) -> None:
        """Replaces each tensor by its sum over the ranks."""
        if self.size > 1:
            for work in [dist.all_reduce(t, group=self.group, async_op=True) for t in tensors]:
                work.wait()

    def exchange(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> None:
        """Each entry is a peer and a contiguous tensor. Returns when all have moved."""
        operations = [
            dist.P2POp(move, tensor, group=self.group, group_peer=peer)
            for move, entries in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in entries
            if tensor.numel()
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()

    def refusal(self, error: Exception) -> Error:
        """`error` in a form that can be sent to the other ranks, and that names this rank."""
        kind = ScheduleError if isinstance(error, ScheduleError) else ArgumentError
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        refusal = kind(f"on rank {dist.get_rank()}: {cause}" if self.size > 1 else cause)
        refusal.__cause__ = None if isinstance(error, Error) else error
        return refusal

    def run_on_all(self, function: Callable[[], T]) -> list[T]:
        """Every rank's result. If `function` raises on any rank, this raises an `Error` on all."""
        try:
            result = function()
        except Exception as error:
            refusal = self.refusal(error)
            self.gather(refusal)
            raise refusal from refusal.__cause__
        results = self.gather(result)
        for each in results:
            if isinstance(each, Error):
                raise each
        return results

    def any_refusal(self, own: Error | None) -> Error | None:
        """This rank's error, or else another rank's. Cheap if there is none."""
        (refused,) = self.gather_numbers(own is not None)
        if not any(refused):
            return None
        refusals = self.gather(own)
        return own or refusals[refused.index(True)]

    @contextlib.contextmanager
    def sharing_refusals(self) -> Iterator[None]:
        """If the block raises an `Error` on any rank, it does on all."""
        own = None
        try:
            yield
        except Error as error:
            own = error
        if refusal := self.any_refusal(own):
            raise refusal

    def abort(self) -> None:
        """Breaks the group, so that ranks that wait for this rank fail instead of hanging.

        Messages pair up by their order, so messages left over from a failed step would corrupt the
        next.
        """
        if self.size == 1:
            return
        if not self.is_gloo:
            (self.group or dist.group.WORLD).abort()  # type: ignore[union-attr]
            return
        # gloo cannot abort, but it closes all its connections when a wait times out.
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                work = dist.irecv(torch.empty(1), group=self.group, tag=_UNUSED_TAG, group_src=peer)
                assert work is not None
                work.wait(datetime.timedelta(milliseconds=1))
