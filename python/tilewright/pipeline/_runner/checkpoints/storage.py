"""A checkpoint's folder, which `torch.distributed.checkpoint` reads and writes.

Each save writes its data to a new subfolder, and then renames its `.metadata` over the last one.
So at every moment the folder is one whole checkpoint, and PyTorch's own tools can read it.
"""

import contextlib
import dataclasses
import os
import pickle
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.checkpoints.named_state import PipelineState

VERSION_KEY = "tilewright.version"

_METADATA = ".metadata"
_DATA = re.compile("data-[0-9a-f]{32}")

#: The shape and type of a stored tensor, or None for any other value.
Stored = tuple[torch.Size, torch.dtype] | None


def has_checkpoint(folder: Path) -> bool:
    return (folder / _METADATA).is_file()


def contents(folder: Path) -> dict[str, Stored]:
    try:
        entries = FileSystemReader(folder).read_metadata().state_dict_metadata
    except Exception as error:
        raise ArgumentError(f"{folder / _METADATA} is damaged: {error!r}") from error
    if VERSION_KEY not in entries:
        raise ArgumentError(f"{folder} holds a checkpoint that no Runner saved")
    return {
        key: (each.size, each.properties.dtype) if isinstance(each, TensorStorageMetadata) else None
        for key, each in entries.items()
    }


def read(state: PipelineState, folder: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Fills the tensors of `values`, and returns them with the rest. All ranks call this."""
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    reader, group = FileSystemReader(folder), _all_ranks(state)
    with _explaining(f"cannot read the checkpoint in {folder}"):
        state_dict_loader.load(values, storage_reader=reader, planner=planner, process_group=group)
    return dict(planner.state_dict)


def write(state: PipelineState, folder: Path, values: dict[str, Any]) -> None:
    """All ranks call this, and it returns once the checkpoint is complete."""
    is_first, group = state.comm.rank == state.replicas.rank == 0, _all_ranks(state)

    def make_subfolder() -> str:
        name = f"data-{uuid.uuid4().hex}"
        if is_first:
            if has_checkpoint(folder):
                contents(folder)  # refuses to replace someone else's files
            (folder / name).mkdir(parents=True)
        return name

    data = folder / state.replicas.gather(state.on_all(make_subfolder)[0])[0]

    def find_subfolder() -> None:
        if not data.is_dir():
            raise ArgumentError(f"{folder} is not the first rank's folder; all must share one")

    planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    try:
        state.on_all(find_subfolder)
        with _explaining(f"cannot write a checkpoint to {folder}"):
            writer = FileSystemWriter(data)
            state_dict_saver.save(
                values, storage_writer=writer, planner=planner, process_group=group
            )
    except ArgumentError:
        if is_first:
            shutil.rmtree(data, ignore_errors=True)
        raise
    state.on_all(lambda: _commit(data) if is_first else None)


def _commit(data: Path) -> None:
    metadata = FileSystemReader(data).read_metadata()
    metadata.storage_data = {
        index: dataclasses.replace(place, relative_path=f"{data.name}/{place.relative_path}")
        for index, place in metadata.storage_data.items()
    }
    with open(data / _METADATA, "wb") as file:
        pickle.dump(metadata, file)
        file.flush()
        os.fsync(file.fileno())
    _sync(data)
    os.replace(data / _METADATA, data.parent / _METADATA)
    _sync(data.parent)  # the rename must outlive a power cut before the old data goes
    for each in data.parent.iterdir():
        if each != data and _DATA.fullmatch(each.name):
            shutil.rmtree(each, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _all_ranks(state: PipelineState) -> dist.ProcessGroup | None:
    """The group of a pipeline's ranks and their replicas."""
    comm, replicas = state.comm, state.replicas
    if replicas.size == 1 or comm.size == 1:
        return (comm if replicas.size == 1 else replicas).group
    if comm.size * replicas.size != dist.get_world_size():
        raise ArgumentError("to save or load, a pipeline and its replicas must be the whole job")
    return None


@contextlib.contextmanager
def _explaining(failure: str) -> Iterator[None]:
    """PyTorch raises its error on all ranks, but `except Exception` would not catch it."""
    try:
        yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise ArgumentError(f"on rank {rank}: {failure}: {cause!r}") from cause
