"""Hides saved-tensor hooks from torch.compile, and finds a compiled function's inputs.

None of this imports the compiler, which takes seconds.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

from tilewright._torch import Tensor, torch
from tilewright._torch_private import aliases, storages
from tilewright._torch_private.assumption import assumption, broken

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The file that calls `apply` on a compiled function, in newer and in older releases.
_CALLERS = "_aot_autograd/utils.py", "autograd/function.py"


def _skip(function: Any) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)


@assumption("the compiler can be told to skip a function")
def _functions_can_be_skipped() -> bool:
    _skip(lambda: None)
    return callable(torch._disable_dynamo)  # type: ignore[attr-defined]


def hide_from_the_compiler(*functions: Any) -> None:
    """Stops the compilation of functions that PyTorch's C++ calls, and of their callees."""
    _functions_can_be_skipped()
    for function in functions:
        _skip(function)


def never_compiled(function: _Function) -> _Function:
    """As `torch.compiler.disable`, for a function that compiled code may call."""
    disabled = torch._disable_dynamo(function)  # type: ignore[attr-defined]

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args)

    return cast(_Function, call)


def inputs_by_storage(caller: FrameType | None) -> dict[int, Tensor] | None:
    """The plain arguments, by storage identity, if `caller` may be calling a compiled function.

    Compiled code saves views of its inputs with version counters of their own. Only the frame
    that is calling it can say what they are views of.
    """
    if caller is None or not caller.f_code.co_filename.endswith(_CALLERS):
        return None
    variables = caller.f_locals
    if "<inputs>" not in variables:
        tensors = [each for each in variables.get("args", ()) if isinstance(each, Tensor)]
        if not tensors:
            return None
        plain = (each for each in tensors if aliases.is_plain(each) and not each.is_inference())
        variables["<inputs>"] = {storages.identity(each): each for each in plain}
    return cast(dict[int, Tensor], variables["<inputs>"])


def require_uncompiled(context: Any) -> None:
    """Raises if a custom function is compiled, though `inputs_by_storage` found no inputs.

    A test ahead of time would have to compile something, so this tests each real function instead.
    """
    function = context._forward_cls
    looks_compiled = "_aot_autograd" in function.__module__ or "Compiled" in function.__name__
    if looks_compiled and function.__module__.startswith("torch."):
        raise broken("the frame that calls a compiled function has its inputs in `args`")
