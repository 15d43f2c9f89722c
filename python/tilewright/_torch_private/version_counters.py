"""Version counters, as a way to learn which tensors a function has written."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from tilewright._torch import Tensor, torch
from tilewright._torch_private.assumption import assumption

_C: Any = torch._C


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """A number for each tensor, which a write to it or to a view changes.

    An inference tensor has none, and gets 0: see `with_counter`.
    """
    _writes_are_counted()
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def edit_count(tensor: Tensor) -> int:
    return versions([tensor])[0]


def with_counter(tensor: Tensor) -> Tensor:
    """`tensor`, or for an inference tensor an alias that has a version counter."""
    if not tensor.is_inference():
        return tensor
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    with torch.inference_mode(False):
        return tensor.new_empty(0).set_(tensor.untyped_storage(), *layout)


def counting() -> AbstractContextManager[None]:
    """Turns counters back on: PyTorch stops them below a mode, and in some compiled code."""
    guard: AbstractContextManager[None] = _C._SetExcludeDispatchKeyGuard(
        _C.DispatchKey.ADInplaceOrView, False
    )
    return guard


@assumption("a write to a view changes a tensor's version")
def _writes_are_counted() -> bool:
    with torch.inference_mode():
        x = torch.zeros(2)
        tensors = [with_counter(x), with_counter(torch.zeros(2))]
        before = versions(tensors)
        with _C._AutoDispatchBelowADInplaceOrView(), counting():
            tensors[0][1:].fill_(1)
    changed = [a != b for a, b in zip(before, versions(tensors), strict=True)]
    return changed == [True, False] and x.tolist() == [0, 1]
