"""Sizes and folders, as people give them."""

import numbers
import os
import warnings
from pathlib import Path

from tilewright import _core
from tilewright._errors import ArgumentError, Error

Size = int | float | str


def size_in_bytes(size: Size, name: str) -> int:
    # Any other object is refused by its text, so that there is one rule and one message.
    is_text = isinstance(size, str | numbers.Real)
    text = str(size) if is_text else f"<{type(size).__name__}>"
    text = " ".join(text.split())
    return _core.offload.parse_size(text if text.isprintable() else ascii(text), name)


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
