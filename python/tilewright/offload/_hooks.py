"""The pair of hooks that autograd calls for each saved tensor."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from tilewright import _core
from tilewright._errors import StaleTensorError
from tilewright._torch import Tensor, torch
from tilewright._torch_private import (
    aliases,
    checkpointing,
    compiled_code,
    nodes,
    operations,
    saved_tensors,
    storages,
)
from tilewright.offload import _saved
from tilewright.offload._cap import Cap
from tilewright.offload._keep_alive import kept_alive
from tilewright.offload._recorder import Recorder
from tilewright.offload._saved import CPU, ManagedTensor, PackedTensor, UnmanagedTensor
from tilewright.offload._stale import ChangeDetector, Description, optimizer_steps

Engine = _core.offload.Engine


_CAST_WEIGHTS = "autocast's weight copies"


class _ThisThread(threading.local):
    recorder: Recorder | None = None


class Hooks:
    """Gives each saved tensor that can move to the engine for its device."""

    def __init__(
        self,
        budget: int,
        folder: Path | None,
        min_bytes: int,
        checksum: bool,
        recompute: bool,
        cap: Cap | None = None,
    ) -> None:
        """With a `cap`, the budget holds only for the devices that it does not cover."""
        self.budget, self.folder = budget, folder
        self.min_bytes, self.checksum = min_bytes, checksum
        self.recompute, self._cap, self._thread = recompute, cap, _ThisThread()
        self._steps = optimizer_steps()
        self._scheduled: tuple[int | None, int | None] = None, None
        self._has_unpacked = False
        self._process: int | None = None
        self._start_engines()
        saved_tensors.enable_restore_identity()
        checkpointing.send_cached_tensors_to(Hooks.pack)
        compiled_code.hide_from_the_compiler(Hooks.pack, Hooks.unpack)

    def _start_engines(self) -> None:
        """Does nothing after the first call in a process. A forked child needs its own engines."""
        if self._process != os.getpid():
            self._process = os.getpid()
            self.engines = {CPU: Engine.on_disk(self.budget, self.folder, self.checksum)}
            if self._cap is not None:
                self.engines[self._cap.device] = self._cap.engine

    def _engine_for(self, device: torch.device) -> Engine:
        if device not in self.engines:
            allocate = functools.partial(torch.UntypedStorage, device=device)
            engine = Engine.in_pinned_memory(self.budget, device.index, allocate)
            engine.begin_forward(*self._scheduled)
            self.engines = {device: engine} | self.engines
        return self.engines[device]

    def begin_forward(self, needed_at: int | None, reload_at: int | None) -> None:
        self._start_engines()
        self._scheduled, self._has_unpacked = (needed_at, reload_at), False
        for engine in self.engines.values():
            engine.begin_forward(needed_at, reload_at)

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack)

    @contextlib.contextmanager
    def forward(self, needed_at: int | None = None, reload_at: int | None = None) -> Iterator[None]:
        """The block of one forward pass."""
        self.begin_forward(needed_at, reload_at)
        with self._recording():
            try:
                with self.installed():
                    yield
            except BaseException:
                self.end_forward(failed=True)
                raise
            self.end_forward(failed=False)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Watches the operations of a forward pass that has begun, if there is a use for that."""
        is_cautious = self._cap is not None and self._cap.begin_forward()
        wants_tape = self.recompute and any([each.wants_tape() for each in self.engines.values()])
        if not (wants_tape or is_cautious):
            yield
            return
        announce = self._cap.note_operation if self._cap and is_cautious else None
        recorder = self._thread.recorder = Recorder(self._engine_for, announce)
        try:
            if wants_tape:
                recorder.start()
            with operations.watching(recorder.run):
                yield
        finally:
            self._thread.recorder = None
            recorder.stop()

    def end_forward(self, failed: bool) -> None:
        kept_alive.end_forward()
        for device, engine in self.engines.items():
            if failed:
                engine.abandon_forward()
            else:
                engine.end_forward(_saved.current_stream(device))
                _saved.warn_of_failure(engine)

    def reach(self, position: int) -> None:
        self._start_engines()
        kept_alive.sweep()
        for device, engine in self.engines.items():
            engine.reach(position, _saved.current_stream(device))

    def await_offload(self, reload_at: int) -> None:
        kept_alive.sweep(thorough=True)
        for device, engine in self.engines.items():
            engine.await_offload(reload_at, _saved.current_stream(device))

    def _reason_to_stay(self, tensor: Tensor, root: Tensor, node: nodes.Node | None) -> str | None:
        if type(root) is not Tensor and isinstance(root, torch.nn.Parameter):
            return "parameters"
        if node is not None and nodes.is_cast_parameter(node):
            return _CAST_WEIGHTS
        storage = tensor.untyped_storage()
        if storage.nbytes() < max(self.min_bytes, 1):
            return "small tensors"
        # Autograd itself keeps a leaf. A storage that cannot be resized has another owner.
        if (node is None and root.requires_grad) or not storage.resizable():
            return "held elsewhere"
        return None

    def pack(self, tensor: Tensor) -> PackedTensor:
        recorder = self._thread.recorder
        if self._has_unpacked and not nodes.is_in_backward():
            self.begin_forward(*self._scheduled)  # one `with` block spans the whole training loop
            if recorder and self.recompute:
                recorder.start()
        kept_alive.sweep()
        root = aliases.root(tensor)
        node = nodes.producer(root)
        inputs = compiled_code.inputs_by_storage(sys._getframe().f_back)
        name = Description(tensor, None if node is None else nodes.name(node))
        detector = ChangeDetector(name, self._steps, inputs is not None)
        is_plain = aliases.is_plain(tensor)
        # A save during CUDA graph capture is not reported, since an engine would wait for events.
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return UnmanagedTensor(tensor, detector, is_plain)
        if not is_plain:
            is_parameter = isinstance(root, torch.nn.Parameter)
            kind = "parameters" if is_parameter else "sparse, nested and other special tensors"
            engine = self.engines.get(tensor.device, self.engines[CPU])
            engine.note_unmanaged(kind, 0, aliases.estimated_bytes(tensor))
            return UnmanagedTensor(tensor, detector, is_plain)

        engine = self._engine_for(tensor.device if tensor.is_cuda else CPU)
        storage = storages.identity(tensor)
        detector.watch_storage(tensor, storage, (inputs or {}).get(storage), self.checksum)
        module = self._cap.running_module() if self._cap else 0
        reason = self._reason_to_stay(tensor, root, node)
        if reason is None:
            origin = recorder.note_save(tensor) if recorder else (None, 0)
            return ManagedTensor(tensor, detector, engine, origin, module)
        engine.note_unmanaged(reason, storage, tensor.untyped_storage().nbytes())
        if recorder:
            recorder.note_unmanaged_save(tensor, reason == _CAST_WEIGHTS)
        if self._cap:
            self._cap.pass_site(module, False, tensor)
        packed = UnmanagedTensor(tensor, detector, is_plain)
        packed.module = module
        return packed

    def unpack(self, packed: PackedTensor) -> Tensor:
        if self.recompute or self._cap:
            operations.stop_watching_this_node()
            if self._thread.recorder and nodes.is_in_backward():
                self._thread.recorder.stop()
        kept_alive.sweep(thorough=not self._has_unpacked)
        self._has_unpacked = True
        tensor = packed.load()
        if self._cap:
            self._cap.note_load(packed, tensor)
        try:
            packed.detector.check(tensor)
        except StaleTensorError:
            if not checkpointing.allows_changes(sys._getframe().f_back):
                raise
        return packed.follow_data_swap(tensor)
