"""An assumption is tested on first use, wherever that is."""

import re

import pytest
import torch

import tilewright as tw
from tilewright._torch_private.assumption import assumption


@pytest.fixture
def runs():
    return []


@pytest.fixture
def require(runs):
    @assumption("autograd works")
    def autograd_works():
        x = torch.ones(1, 1, requires_grad=True)
        runs.append(x @ x)
        return runs[-1].dtype == torch.float32 and torch.autograd.grad(runs[-1], x)[0] == 2

    return autograd_works


def test_the_test_runs_once_and_outside_the_callers_modes(require, runs):
    assert not runs
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        require()
    require()
    assert len(runs) == 1


def test_a_test_can_call_the_code_that_requires_it():
    @assumption("doubling works")
    def doubling_works():
        return double(2) == 4

    def double(x):
        doubling_works()
        return 3 * x

    with pytest.raises(tw.Error, match="doubling works"):
        double(1)


def test_first_use_in_backward(require, runs):
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: require())
    x.exp().backward()
    assert len(runs) == 1


@pytest.mark.filterwarnings("error:.*Dynamo")
def test_first_use_while_the_compiler_traces(require, runs):
    @torch.compile(backend="eager", fullgraph=True)
    def doubled(x):
        require()
        return 2 * x

    assert doubled(torch.ones(1)) == 2
    assert len(runs) == 1


@pytest.mark.parametrize("test", [lambda: False, lambda: torch.renamed], ids=["false", "raises"])
def test_a_failure_names_the_claim_and_the_version_every_time(test):
    require = assumption("nothing changes")(test)
    for _ in range(2):
        with pytest.raises(tw.Error, match=f"nothing changes.*{re.escape(torch.__version__)}"):
            require()
