"""The tensors that selective checkpointing caches.

Older releases hide them from saved-tensor hooks. Newer ones raise under any hooks unless the call
passes `respect_saved_tensors_hooks`, which a user cannot do where a library makes the call.
"""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

from tilewright._torch import torch
from tilewright._torch_private.assumption import assumption

_OPTION = "respect_saved_tensors_hooks"

_pack_methods: set[Callable[..., Any]] = set()


def _get_option(mode: Any) -> bool | None:
    chosen: bool | None = vars(mode).get(_OPTION)
    if chosen is not None:
        return chosen
    checkpoint: Any = torch.utils.checkpoint
    hooks = checkpoint._current_user_saved_tensors_hooks()
    return True if hooks and getattr(hooks[0], "__func__", None) in _pack_methods else None


def _set_option(mode: Any, chosen: bool | None) -> None:
    vars(mode)[_OPTION] = chosen


@assumption("selective checkpointing keeps its choice about saved-tensor hooks in one attribute")
def _install() -> bool:
    import torch.utils.checkpoint

    checkpoint: Any = torch.utils.checkpoint
    if _OPTION not in inspect.signature(checkpoint.checkpoint).parameters:
        return True
    mode, _ = checkpoint.create_selective_checkpoint_contexts([])
    if vars(mode)[_OPTION] is not None or _get_option(mode) is not None:
        return False
    setattr(type(mode), _OPTION, property(_get_option, _set_option))
    return True


def send_cached_tensors_to(pack_method: Callable[..., Any]) -> None:
    """While `pack_method` is the pack hook, `respect_saved_tensors_hooks` defaults to True."""
    _install()
    _pack_methods.add(pack_method)


def allows_changes(caller: FrameType | None) -> bool:
    """Whether `caller` is unpacking a cached tensor that the user has allowed to change.

    If PyTorch renames that local, the change is refused, which is safe.
    """
    return (
        caller is not None
        and caller.f_globals.get("__name__") == "torch.utils.checkpoint"
        and bool(caller.f_locals.get("allow_cache_entry_mutation"))
    )
