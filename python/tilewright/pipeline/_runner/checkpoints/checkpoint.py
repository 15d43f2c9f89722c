"""`Runner.save` and `Runner.load`. docs/pipeline-checkpoints.md describes the format."""

import os
import random
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.checkpoints import optimizer_state, pretrained, storage
from tilewright.pipeline._runner.checkpoints.named_state import LOSS, MODEL, PipelineState
from tilewright.pipeline._runner.checkpoints.optimizer_state import SETTINGS
from tilewright.pipeline._runner.checkpoints.storage import VERSION_KEY, Stored
from tilewright.pipeline._runner.sharding import is_sharded

VERSION = 1

_Folder = str | os.PathLike[str]


def save(state: PipelineState, folder: _Folder, optimizer: Optimizer | None) -> None:
    state.require_values()
    replica, rank = state.replicas.rank, state.comm.rank
    values: dict[str, Any] = {VERSION_KEY: VERSION}

    def collect() -> None:
        values[_random_key(replica, rank)] = _random_state(state.comm.device)
        own = {name: {name: value} for name, value in state.values.items()}
        if optimizer is not None:
            for name, more in optimizer_state.entries(optimizer, state.names).items():
                own[name] = own.get(name, {}) | more
        for name, entries in own.items():
            for key, value in entries.items():
                is_buffer = key == name and not isinstance(value, nn.Parameter)
                if replica > 0 and is_buffer:  # each replica's buffers follow its own batches
                    key = _replica_key(replica, key)
                # PyTorch stores one of the ranks' copies of an entry, so these must be equal.
                if state.speaks_for(name) or not is_buffer:
                    values[key] = value.detach() if isinstance(value, Tensor) else value

    _agree(state, "save", folder, optimizer)
    state.on_all(collect)
    storage.write(state, Path(folder), values)


def load(state: PipelineState, folder: _Folder, optimizer: Optimizer | None) -> None:
    _agree(state, "load", folder, optimizer)
    path, stored = Path(folder), dict[str, Stored]()

    def open_folder() -> bool:
        if storage.has_checkpoint(path):
            stored.update(storage.contents(path))
        elif not any(path.glob("*.safetensors")):
            raise ArgumentError(f"{path} holds neither a checkpoint nor a model in safetensors")
        elif optimizer is not None:
            raise ArgumentError(f"{path} is a pretrained model, which has no optimizer state")
        return bool(stored)

    kinds = {kind for each in state.replicas.gather(state.on_all(open_folder)) for kind in each}
    if len(kinds) > 1:
        raise ArgumentError(f"{path} holds a checkpoint for only some ranks; all must share it")
    if stored:
        _load_checkpoint(state, path, stored, optimizer)
    else:
        pretrained.load(state, path)


def _agree(state: PipelineState, method: str, folder: _Folder, optimizer: object) -> None:
    calls = state.on_all(lambda: (method, optimizer is None, Path(folder).name))
    if len({call for each in state.replicas.gather(calls) for call in each}) > 1:
        raise ArgumentError(
            f"all ranks must {method} the same folder, and all or none must give an optimizer"
        )


def _load_checkpoint(
    state: PipelineState, folder: Path, stored: Mapping[str, Stored], optimizer: Optimizer | None
) -> None:
    """Reads all into new memory, so that a failure on any rank leaves everything as it was."""
    version = storage.read(state, folder, {VERSION_KEY: None})[VERSION_KEY]
    if version != VERSION:
        raise ArgumentError(
            f"{folder} is a checkpoint of version {version!r}, and this release reads up to "
            f"{VERSION}; upgrade Tilewright"
        )
    trained: dict[str, Tensor] = {}

    def check() -> list[str]:
        for name, value in state.values.items():
            _check_entry(folder, name, value, stored)
        members = optimizer_state.parameters_of(optimizer, state.names) if optimizer else []
        for _, _, name, weight in members:
            if SETTINGS + name in stored:
                trained[name] = weight
            elif weight.requires_grad:
                raise ArgumentError(f"{folder} has no optimizer state for {name}")
        return [*state.values, *(SETTINGS + name for name in trained)]

    used = {name for each in state.on_all(check) for name in each}
    _refuse_unused(
        folder, (n for n in stored.keys() - used if n.startswith((MODEL, LOSS))), "model"
    )

    settings = [n for n in stored if n.startswith(SETTINGS)] if optimizer else []
    loaded = storage.read(state, folder, dict.fromkeys(settings))
    unused = (n.removeprefix(SETTINGS) for n in settings if n not in used and loaded[n]["state"])
    _refuse_unused(folder, unused, "optimizer")

    # A replica that the checkpoint has no buffers for takes the first one's.
    keys = {name: _replica_key(state.replicas.rank, name) for name in state.values}
    keys = {name: key if key in stored else name for name, key in keys.items()}
    wanted = {keys[name]: _empty(stored[name], like) for name, like in state.values.items()}
    for name, weight in trained.items():
        for each in loaded[SETTINGS + name]["state"]:
            key = optimizer_state.state_key(name, each)
            wanted[key] = _empty(stored[key], weight)
    if random_key := _saved_random_key(state, stored):
        wanted[random_key] = None
    loaded |= storage.read(state, folder, wanted)

    packed: dict[str, Any] = {}
    if optimizer is not None:
        state.on_all(
            lambda: packed.update(optimizer_state.state_dict(optimizer, state.names, loaded))
        )

    def assign() -> None:
        state.assign({name: loaded[key] for name, key in keys.items()})
        if optimizer is not None:
            optimizer.load_state_dict(packed)
        if random_key:
            _set_random_state(loaded[random_key], state.comm.device)

    state.on_all(assign)


def _check_entry(folder: Path, name: str, value: Any, stored: Mapping[str, Stored]) -> None:
    if name not in stored:
        raise ArgumentError(f"{folder} has no {name}")
    own = (value.shape, value.dtype) if isinstance(value, Tensor) else None
    if own != stored[name]:
        raise ArgumentError(f"{name} is {_text(own)}, but in {folder} it is {_text(stored[name])}")


def _text(stored: Stored) -> str:
    return f"{str(stored[1]).removeprefix('torch.')}{list(stored[0])}" if stored else "no tensor"


def _refuse_unused(folder: Path, names: Iterable[str], owner: str) -> None:
    if unused := sorted(names):
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise ArgumentError(f"{folder} has {unused[0]}{more}, which no rank's {owner} has")


def _empty(stored: Stored, like: Any) -> Tensor | None:
    """Memory to read an entry into. It is sharded if `like` is, and has the same shape."""
    if stored is None:
        return None
    shape, dtype = stored
    if is_sharded(like) and like.shape == shape:
        return torch.empty_like(like.detach(), dtype=dtype)
    return torch.empty(shape, dtype=dtype, device="cpu")


def _replica_key(replica: int, name: str) -> str:
    return f"replica.{replica}.{name}"


def _random_key(replica: int, rank: int) -> str:
    return f"random.{replica}.{rank}"


def _saved_random_key(state: PipelineState, stored: Mapping[str, Stored]) -> str | None:
    """A new rank takes its first rank's state, since ranks may draw the same batches.

    A new replica keeps its own, since replicas must not.
    """
    keys = (_random_key(state.replicas.rank, rank) for rank in (state.comm.rank, 0))
    return next((key for key in keys if key in stored), None)


def _random_state(device: torch.device) -> dict[str, Any]:
    kind, words, *rest = numpy.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, list(map(int, words)), *rest),
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def _set_random_state(saved: dict[str, Any], device: torch.device) -> None:
    random.setstate(saved["python"])
    numpy.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["cpu"])
    if device.type == "cuda" and saved["cuda"] is not None:
        torch.cuda.set_rng_state(saved["cuda"], device)
