import os
from collections.abc import Callable, Sequence
from typing import Any, Final

class Activation:
    """A storage that forward saves for backward, with its times in a step that never waits."""

    def __init__(
        self,
        bytes: int | str,
        saved: float,
        needed: float,
        *,
        freed: float | None = None,
        idle: float | None = None,
        lead: float | None = None,
    ) -> None: ...
    bytes: Final[int]
    saved: Final[float]
    needed: Final[float]
    freed: Final[float | None]
    idle: Final[float | None]
    lead: Final[float | None]

class Decision:
    """What a plan does with one activation."""

    moved: Final[bool]
    reload: Final[float]
    wait: Final[float]

class Plan:
    """What to move, when to reload it, and what that will cost."""

    decisions: Final[list[Decision]]
    peak_resident: Final[int]
    bytes_moved: Final[int]
    forward_wait: Final[float]
    backward_wait: Final[float]
    seconds: Final[float]
    def timeline(self) -> str: ...
    def svg(self) -> str: ...
    def trace(self) -> str: ...

class SavedTensor:
    """One of the largest storages of a step."""

    name: Final[str]
    bytes: Final[int]
    moved: Final[bool]

class Report:
    """What one step did on one device. Sizes are in bytes, and times in seconds."""

    step: Final[int]
    budget: Final[int]
    bytes_saved: Final[int]
    peak_resident: Final[int]
    bytes_written: Final[int]
    bytes_read: Final[int]
    write_bandwidth: Final[float | None]
    read_bandwidth: Final[float | None]
    prefetched: Final[int]
    misses: Final[int]
    seconds: Final[float]
    forward_wait: Final[float]
    backward_wait: Final[float]
    predicted_forward_wait: Final[float | None]
    predicted_backward_wait: Final[float | None]
    stayed: Final[dict[str, int]]
    largest: Final[list[SavedTensor]]
    activations: Final[list[Activation]]
    def trace(self) -> str: ...

class SaveHandle:
    def load(self, stream: int, /) -> Any: ...

class Engine:
    @staticmethod
    def on_disk(budget: int, folder: os.PathLike[str] | None, verify: bool) -> Engine: ...
    @staticmethod
    def in_pinned_memory(budget: int, device: int, allocate: Callable[[int], Any], /) -> Engine: ...
    def begin_forward(self, needed_at: int | None, reload_at: int | None) -> None: ...
    def end_forward(self, stream: int, /) -> None: ...
    def abandon_forward(self) -> None: ...
    def save(self, storage: Any, name: str, stream: int, /) -> SaveHandle: ...
    def note_unmanaged(self, reason: str, identity: int, bytes: int, /) -> None: ...
    def reach(self, position: int, stream: int, /) -> None: ...
    def await_offload(self, reload_at: int, stream: int, /) -> None: ...
    def take_warning(self) -> str: ...
    def report(self) -> Report: ...

def plan(activations: Sequence[Activation], budget: int, write: float, read: float, /) -> Plan: ...
def is_in_memory(folder: os.PathLike[str], /) -> bool: ...
def try_folder(folder: os.PathLike[str], /) -> None: ...
def checksum(address: int, size: int, /) -> int: ...
