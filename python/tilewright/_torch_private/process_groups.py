"""The settings of a process group."""

import datetime
from typing import Any

import torch
import torch.distributed as dist


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> datetime.timedelta | None:
    """The group's timeout. If the back end hides it, None, which is `new_group`'s default.

    No result depends on this, and testing it would need a group, so nothing is assumed.
    """
    backend: Any = getattr(group, "_get_backend", lambda _: None)(device)
    return getattr(getattr(backend, "options", None), "_timeout", None)
