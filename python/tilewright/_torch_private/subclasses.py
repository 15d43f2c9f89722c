"""Tensor subclasses that have a shape and no memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from tilewright._torch import Tensor, torch
from tilewright._torch_private.assumption import assumption

Subclass = TypeVar("Subclass", bound=Tensor)

_C: Any = torch._C
_Tensor: Any = Tensor

#: Within this context, a subclass's `__torch_function__` is not called.
unintercepted: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass


def without_memory(kind: type[Subclass], layout: Tensor, device: torch.device) -> Subclass:
    """A tensor with the shape, strides and type of `layout`. `kind` needs `__torch_dispatch__`."""
    _wrappers_are_dispatched()
    tensor: Subclass = _Tensor._make_wrapper_subclass(
        kind, layout.shape, strides=layout.stride(), dtype=layout.dtype, device=device
    )
    with unintercepted():
        _C._set_throw_on_mutable_data_ptr(tensor)  # or a C++ extension would read address 0
    return tensor


def replace_all(kind: type[Subclass], replace: Callable[[Subclass], Tensor], tree: Any) -> Any:
    """`tree`, with each tensor of `kind` in its lists, tuples and dicts replaced."""
    return torch.utils._pytree.tree_map_only(kind, replace, tree)


@assumption("a tensor subclass can stand for a tensor that is computed later")
def _wrappers_are_dispatched() -> bool:
    class Twos(Tensor):
        @classmethod
        def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
            return func(*replace_all(Twos, lambda x: torch.full(x.shape, 2.0), args))

    twos = without_memory(Twos, torch.empty(3, device="meta"), torch.device("cpu"))
    with unintercepted():
        return twos.sum().item() == 6
