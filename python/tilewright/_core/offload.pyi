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
        recompute: float | None = None,
        sources: Sequence[int] = (),
        workspace: int | str = 0,
    ) -> None: ...
    bytes: Final[int]
    saved: Final[float]
    needed: Final[float]
    freed: Final[float | None]
    idle: Final[float | None]
    lead: Final[float | None]
    recompute: Final[float | None]
    sources: Final[list[int]]
    workspace: Final[int]

class Decision:
    """What a plan does with one activation."""

    moved: Final[bool]
    recomputed: Final[bool]
    needed: Final[float]
    reload: Final[float]
    wait: Final[float]

class Plan:
    """What to move, when to reload it, and what that will cost."""

    decisions: Final[list[Decision]]
    peak_resident: Final[int]
    bytes_moved: Final[int]
    bytes_recomputed: Final[int]
    recompute_seconds: Final[float]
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
    recomputed: Final[bool]

class Report:
    """What one step did on one device. Sizes are in bytes, and times in seconds."""

    step: Final[int]
    budget: Final[int]
    bytes_saved: Final[int]
    peak_resident: Final[int]
    bytes_moved: Final[int]
    bytes_recomputed: Final[int]
    recompute_seconds: Final[float]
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

class FitReport:
    """Where a step's memory went, and what it cost to keep it under the cap."""

    memory: Final[int]
    peak: Final[int]
    least: Final[int]
    seconds: Final[float]
    predicted_seconds: Final[float | None]
    weights: Final[int]
    gradients: Final[int]
    optimizer_state: Final[int]
    optimizer_state_moved: Final[int]
    optimizer_seconds: Final[float]
    optimizer_wait: Final[float]
    optimizer_note: Final[str]
    other: Final[int]
    temporary: Final[int]
    temporary_module: Final[str]
    activations: Final[Report]
    def svg(self) -> str: ...

class Gauge:
    @staticmethod
    def of_process() -> Gauge: ...
    @staticmethod
    def of_allocator(read: Callable[[], tuple[int, int, int]], /) -> Gauge: ...
    def usage(self) -> int: ...
    def take_peak(self) -> int: ...
    def trim(self) -> None: ...
    def pause(self) -> None: ...

class StateItem: ...

class StateStore:
    @staticmethod
    def on_disk(cap: int, gauge: Gauge, folder: os.PathLike[str] | None) -> StateStore: ...
    @staticmethod
    def in_pinned_memory(
        cap: int, gauge: Gauge, device: int, allocate: Callable[[int], Any], /
    ) -> StateStore: ...
    bytes_moved: Final[int]
    def adopt(self, storage: Any, /) -> StateItem: ...
    def move_out(self, item: StateItem, stream: int, /) -> None: ...
    def prefetch(
        self,
        needed: Sequence[StateItem],
        workspace: int,
        upcoming: Sequence[StateItem],
        stream: int,
        /,
    ) -> None: ...
    def get(self, item: StateItem, stream: int, /) -> Any: ...
    def flush(self, stream: int, /) -> None: ...
    def take_warning(self) -> str: ...
    def take_wait(self) -> float: ...

class Instant: ...

class Tape:
    @staticmethod
    def create(replayer: object, /) -> Tape: ...
    def add_value(self, bytes: int, /) -> int: ...
    def add_operation(
        self,
        inputs: Sequence[int],
        sizes: Sequence[int],
        start: Instant,
        finish: Instant,
        costly: bool,
        /,
    ) -> int: ...
    def hold(self, value: int, /) -> None: ...
    def forget_storage(self, value: int, /) -> None: ...
    def close(self) -> None: ...

class SaveHandle:
    def load(self, stream: int, module: int = 0) -> Any: ...

class Engine:
    @staticmethod
    def on_disk(
        budget: int, folder: os.PathLike[str] | None, verify: bool, gauge: Gauge | None = None
    ) -> Engine: ...
    @staticmethod
    def in_pinned_memory(
        budget: int, device: int, allocate: Callable[[int], Any], gauge: Gauge | None = None
    ) -> Engine: ...
    def begin_forward(self, needed_at: int | None, reload_at: int | None) -> None: ...
    def end_forward(self, stream: int, /) -> None: ...
    def abandon_forward(self) -> None: ...
    def save(
        self,
        storage: Any,
        name: str,
        stream: int,
        tape: Tape | None = None,
        value: int = 0,
        module: int = 0,
    ) -> SaveHandle: ...
    def wants_tape(self) -> bool: ...
    def now(self, stream: int, /) -> Instant: ...
    def describe_forward(self, extents: Sequence[int], gradients: int, stream: int, /) -> bool: ...
    def note_operation(self, bytes: int, stream: int, /) -> None: ...
    def pass_site(self, module: int, in_backward: bool, bytes: int, stream: int, /) -> None: ...
    def end_backward(self, stream: int, /) -> None: ...
    def has_seen(self, extents: Sequence[int], /) -> bool: ...
    def peak(self) -> int: ...
    def least_growth(self, gradients: int, /) -> int: ...
    def state_allowance(self, state: int, held: int, /) -> int: ...
    def fit_report(self) -> FitReport: ...
    def note_unmanaged(self, reason: str, identity: int, bytes: int, /) -> None: ...
    def reach(self, position: int, stream: int, /) -> None: ...
    def await_offload(self, reload_at: int, stream: int, /) -> None: ...
    def take_warning(self) -> str: ...
    def report(self) -> Report: ...

def plan(activations: Sequence[Activation], budget: int, write: float, read: float, /) -> Plan: ...
def available_memory() -> int: ...
def divide_step(
    costs: Sequence[tuple[int, int]], room: int, allowance: int, /
) -> tuple[list[int], list[bool]]: ...
def describe_model(
    report: FitReport, weights: int, gradients: int, held: int, modules: Sequence[str], /
) -> None: ...
def describe_optimizer(
    report: FitReport, state: int, moved: int, held: int, note: str, /
) -> None: ...
def add_optimizer_step(
    report: FitReport, seconds: float, predicted: float, wait: float, peak: int, least: int, /
) -> None: ...
def explain_shortage(report: FitReport, /) -> str: ...
def is_in_memory(folder: os.PathLike[str], /) -> bool: ...
def try_folder(folder: os.PathLike[str], /) -> None: ...
def checksum(address: int, size: int, /) -> int: ...
