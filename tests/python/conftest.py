import functools
import os
import random
import tempfile
import zlib

import hypothesis
import pytest

import emulation
import tilewright as tw
from support import aarch64
from tilewright import _core

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests too")
    parser.addoption(
        "--sample",
        type=float,
        help="run only this share of the tests that run kernels, chosen by a fixed seed",
    )
    parser.addoption(
        "--emulated",
        type=float,
        default=0.1,
        help="the share of those tests that run on the emulated GPU too, chosen by a fixed seed",
    )
    parser.addoption(
        "--back-end", default="compiled", choices=["compiled", "aarch64"], help="for --sample"
    )
    parser.addoption("--shard", default="0/1", help="I/N runs the I-th of N parts of the tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only(reason): `run` leaves out the GPU back ends")
    # Tests neither read nor fill the user's own cache.
    if "TILEWRIGHT_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="tilewright-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["TILEWRIGHT_CACHE_DIR"] = folder.name


def back_end_of(item):
    return item.callspec.params["run"] if "run" in item.fixturenames else None


def is_sampled(item, share, seed=""):
    return random.Random(seed + item.nodeid).random() < share


def pytest_collection_modifyitems(config, items):
    import torch

    shard, shards = map(int, config.getoption("--shard").split("/"))

    def is_wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        back_end = back_end_of(item)
        if zlib.crc32(item.nodeid.encode()) % shards != shard:
            return False
        if "slow" in marks and not config.getoption("--slow"):
            return False
        if "gpu" in marks and not torch.cuda.is_available():
            return False
        if "cpu_only" in marks and back_end in ("emulated", "cuda"):
            return False
        if (share := config.getoption("--sample")) is not None:
            wanted = config.getoption("--back-end")
            seed = wanted + os.environ.get("TILEWRIGHT_CPU", "") + os.environ.get("CXX", "")
            return back_end == wanted and is_sampled(item, share, seed)
        if back_end == "emulated":
            return emulation.is_available() and is_sampled(item, config.getoption("--emulated"))
        return back_end != "aarch64"

    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def seeded_torch():
    import torch

    torch.manual_seed(0)


@pytest.fixture(
    scope="session",
    params=[
        "compiled",
        "checked",
        "emulated",
        "aarch64",
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def run(request):
    """`run(kernel, *arguments)`: tests of what a kernel means use it to reach every back end."""
    return {
        "compiled": lambda kernel, /, *args, **kwargs: kernel(*args, **kwargs),
        "checked": tw.Kernel.check,  # unbound, so that it takes the operators' C++ kernels too
        "emulated": emulation.run,
        "aarch64": aarch64.run,
        "cuda": emulation.run_on_real_gpu,
    }[request.param]


@pytest.fixture
def double():
    """The test double of the CUDA driver. Any misuse of the driver API fails the test."""
    if not emulation.is_available():
        pytest.skip("the double needs Linux without an NVIDIA driver")
    driver = emulation.double()
    yield driver
    try:
        tw.synchronize()  # work that the test left queued still uses the test's tensors
    finally:
        driver.reset()
        driver.check()


@pytest.fixture
def every_back_end(run, monkeypatch):
    """Sends the operators' kernels through `run`."""
    for module in (_core, _core.attn_res, _core.cross_entropy, _core.transducer):
        for name, kernel in list(vars(module).items()):
            if isinstance(kernel, _core.Launcher):
                monkeypatch.setattr(module, name, functools.partial(run, kernel))
