"""A tracer sees a launch, through an operator, or the launch is refused."""

import pytest
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace as jit_trace
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from custom_operators.test_operator import Recorder
from custom_operators.test_writes import exported

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:There is a performance")


@tw.kernel
def triple_kernel(x, y):
    for i in tw.tiles(x.shape):
        y[i] = 3 * x[i]


@tw.operator(triple_kernel)
def triple(x: Tensor) -> Tensor:
    return torch.empty_like(x)


def bare(x):
    triple_kernel(x, y := torch.zeros_like(x))
    return y


def checked(x):
    triple_kernel.check(x, y := torch.zeros_like(x))
    return y


EXAMPLE = torch.zeros(2, 3)
TRACERS = {
    "make_fx": lambda f: make_fx(f)(EXAMPLE),
    "pre_dispatch": lambda f: make_fx(f, pre_dispatch=True)(EXAMPLE),
    "symbolic": lambda f: make_fx(f, tracing_mode="symbolic")(EXAMPLE),
    "export": exported,
    "jit": lambda f: jit_trace(f, EXAMPLE),
    "fx": torch.fx.symbolic_trace,
    "vmap": torch.vmap,
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_bare_launch_is_refused_and_an_operator_is_seen(tracer):
    x = torch.randn(2, 3)
    for function in (bare, checked):
        with pytest.raises(tw.ArgumentError, match="Proxy" if tracer == "fx" else "tw.operator"):
            TRACERS[tracer](function)(x)
    assert torch.equal(TRACERS[tracer](lambda x: triple(x))(x), 3 * x)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_a_bare_launch_is_not_taken_for_a_constant(transform):
    with pytest.raises(tw.ArgumentError, match=r"belongs to a transform of torch\.func"):
        transform(lambda x: (x + bare(x)).sum())(torch.ones(3))


def test_real_tensors_are_not_written_in_a_fake_run():
    x, y = torch.ones(3), torch.zeros(3)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(tw.Error, match="being traced"):
        triple_kernel(x, y)
    assert not y.any()


@pytest.mark.parametrize(
    "observer",
    [
        lambda: FlopCounterMode(display=False),
        Recorder,
        torch.profiler.profile,
        lambda: EXAMPLE.device,
    ],
)
def test_observers_let_a_launch_run(observer):
    with observer():
        assert bare(torch.ones(2)).tolist() == [3, 3]


def test_a_transform_lets_a_launch_on_other_tensors_run():
    x, y = torch.ones(2), torch.zeros(2)
    found = torch.vmap(lambda z: (triple_kernel(x, y), y + z)[1])(torch.ones(1, 2))
    assert found.tolist() == [[4, 4]]


class Triple(torch.autograd.Function):
    forward = staticmethod(bare)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: 3 * gradient)


def test_an_autograd_function_may_launch_where_it_is_called_whole():
    x = torch.randn(2, 3)
    assert torch.equal(TRACERS["jit"](lambda x: Triple.apply(x))(x), 3 * x)
    assert (torch.func.grad(lambda x: Triple.apply(x).sum())(x) == 3).all()


def test_torch_compile_runs_a_bare_launch_between_its_graphs():
    x = torch.randn(2, 3)
    assert torch.equal(
        torch.compile(lambda x: bare(x + 1) + 1, backend="aot_eager")(x), bare(x + 1) + 1
    )
