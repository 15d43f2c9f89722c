"""How many bytes a piece of code leaves allocated."""

import contextlib
import gc
import importlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from tilewright._torch_private.assumption import assumption


@contextlib.contextmanager
def counting_bytes(device: torch.device) -> Iterator[list[int]]:
    """Yields a list, which afterwards adds up to the bytes allocated less those freed."""
    if device.type == "cpu":
        _allocations_are_reported()
        with _without_collection(), _profiling() as changes:
            yield changes
    else:
        with _without_collection():
            changes = [-torch.accelerator.memory_allocated(device)]
            yield changes
            changes.append(torch.accelerator.memory_allocated(device))


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage of earlier code, freed at a chance moment, would be taken off the count."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _profiling() -> Iterator[list[int]]:
    """The CPU's allocator reports only to a profiler, and the newer profiler prints to stderr."""
    changes: list[int] = []
    autograd: Any = torch.autograd
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        profiler = importlib.import_module("torch.autograd.profiler_legacy")
        settings = profiler.profile(profile_memory=True).config()
    autograd._enable_profiler_legacy(settings)
    try:
        yield changes
    finally:
        threads = autograd._disable_profiler_legacy()
    changes += (event.cpu_memory_usage() for events in threads for event in events)


@assumption("the legacy profiler reports what the CPU's allocator gives and takes back")
def _allocations_are_reported() -> bool:
    with _profiling() as changes:
        kept = torch.ones(1000, dtype=torch.uint8, device="cpu").neg()
    return sum(changes) == kept.nbytes
