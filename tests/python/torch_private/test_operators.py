"""What operators, modules and launches assume of PyTorch's private API."""

import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw
from tilewright._torch_private import (
    assumption,
    dispatcher,
    dynamo,
    launches,
    modules,
    version_counters,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

# Each assumption, and a change to PyTorch that would otherwise go unnoticed.
ASSUMPTIONS = [
    (dispatcher._dispatcher_behaves, torch._C, "_has_torch_function", lambda _: False),
    (launches._launches_behave, torch._C, "_get_dispatch_mode", lambda _: None),
    (version_counters._writes_are_counted, torch.Tensor, "_version", 0),
    (dynamo._unused_calls_can_be_kept, torch.fx.node, "has_side_effect", lambda f: f),
    (modules._hooks_are_found, torch.nn.Module, "register_forward_hook", lambda *_: None),
]


@pytest.mark.parametrize(("require", "owner", "name", "changed"), ASSUMPTIONS)
def test_an_assumption_holds_and_names_the_version_if_not(require, owner, name, changed):
    assumption.verified.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, changed)
        with pytest.raises(tw.Error, match="Tilewright assumes that") as caught:
            require()
    assert torch.__version__ in str(caught.value)
    require()


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_real_tracer_is_seen(pre_dispatch):
    _, refusal_reason, *probes = launches.hooks()
    seen = []

    def function(x):
        seen.append(any(probe() for probe in probes) and refusal_reason(x))
        return x + 1

    make_fx(function, pre_dispatch=pre_dispatch)(torch.ones(1))
    function(torch.ones(1))
    torch.jit._trace.trace(function, torch.ones(1), check_trace=False)
    assert "make_fx" in seen[0] and not seen[1] and "torch.jit.trace" in seen[2]


def test_tangents_and_the_profiler_are_seen():
    x = torch.ones(1)
    with forward_ad.dual_level():
        assert dispatcher.any_has_tangent([x, forward_ad.make_dual(x, x)])
        assert not dispatcher.any_has_tangent([x])
    with torch.autograd.profiler.profile():
        assert dispatcher.is_plain_but_for_modes([x]) and not dispatcher.is_plain([x])


def test_torch_compile_runs_an_unused_call_and_so_finds_its_write():
    @tw.operator(lambda x, y: x.add_(1))
    def bump(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    function = torch.compile(lambda x: (bump(x), x + 1)[1], backend="aot_eager", fullgraph=True)
    with torch.inference_mode(), pytest.raises(tw.ArgumentError, match="bump writes its input x"):
        function(torch.zeros(1))


def test_torch_compile_sees_whether_a_module_is_plain():
    def function(layer, x):
        return x + (modules.calls_only(layer, modules.LINEAR_FORWARD) and modules.is_stock_linear())

    compiled = torch.compile(function, backend="eager", fullgraph=True)
    plain, hooked = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    hooked.register_forward_hook(lambda *_: None)
    assert [compiled(layer, torch.zeros(1)).item() for layer in (hooked, plain)] == [0, 1]


def test_torch_compile_says_why_a_function_is_untraced():
    function = dynamo.untraced(lambda x: x + 1, "it has its reasons")
    with pytest.raises(RuntimeError, match="it has its reasons"):
        torch.compile(lambda x: function(x), backend="eager", fullgraph=True)(torch.zeros(1))


def test_a_modules_state_is_put_back():
    layer = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    mean, weight = layer[0].running_mean, layer[0].weight
    state = modules.State(layer)
    layer.eval().register_forward_hook(lambda *_: "hooked")
    layer[0].weight, layer[0].running_mean = torch.nn.Parameter(weight * 2), mean + 1
    with state.restored():
        assert layer[0].training and layer[0].weight is weight and layer[0].running_mean is mean
        assert torch.is_tensor(layer(torch.ones(2, 1)))
    assert not layer[0].training and layer[0].weight == 2 and layer(torch.ones(2, 1)) == "hooked"


@pytest.mark.slow
def test_the_first_use_may_come_after_the_main_thread_has_ended():
    program = """
import threading, torch
from tilewright._torch_private import launches
def work():
    threading.main_thread().join()
    print(launches.is_traced())
threading.Thread(target=work).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
