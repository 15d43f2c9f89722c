"""Calls of kernels that return tensors. PyTorch is involved only if the program has imported it."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilewright._core import Specialised

if TYPE_CHECKING:
    from tilewright._frontend.kernel import Kernel

#: torch.compile passes a string to a function that it does not trace, but not every object.
kernels: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(kernel: Kernel) -> str:
    key = str(next(_numbers))
    kernels[key] = kernel
    return key


def call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "torch" not in sys.modules:
        return run(*kernel._specialise(args, kwargs))
    import tilewright._operator.kernels as operators

    return operators.call(kernel, args, kwargs)


def run(kernel: Specialised, inputs: Sequence[Any]) -> Any:
    if "torch" not in sys.modules:
        return kernel.run(inputs)
    from tilewright._operator.generated import differentiate

    return differentiate(kernel, inputs)
