"""A cap on all the memory of one device: its engine, its gauge, and what they must be told."""

import functools
from collections.abc import Callable
from pathlib import Path

from tilewright import _core
from tilewright._torch import Tensor, torch
from tilewright._torch_private import aliases, modules, nodes
from tilewright.offload._saved import CPU, PackedTensor, UnmanagedTensor, current_stream

_offload = _core.offload

#: `memory=None` leaves the rest of what is free to other processes, and to fragmentation.
_SHARE_OF_FREE = 0.9


def _allocator_counters(device: torch.device) -> tuple[int, int, int]:
    counters = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return counters["current"], counters["peak"], counters["allocated"]


def _free_memory(device: torch.device) -> int:
    if device == CPU:
        return _offload.available_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class Cap:
    """`after_backward` is called when a backward pass has ended."""

    def __init__(
        self,
        memory: int | None,
        device: torch.device,
        folder: Path | None,
        after_backward: Callable[[], None],
    ) -> None:
        self.device, self._after_backward = device, after_backward
        if device == CPU:
            self.gauge = _offload.Gauge.of_process()
        else:
            self.gauge = _offload.Gauge.of_allocator(functools.partial(_allocator_counters, device))
        if memory is None:
            memory = self.gauge.usage() + int(_SHARE_OF_FREE * _free_memory(device))
        self.memory = memory
        if device == CPU:
            self.engine = _offload.Engine.on_disk(memory, folder, False, self.gauge)
            self.state_store = _offload.StateStore.on_disk(memory, self.gauge, folder)
        else:
            link = device.index, functools.partial(torch.UntypedStorage, device=device)
            self.engine = _offload.Engine.in_pinned_memory(memory, *link, self.gauge)
            self.state_store = _offload.StateStore.in_pinned_memory(memory, self.gauge, *link)

        #: What the next forward pass gets: the extents of its inputs, and the bytes of gradients
        #: that its backward will allocate.
        self.upcoming: tuple[list[int], int] = [], 0
        #: The number of each of the model's modules, by its `id`.
        self.modules: dict[int, int] = {}
        self._awaits_end = False

    @property
    def stream(self) -> int:
        return current_stream(self.device)

    def begin_forward(self) -> bool:
        """Returns whether the engine needs `note_operation`."""
        self._awaits_end = False
        return self.engine.describe_forward(*self.upcoming, self.stream)

    def note_operation(self, size: int) -> None:
        self.engine.note_operation(size, self.stream)

    def running_module(self) -> int:
        return self.modules.get(id(modules.running()), 0)

    def pass_site(self, module: int, in_backward: bool, tensor: Tensor) -> None:
        """For a tensor that no engine manages."""
        size = tensor.nbytes if aliases.is_plain(tensor) else 0
        self.engine.pass_site(module, in_backward, size, self.stream)

    def note_load(self, packed: PackedTensor, tensor: Tensor) -> None:
        if isinstance(packed, UnmanagedTensor):
            self.pass_site(packed.module, True, tensor)
        if not self._awaits_end and nodes.is_in_backward():
            self._awaits_end = True
            nodes.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        self._awaits_end = False
        self.engine.end_backward(self.stream)
        self._after_backward()
