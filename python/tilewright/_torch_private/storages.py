"""Which storage a tensor has, and who else refers to it."""

import functools
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright._torch import Tensor, torch
from tilewright._torch_private.assumption import assumption

Storage = torch.UntypedStorage

_identity: Callable[[Storage], int] = operator.attrgetter("_cdata")


class StorageFunctions(NamedTuple):
    """For the offloader's C++. The first two are compiled, so Ctrl-C cannot interrupt them."""

    identity: Callable[[Storage], int]
    use_count: Callable[[int], int]
    make_resizable: Callable[[Storage], Storage]


def _resize(reference: Callable[[], Any], size: int) -> Any:
    storage, before = reference(), torch.empty(0, device="cpu").untyped_storage()
    storage._swap_data_ptr_(before)  # this swaps the resizable flags too
    del storage.resize_
    storage.resize_(size)
    if kept := min(size, before.nbytes()):
        storage[:kept].copy_(before[:kept])
    return storage


def _make_resizable(storage: Storage) -> Storage:
    """Gives a working `resize_` to a storage of memory that PyTorch did not allocate.

    A backward may free a saved tensor with `resize_(0)`. In older releases that call raises.
    """
    if hasattr(storage, "_swap_data_ptr_"):
        vars(storage)["resize_"] = functools.partial(_resize, weakref.ref(storage))
    return storage


@assumption("a storage has one identity and one Python object, whichever tensor is asked for it")
def _identities_are_unique() -> bool:
    tensor, other = torch.ones(2, device="cpu"), torch.ones(2, device="cpu")
    storage, again = tensor.untyped_storage(), tensor[1:].untyped_storage()
    return storage is again and _identity(storage) != _identity(other.untyped_storage())


@assumption("a storage's use count is 1 when only its Python object refers to it, and more if not")
def _use_counts_show_sharing() -> bool:
    tensor, lone = torch.ones(2, device="cpu"), object()
    storage, view = tensor.untyped_storage(), tensor.detach()[1:]
    del tensor
    shared = torch._C._storage_Use_Count(_identity(storage))
    del view
    alone = torch._C._storage_Use_Count(_identity(storage))
    return shared > alone == 1 and sys.getrefcount(storage) == sys.getrefcount(lone)


@assumption("a storage of borrowed memory can be resized after swapping memory with PyTorch's own")
def _borrowed_memory_can_be_resized() -> bool:
    tensor = torch.frombuffer(bytearray(b"abc"), dtype=torch.uint8)
    if "resize_" not in vars(_make_resizable(tensor.untyped_storage())):
        return True
    return tensor.untyped_storage().resize_(5).nbytes() == 5 and tensor.tolist() == list(b"abc")


def identity(tensor: Tensor) -> int:
    """Identifies a plain tensor's storage. Unlike an address, it is unique to a live storage."""
    _identities_are_unique()
    return _identity(tensor.untyped_storage())


def functions() -> StorageFunctions:
    _identities_are_unique()
    _use_counts_show_sharing()
    _borrowed_memory_can_be_resized()
    return StorageFunctions(_identity, torch._C._storage_Use_Count, _make_resizable)
