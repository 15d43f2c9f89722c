"""The pair of hooks that autograd calls for each saved tensor."""

import functools
import os
import sys
import warnings
from pathlib import Path
from types import FrameType
from typing import Any

from tilewright import _core
from tilewright._errors import Error
from tilewright._torch import Tensor, torch
from tilewright.offload import _tensors
from tilewright.offload._stale import Watch, compiled_input, optimizer_steps

Engine = _core.offload.Engine
_CPU = torch.device("cpu")


def _stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def _hold_for_current_stream(tensor: Tensor) -> None:
    """Its memory may belong to another stream, which would reuse it as soon as it is freed."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def _warn_of_failure(engine: Engine) -> None:
    if reason := engine.take_warning():
        warnings.warn(
            f"{reason}. What cannot be offloaded stays in memory, so the budget may be exceeded.",
            RuntimeWarning,
            stacklevel=2,
        )


class _Kept:
    """A saved tensor that stays where it is."""

    __slots__ = ("tensor", "watch")

    def __init__(self, tensor: Tensor, watch: Watch) -> None:
        self.tensor, self.watch = tensor, watch

    def restore(self) -> Tensor:
        return self.tensor


class _Managed:
    """A saved tensor whose storage is the engine's to move."""

    __slots__ = ("bits", "engine", "layout", "saved", "shell", "watch")

    def __init__(self, tensor: Tensor, shell: Tensor, watch: Watch, engine: Engine) -> None:
        self.shell, self.watch, self.engine = shell, watch, engine
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.bits = tensor.is_conj(), tensor.is_neg()
        _hold_for_current_stream(tensor)
        self.saved = engine.save(tensor.untyped_storage(), watch.name, _stream(tensor.device))

    def restore(self) -> Tensor:
        try:
            storage = self.saved.load(_stream(self.shell.device))
        except Error as error:
            raise type(error)(f"cannot reload the tensor {self.watch.name}: {error}") from None
        _warn_of_failure(self.engine)
        view = self.shell.new_empty(0).set_(storage, *self.layout)
        torch._C._set_conj(view, self.bits[0])
        torch._C._set_neg(view, self.bits[1])
        _hold_for_current_stream(view)
        # With the original's counter, a backward that changes it is caught too.
        tensor = self.shell.detach()
        tensor.data = view
        return tensor


class Hooks:
    """Sorts saved tensors, and hands those that can move to an engine for their device."""

    def __init__(self, budget: int, folder: Path | None, min_bytes: int, checksum: bool) -> None:
        self.budget, self.folder = budget, folder
        self.min_bytes, self.checksum = min_bytes, checksum
        self._steps = optimizer_steps()
        self._appointment: tuple[int | None, int | None] = None, None
        self._has_unpacked = False
        self._start_engines()

    def _start_engines(self) -> None:
        self._process = os.getpid()
        self.engines = {_CPU: Engine.on_disk(self.budget, self.folder, self.checksum)}

    def _engine_for(self, device: torch.device) -> Engine:
        if device.type != "cuda":
            return self.engines[_CPU]
        if device not in self.engines:
            allocate = functools.partial(torch.UntypedStorage, device=device)
            engine = Engine.in_pinned_memory(self.budget, device.index, allocate)
            engine.begin_forward(*self._appointment)
            self.engines = {device: engine} | self.engines
        return self.engines[device]

    def begin_forward(self, needed_at: int | None, reload_at: int | None) -> None:
        if self._process != os.getpid():
            self._start_engines()
        self._appointment, self._has_unpacked = (needed_at, reload_at), False
        for engine in self.engines.values():
            engine.begin_forward(needed_at, reload_at)

    def end_forward(self, failed: bool) -> None:
        for device, engine in self.engines.items():
            if failed:
                engine.abandon_forward()
            else:
                engine.end_forward(_stream(device))
                _warn_of_failure(engine)

    def reach(self, position: int) -> None:
        if self._process != os.getpid():
            self._start_engines()
        for device, engine in self.engines.items():
            engine.reach(position, _stream(device))

    def await_offload(self, reload_at: int) -> None:
        for device, engine in self.engines.items():
            engine.await_offload(reload_at, _stream(device))

    def _reason_to_stay(self, tensor: Tensor) -> str | None:
        root, storage = _tensors.root(tensor), tensor.untyped_storage()
        if isinstance(root, torch.nn.Parameter):
            return "parameters"
        if _tensors.is_weight_copy(root):
            return "autocast's weight copies"
        if storage.nbytes() < max(self.min_bytes, 1):
            return "small tensors"
        # Autograd itself holds a leaf, and a storage that cannot be resized is on loan.
        if (root.is_leaf and root.requires_grad) or not storage.resizable():
            return "held elsewhere"
        return None

    def pack(self, tensor: Tensor) -> _Kept | _Managed:
        if self._has_unpacked and torch._C._current_graph_task_id() == -1:
            self.begin_forward(*self._appointment)  # one block holds the whole training loop
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return self._keep_whole(tensor)  # unreported: an engine would wait for its events
        if not _tensors.is_plain(tensor):
            is_parameter = isinstance(_tensors.root(tensor), torch.nn.Parameter)
            kind = "parameters" if is_parameter else "sparse, nested and other special tensors"
            engine = self.engines.get(tensor.device, self.engines[_CPU])
            engine.pass_over(kind, 0, _tensors.rough_bytes(tensor))
            return self._keep_whole(tensor)

        engine, reason = self._engine_for(tensor.device), self._reason_to_stay(tensor)
        # The tensor itself may be its node's output, and holding that would be a cycle.
        counter = tensor.detach() if reason else _tensors.hollow(tensor)
        watch = Watch(counter, _tensors.describe(tensor), self._steps)
        caller: FrameType | None = sys._getframe().f_back
        watch.follow(tensor, caller and compiled_input(tensor, caller), self.checksum)
        if reason:
            engine.pass_over(reason, _tensors.identity(tensor), tensor.untyped_storage().nbytes())
            return _Kept(counter, watch)
        managed = _Managed(tensor, counter, watch, engine)
        _warn_of_failure(engine)
        return managed

    def _keep_whole(self, tensor: Tensor) -> _Kept:
        kept = tensor.detach()
        return _Kept(kept, Watch(kept, _tensors.describe(tensor), self._steps))

    def unpack(self, packed: _Kept | _Managed) -> Tensor:
        self._has_unpacked = True
        tensor = packed.restore()
        packed.watch.check(tensor)
        return tensor


def _hide_from_the_compiler(*functions: Any) -> None:
    """As `torch.compiler.disable` does, but that would import the compiler, which takes seconds."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


_hide_from_the_compiler(Hooks.pack, Hooks.unpack)
