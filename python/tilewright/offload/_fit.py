"""`tw.fit`: keeps the whole of each training step under a cap on memory."""

import contextlib
import itertools
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch
from tilewright._torch_private import aliases, compiled_code, optimizers, storages, trees
from tilewright.offload import _optimizer
from tilewright.offload._attach import Attachment
from tilewright.offload._cap import Cap
from tilewright.offload._hooks import Hooks
from tilewright.offload._offloader import usable_folder
from tilewright.offload._optimizer import Optimizer, StepFigures
from tilewright.offload._plan import Size
from tilewright.offload._saved import CPU
from tilewright.offload._state import MovableState

_MIN_BYTES = 64 << 10
_NO_BUDGET = 1 << 60  # for the devices that the model is not on

#: Before a step of unknown size, optimizer state stays only if it takes this little of the room.
_NEGLIGIBLE_STATE = 1 / 8

#: By the `id` of each model and optimizer, which has only one.
_fits: "weakref.WeakValueDictionary[int, Fit]" = weakref.WeakValueDictionary()


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in tensors)


def _device_of(model: torch.nn.Module) -> torch.device:
    devices = {each.device for each in model.parameters()}
    if len(devices) > 1:
        devices.discard(CPU)
    if len(devices) > 1 or any(each.type not in ("cpu", "cuda") for each in devices):
        listed = " and ".join(sorted(map(str, devices)))
        raise ArgumentError(f"fit needs a model on the CPU or on one CUDA device, not on {listed}")
    return next(iter(devices), CPU)


def _extents(inputs: Any) -> list[int]:
    leaves = (leaf for _, leaf in trees.flatten(inputs)[0])
    tensors = (each for each in leaves if isinstance(each, Tensor) and not each.is_nested)
    return [size for each in tensors for size in each.shape]


class _Forwards(Attachment):
    """Shows each call's inputs to `prepare`, and is the block that the call then runs in."""

    def __init__(self, model: torch.nn.Module, prepare: Callable[[Any], Hooks]) -> None:
        super().__init__(self, model)
        self._prepare = prepare
        self._open: list[contextlib.AbstractContextManager[None]] = []

    @compiled_code.never_compiled
    def _before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._open:
            self._hooks = self._prepare((args, kwargs))

    @compiled_code.never_compiled
    def __enter__(self) -> None:
        block = self._hooks.installed() if self._open else self._hooks.forward()
        block.__enter__()
        self._open.append(block)

    @compiled_code.never_compiled
    def __exit__(self, *details: Any) -> None:
        self._open.pop().__exit__(*details)


class Fit:
    """The link between a model, its optimizer and a cap on memory, which `tw.fit` returns."""

    def __init__(
        self,
        model: torch.nn.Module,
        memory: int | None,
        optimizer: Optimizer | None,
        folder: Path | None,
        recompute: bool,
    ) -> None:
        self._model, self._optimizer = model, optimizer
        self._asked, self._folder, self._recompute = memory, folder, recompute
        self._start(_device_of(model))
        for each in (id(owner) for owner in (model, optimizer) if owner is not None):
            if earlier := _fits.get(each):
                earlier.remove()
            _fits[each] = self
        self._has_warned = False
        self._undo = [_Forwards(model, self._before_forward).remove]
        self._note = "" if optimizer is None else _optimizer.reason_to_keep_state(optimizer)
        if optimizer is not None and self._note:
            self._undo.append(optimizer.register_step_pre_hook(self._before_whole_step).remove)
            self._undo.append(optimizer.register_step_post_hook(self._after_whole_step).remove)
        elif optimizer is not None:
            self._undo.append(optimizers.replace_step(optimizer, self._step))

    @property
    def memory(self) -> int:
        """The cap, in bytes."""
        return self._cap.memory

    def report(self) -> _core.offload.FitReport:
        """Where the latest step's memory went, and what it cost to keep it under the cap."""
        report, model, offload = self._cap.engine.fit_report(), self._model, _core.offload
        plain = filter(aliases.is_plain, itertools.chain(model.parameters(), model.buffers()))
        sizes = {storages.identity(each): each.untyped_storage().nbytes() for each in plain}
        names = [
            f"{name or 'the model'} ({type(module).__name__})"
            for name, module in model.named_modules()
        ]
        gradients = _bytes(each for each in model.parameters() if each.requires_grad)
        held = self._held_state + self._held_gradients
        offload.describe_model(report, sum(sizes.values()), gradients, held, names)
        moved = self._cap.state_store.bytes_moved
        state = self._resident_state() + moved
        offload.describe_optimizer(report, state, moved, self._held_state, self._note)
        if (step := self._stepped) is not None:
            offload.add_optimizer_step(
                report, step.seconds, self._predicted, step.wait, step.peak, step.least
            )
        return report

    def remove(self) -> None:
        """Ends the cap, and brings the optimizer's state back to memory."""
        self._restore_state()
        while self._undo:
            self._undo.pop()()
        for key in [key for key, each in _fits.items() if each is self]:
            del _fits[key]
        self._cap.gauge.pause()

    def __repr__(self) -> str:
        return f"<Fit of a {type(self._model).__name__} in {self.memory} bytes>"

    def _start(self, device: torch.device) -> None:
        self._cap = Cap(self._asked, device, self._folder, self._after_backward)
        self._hooks = Hooks(_NO_BUDGET, self._folder, _MIN_BYTES, False, self._recompute, self._cap)
        self._process = os.getpid()
        self._held_state = self._held_gradients = self._new_gradients = 0
        self._stepped: StepFigures | None = None
        self._predicted = self._step_seconds = self._began = 0.0

    def _restore_state(self) -> None:
        state: Any = self._optimizer and self._optimizer.state
        if self._optimizer is not None and isinstance(state, MovableState):
            self._optimizer.state = state.copy()

    def _resident_state(self) -> int:
        return _optimizer.resident_state(self._optimizer, self._cap) if self._optimizer else 0

    def _before_forward(self, inputs: Any) -> Hooks:
        # A trainer may move the model after `fit`.
        device = _device_of(self._model)
        if device != self._cap.device or self._process != os.getpid():
            self._restore_state()
            self._start(device)
        cap, extents = self._cap, _extents(inputs)
        cap.modules = {id(each): number for number, each in enumerate(self._model.modules())}
        trained = [each for each in self._model.parameters() if each.requires_grad]
        self._held_gradients = _bytes(each for each in trained if each.grad is not None)
        self._new_gradients = _bytes(trained) - self._held_gradients
        cap.upcoming = extents, self._new_gradients
        if self._optimizer is not None and not self._note:
            self._make_room_for_forward(self._optimizer, extents)
        self._held_state, self._stepped = self._resident_state(), None
        return self._hooks

    def _make_room_for_forward(self, optimizer: Optimizer, extents: list[int]) -> None:
        cap, resident = self._cap, self._resident_state()
        is_known = cap.engine.has_seen(extents)
        least = cap.engine.least_growth(self._new_gradients) if is_known else self._new_gradients

        def allowance() -> int:
            room = cap.memory - (cap.gauge.usage() - resident) - least
            return room if is_known else int(room * _NEGLIGIBLE_STATE)

        if resident > allowance():
            cap.gauge.trim()
            if resident > allowance():
                _optimizer.shrink_state(optimizer, cap, allowance() if is_known else 0)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        assert self._optimizer is not None
        arguments = self._optimizer, self._cap, self._held_state, self._name_of
        self._after_step(_optimizer.step_in_parts(*arguments))
        return loss

    def _name_of(self, parameter: Tensor) -> str:
        names = (repr(name) for name, each in self._model.named_parameters() if each is parameter)
        return next(names, f"one of shape {tuple(parameter.shape)}")

    def _before_whole_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._cap.gauge.trim()
            self._cap.gauge.take_peak()
            self._began = time.perf_counter()

    def _after_whole_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            peak = self._cap.gauge.take_peak()
            self._cap.gauge.pause()
            self._after_step(StepFigures(time.perf_counter() - self._began, 0, peak, peak))

    def _after_step(self, figures: StepFigures) -> None:
        self._predicted, self._step_seconds = self._step_seconds, figures.seconds
        self._stepped = figures
        self._warn_if_impossible(max(figures.peak, self._cap.engine.peak()))

    def _after_backward(self) -> None:
        if self._optimizer is None:
            self._warn_if_impossible(self._cap.engine.peak())

    def _warn_if_impossible(self, peak: int) -> None:
        if peak > self.memory and not self._has_warned:
            report = self.report()
            if report.least > self.memory:
                self._has_warned = True
                warnings.warn(_core.offload.explain_shortage(report), RuntimeWarning, stacklevel=2)


def fit(
    model: torch.nn.Module,
    memory: Size | None = None,
    optimizer: Optimizer | None = None,
    to: str | os.PathLike[str] | None = None,
    *,
    recompute: bool = True,
) -> Fit:
    """Keeps each training step of `model` within `memory`, with the same results, bit for bit.

    `memory` is bytes, or a size such as "2GiB". It caps the process's resident memory for a model
    on the CPU, and what PyTorch allocates for one on a GPU. `None` means what is free now.

    Each saved activation is kept, moved or recomputed, whichever is quickest, and the state of
    `optimizer` moves too. From the CPU they go to a private file in the folder `to`, by default a
    temporary folder that is on a disk, and from a GPU to pinned host memory.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"fit takes a torch.nn.Module, not a {type(model).__name__}")
    # Accelerate's wrapper keeps its state in the optimizer within.
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = vars(optimizer)["optimizer"]
    if not isinstance(optimizer, Optimizer | None):
        raise ArgumentError(f"optimizer is a {type(optimizer).__name__}, no torch.optim.Optimizer")
    size = None if memory is None else _core.parse_bytes(memory, "memory")
    return Fit(model, size, optimizer, None if to is None else usable_folder(to), bool(recompute))


fit.__module__ = "tilewright"
Fit.__module__ = "tilewright.offload"
