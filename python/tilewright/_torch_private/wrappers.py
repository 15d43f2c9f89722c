"""The modules that PyTorch wraps around a user's."""

from __future__ import annotations

import torch

from tilewright._torch_private.assumption import assumption


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` was given, or else `module`."""
    if type(module).__module__.startswith("torch._"):
        _compiled_modules_keep_the_original()
    return getattr(module, "_orig_mod", module)


@assumption("a compiled module keeps the original as _orig_mod")
def _compiled_modules_keep_the_original() -> bool:
    module = torch.nn.Identity()
    return getattr(torch.compile(module, backend="eager"), "_orig_mod", None) is module
