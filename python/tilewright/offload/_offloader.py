"""The public `Offloader`: a context manager that installs the hooks."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright import _core
from tilewright._errors import ArgumentError, Error
from tilewright._torch import torch
from tilewright._torch_private.compiled_code import never_compiled
from tilewright.offload._attach import Attachment
from tilewright.offload._hooks import Hooks
from tilewright.offload._plan import Size


def usable_folder(to: str | os.PathLike[str]) -> Path:
    if not isinstance(to, str | os.PathLike) or not os.fspath(to) or "\0" in os.fsdecode(to):
        raise ArgumentError(f'to is {to!r}; give a folder, such as "/mnt/scratch", or None')
    folder = Path(os.path.expanduser(os.fsdecode(to))).absolute()
    try:
        _core.offload.try_folder(folder)
    except Error as error:
        raise ArgumentError(f"to must be a folder that exists and is writable: {error}") from None
    if _core.offload.is_in_memory(folder):
        warnings.warn(
            f"{folder} is held in RAM (tmpfs), so offloading to it saves no memory",
            RuntimeWarning,
            stacklevel=3,
        )
    return folder


class _OpenBlocks(threading.local):
    """The offloader's `with` blocks that one thread is in, from the outermost."""

    def __init__(self) -> None:
        self.open: list[contextlib.AbstractContextManager[None]] = []
        #: The arguments of `Offloader._forward`, while that is running.
        self.scheduled: tuple[int | None, int | None] = None, None


class Offloader:
    """Keeps what a `with` block saves for backward within `budget`, by moving the rest away.

    `budget` is bytes, or a size such as "2GB", "1.5 GiB" or "512m", and holds for each device.
    CUDA tensors go to pinned host memory. CPU tensors go to a private file in the folder `to`, by
    default a temporary folder that is on a disk. Storages of less than `min_bytes` stay.

    Backward raises `StaleTensorError` if a saved tensor has changed. `checksum=True` also catches
    writes through `.data` or NumPy, and corruption on disk, for two more passes over each tensor.

    With `recompute=True`, a tensor is freed and later computed again where that is quicker.
    """

    def __init__(
        self,
        budget: Size,
        to: str | os.PathLike[str] | None = None,
        *,
        min_bytes: Size = "64KiB",
        checksum: bool = False,
        recompute: bool = False,
    ) -> None:
        self._hooks = Hooks(
            _core.parse_bytes(budget, "budget"),
            None if to is None else usable_folder(to),
            _core.parse_bytes(min_bytes, "min_bytes"),
            bool(checksum),
            bool(recompute),
        )
        self._blocks = _OpenBlocks()

    @property
    def budget(self) -> int:
        """In bytes."""
        return self._hooks.budget

    @never_compiled
    def __enter__(self) -> "Offloader":
        hooks = self._hooks
        block = hooks.installed() if self._blocks.open else hooks.forward(*self._blocks.scheduled)
        block.__enter__()
        self._blocks.open.append(block)
        return self

    @never_compiled
    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        self._blocks.open.pop().__exit__(error_type, *_)

    def attach(self, model: torch.nn.Module) -> Attachment:
        """Offloads every forward of `model` that records gradients, as if it ran in the block.

        For loops that a framework owns. Copies and saved files of the model do not offload.
        """
        return Attachment(self, model)

    def report(self, device: torch.device | str | None = None) -> _core.offload.Report:
        """What the latest step did on `device`; by default, on the one that saved most."""
        engines = self._hooks.engines
        if device is None:
            reports = (engine.report() for engine in engines.values())
            return max(reports, key=lambda report: (report.bytes_saved, report.step))
        for known, engine in engines.items():
            if str(device) in (str(known), known.type):
                return engine.report()
        used = ", ".join(map(str, engines))
        raise ArgumentError(f"nothing has been saved on {device}; there are reports for {used}")

    def __repr__(self) -> str:
        hooks = self._hooks
        to = hooks.folder and str(hooks.folder)
        return (
            f"Offloader(budget={hooks.budget}, to={to!r}, min_bytes={hooks.min_bytes}, "
            f"checksum={hooks.checksum}{', recompute=True' if hooks.recompute else ''})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the settings, and none of the saved tensors."""
        hooks = self._hooks
        make = functools.partial(
            type(self),
            min_bytes=hooks.min_bytes,
            checksum=hooks.checksum,
            recompute=hooks.recompute,
        )
        return make, (hooks.budget, hooks.folder)

    # For pipeline.Runner. Positions count the actions of this rank's schedule.

    @contextlib.contextmanager
    def _forward(self, needed_at: int, reload_at: int | None = None) -> Iterator[None]:
        """The block for a forward whose backward is at `needed_at`.

        With `reload_at`, its tensors move even if they fit, and are reloaded from that position on.
        """
        self._blocks.scheduled = needed_at, reload_at
        try:
            with self:
                yield
        finally:
            self._blocks.scheduled = None, None

    def _reach(self, position: int) -> None:
        """Starts the reloads that are due before the action at `position`."""
        self._hooks.reach(position)

    def _await_offload(self, reload_at: int) -> None:
        """Returns when the tensors of the forward with that `reload_at` have left memory."""
        self._hooks.await_offload(reload_at)


Offloader.__module__ = Attachment.__module__ = "tilewright.offload"
