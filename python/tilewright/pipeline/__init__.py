"""Pipeline schedules: build, check, simulate and search them, and train with them."""

import importlib as _importlib
import typing as _typing

from tilewright._core.pipeline import (
    NAMES,
    Action,
    Costs,
    Partition,
    Report,
    Schedule,
    build,
    partition,
    read_csv,
    search,
    simulate,
)

# These need PyTorch, so they load on first use, and `import *` leaves them out.
if _typing.TYPE_CHECKING:
    from tilewright.pipeline._auto import auto as auto
    from tilewright.pipeline._runner import Runner as Runner
    from tilewright.pipeline._runner import profile as profile
else:

    def __getattr__(name):
        if name in ("Runner", "profile"):
            return getattr(_importlib.import_module("tilewright.pipeline._runner"), name)
        if name == "auto":
            return _importlib.import_module("tilewright.pipeline._auto").auto
        raise AttributeError(f"module 'tilewright.pipeline' has no attribute {name!r}")


__all__ = [
    "NAMES",
    "Action",
    "Costs",
    "Partition",
    "Report",
    "Schedule",
    "build",
    "partition",
    "read_csv",
    "search",
    "simulate",
]
