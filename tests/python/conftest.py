import functools
import os
import random
import tempfile

import hypothesis
import pytest

import tilewright as tw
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


def pytest_configure(config):
    # Tests neither read nor fill the user's own cache.
    if "TILEWRIGHT_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="tilewright-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["TILEWRIGHT_CACHE_DIR"] = folder.name


def pytest_collection_modifyitems(config, items):
    import torch

    wanted = {"slow": config.getoption("--slow"), "gpu": torch.cuda.is_available()}
    items[:] = [
        item for item in items if all(wanted.get(mark.name, True) for mark in item.iter_markers())
    ]
    share = config.getoption("--sample")
    if share is not None:
        seed = os.environ.get("TILEWRIGHT_CPU", "")
        items[:] = [
            item
            for item in items
            if "run" in item.fixturenames
            and item.callspec.params["run"] == "compiled"
            and random.Random(seed + item.nodeid).random() < share
        ]


@pytest.fixture(autouse=True)
def seeded_torch():
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["compiled", "checked"])
def run(request):
    """`run(kernel, *arguments)`: tests of what a kernel means use it to reach every back end."""
    if request.param == "checked":
        return tw.Kernel.check  # unbound, it serves the operators' C++ kernels too
    return lambda kernel, /, *args, **kwargs: kernel(*args, **kwargs)


@pytest.fixture
def every_back_end(run, monkeypatch):
    """Sends the operators' kernels through `run`."""
    for module in (_core, _core.attn_res, _core.transducer):
        for name, kernel in list(vars(module).items()):
            if isinstance(kernel, _core.Launcher):
                monkeypatch.setattr(module, name, functools.partial(run, kernel))
