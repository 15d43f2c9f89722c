"""Operators whose kernels write their inputs, with and without saying so."""

import contextlib

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from custom_operators.test_operator import WAYS, compiled, cube, dispatched


@tw.kernel
def bump_kernel(x, y):
    for i in tw.tiles(x.shape):
        y[i] = x[i]
        x[i] = x[i] + 1


def bump_in_torch(x, y):
    y.copy_(x)
    x.view(-1).add_(1)


KERNELS = {
    "kernel": bump_kernel,
    "launch on a view": lambda x, y: bump_kernel(x[:], y),
    "torch": bump_in_torch,
}
every_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def make_bump(kernel=bump_kernel, **options):
    @tw.operator(kernel, **options)
    def bump(x: Tensor) -> Tensor:
        return torch.empty_like(x)

    return bump


@tw.kernel
def step_kernel(xs, count, by):
    for n in range(len(xs)):
        xs[n][:] = xs[n][:] + by[:]
    if count is not None:
        count[0] = count[0] + 1


@tw.operator(step_kernel, mutates_args=["xs", "count"])
def step(xs: list[Tensor], count: Tensor | None, by: Tensor) -> None: ...


def exported(function):
    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    return lambda *inputs: torch.export.export(Module(), copies(inputs)).module()(*inputs)


def copies(inputs):
    return tuple(x.clone() for x in inputs)


GRAPHS = {
    "compiled": compiled,
    "make_fx": lambda f: lambda *inputs: make_fx(f)(*copies(inputs))(*inputs),
    "exported": exported,
    "inductor": lambda f: torch.compile(f, fullgraph=True),
}


def ways(*names):
    every = WAYS | GRAPHS | {"functionalized": torch.func.functionalize}
    marks = {"inductor": pytest.mark.slow}
    cases = [pytest.param(every[name], id=name, marks=marks.get(name, ())) for name in names]
    return pytest.mark.parametrize("way", cases)


@ways("eager", "dispatched", *GRAPHS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_declared_writes_are_seen(way, mode):
    bump = make_bump(mutates_args=["x"])

    def function(x, count):
        y = x * 2
        step([x, y[0:3]], count, torch.ones(3))
        step([y], None, x)
        bump(y)
        return bump(y) * y

    with mode():
        x, count = torch.arange(3.0), torch.zeros(1)
        found = way(function)(x, count)
    assert (found.tolist(), x.tolist(), count.item()) == ([12, 42, 90], [1, 2, 3], 1)


def test_opcheck_and_views_of_one_tensor():
    x, by = torch.ones(2, 3)
    assert step([x], None, by) is None
    step.op([x], None, by)
    assert (x.tolist(), by.tolist()) == ([3] * 3, [1] * 3)
    torch.library.opcheck(step.op, ([torch.ones(3)], torch.zeros(1), torch.ones(3)))


@ways("eager", "dispatched")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_declared_write_spoils_a_saved_tensor(way, mode):
    @tw.operator(lambda x: x.numpy().fill(0), mutates_args=["x"])
    def clear(x: Tensor) -> None: ...

    y = torch.ones(3, requires_grad=True).exp()
    with mode():
        way(clear)(y.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_declared_write_never_loses_a_gradient():
    x, weight = torch.zeros(3), torch.ones(3, requires_grad=True)
    with pytest.raises(NotImplementedError, match=r"writes xs in place.* xs requires grad"):
        step([weight * 1], None, x)
    with pytest.raises(tw.Error, match="an input requires grad; detach it"):
        step([x], None, weight)
    assert not x.any()
    with torch.no_grad():
        step([weight], None, weight)
    assert weight.tolist() == [2, 2, 2]


@ways("eager", "dispatched", "compiled")
def test_a_running_total_beside_a_differentiable_output(way):
    def kernel(x, total, y):
        torch.mul(x, x, out=y)
        total += x

    @tw.operator(kernel, mutates_args=["total"])
    def square(x: Tensor, total: Tensor) -> Tensor:
        return torch.empty_like(x)

    square.backward(lambda x, grad_y: {"x": 2 * x * grad_y})
    x, total = torch.tensor([1.0, 3.0], requires_grad=True), torch.zeros(2)
    way(lambda x, total: square(square(x, total), total))(x, total).sum().backward()
    assert (x.grad.tolist(), total.tolist(), total.requires_grad) == ([4, 108], [2, 12], False)


@every_kernel
@ways(*GRAPHS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_an_undeclared_write_is_refused_in_a_graph_even_if_the_result_is_unused(kernel, way, mode):
    bump = make_bump(kernel)

    def function(x):
        x = x * 2
        bump(x).sum()
        return x * 2

    with mode(), pytest.raises(tw.ArgumentError, match=r"input x .* mutates_args=\['x'\]"):
        way(function)(torch.zeros(2))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_an_undeclared_write_is_refused_in_a_transform(transform):
    with pytest.raises(tw.ArgumentError, match="bump writes its input x"):
        transform(make_bump())(torch.zeros(2, 2))


def test_a_call_that_is_used_runs_once_though_an_earlier_graph_kept_an_unused_one():
    calls = []
    power = make_bump(lambda x, y: calls.append(torch.mul(x, x, out=y)))
    power.backward(lambda x, grad_y: {"x": 2 * x * grad_y})
    x = torch.ones(2, requires_grad=True)
    assert compiled(lambda x: (power(x), x + 1)[1])(x).tolist() == [2, 2]
    calls.clear()
    compiled(lambda x: power(x))(x).sum().backward()
    assert len(calls) == 1


@every_kernel
@pytest.mark.parametrize(
    "observer",
    [contextlib.nullcontext, torch.profiler.profile, lambda: FlopCounterMode(display=False)],
)
def test_an_undeclared_write_that_nothing_relies_on_is_allowed(kernel, observer):
    x = torch.zeros(2)
    with observer():
        assert make_bump(kernel)(x).tolist() == [0, 0]
    assert x.tolist() == [1, 1]


@every_kernel
@ways("eager", "dispatched")
def test_an_undeclared_write_is_refused_where_autograd_relies_on_the_input(kernel, way):
    with pytest.raises(tw.ArgumentError, match="input x without declaring it, so its gradients"):
        way(make_bump(kernel))(torch.zeros(2, requires_grad=True) * 1)

    @tw.operator(lambda x, gain, y: (kernel(gain, y), y.mul_(x)))
    def scale(x: Tensor, gain: Tensor) -> Tensor:
        return torch.empty_like(x)

    x, gain = torch.ones(2, requires_grad=True), torch.ones(2)
    assert way(scale)(x, gain).tolist() == [1, 1]
    scale.backward(lambda gain, grad_y: {"x": gain * grad_y})
    with pytest.raises(tw.ArgumentError, match="scale writes its input gain"):
        way(scale)(x, gain)


@ways("eager", "dispatched", "compiled")
@pytest.mark.parametrize("declared", [[], ["x"]])
@pytest.mark.parametrize("victim", ["constant", "grad_y"])
def test_a_backward_may_not_write_what_it_is_given(way, declared, victim):
    bump = make_bump(mutates_args=declared)

    @tw.operator(lambda x, constant, y: torch.mul(x, constant, out=y))
    def scale(x: Tensor, constant: Tensor) -> Tensor:
        return torch.empty_like(x)

    @scale.backward
    def _(constant, grad_y):
        return {"x": bump(constant) * grad_y if victim == "constant" else bump(grad_y) * constant}

    x = torch.ones(2, requires_grad=True)
    with pytest.raises(Exception, match=f"scale writes {victim}|bump writes its input x"):
        way(lambda x: scale(x, torch.ones(2)) + cube(x))(x).backward(torch.ones(2))


@tw.kernel
def update_kernel(xs, y, *, how: tw.Const[int]):
    y[:] = xs[0][:]
    if how == 1:
        xs[1][:] = y[:] + 1
    elif how == 2:
        tw.accumulate(xs[1], slice(None), y[:])
    elif how == 3:
        tw.atomic_add(xs[1], 0, 1.0)


@ways("eager", "dispatched", "compiled")
@pytest.mark.parametrize("how", [1, 2, 3])
def test_a_kernel_is_refused_before_it_writes(way, how):
    @tw.operator(update_kernel)
    def update(xs: list[Tensor], how: int) -> Tensor:
        return torch.empty_like(xs[0])

    update.backward(lambda grad_y: {"xs": [grad_y, None]})
    x, weight = torch.ones(2), torch.ones(2, requires_grad=True)
    assert way(lambda x, weight: update([x, weight], 0))(x, weight).tolist() == [1, 1]
    with pytest.raises(tw.ArgumentError, match="update writes its input xs"):
        way(lambda x, weight: update([x, weight], how))(x, weight)
    assert (weight.tolist(), weight._version) == ([1, 1], 0)
    assert way(lambda x, weight: update([x, weight], 0))(x, weight).tolist() == [1, 1]


@pytest.mark.parametrize("bump", [make_bump(), make_bump(bump_in_torch, mutates_args=["x"])])
def test_a_backward_is_refused_before_an_operator_writes(bump):
    identity, gradient = make_bump(lambda x, y: y.copy_(x)), torch.zeros(2)
    identity.backward(lambda grad_y: {"x": bump(grad_y[:])})
    with pytest.raises(tw.ArgumentError, match="backward of bump writes grad_y"):
        identity(torch.ones(2, requires_grad=True)).backward(gradient)
    assert not gradient.any()


@ways("eager", "compiled")
def test_a_backward_may_reuse_a_by_product(way):
    @tw.operator(lambda x, y, slope: (torch.mul(x, x, out=y), torch.mul(x, 2, out=slope)))
    def square(x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.empty_like(x), torch.empty_like(x)

    square.backward(lambda slope, grad_y: {"x": slope.mul_(grad_y)})
    x = torch.tensor([1.0, 3.0], requires_grad=True)
    way(lambda x: 5 * square(x)[0].sum())(x).backward()
    assert x.grad.tolist() == [10, 30]


@pytest.mark.slow
def test_compiled_autograd_traces_a_backward_whole():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    loss = cube(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    assert x.grad.tolist() == [3, 12]


def test_a_backward_may_write_its_own_tensors():
    bump, identity = make_bump(mutates_args=["x"]), make_bump(lambda x, y: y.copy_(x))
    identity.backward(lambda grad_y: {"x": bump(grad_y.clone())})
    x = torch.ones(2, requires_grad=True)
    for way in (dispatched, compiled):
        (found,) = torch.autograd.grad(way(lambda x: identity(x))(x), x, 3 * x.detach())
        assert_close(found, 3 * x)


def writes_nothing(x: Tensor, n: int) -> None: ...
def returns_its_input(x: Tensor, n: int) -> None:
    return x


@pytest.mark.parametrize(
    ("declaration", "options", "message"),
    [
        (writes_nothing, {}, "or nothing if mutates_args names"),
        (writes_nothing, {"mutates_args": "x"}, r"must be a list of names among \['x'\]"),
        (writes_nothing, {"mutates_args": ["n"]}, "has 'n', but the tensor inputs"),
        (writes_nothing, {"tags": ["cudagraph_unsafe"]}, "must be a list of torch.Tag"),
        (returns_its_input, {"mutates_args": ["x"]}, r"returned 1 output\(s\)"),
    ],
)
def test_mistakes_in_a_declaration(declaration, options, message):
    with pytest.raises(tw.ArgumentError, match=message):
        tw.operator(lambda x: x.zero_(), **options)(declaration)(torch.ones(1), 1)


def test_an_operator_that_returns_nothing_has_no_backward():
    with pytest.raises(tw.ArgumentError, match="step returns nothing"):
        step.backward(lambda by: {})
