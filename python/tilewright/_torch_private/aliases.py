"""A tensor's kind, base and version counter, and aliases with and without that counter."""

import functools
import sys
import types
from typing import Any

from tilewright._torch import Tensor, torch
from tilewright._torch_private.assumption import assumption

#: How a plain tensor reads its storage: dtype, offset, shape, strides, conjugate and negative bits.
Layout = tuple[torch.dtype, Any, torch.Size, tuple[int, ...], bool, bool]

_VIEW_TRACKING = torch._C.DispatchKey.ADInplaceOrView


def layout_of(x: Tensor) -> Layout:
    return x.dtype, x.storage_offset(), x.shape, x.stride(), x.is_conj(), x.is_neg()


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is no more than a strided view of a storage in CPU or CUDA memory."""
    _special_tensors_are_detected()
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
        and not torch._is_functional_tensor(tensor)
    )


def is_only_holder(holder: Any) -> bool:
    """Whether nothing else refers to `holder.tensor`, not even a view."""
    _references_are_counted()
    # One of Python's two references is the argument of `getrefcount`.
    return sys.getrefcount(holder.tensor) == 2 and holder.tensor._use_count() == 1


def estimated_bytes(tensor: Tensor) -> int:
    """The size of the stored elements of a tensor that is not plain."""
    _special_tensors_are_detected()
    is_sparse = type(tensor) is Tensor and "sparse" in str(tensor.layout)
    return (tensor._nnz() if is_sparse else tensor.numel()) * tensor.element_size()


def root(tensor: Tensor) -> Tensor:
    """The base of a view. Any other tensor is its own root."""
    _views_know_their_base()
    base = tensor._base
    return tensor if base is None else base


def version(tensor: Tensor) -> int:
    _counters_are_shared()
    return tensor._version


def detach(tensor: Tensor) -> Tensor:
    """An alias that shares `tensor`'s version counter.

    `Tensor.detach` makes a new counter inside `__torch_dispatch__`, where views are not tracked.
    """
    _counters_are_shared()
    if not torch._C._dispatch_tls_is_dispatch_key_excluded(_VIEW_TRACKING):
        return tensor.detach()
    with torch._C._SetExcludeDispatchKeyGuard(_VIEW_TRACKING, False):
        return tensor.detach()


@functools.cache
def _empty() -> Tensor:
    """The first call is from an assumption's test, so no mode of the user's affects the result."""
    return torch.empty(0, device="cpu")


def counter_of(tensor: Tensor) -> Tensor:
    """An empty tensor that shares a plain tensor's version counter, but not its memory."""
    alias = detach(tensor)
    alias.data = _empty()
    return alias


def view_of(storage: torch.UntypedStorage, layout: Layout) -> Tensor:
    _views_can_be_rebuilt()
    dtype, offset, shape, strides, is_conjugated, is_negated = layout
    view = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
    torch._C._set_conj(view, is_conjugated)
    torch._C._set_neg(view, is_negated)
    return view


def rebuild(counter: Tensor, storage: torch.UntypedStorage, layout: Layout) -> Tensor:
    """A view of `storage` that shares the version counter of `counter`."""
    alias = detach(counter)
    alias.data = view_of(storage, layout)
    return alias


def editable_alias(tensor: Tensor) -> Tensor:
    """An alias that passes gradients on, is no leaf or view, and has its own version counter."""
    _aliases_are_separate()
    result: Tensor = torch.ops.aten._unsafe_view.default(tensor, tensor.shape)
    return result


@assumption("a tensor's reference counts show whether Python or PyTorch refers to it")
def _references_are_counted() -> bool:
    holder = types.SimpleNamespace(tensor=torch.ones(2, device="cpu"))
    others = [holder.tensor]
    found = [is_only_holder(holder)]
    others[0] = holder.tensor[1:]
    found.append(is_only_holder(holder))
    others.clear()
    return found == [False, False] and is_only_holder(holder)


@assumption("tensors that have no memory of their own can be told from those that have")
def _special_tensors_are_detected() -> bool:
    plain = torch.ones(2, device="cpu")
    special = torch._efficientzerotensor(2, device="cpu"), torch._to_functional_tensor(plain)
    return is_plain(plain) and not any(map(is_plain, special)) and plain.to_sparse()._nnz() == 2


@assumption("a view knows its base")
def _views_know_their_base() -> bool:
    base = torch.ones(2, 2, device="cpu")
    return base._base is None and base[0][1:]._base is base


@assumption("a detached tensor shares a version counter with its original, even with new `.data`")
def _counters_are_shared() -> bool:
    tensor = torch.ones(2, device="cpu")
    before, counters = tensor._version, [counter_of(tensor)]
    with torch._C._SetExcludeDispatchKeyGuard(_VIEW_TRACKING, True):
        counters.append(counter_of(tensor))
    untouched = tensor._version
    tensor[1:].zero_()
    return before == untouched and all(counter._version > before for counter in counters)


@assumption("a view can be rebuilt from its storage, with its conjugate and negative bits")
def _views_can_be_rebuilt() -> bool:
    conjugate = torch.tensor([1 + 2j, 3 + 4j], device="cpu")[1:].conj()
    return all(
        torch.equal(rebuild(counter_of(view), view.untyped_storage(), layout_of(view)), view)
        for view in (conjugate, conjugate.imag)
    )


@assumption("_unsafe_view shares a tensor's memory, but not its version counter")
def _aliases_are_separate() -> bool:
    leaf = torch.ones(2, 3, device="cpu").T.requires_grad_()
    alias = editable_alias(leaf)
    alias.mul_(3)
    (gradient,) = torch.autograd.grad(alias.sum(), leaf)
    found = alias._version, leaf._version, leaf[0, 0].item(), gradient[0, 0].item()
    return found == (1, 0, 3, 3)
