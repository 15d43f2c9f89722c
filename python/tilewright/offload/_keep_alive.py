"""Keeps a saved tensor alive for long enough to see whether its `.data` is replaced.

Plain autograd keeps the tensors that it saves, so backward sees `tensor.data = other` even if the
program then drops the tensor. But the memory of a live tensor cannot be offloaded, and nothing
announces such a swap. So we keep a tensor until the program drops it, or for good if it is swapped.
"""

import itertools
import os
import threading
import weakref
from collections import OrderedDict

from tilewright._torch import Tensor
from tilewright._torch_private import aliases, saved_tensors

#: A sweep checks this many of the newest tensors, and on average as many of the others.
_SWEPT = 32


class KeepAlive:
    """Our only strong reference to a tensor. The saves of that tensor share it, as `keep_alive`."""

    __slots__ = ("__weakref__", "_layout", "_storage", "_version", "tensor")

    def __init__(self, tensor: Tensor, layout: aliases.Layout | None) -> None:
        """`layout` is None if the tensor is not plain. It then never moves, and can stay alive."""
        self.tensor: Tensor | None = tensor
        self._version, self._layout = aliases.version(tensor), layout
        self._storage = None if layout is None else weakref.ref(tensor.untyped_storage())

    def is_unchanged(self) -> bool:
        tensor = self.tensor
        if tensor is None or self._version != aliases.version(tensor):
            return False
        return self._storage is None or (
            self._storage() is tensor.untyped_storage()
            and self._layout == aliases.layout_of(tensor)
        )

    def release_unless_swapped(self) -> None:
        if self._storage is not None and self.is_unchanged():
            self.tensor = None
        else:
            self.break_cycle()

    def break_cycle(self) -> None:
        """A tensor refers to its `grad_fn`, so that node's saves must not keep the tensor alive."""
        if self.tensor is None:
            return
        if self._version != aliases.version(self.tensor):
            self.tensor = None  # it has another `grad_fn` by now, and backward will refuse it
            return
        for packed in saved_tensors.packed_by_producer(self.tensor):
            if getattr(packed, "keep_alive", None) is self:
                packed.keep_alive = None


class KeepAliveTable:
    """The saved tensors that the program may still be using, from the oldest."""

    def __init__(self) -> None:
        self._by_id: OrderedDict[int, weakref.ref[KeepAlive]] = OrderedDict()
        self._sweeps = 0
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.RLock()

    def add(self, tensor: Tensor, layout: aliases.Layout | None) -> KeepAlive | None:
        """Returns the reference for a save of `tensor` that is being made now, if it needs one."""
        # Autograd ignores a swap of a saved output, and `break_cycle` could not find this save.
        if saved_tensors.is_hidden_output(tensor):
            return None
        with self._lock:
            earlier = self._by_id.pop(id(tensor), None)
            keep_alive = earlier and earlier()
            if keep_alive and not keep_alive.is_unchanged():
                keep_alive.break_cycle()
                keep_alive = None
            keep_alive = keep_alive or KeepAlive(tensor, layout)
            self._by_id[id(tensor)] = weakref.ref(keep_alive)
        return keep_alive

    def sweep(self, *, thorough: bool = False) -> None:
        """Releases the tensors that the program has dropped, so that an engine can move them."""
        with self._lock:
            self._sweeps += 1
            if thorough or self._sweeps * _SWEPT >= len(self._by_id):
                self._sweeps, thorough = 0, True
            keys = list(itertools.islice(reversed(self._by_id), None if thorough else _SWEPT))
            in_use = list(itertools.filterfalse(self._try_release, keys))
            if len(in_use) < len(keys):  # a view that was released may have been using its base
                for key in in_use:
                    self._try_release(key)

    def _try_release(self, key: int) -> bool:
        reference = self._by_id.get(key)
        keep_alive = reference and reference()
        if keep_alive and keep_alive.tensor is not None:
            if not aliases.is_only_holder(keep_alive):
                return False
            keep_alive.release_unless_swapped()
        self._by_id.pop(key, None)
        return True

    def end_forward(self) -> None:
        """No further sweep may come, so freeing a graph must free the tensors that remain."""
        with self._lock:
            self.sweep(thorough=True)
            for reference in list(self._by_id.values()):
                if keep_alive := reference():
                    keep_alive.break_cycle()


#: All offloaders share this, since each would mistake another's reference for the program's.
kept_alive = KeepAliveTable()
os.register_at_fork(after_in_child=kept_alive.renew_lock)
