"""A kernel that returns tensors is a PyTorch operator."""

import copy
import functools
import operator
import pickle
import warnings

import cloudpickle
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from gradients.kernels import (
    largest,
    largest_reference,
    mapped,
    product,
    rms_norm,
    rms_norm_reference,
)
from tilewright.offload import Offloader


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same_gradients(function, reference, inputs):
    results = [each(*inputs) for each in (function, reference)]
    upstream = torch.randn_like(results[1])
    torch.testing.assert_close(*[(y, torch.autograd.grad(y, inputs, upstream)) for y in results])


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def test_first_and_second_derivatives():
    inputs = leaves((7, 5), 5)
    assert_same_gradients(rms_norm, rms_norm_reference, inputs)
    assert torch.autograd.gradgradcheck(rms_norm, inputs)
    assert type(rms_norm(*inputs).grad_fn).__name__ == "rms_normBackward"
    assert torch.equal(rms_norm(weight=inputs[1], eps=0.5, x=inputs[0]), rms_norm(*inputs, 0.5))


def test_a_third_derivative():
    (x,) = leaves(9)
    y = mapped(x, tw.sin)
    for _ in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(y, -x.cos())


def test_several_results_and_lists():
    def both(function):
        def combined(x, a, b, shift):
            values, _, totals = function(x, [a, b], shift)
            return values * totals

        return combined

    def first(function):
        return lambda x, a, b: function(x, [a, b], a.detach())[0]

    inputs = leaves((7, 5), 5, 5, 5)
    assert_same_gradients(both(largest), both(largest_reference), inputs)
    assert_same_gradients(first(largest), first(largest_reference), inputs[:3])
    assert torch.autograd.gradgradcheck(both(largest), inputs, fast_mode=True)
    values, where, totals = largest(inputs[0], inputs[1:3])
    assert values.requires_grad and not where.requires_grad and totals is None


def test_one_tensor_passed_twice():
    assert_same_gradients(lambda a: product(a, a), lambda a: a @ a, leaves((21, 21)))


def test_only_the_inputs_that_the_backward_reads_are_saved():
    def saved_by(*inputs):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            product(*inputs).sum().backward()
        return [x.shape for x in saved]

    a, b = leaves((3, 4), (4, 5))
    assert saved_by(a, b) == [a.shape, b.shape]
    a.grad = None
    assert saved_by(a, b.detach()) == [b.shape]
    torch.testing.assert_close(a.grad, b.detach().sum(1).expand(3, 4))


def test_a_change_between_the_passes_raises():
    x, weight = leaves((7, 5), 5)
    changed = x * 1
    y = rms_norm(changed, weight)
    changed += 100
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_change_to_an_array_between_the_passes_is_harmless():
    (a,), b = leaves((3, 4)), torch.ones(4, 5, dtype=torch.float64).numpy()
    product(a, torch.from_numpy(b))  # the same specialisation, with other leaves
    c = product(a, b)
    b += 100
    c.sum().backward()
    assert (a.grad == 5).all()


def test_the_backward_is_of_the_kernel_that_ran():
    class Settings:
        factor = 2.0

    @tw.kernel
    def scaled(x):
        y = tw.output(x.shape, x.dtype)
        y[:] = Settings.factor * x[:]
        return y

    (x,) = leaves(3)
    y = scaled(x)
    Settings.factor = 5.0
    (y + scaled(x)).sum().backward()
    assert x.grad.tolist() == [7, 7, 7]


def test_results_and_gradients_are_laid_out_like_their_inputs():
    x, weight = torch.randn(5, 7).T.requires_grad_(), torch.randn(5)
    y = rms_norm(x, weight)
    assert y.stride() == torch.autograd.grad(y.sum(), x)[0].stride() == x.stride()


def test_autocast_casts_nothing():
    x, weight = torch.randn(9, 33).bfloat16().requires_grad_(), torch.randn(33, requires_grad=True)
    with torch.autocast("cpu"):
        y = rms_norm(x, weight)
        y.float().sum().backward()
    exact = x.detach().double().requires_grad_(), weight.detach().double().requires_grad_()
    rms_norm_reference(*exact).sum().backward()
    assert y.dtype == x.grad.dtype == torch.bfloat16
    torch.testing.assert_close(
        (x.grad, weight.grad), (exact[0].grad.bfloat16(), exact[1].grad.float())
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x, weight = leaves((7, 5), 5)
    checkpoint(
        lambda x: rms_norm(x.sin(), weight).cos(), x, use_reentrant=reentrant
    ).sum().backward()
    expected = torch.autograd.grad(rms_norm_reference(x.sin(), weight).cos().sum(), (x, weight))
    torch.testing.assert_close((x.grad, weight.grad), expected)


def test_the_offloader(tmp_path):
    def loss(x, weight):
        for _ in range(6):
            x = rms_norm(x, weight).sin()
        return x.sum()

    inputs = leaves((512, 256), 256)
    expected = torch.autograd.grad(loss(*inputs), inputs)
    with (offloader := Offloader("2MiB", to=tmp_path)):
        total = loss(*inputs)
    assert all(map(torch.equal, torch.autograd.grad(total, inputs), expected))
    assert offloader.report().peak_resident < offloader.report().bytes_saved


def test_modes_and_the_profiler_see_an_op():
    inputs = leaves((7, 5), 5)
    with torch.profiler.profile() as profile, FlopCounterMode(display=False):
        assert_same_gradients(rms_norm, rms_norm_reference, inputs)
        assert torch.autograd.gradgradcheck(rms_norm, inputs, fast_mode=True)
    assert any("::rms_norm" in event.name for event in profile.events())


def test_opcheck():
    torch.library.opcheck(rms_norm.op, (*leaves((7, 5), 5), 1e-6))
    x, a, b, shift = leaves((7, 5), 5, 5, 5)
    torch.library.opcheck(largest.op, (x, [a, b], shift))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiling_with_dynamic_shapes(backend):
    def model(norm, multiply, choose, squash):
        def forward(x, weight, matrix):
            hidden = multiply(norm(x, weight, eps=1e-3), matrix)
            values, _, nothing = choose(hidden, [hidden[0], hidden[1]])
            assert nothing is None
            return squash(values)

        return forward

    ours = model(rms_norm, product, largest, lambda x: mapped(x, tw.tanh))
    plain = model(rms_norm_reference, torch.mm, largest_reference, torch.tanh)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    assert_same_gradients(compiled, plain, leaves((7, 5), 5, (5, 9)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_gradients(compiled, plain, leaves((33, 20), 20, (20, 4)))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiling_sizes_that_are_computed_or_static():
    @tw.kernel
    def pooled(x, width: int):
        y = tw.output((tw.static(x.shape[0]), max(x.shape[1] // width, 1)), x.dtype)
        for row, j in tw.grid(y.shape):
            y[row, j] = tw.sum(x[row, j * width : (j + 1) * width])
        return y

    compiled = torch.compile(
        lambda x, n: pooled(x, n).sin(), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for shape, width in [((3, 12), 4), ((3, 10), 2), ((5, 9), 3)]:
        assert_same_gradients(
            lambda x, n=width: compiled(x, n),
            lambda x, n=width: x.unflatten(1, (-1, n)).sum(2).sin(),
            leaves(shape),
        )


@pytest.mark.usefixtures("fresh_compiler")
def test_a_global_that_changes_under_a_compiled_call():
    class Settings:
        factor = 2.0

    @tw.kernel
    def scaled(x):
        y = tw.output(x.shape, x.dtype)
        y[:] = Settings.factor * x[:]
        return y

    compiled = torch.compile(scaled, fullgraph=True, backend="aot_eager")
    (x,) = leaves(3)
    pending = compiled(x)
    Settings.factor = 5.0
    with pytest.raises(tw.ArgumentError, match="changed between a compiled call and its backward"):
        pending.sum().backward()
    assert_same_gradients(compiled, lambda x: 5 * x, [x])


@pytest.mark.usefixtures("fresh_compiler")
def test_a_kernel_that_only_seems_to_return_still_runs_between_graphs():
    def double(x, y):
        y[:] = 2 * x[:]

    kernel = tw.kernel(lambda x, y: double(x, y))

    @torch.compile(backend="aot_eager")
    def model(x):
        y = torch.zeros_like(x)
        kernel(x + 1, y)
        return y + 1

    assert model(torch.ones(2)).tolist() == [5, 5]


def test_tracers_and_meta_tensors():
    x, weight = torch.randn(3, 7, 5), torch.randn(5)
    expected = rms_norm_reference(x, weight)

    class Norm(torch.nn.Module):
        def forward(self, x):
            return rms_norm(x, weight)

    torch.testing.assert_close(make_fx(Norm())(x[0])(x[1]), expected[1])
    torch.testing.assert_close(torch.export.export(Norm(), (x[0],)).module()(x[1]), expected[1])
    assert product(x[0].to("meta"), x[0].T.to("meta")).shape == (7, 7)
    with torch.inference_mode():
        torch.testing.assert_close(rms_norm(x[0].clone(), weight), expected[0])


def test_vmap_runs_sample_by_sample():
    batched = torch.vmap(rms_norm, (1, None), 1)
    assert_same_gradients(batched, rms_norm_reference, leaves((3, 2, 5), 5))


def test_gradients_that_are_sparse_negated_or_without_memory():
    def loss(sin):
        (slope,) = torch.autograd.grad(sin(x).abs().sum(), x, create_graph=True)
        negated = torch.complex(x, sin(x)).conj().mul(2j).real
        sparse = torch.gather(sin(x), 0, torch.tensor([1]), sparse_grad=True)
        return slope * slope + negated + sparse

    (x,) = leaves(4)
    assert_same_gradients(
        lambda _: loss(lambda x: mapped(x, tw.sin)), lambda _: loss(torch.sin), [x]
    )


def test_derivatives_that_are_not_supported_raise():
    x, weight = torch.randn(7, 5), torch.randn(5)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: rms_norm(x, weight).sum())(x)
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward-mode"),
    ):
        rms_norm(torch.autograd.forward_ad.make_dual(x, x), weight)


def straight_through():
    @tw.kernel
    def rounded(x, scale: float = 2.0):
        y = tw.output(x.shape, x.dtype)
        for i in tw.tiles(x.shape[0]):
            y[i] = tw.round(x[i] * scale)
        return y

    @rounded.backward
    def _(y, scale, grad_y):
        return {"x": grad_y * scale * (y != 0)}

    return rounded


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "form",
    [
        lambda kernel: kernel,
        lambda kernel: torch.compile(kernel, fullgraph=True, backend="aot_eager"),
        lambda kernel: pickle.loads(cloudpickle.dumps(kernel)),
    ],
    ids=["eager", "compiled", "pickled"],
)
def test_a_backward_of_ones_own(form):
    x = torch.tensor([0.1, 0.9, -3.0], requires_grad=True)
    form(straight_through())(x).sum().backward()
    assert x.grad.tolist() == [0, 2, 2]


def test_mistakes_with_a_backward_of_ones_own():
    rounded = straight_through()
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(tw.KernelError, match="would lose its own backward"):
        tw.kernel(lambda x: rounded(x))(x)
    rounded.backward(lambda grad_z: {})
    with pytest.raises(
        tw.ArgumentError, match="takes grad_z, which is not among x, scale, y, grad_y"
    ):
        rounded(x)


def test_pickling_and_copying_by_name():
    assert pickle.loads(pickle.dumps(rms_norm)) is copy.deepcopy(rms_norm) is rms_norm


@tw.kernel
def centred(x, running_mean):
    y = tw.output(x.shape, x.dtype)
    for columns in tw.tiles(x.shape[1]):
        mean = tw.mean(x[:, columns], axis=0)
        running_mean[columns] = 0.9 * running_mean[columns] + 0.1 * tw.stop_gradient(mean)
        y[:, columns] = x[:, columns] - mean
    return y


def test_a_kernel_that_also_writes_an_input():
    (x,), running = leaves((7, 5)), torch.zeros(5, dtype=torch.float64)
    assert_same_gradients(lambda x: centred(x, running), lambda x: x - x.mean(0), [x])
    torch.testing.assert_close(running, 0.1 * x.detach().mean(0))
    assert running._version == 1
    with pytest.raises(NotImplementedError, match="writes running_mean in place"):
        centred(x, running.clone().requires_grad_())
    with pytest.raises(tw.ArgumentError, match="writes its input running_mean"):
        make_fx(lambda x, mean: centred(x, mean))(x, running)


def test_writes_to_an_input_that_would_lose_a_gradient():
    @tw.kernel
    def cached(x, old, new):
        y = tw.output(x.shape, x.dtype)
        y[:] = x[:] * old[:]
        new[:] = x[:]
        return y

    x, cache = torch.ones(2), torch.ones(2)
    with pytest.raises(tw.ArgumentError, match="old and new overlap, but cached returns tensors"):
        cached(x, cache, cache)
    with pytest.raises(tw.KernelError, match="writes its input new, which cannot pass a gradient"):
        cached(2 * x.requires_grad_(), cache.clone(), cache)
    assert cache.tolist() == [1, 1]


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
def test_deterministic_algorithms_replace_atomics_in_a_backward():
    x, a, b = leaves((3000, 64), 64, 64, dtype=torch.float32)
    source = largest.vjp("scales").source(x, [a, b], grad_values=x[:, 0], target="ir")
    assert "atomic" in source
    runs = [torch.autograd.grad(largest(x, [a, b])[0].sum(), (a, b)) for _ in range(10)]
    assert all(torch.equal(*pair) for run in runs for pair in zip(run, runs[0], strict=True))
    expected = torch.autograd.grad(largest_reference(x, [a, b])[0].sum(), (a, b))
    torch.testing.assert_close(runs[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("deterministic")
def test_deterministic_algorithms_refuse_the_authors_atomics():
    @tw.kernel
    def total(x):
        y = tw.output((), x.dtype)
        for i in tw.tiles(x.shape[0]):
            tw.atomic_add(y, (), tw.sum(x[i]))
        return y

    with pytest.raises(tw.ArgumentError, match=r"use tw\.accumulate"):
        total(torch.ones(3))
    torch.use_deterministic_algorithms(True, warn_only=True)
    with warnings.catch_warnings(record=True) as caught:
        assert total(torch.ones(3)) == 3
    assert "no fixed order" in str(caught[0].message)


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, v):
        return self.factor * v


def polynomial(coefficients, v):
    return coefficients[0] * v + coefficients[1]


def scaled_by(factor):
    return lambda v: factor * v


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "functions",
    [
        [(tw.tanh, torch.tanh), (tw.sin, torch.sin)],
        [(Scaled(n),) * 2 for n in (2, 3)],
        [(scaled_by(n),) * 2 for n in (2, 3, 2.5, 3.5)],
        [(Scaled(n).__call__,) * 2 for n in (2, 3)],
        [(functools.partial(operator.mul, n),) * 2 for n in (2, 3)],
        [(functools.partial(polynomial, (n, 1)),) * 2 for n in (2, 3, 4)],
    ],
    ids=["builtin", "object", "closure", "method", "partial", "tuple"],
)
def test_a_compiled_call_notices_another_constant(functions):
    compiled = torch.compile(lambda x, f: mapped(x, f), fullgraph=True, backend="aot_eager")
    for ours, plain in functions:
        assert_same_gradients(lambda x, f=ours: compiled(x, f), plain, leaves(5))
