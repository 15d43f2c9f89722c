"""Runs recorded operations again, and checks that they give what forward got."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright._errors import StaleTensorError
from tilewright._torch import Tensor, torch
from tilewright._torch_private import aliases, nodes, operations
from tilewright.offload._operations import replaced, tensors_in

Storage = torch.UntypedStorage

_ROW = 4096  # bytes


class Operand(NamedTuple):
    """Stands for a tensor among a call's arguments."""

    value: int | None  # on the tape; None for memory whose contents do not matter
    nbytes: int
    layout: aliases.Layout


class Call(NamedTuple):
    operation: operations.Operation
    args: list[Any]
    kwargs: dict[str, Any]
    writes_first: bool
    first_result: int  # the value of its first result
    random_state: tuple[torch.Generator, Tensor] | None


def _fingerprint(storage: Storage) -> Tensor:
    """A sum of the words of each row of bytes. It runs on the storage's device, without a wait."""
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    whole = len(data) - len(data) % _ROW
    sums = data[:whole].view(-1, _ROW).view(torch.int64).sum(1)
    return sums if whole == len(data) else torch.cat([sums.view(torch.uint8), data[whole:]])


@contextlib.contextmanager
def _drawing_from(random_state: tuple[torch.Generator, Tensor] | None) -> Iterator[None]:
    if random_state is None:
        yield
        return
    generator, then = random_state
    now = generator.get_state()
    try:
        generator.set_state(then)
        yield
    finally:
        generator.set_state(now)


def _changed() -> StaleTensorError:
    return StaleTensorError(
        "recomputing it gave other bits than forward did. A weight or a setting has changed since "
        "then, or something wrote to a tensor unseen by PyTorch. Run backward before the change, "
        "or pass recompute=False."
    )


class Replayer:
    """The operations of one tape, and the values that it holds. An engine calls its methods."""

    def __init__(self, device: torch.device) -> None:
        self.calls: list[Call] = []
        self.held: dict[int, Storage] = {}
        self._device = device
        self._fingerprints: dict[int, Tensor] = {}

    def fingerprint(self, value: int, storage: Storage) -> None:
        with operations.isolated():
            self._fingerprints[value] = _fingerprint(storage)

    def replay(
        self,
        calls: list[int],
        last_uses: dict[int, int],
        results: list[int],
        sources: dict[int, Storage],
    ) -> list[Storage]:
        made: dict[int, Storage] = {}
        with operations.isolated():
            for index in calls:
                unneeded = {value for value, use in last_uses.items() if use == index}
                self._run(self.calls[index], made, sources, unneeded)
                for value in unneeded:
                    del made[value]
            for value in results:
                self._check(self._fingerprints[value], _fingerprint(made[value]))
        return [made[value] for value in results]

    def _run(
        self, call: Call, made: dict[int, Storage], sources: dict[int, Storage], unneeded: set[int]
    ) -> None:
        target: Operand | None = call.args[0] if call.writes_first else None
        found: dict[int | None, Storage] = {}

        def storage_of(operand: Operand) -> Storage:
            if operand.value is None:
                return Storage(operand.nbytes, device=self._device)  # type: ignore[no-untyped-call]
            # A held value comes before a source, whose storage may have been overwritten since.
            storage = next(
                t[operand.value] for t in (made, self.held, sources) if operand.value in t
            )
            if storage.nbytes() != operand.nbytes:
                raise _changed()
            is_written = target is not None and operand.value == target.value
            return storage.clone() if is_written and operand.value not in unneeded else storage  # type: ignore[no-untyped-call]

        def build(operand: Operand) -> Tensor:
            if operand.value is None or operand.value not in found:
                found[operand.value] = storage_of(operand)
            return aliases.view_of(found[operand.value], operand.layout)

        args = [replaced(each, Operand, build) for each in call.args]
        kwargs = {name: replaced(each, Operand, build) for name, each in call.kwargs.items()}
        with _drawing_from(call.random_state):
            outputs = tensors_in(call.operation(*args, **kwargs))
        for value, output in enumerate(outputs, call.first_result):
            made[value] = output.untyped_storage()

    def _check(self, expected: Tensor, found: Tensor) -> None:
        def compare() -> None:
            if not torch.equal(expected, found):
                raise _changed()

        # A comparison makes the host wait for a GPU, so there it comes when the work is queued.
        if found.is_cuda and nodes.is_in_backward():
            nodes.after_backward(compare)
        else:
            compare()
