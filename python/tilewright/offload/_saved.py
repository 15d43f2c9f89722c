"""The objects that autograd keeps in place of saved tensors."""

import warnings
import weakref
from typing import Any

from tilewright import _core
from tilewright._errors import Error
from tilewright._torch import Tensor, torch
from tilewright._torch_private import aliases, compiled_code, nodes
from tilewright._torch_private.saved_tensors import Packed
from tilewright.offload._keep_alive import KeepAlive, kept_alive
from tilewright.offload._stale import ChangeDetector

CPU = torch.device("cpu")

#: The tape that a saved tensor is on, if any, and its value there.
Origin = tuple[_core.offload.Tape | None, int]


def current_stream(device: torch.device) -> int:
    """`device` is that of an engine: the CPU or a GPU."""
    return 0 if device == CPU else torch.cuda.current_stream(device).cuda_stream


def _record_current_stream(tensor: Tensor) -> None:
    """The tensor's memory may belong to another stream, which would reuse it once it is freed."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def warn_of_failure(engine: _core.offload.Engine) -> None:
    if reason := engine.take_warning():
        warnings.warn(
            f"{reason}. What cannot be offloaded stays in memory, so the budget may be exceeded.",
            RuntimeWarning,
            stacklevel=2,
        )


class PackedTensor(Packed):
    """Gives backward what plain autograd would: the tensor that forward saved, as it is by then.

    A strong reference to that tensor would stop its memory from moving, and would be a cycle if the
    tensor is an output of the node that saved it. So the reference is weak, and `keep_alive` lasts
    until the program drops the tensor. A rebuilt tensor gets the original's class and attributes.
    """

    __slots__ = (
        "_attributes",
        "_class",
        "_is_leaf",
        "_original",
        "detector",
        "keep_alive",
        "module",
    )

    def __init__(self, tensor: Tensor, detector: ChangeDetector) -> None:
        self.detector = detector
        self.module = 0  # under a cap, the number of the module that saved it
        self.keep_alive: KeepAlive | None = None
        self._original, self._class = weakref.ref(tensor), type(tensor)
        self._is_leaf = tensor.is_leaf
        # Backward does not see attributes that an output gains later, which may refer to its node.
        self._attributes = vars(tensor) if self._is_leaf else vars(tensor) or None

    def load(self) -> Tensor:
        """The tensor with the storage that it was saved with."""
        raise NotImplementedError

    def follow_data_swap(self, loaded: Tensor) -> Tensor:
        """Autograd follows a replacement of `.data`, except in an output of the running node."""
        original = self._original()
        if original is None:
            return loaded
        if self._is_leaf:
            return original
        # The node that writes to a view in place is the producer of the view's base.
        producers = nodes.producer(original), nodes.producer(aliases.root(original))
        return loaded if nodes.running() in (None, *producers) else original

    def restore_identity(self, unpacked: Tensor, context: Any) -> Tensor:
        if context is not None:
            if not self.detector.has_seen_inputs:
                compiled_code.require_uncompiled(context)
            if not self._is_leaf and unpacked.grad_fn is context:
                return unpacked
        if (original := self._original()) is not None:
            return original
        # A class with its own `__torch_dispatch__` has already chosen the type of `unpacked`.
        is_ordinary = self._class.__torch_dispatch__ is Tensor.__torch_dispatch__
        if is_ordinary and type(unpacked) is not self._class:
            unpacked = unpacked.as_subclass(self._class)
        for name, value in (self._attributes or {}).items():
            vars(unpacked).setdefault(name, value)
        return unpacked


class UnmanagedTensor(PackedTensor):
    """A saved tensor that stays where it is, outside the budget."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor, detector: ChangeDetector, is_plain: bool) -> None:
        super().__init__(tensor, detector)
        self._tensor = tensor
        if not self._is_leaf:
            layout = aliases.layout_of(tensor) if is_plain else None
            self._tensor, self.keep_alive = aliases.detach(tensor), kept_alive.add(tensor, layout)
        detector.watch_counter(self._tensor)

    def load(self) -> Tensor:
        return self._tensor


class ManagedTensor(PackedTensor):
    """A saved tensor whose storage an engine may move."""

    __slots__ = ("_counter", "_device", "_engine", "_handle", "_layout")

    def __init__(
        self,
        tensor: Tensor,
        detector: ChangeDetector,
        engine: _core.offload.Engine,
        origin: Origin,
        module: int,
    ) -> None:
        super().__init__(tensor, detector)
        self.module = module
        self._counter, self._layout = aliases.counter_of(tensor), aliases.layout_of(tensor)
        self._engine, self._device = engine, tensor.device
        self.keep_alive = kept_alive.add(tensor, self._layout)
        detector.watch_counter(self._counter)
        _record_current_stream(tensor)
        stream = current_stream(self._device)
        self._handle = engine.save(
            tensor.untyped_storage(), str(detector.name), stream, *origin, module
        )
        warn_of_failure(engine)

    def load(self) -> Tensor:
        try:
            storage = self._handle.load(current_stream(self._device), self.module)
        except Error as error:
            raise type(error)(f"cannot reload the tensor {self.detector.name}: {error}") from None
        warn_of_failure(self._engine)
        # Sharing the original's version counter also catches a backward that writes the tensor.
        tensor = aliases.rebuild(self._counter, storage, self._layout)
        _record_current_stream(tensor)
        return tensor
