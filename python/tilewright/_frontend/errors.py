"""Raising errors at the user's line, and the suggestions that several messages share."""

import sys
from typing import NoReturn

from tilewright import _core
from tilewright._errors import KernelError, NeedsConstantError

USE_STATIC = "use a literal, a tw.Const parameter or tw.static(n)"
NEEDS_F_STRING = "only an f-string or print can put a run-time value into text"

_SPELLINGS = {
    name: advice
    for names, advice in {
        "astype type float double half bfloat16 long int": "convert with .to(dtype)",
        "view": "use .bitcast(dtype) for another type, or .reshape(...) for another shape",
        "argsort": "use tw.sort, which gives the indices too",
        "cumprod cummax cummin logcumsumexp": "use tw.scan",
        "flatten ravel squeeze": "use .reshape(...)",
        "unsqueeze expand_dims": "add an axis with None, as in v[:, None]",
        "transpose swapaxes t mT": "use .T or .permute(...)",
        "size numel dim": "use .shape and .ndim",
        "item": "a scalar is used as it is",
        "clone copy": "tiles are values, so assignment copies",
        "zeros_like empty empty_like": "use tw.zeros",
        "ones ones_like full_like broadcast_to expand": "use tw.full",
        "cat concatenate": "use tw.concat",
        "matmul mm": "use tw.dot",
        "clip": "use tw.clamp",
        "pow power square": "use **",
        "isnan": "use v != v",
        "any": "use tw.max",
        "all": "use tw.min",
    }.items()
    for name in names.split()
}


def fail(message: str, kind: type[Exception] = KernelError) -> NoReturn:
    """Raises an error that shows the user's line that is being traced."""
    raise kind(_core.annotate(message)) from None


def need_constant(message: str, value: object = None) -> NoReturn:
    """Raises the error on which the tracer unrolls a loop and tries again."""
    error = NeedsConstantError(_core.annotate(message))
    error.value = value
    raise error from None


def counterpart(name: str) -> str | None:
    """How a kernel spells what NumPy or PyTorch calls `name`."""
    is_ours = name in sys.modules["tilewright"].__all__ or name in vars(_core.functions)
    return f"use tw.{name}" if is_ours and not name.startswith("_") else _SPELLINGS.get(name)
