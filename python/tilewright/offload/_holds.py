"""Keeps a saved tensor alive for long enough to see whether its `.data` is replaced.

Plain autograd holds the tensors that it saves, so backward sees `tensor.data = other` even if the
program then drops the tensor. But memory that is held cannot move, and nothing announces such a
swap. So a tensor is held until the program has dropped it, and for longer only if it was swapped.
"""

import itertools
import os
import threading
import weakref
from collections import OrderedDict

from tilewright._torch import Tensor
from tilewright._torch_private import aliases, saved_tensors

#: A sweep looks at this many of the newest holds, and on average at as many of the others.
_SWEPT = 32


def _data_of(tensor: Tensor) -> object:
    """What `.data = other` would change in a plain tensor."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    bits = tensor.is_conj(), tensor.is_neg()
    return weakref.ref(tensor.untyped_storage()), tensor.dtype, layout, bits


class Hold:
    """Our one strong reference to a tensor. Each save of that tensor has it as its `hold`."""

    __slots__ = ("__weakref__", "_data", "_version", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor
        self._version = aliases.version(tensor)
        # A swap cannot be seen in other tensors, but they never move, so they can stay held.
        self._data = _data_of(tensor) if aliases.is_plain(tensor) else None

    def is_unchanged(self) -> bool:
        tensor = self.tensor
        return (
            tensor is not None
            and self._version == aliases.version(tensor)
            and (self._data is None or self._data == _data_of(tensor))
        )

    def release_unless_swapped(self) -> None:
        if self._data is not None and self.is_unchanged():
            self.tensor = None
        else:
            self.break_cycle()

    def break_cycle(self) -> None:
        """A tensor holds the node that made it, so that node's saves must not hold the tensor."""
        tensor = self.tensor
        if tensor is None:
            return
        # A write in place gives it another node, and backward will refuse it anyway.
        is_stale = self._version != aliases.version(tensor)
        saves = None if is_stale else saved_tensors.packed_by_producer(tensor)
        if saves is None:
            self.tensor = None
        for saved in saves or ():
            if getattr(saved, "hold", None) is self:
                saved.hold = None


class Holds:
    """The holds on tensors that the program may still be using, from the oldest."""

    def __init__(self) -> None:
        self._by_id: OrderedDict[int, weakref.ref[Hold]] = OrderedDict()
        self._sweeps = 0
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.RLock()

    def _find(self, key: int) -> Hold | None:
        reference = self._by_id.get(key)
        return None if reference is None else reference()

    def add(self, tensor: Tensor) -> Hold:
        with self._lock:
            hold = self._find(id(tensor))
            if hold is not None and not hold.is_unchanged():
                hold.break_cycle()
                hold = None
            hold = hold or Hold(tensor)
            self._by_id[id(tensor)] = weakref.ref(hold)
            self._by_id.move_to_end(id(tensor))
        return hold

    def sweep(self, *, thorough: bool = False) -> None:
        """Ends the holds on dropped tensors. An engine can move those only after this."""
        with self._lock:
            self._sweeps += 1
            if thorough or self._sweeps * _SWEPT >= len(self._by_id):
                self._sweeps, thorough = 0, True
            keys = list(itertools.islice(reversed(self._by_id), None if thorough else _SWEPT))
            # A view holds its base, which may be free only in a second round.
            for _ in range(2):
                before, keys = len(keys), [key for key in keys if self._goes_on(key)]
                if len(keys) == before:
                    return

    def _goes_on(self, key: int) -> bool:
        hold = self._find(key)
        if hold is not None and hold.tensor is not None:
            if not aliases.is_only_holder(hold):
                return True
            hold.release_unless_swapped()
        self._by_id.pop(key, None)
        return False

    def end_forward(self) -> None:
        """No sweep may follow, so what is still held must be able to go with its graph."""
        with self._lock:
            self.sweep(thorough=True)
            for hold in filter(None, map(self._find, list(self._by_id))):
                hold.break_cycle()


#: One for all offloaders, since each would take the other's hold for the program's.
holds = Holds()
os.register_at_fork(after_in_child=holds.renew_lock)
