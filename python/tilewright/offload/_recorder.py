"""Records the operations of a forward pass on tapes, so that their results can be recomputed.

It records what the dispatcher runs, and not the modules that ask for it. So a replay repeats none
of their side effects, such as appending to a cache, and sees no Python state.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright import _core
from tilewright._torch import Tensor, torch
from tilewright._torch_private import aliases, operations, storages
from tilewright._torch_private.operations import Arguments, Operation
from tilewright.offload._operations import Facts, facts_of, replaced, result_bytes, tensors_in
from tilewright.offload._replay import Call, Operand, Replayer, Storage
from tilewright.offload._saved import CPU, Origin, current_stream

Engine = _core.offload.Engine

#: An input of at most this many bytes is copied, and may then change or go.
_COPIED = 4096


class _Tape:
    """The two halves of the record for one device."""

    def __init__(self, device: torch.device, engine: Engine) -> None:
        self.device, self.engine, self.replayer = device, engine, Replayer(device)
        self.graph = _core.offload.Tape.create(self.replayer)

    def now(self) -> _core.offload.Instant:
        return self.engine.now(current_stream(self.device))

    def hold(self, value: int, storage: Storage) -> None:
        self.replayer.held[value] = storage
        self.graph.hold(value)


@dataclass(slots=True)
class _Value:
    """What a storage holds now."""

    tape: _Tape
    number: int
    storage: "weakref.ref[Storage]"
    version: int  # a higher one shows a write that no operation made
    is_recorded: bool
    is_source: bool = False  # whether recipes read it from this very storage
    is_read: bool = False


def _is_ordinary(tensor: Tensor) -> bool:
    return aliases.is_plain(tensor) and not tensor.is_inference()


def _covers_storage(tensor: Tensor) -> bool:
    is_expanded = any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.nbytes == tensor.untyped_storage().nbytes() and not is_expanded


class Recorder:
    """`run` is given each operation of the thread that it watches."""

    def __init__(
        self, engine_for: Callable[[torch.device], Engine], announce: Callable[[int], None] | None
    ) -> None:
        """`announce` gets the size of each operation's inputs and results, before it runs."""
        self._engine_for, self._announce = engine_for, announce
        self._tapes: dict[torch.device, _Tape | None] = {}
        self._values: dict[int, _Value] = {}  # by the storage's identity
        self._rewritten: set[int] = set()  # the storages that unrecorded operations have written
        self._is_recording = False

    def start(self) -> None:
        self.stop()
        self._is_recording = True

    def stop(self) -> None:
        self._is_recording = False
        for tape in filter(None, self._tapes.values()):
            tape.graph.close()
        self._tapes.clear()
        self._values.clear()
        self._rewritten.clear()

    def note_save(self, tensor: Tensor) -> Origin:
        """For a tensor that an engine takes."""
        if (value := self._value_for(tensor)) is None:
            return None, 0
        value.is_source = True
        return value.tape.graph, value.number

    def note_unmanaged_save(self, tensor: Tensor, is_cast_weight: bool) -> None:
        """Recipes may read such a tensor. A weight's copy is large, and is better cast again."""
        value = self._value_for(tensor)
        if value is not None and not (is_cast_weight and value.is_recorded):
            self._hold(value, tensor)

    def _hold(self, value: _Value, tensor: Tensor) -> None:
        # A sharded weight is gathered in forward, and its memory is freed again before backward.
        if storages.identity(tensor) not in self._rewritten:
            value.is_source = True
            value.tape.hold(value.number, tensor.untyped_storage())

    def run(self, operation: Operation, args: Arguments, kwargs: dict[str, Any]) -> Any:
        facts = facts_of(operation)
        is_hidden = not facts.is_ours and operations.is_in_custom_function()
        if facts.moves_no_data and not is_hidden:
            return operation(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        inputs = list(filter(_is_ordinary, tensors))
        if self._announce and not facts.moves_no_data:
            size = result_bytes(facts, args, inputs) if len(inputs) == len(tensors) else 0
            self._announce(size + sum(each.nbytes for each in inputs))
        if not self._is_recording:
            return operation(*args, **kwargs)

        # Without gradients the code may be compiled, or a custom function's, and may write to its
        # tensors with kernels of its own.
        is_visible = facts.is_ours or torch.is_grad_enabled()
        if facts.is_replayable and is_visible and len(inputs) == len(tensors):
            devices = (each.device for each in inputs if not each.is_cpu)
            if tape := self._tape_for(kwargs.get("device") or next(devices, CPU)):
                return self._record(tape, operation, facts, args, kwargs)
        self._rewritten.update(self._before_writes(facts, args, kwargs))
        if is_hidden:
            for tensor in inputs:
                self._values.pop(storages.identity(tensor), None)
        return operation(*args, **kwargs)

    def _tape_for(self, device: torch.device) -> _Tape | None:
        if device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                return None
            if device.index is None:
                device = torch.device("cuda", torch.cuda.current_device())
        if device not in self._tapes:
            is_known = device == CPU or device.type == "cuda"
            self._tapes[device] = _Tape(device, self._engine_for(device)) if is_known else None
        return self._tapes[device]

    def _known(self, tensor: Tensor) -> _Value | None:
        value, storage = self._values.get(storages.identity(tensor)), tensor.untyped_storage()
        if value is None or value.storage() is not storage:
            return None
        # NumPy can write to a storage that it shares, which can then no longer be resized.
        if aliases.version(tensor) > value.version or (
            value.is_recorded and not storage.resizable()
        ):
            value.tape.graph.forget_storage(value.number)
            return None
        return value

    def _assign(self, tensor: Tensor, tape: _Tape, number: int, is_recorded: bool) -> _Value:
        storage = weakref.ref(tensor.untyped_storage())
        value = _Value(tape, number, storage, aliases.version(tensor), is_recorded)
        self._values[storages.identity(tensor)] = value
        return value

    def _value_for(self, tensor: Tensor) -> _Value | None:
        if not self._is_recording or tensor.is_inference():
            return None
        if (value := self._known(tensor)) or not (tape := self._tape_for(tensor.device)):
            return value
        storage = tensor.untyped_storage()
        value = self._assign(tensor, tape, tape.graph.add_value(storage.nbytes()), False)
        if isinstance(aliases.root(tensor), torch.nn.Parameter):
            self._hold(value, tensor)
        return value

    def _read(self, tape: _Tape, tensor: Tensor) -> int:
        value, storage = self._value_for(tensor), tensor.untyped_storage()
        is_small = storage.nbytes() <= _COPIED
        if value is not None and value.tape is tape and (value.is_recorded or not is_small):
            value.is_read = True
            return value.number
        number = tape.graph.add_value(storage.nbytes())
        if is_small:
            tape.hold(number, storage.clone())  # type: ignore[no-untyped-call]
        return number

    def _before_writes(self, facts: Facts, args: Arguments, kwargs: dict[str, Any]) -> list[int]:
        """Returns the identities of the storages that the operation will write."""
        arguments = [facts.argument(index, args, kwargs) for index in facts.written]
        if facts.is_batch_norm and args[5]:
            arguments += args[3:5]
        written = list(filter(_is_ordinary, tensors_in(arguments)))
        for tensor in written:
            if value := self._known(tensor):
                del self._values[storages.identity(tensor)]
                value.tape.graph.forget_storage(value.number)
                if value.is_source and value.is_read:
                    value.tape.hold(value.number, tensor.untyped_storage().clone())  # type: ignore[no-untyped-call]
        return list(map(storages.identity, written))

    def _record(
        self,
        tape: _Tape,
        operation: Operation,
        facts: Facts,
        args: Arguments,
        kwargs: dict[str, Any],
    ) -> Any:
        read: list[int] = []

        def describe(tensor: Tensor, is_read: bool = True) -> Operand:
            read.extend([self._read(tape, tensor)] if is_read else [])
            nbytes = tensor.untyped_storage().nbytes()
            return Operand(read[-1] if is_read else None, nbytes, aliases.layout_of(tensor))

        shown = list(args)
        # In training a batch norm's results depend only on the type of its running statistics.
        if facts.is_batch_norm and args[5]:
            shown[3:5] = (each if each is None else describe(each, False) for each in args[3:5])
        if facts.is_fill and args[0].device == tape.device and _covers_storage(args[0]):
            shown[0] = describe(args[0], is_read=False)
        described = [
            each if isinstance(each, Operand) else replaced(each, Tensor, describe)
            for each in shown
        ]
        named = {name: replaced(each, Tensor, describe) for name, each in kwargs.items()}
        self._before_writes(facts, args, kwargs)
        random_state = None
        if facts.is_random:
            generator = _generator_among([*args, *kwargs.values()], tape.device)
            random_state = generator, generator.get_state()

        start = tape.now()
        result = operation(*args, **kwargs)
        finish = tape.now()

        outputs = tensors_in(result)
        if not all(map(_is_ordinary, outputs)):
            return result
        sizes = [each.untyped_storage().nbytes() for each in outputs]
        first = tape.graph.add_operation(read, sizes, start, finish, facts.is_costly)
        writes = bool(facts.written)
        tape.replayer.calls.append(Call(operation, described, named, writes, first, random_state))
        for number, output in enumerate(outputs, first):
            is_new = not self._known(output) and _covers_storage(output)
            if output.device == tape.device and (writes or is_new):
                # Autograd counts the write when the operation has returned.
                self._assign(output, tape, number, True).version += writes
        return result


def _generator_among(arguments: list[Any], device: torch.device) -> torch.Generator:
    for argument in arguments:
        if isinstance(argument, torch.Generator):
            return argument
    return torch.default_generator if device == CPU else torch.cuda.default_generators[device.index]
