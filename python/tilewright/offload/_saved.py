"""What autograd holds in place of a saved tensor."""

import weakref
from typing import Any

from tilewright import _core
from tilewright._errors import Error
from tilewright._torch import Tensor
from tilewright._torch_private import aliases, compiled_code, nodes
from tilewright._torch_private.saved_tensors import Packed
from tilewright.offload._devices import current_stream, hold_for_current_stream, warn_of_failure
from tilewright.offload._holds import Hold, holds
from tilewright.offload._stale import Watch


class Saved(Packed):
    """Gives backward what plain autograd would: the tensor that forward saved, as it is by then.

    It cannot keep that tensor if its memory is to move, or if it may be the output of the node that
    saved it, which would be a cycle. So it has a weak reference, and a `hold` that usually ends
    when the program drops the tensor. The class and attributes go to the tensor that replaces it.
    """

    __slots__ = ("_attributes", "_class", "_is_leaf", "_original", "hold", "watch")

    def __init__(self, tensor: Tensor, watch: Watch) -> None:
        self.watch = watch
        self.hold: Hold | None = None
        self._original, self._class = weakref.ref(tensor), type(tensor)
        self._is_leaf = tensor.is_leaf
        # What is set on an output later is not backward's to see, and may lead back to its node.
        self._attributes = vars(tensor) if self._is_leaf else vars(tensor) or None

    def load(self) -> Tensor:
        """The tensor with the storage that it was saved with."""
        raise NotImplementedError

    def follow(self, loaded: Tensor) -> Tensor:
        """Autograd follows a replacement of `.data`, except in an output of the running node."""
        original = self._original()
        if original is None:
            return loaded
        is_input = self._is_leaf or nodes.running() not in (None, nodes.producer(original))
        return original if is_input else loaded

    def present(self, unpacked: Tensor, context: Any) -> Tensor:
        if context is not None:
            if not self.watch.has_seen_inputs:
                compiled_code.require_uncompiled(context)
            if not self._is_leaf and unpacked.grad_fn is context:
                return unpacked
        if (original := self._original()) is not None:
            return original
        # A class with `__torch_dispatch__` has had its say in what was unpacked.
        is_ordinary = self._class.__torch_dispatch__ is Tensor.__torch_dispatch__
        if is_ordinary and type(unpacked) is not self._class:
            unpacked = unpacked.as_subclass(self._class)
        for name, value in (self._attributes or {}).items():
            vars(unpacked).setdefault(name, value)
        return unpacked


class Kept(Saved):
    """A saved tensor that stays where it is."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor, watch: Watch) -> None:
        super().__init__(tensor, watch)
        self._tensor = tensor
        if not self._is_leaf:
            self._tensor, self.hold = aliases.detach(tensor), holds.add(tensor)
        watch.follow_counter(self._tensor)

    def load(self) -> Tensor:
        return self._tensor


class Managed(Saved):
    """A saved tensor whose storage is the engine's to move."""

    __slots__ = ("_engine", "_layout", "_shell", "_stored")

    def __init__(self, tensor: Tensor, watch: Watch, engine: _core.offload.Engine) -> None:
        super().__init__(tensor, watch)
        self._shell, self._layout = aliases.hollow(tensor), aliases.Layout.of(tensor)
        self._engine, self.hold = engine, holds.add(tensor)
        watch.follow_counter(self._shell)
        hold_for_current_stream(tensor)
        stream = current_stream(tensor.device)
        self._stored = engine.save(tensor.untyped_storage(), str(watch.name), stream)
        warn_of_failure(engine)

    def load(self) -> Tensor:
        try:
            storage = self._stored.load(current_stream(self._shell.device))
        except Error as error:
            raise type(error)(f"cannot reload the tensor {self.watch.name}: {error}") from None
        warn_of_failure(self._engine)
        # With the original's counter, a backward that changes it is caught too.
        tensor = aliases.refill(self._shell, storage, self._layout)
        hold_for_current_stream(tensor)
        return tensor
