"""Checks the offloader's options."""

import os
import warnings
from pathlib import Path

from tilewright import _core
from tilewright._errors import ArgumentError, Error

Size = int | float | str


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
