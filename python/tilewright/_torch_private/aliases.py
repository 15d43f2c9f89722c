"""What a tensor is beyond its elements: its kind, its base and its version counter."""

import sys
import types
from typing import Any, NamedTuple

from tilewright._torch import Tensor, torch
from tilewright._torch_private.assumption import assumption


class Layout(NamedTuple):
    """How a plain tensor reads its storage."""

    offset: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conjugated: bool
    is_negated: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        offset = tensor.storage_offset()
        return cls(offset, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
        and not torch._is_functional_tensor(tensor)
    )


def _detach(tensor: Tensor) -> Tensor:
    """Inside `__torch_dispatch__`, where views are not tracked, `detach` makes a new counter."""
    views = torch._C.DispatchKey.ADInplaceOrView
    if not torch._C._dispatch_tls_is_dispatch_key_excluded(views):
        return tensor.detach()
    with torch._C._SetExcludeDispatchKeyGuard(views, False):
        return tensor.detach()


def _with_data(tensor: Tensor, data: Tensor) -> Tensor:
    alias = _detach(tensor)
    alias.data = data
    return alias


def _refill(shell: Tensor, storage: torch.UntypedStorage, layout: Layout) -> Tensor:
    view = shell.new_empty(0).set_(storage, layout.offset, layout.shape, layout.strides)
    torch._C._set_conj(view, layout.is_conjugated)
    torch._C._set_neg(view, layout.is_negated)
    return _with_data(shell, view)


def _is_only_holder(holder: Any) -> bool:
    """One of Python's two references is the argument of `getrefcount`."""
    return sys.getrefcount(holder.tensor) == 2 and holder.tensor._use_count() == 1


@assumption("a tensor's reference counts show whether Python or PyTorch refers to it")
def _references_show() -> bool:
    holder = types.SimpleNamespace(tensor=torch.ones(2, device="cpu"))
    others = [holder.tensor]
    found = [_is_only_holder(holder)]
    others[0] = holder.tensor[1:]
    found.append(_is_only_holder(holder))
    others.clear()
    return found == [False, False] and _is_only_holder(holder)


@assumption("tensors that have no memory of their own can be told from those that have")
def _kinds_differ() -> bool:
    plain = torch.ones(2, device="cpu")
    special = torch._efficientzerotensor(2, device="cpu"), torch._to_functional_tensor(plain)
    return _is_plain(plain) and not any(map(_is_plain, special)) and plain.to_sparse()._nnz() == 2


@assumption("a view knows its base")
def _views_know_their_base() -> bool:
    base = torch.ones(2, 2, device="cpu")
    return base._base is None and base[0][1:]._base is base


@assumption("a detached tensor shares a version counter with its original, even with new `.data`")
def _counters_are_shared() -> bool:
    tensor = torch.ones(2, device="cpu")
    before, shells = tensor._version, [_with_data(tensor, tensor.new_empty(0))]
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, True):
        shells.append(_with_data(tensor, tensor.new_empty(0)))
    untouched = tensor._version
    tensor[1:].zero_()
    return before == untouched and all(shell._version > before for shell in shells)


@assumption("a view can be rebuilt from its storage, with its conjugate and negative bits")
def _views_can_be_rebuilt() -> bool:
    conjugate = torch.tensor([1 + 2j, 3 + 4j], device="cpu")[1:].conj()
    return all(
        torch.equal(_refill(view, view.untyped_storage(), Layout.of(view)), view)
        for view in (conjugate, conjugate.imag)
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether it is no more than a strided view of a storage in CPU or CUDA memory."""
    _kinds_differ()
    return _is_plain(tensor)


def is_only_holder(holder: Any) -> bool:
    """Whether nothing else refers to `holder.tensor`, not even a view."""
    _references_show()
    return _is_only_holder(holder)


def stored_elements(sparse: Tensor) -> int:
    _kinds_differ()
    return sparse._nnz()


def root(tensor: Tensor) -> Tensor:
    """What it is a view of, or itself."""
    _views_know_their_base()
    base = tensor._base
    return tensor if base is None else base


def version(tensor: Tensor) -> int:
    _counters_are_shared()
    return tensor._version


def detach(tensor: Tensor) -> Tensor:
    """An alias that shares `tensor`'s version counter, wherever it is made."""
    _counters_are_shared()
    return _detach(tensor)


def hollow(tensor: Tensor) -> Tensor:
    """An empty tensor that shares `tensor`'s version counter, and does not keep its memory."""
    _counters_are_shared()
    return _with_data(tensor, tensor.new_empty(0))


def refill(shell: Tensor, storage: torch.UntypedStorage, layout: Layout) -> Tensor:
    """A view of `storage` with the version counter of `shell`, which `hollow` made."""
    _views_can_be_rebuilt()
    return _refill(shell, storage, layout)
