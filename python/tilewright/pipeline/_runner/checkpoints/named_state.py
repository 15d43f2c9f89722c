"""A rank's weights and buffers, under the names that they have in the unsplit model."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tilewright._torch_private.dynamo import uncompiled
from tilewright.pipeline._runner.communicator import Communicator
from tilewright.pipeline._runner.stage import StageModule

T = TypeVar("T")

MODEL, LOSS = "model.", "loss."  # how names begin


class _Entry(NamedTuple):
    """What the other ranks learn of one entry of a stage's `state_dict`."""

    stage: int
    key: str
    tie: str | None
    shape: tuple[int, ...] | None  # None for what is no tensor
    dtype: torch.dtype | None


class PipelineState:
    """All ranks make this at once. `values` has the live tensors, by their names."""

    def __init__(
        self,
        comm: Communicator,
        replicas: Communicator | None,
        stages: Mapping[int, StageModule],
        ties: Mapping[Tensor, str],
    ) -> None:
        self.comm, self.replicas = comm, replicas or Communicator.alone(comm.device)
        self.stages = stages
        states: dict[int, dict[str, Any]] = {}

        def describe() -> tuple[list[_Entry], bool]:
            states.update({index: _state_of(stage) for index, stage in stages.items()})
            entries = [
                _Entry(index, key, ties.get(value), tuple(value.shape), value.dtype)
                if isinstance(value, Tensor)
                else _Entry(index, key, None, None, None)
                for index, state in states.items()
                for key, value in state.items()
            ]
            return entries, any(_is_one_layer(stage.module) for stage in stages.values())

        by_rank = self.on_all(describe)
        placed = [(entry, rank) for rank, (own, _) in enumerate(by_rank) for entry in own]
        placed.sort(key=lambda each: each[0].stage)
        is_cut = all(stage.part is not None for stage in stages.values())
        self._is_numbered = not is_cut and (
            any(flag for _, flag in by_rank) or _names_clash([entry for entry, _ in placed])
        )
        #: Each name's description, and the rank that speaks for it: that of its last stage.
        self._entries = {self._prefix(e.stage) + e.key: (e, rank) for e, rank in placed}
        self.values = {self._prefix(i) + k: v for i, own in states.items() for k, v in own.items()}

        first_names: dict[str | None, str] = {}
        for name, (entry, _) in sorted(self._entries.items()):
            first_names.setdefault(entry.tie, name)
        #: One name for each tensor, which is the same for all copies of a tied weight.
        self.names = {copy: first_names[tie] for copy, tie in ties.items() if tie in first_names}
        self._add_names()
        for stage in stages.values():
            for key, value in _loss_state(stage).items():
                # A weight that the loss borrows from a stage keeps its name in that stage.
                known = self.names.get(value) if isinstance(value, Tensor) else None
                self.values.setdefault(known or LOSS + key, value)
        self._add_names()

    def _add_names(self) -> None:
        for name in sorted(self.values):
            if isinstance(value := self.values[name], Tensor):
                self.names.setdefault(value, name)

    def on_all(self, function: Callable[[], T]) -> list[T]:
        """The results of this pipeline's ranks. If it raises anywhere, so do all replicas."""
        with self.replicas.sharing_refusals():
            return self.comm.run_on_all(function)

    def speaks_for(self, name: str) -> bool:
        return name not in self._entries or self._entries[name][1] == self.comm.rank

    def require_values(self) -> None:
        self.on_all(lambda: [stage.require_values() for stage in self.stages.values()])  # type: ignore[func-returns-value]

    def _prefix(self, stage: int) -> str:
        return f"{MODEL}{stage}." if self._is_numbered else MODEL

    @torch.no_grad()
    def assign(self, loaded: Mapping[str, Any]) -> None:
        """Goes through `load_state_dict`, for the sake of its hooks and of extra state."""

        def below(prefix: str) -> dict[str, Any]:
            return {n.removeprefix(prefix): v for n, v in loaded.items() if n.startswith(prefix)}

        for index, stage in self.stages.items():
            own = below(self._prefix(index))
            with _named_module(stage) as module:
                keys = own.keys() & _state_of(stage).keys()
                module.load_state_dict({key: own[key] for key in keys}, strict=False)
            if isinstance(stage.loss, nn.Module):
                uncompiled(stage.loss).load_state_dict(below(LOSS), strict=False)
            for weight in _loss_state(stage).values():
                if isinstance(weight, Tensor) and (name := self.names[weight]) in loaded:
                    weight.copy_(loaded[name])
            if stage.part is not None:
                stage.part.unfilled = set()

    @torch.no_grad()
    def gather(self) -> dict[str, Any] | None:
        """Moves one tensor at a time. Tied weights come out as one tensor, as in a `state_dict`."""
        self.require_values()
        comm, is_first_replica = self.comm, self.replicas.rank == 0
        gathered: dict[str, Any] = {}
        originals = {n: self.names[v] for n, v in self.values.items() if isinstance(v, Tensor)}
        originals = {n: o for each in comm.gather(originals) for n, o in each.items()}
        moved: dict[str, Any] = {}
        for name, (entry, rank) in self._entries.items():
            original = originals.get(name, name)
            if original not in moved:
                value = self.values[name] if rank == comm.rank else None
                value = value.full_tensor() if isinstance(value, DTensor) else value
                moved[original] = self._to_first(value, entry, rank) if is_first_replica else None
            gathered[name.removeprefix(MODEL)] = moved[original]
        return gathered if comm.rank == 0 and is_first_replica else None

    def _to_first(self, value: Any, entry: _Entry, sender: int) -> Any:
        comm = self.comm
        if entry.shape is None:
            return comm.gather(value)[sender]
        if comm.rank == sender != 0:
            comm.exchange([(0, value.detach().to(comm.device).contiguous())], [])
        elif comm.rank == 0 != sender:
            value = torch.empty(entry.shape, dtype=entry.dtype, device=comm.device)
            comm.exchange([], [(sender, value)])
        return value.detach().to("cpu", copy=sender == 0) if comm.rank == 0 else None


@contextlib.contextmanager
def _named_module(stage: StageModule) -> Iterator[nn.Module]:
    if stage.part is None:
        yield uncompiled(stage.module)
    else:
        with stage.part.in_model():
            yield stage.part.unsplit


def _state_of(stage: StageModule) -> dict[str, Any]:
    with _named_module(stage) as module:
        state = module.state_dict(keep_vars=True)
    if stage.part is None:
        return state
    return {key: value for key, value in state.items() if stage.part.holds(key, value)}


def _loss_state(stage: StageModule) -> dict[str, Any]:
    state: dict[str, Any] = dict(stage.loss_weights)
    if isinstance(stage.loss, nn.Module):
        state |= uncompiled(stage.loss).state_dict(keep_vars=True)
    return {k: v for k, v in state.items() if not (isinstance(v, Tensor) and v.is_meta)}


def _is_one_layer(module: nn.Module) -> bool:
    """A stage such as a bare `nn.Linear` has keys that no enclosing model could have."""
    module = uncompiled(module)
    is_stock = type(module).__module__.startswith("torch.nn.")
    return is_stock and bool(module.state_dict()) and not isinstance(module, nn.Sequential)


def _names_clash(entries: list[_Entry]) -> bool:
    seen: dict[str, _Entry] = {}
    for entry in entries:
        first = seen.setdefault(entry.key, entry)
        if first is not entry and (entry.tie is None or entry.tie != first.tie):
            return True
    return False
