"""Runs the body of a test on several real processes, joined by gloo on loopback or by NCCL."""

import atexit
import contextlib
import datetime
import functools
import importlib
import multiprocessing
import os
import pathlib
import sys
import tempfile
import traceback
import warnings
from multiprocessing import connection

import pytest
import torch
import torch.distributed as dist

from support.processes import PATIENCE

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Importing PyTorch is most of the cost of a process, so a server does that once, and forks.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "tilewright.pipeline._runner", "torch._dynamo"])


def _serve(rank, size, backend, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "The .grad attribute", module="torch")  # torch.compile's own
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # PyTorch 2.10's checkpoints
    # Longer than a test waits, so that no test passes because the group timed out.
    timeout = datetime.timedelta(seconds=2 * PATIENCE)
    if backend != "gloo":
        os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{store}", timeout, world_size=size, rank=rank)
    while True:
        module, name, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class _Group:
    def __init__(self, size, backend):
        self._folder = tempfile.TemporaryDirectory(prefix="tilewright-ranks-")
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = rank, size, backend, f"{self._folder.name}/store", theirs
            self._processes.append(_CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        atexit.register(self.close)

    def run(self, test, arguments, victim):
        for pipe in self._pipes:
            pipe.send((test.__module__, test.__name__, arguments))
        busy, failures = list(self._pipes), []
        # The first failure may only be the effect of another, so the rest get a moment.
        while busy and (ready := connection.wait(busy, 2 if failures else PATIENCE)):
            for pipe in ready:
                busy.remove(pipe)
                rank = self._pipes.index(pipe)
                try:
                    failure = pipe.recv() or (rank == victim and "it survived")
                except EOFError:
                    failure = rank != victim and "it died"
                if failure:
                    failures.append(f"rank {rank}: {failure}")
        failures += [f"rank {self._pipes.index(pipe)} has not finished" for pipe in busy]
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)

    def close(self):
        for process in self._processes:
            process.kill()
        self._folder.cleanup()


@contextlib.contextmanager
def shared_folder():
    """A temporary folder, which is the same on all ranks."""
    with tempfile.TemporaryDirectory(prefix="tilewright-shared-") as own:
        names = [own]
        dist.broadcast_object_list(names)
        yield pathlib.Path(names[0])
        dist.barrier()


_idle_groups = {}


def on_ranks(size, *, backend="gloo", breaks_group=False, victim=None):
    """Tests share their processes, unless one fails or says that it `breaks_group`."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            group = _idle_groups.pop((size, backend), None) or _Group(size, backend)
            try:
                group.run(test, arguments, victim)
                if not breaks_group:
                    _idle_groups[size, backend] = group
            finally:
                if (size, backend) not in _idle_groups:
                    group.close()

        return run

    return decorate
