import copy
import gc
import pickle
import re
import weakref

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from support.paths import DOCS

# One operator with a bit of everything: y = scale * (sum of weighted sources) + bias, with a
# by-product that the backward reads.


@tw.kernel
def mix_kernel(sources, weights, bias, y, total, scale: float, block: tw.Const[int] = 16):
    for i in tw.tiles(y.shape[0], block):
        acc = tw.zeros((i,), y.dtype)
        for n in range(len(sources)):
            acc += weights[n] * sources[n][i]
        total[i] = acc
        if bias is None:
            y[i] = scale * acc * acc
        else:
            y[i] = scale * acc * acc + bias[i]


@tw.operator(mix_kernel)
def mix(
    sources: list[Tensor], weights: Tensor, bias: Tensor | None = None, *, scale: float = 0.5
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(sources[0]), torch.empty_like(sources[0])


@tw.kernel
def mix_backward_kernel(sources, weights, total, dy, scale: float, dsources, dweights):
    for n in tw.grid(len(sources)):
        dtotal = 2 * scale * total[:] * dy[:]
        dsources[n][:] = weights[n] * dtotal
        if dweights is not None:
            dweights[n] = tw.sum(sources[n][:] * dtotal)


@tw.operator(mix_backward_kernel)
def mix_backward(
    sources: list[Tensor], weights: Tensor, total: Tensor, dy: Tensor, scale: float, both: bool
) -> tuple[list[Tensor], Tensor | None]:
    return [torch.empty_like(s) for s in sources], torch.empty_like(weights) if both else None


@mix.backward
def _(sources, weights, scale, total, grad_y, needs_weights):
    dsources, dweights = mix_backward(sources, weights, total, grad_y, scale, needs_weights)
    return {"sources": dsources, "weights": dweights, "bias": grad_y}


def plain_mix(sources, weights, bias=None, *, scale=0.5):
    total = sum(weight * source for weight, source in zip(weights, sources, strict=True))
    return scale * total * total + (0 if bias is None else bias), total


def leaves(*sizes):
    return [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in sizes]


def result_and_gradients(function, *inputs):
    result = function(*inputs)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    return result, torch.autograd.grad(result.sin().sum(), wanted)


def make_power(exponent):
    """An operator whose kernel is plain PyTorch, for tests of the glue alone."""

    @tw.operator(lambda x, y: torch.pow(x, exponent, out=y))
    def power(x: Tensor) -> Tensor:
        return torch.empty_like(x)

    power.backward(lambda x, grad_y: {"x": exponent * x ** (exponent - 1) * grad_y})
    return power


cube = make_power(3)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def dispatched(function):
    def call(*args):
        with Recorder():
            return function(*args)

    return call


WAYS = {
    "eager": lambda function: function,
    "dispatched": dispatched,
    "compiled": compiled,
    "checkpointed": lambda function: lambda *args: checkpoint(function, *args, use_reentrant=False),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@every_way
@pytest.mark.parametrize("train_weights", [True, False])
def test_lists_options_and_by_products(way, train_weights):
    def model(mix):
        def call(a, b, weights, bias):
            first, _ = mix([a, b, a], weights, bias, scale=0.25)
            return mix(weights=weights, sources=(first, b, b))[0]

        return call

    inputs = leaves(37, 37, 3, 37)
    inputs[2].requires_grad_(train_weights)
    found = result_and_gradients(way(model(mix)), *inputs)
    assert_close(found, result_and_gradients(model(plain_mix), *inputs))


def test_gradcheck():
    def call(a, b, weights, bias):
        return mix([a, b], weights, bias)[0]

    assert torch.autograd.gradcheck(call, leaves(5, 5, 2, 5))


@pytest.mark.parametrize("with_bias", [True, False])
def test_opcheck(with_bias):
    a, b, weights, bias = leaves(5, 5, 2, 5)
    torch.library.opcheck(mix.op, ([a, b], weights, bias if with_bias else None, 0.5))


def test_one_compilation_serves_every_size():
    function = compiled(lambda x, weights: mix([x, 2 * x], weights)[0], dynamic=True)
    result_and_gradients(function, *leaves(5, 2))
    inputs = leaves(37, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        found = result_and_gradients(function, *inputs)
    assert_close(found, result_and_gradients(lambda x, w: plain_mix([x, 2 * x], w)[0], *inputs))


def test_only_what_the_backward_names_is_saved():
    a, weights, bias = leaves(5, 1, 5)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        y, total = mix([a], weights, bias)
    assert saved == [a.data_ptr(), weights.data_ptr(), total.data_ptr()]
    assert (y.grad_fn.name(), total.requires_grad) == ("mixBackward", False)


def test_the_graph_keeps_nothing_else_alive():
    a, weights, bias = leaves(5, 1, 5)
    bias = 2 * bias
    gc.disable()
    try:
        y, total = mix([a], weights, bias)
        unsaved, saved, result = (weakref.ref(t.untyped_storage()) for t in (bias, total, y))
        del bias, total
        assert unsaved() is None
        assert saved() is not None
        del y
        assert (saved(), result()) == (None, None)
    finally:
        gc.enable()


def test_changing_a_saved_input_is_caught():
    x = 2 * leaves(5)[0]
    y = cube(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def fill_sine_and_cosine(x, sine, cosine):
    torch.sin(x, out=sine)
    torch.cos(x, out=cosine)


def sine_and_cosine(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x)


def test_saved_outputs_with_gradients_give_every_derivative():
    both = tw.operator(fill_sine_and_cosine)(sine_and_cosine)

    @both.backward
    def _(sine, cosine, grad_sine, grad_cosine):
        return {"x": grad_sine * cosine - grad_cosine * sine}

    for function in (both, lambda x: both(x)[1]):  # an unused output's gradient is zeros
        assert torch.autograd.gradcheck(function, leaves(5))
        assert torch.autograd.gradgradcheck(function, leaves(5))


def test_a_by_product_is_never_taken_for_a_constant():
    sine = tw.operator(fill_sine_and_cosine)(sine_and_cosine)
    sine.backward(lambda cosine, grad_sine: {"x": grad_sine * cosine})
    (x,) = leaves(5)
    assert_close(torch.autograd.grad(sine(x)[0].sum(), x)[0], x.cos())
    with pytest.raises(NotImplementedError, match="reads cosine but does not take grad_cosine"):
        torch.autograd.grad(sine(x)[0].sum(), x, create_graph=True)


@every_way
def test_integer_inputs_strings_and_types(way):
    def fill(x, index, sign, y):
        y.copy_(x[index] if sign == "+" else -x[index])

    @tw.operator(fill)
    def take(x: Tensor, index: Tensor, sign: str, shape: list[int], dtype: torch.dtype) -> Tensor:
        return x.new_empty(shape, dtype=dtype)

    @take.backward
    def _(x, index, sign, grad_y):
        dx = torch.zeros_like(x).index_add(0, index, grad_y.to(x.dtype))
        return {"x": dx if sign == "+" else -dx}

    inputs = *leaves(5), torch.tensor([4, 0, 4])
    found = result_and_gradients(way(lambda x, i: take(x, i, "-", [3], torch.float32)), *inputs)
    assert_close(found, result_and_gradients(lambda x, i: -x[i].float(), *inputs))


def make_product():
    @tw.operator(lambda a, b, c: c.copy_(a @ b))
    def product(a: Tensor, b: Tensor) -> Tensor:
        return a.new_empty(a.shape[0], b.shape[1])

    return product


@every_way
def test_autocast_is_off_inside(way):
    product = make_product()
    product.backward(lambda a, b, grad_c: {"a": grad_c @ b.T, "b": a.T @ grad_c})
    inputs = [torch.randn(9, 9, requires_grad=True) for _ in range(2)]
    with torch.autocast("cpu", torch.bfloat16):
        found = result_and_gradients(way(lambda a, b: product(a, b)), *inputs)
    assert_close(found, result_and_gradients(torch.matmul, *inputs))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("way", ["eager", "dispatched", "compiled"])
def test_modes_without_a_graph(way, mode):
    a, weights = leaves(5, 1)
    with mode():
        found = WAYS[way](lambda a, weights: mix([a + 1], weights))(a, weights)
    assert not found[0].requires_grad
    assert_close(found, plain_mix([a + 1], weights))


def test_plain_calls_go_round_the_dispatcher():
    power = make_power(2)
    power.op = None
    x = torch.nn.Parameter(torch.tensor([3.0]))
    with torch.autocast("cpu"):
        assert power(x).item() == 9
    with torch.inference_mode():
        assert power(x + 1).item() == 16


def test_modes_subclasses_tracers_and_the_profiler_see_the_custom_op():
    x = torch.randn(5)
    with Recorder() as recorder:
        cube(x)
    assert recorder.ops == [cube.op]

    class Tagged(Tensor):
        pass

    assert type(cube(x.as_subclass(Tagged))) is Tagged
    assert_close(cube(TwoTensor(x, 2 * x)).b, 8 * x**3)
    assert_close(torch.fx.symbolic_trace(lambda x: cube(x))(x), x**3)
    with torch.profiler.profile() as profile:
        cube(x)
    assert cube.op.name() in [event.name for event in profile.events()]


def test_meta_tensors_run_no_kernel():
    y, _ = mix([torch.empty(5, device="meta")], torch.empty(1, device="meta"))
    assert (y.shape, y.device.type) == ((5,), "meta")


def test_a_redefinition_leaves_the_earlier_one_working():
    namespace, (x,) = {}, leaves(5)
    function, powers = compiled(lambda x: namespace["power"](x)), []
    for exponent in (2, 4):
        powers.append(make_power(exponent))
        namespace["power"] = powers[-1]
        expected = result_and_gradients(lambda x, n=exponent: x**n, x)
        assert_close(result_and_gradients(function, x), expected)
    assert_close(powers[0].op(x), x**2)


def test_inductors_disk_cache_does_not_serve_an_old_backward(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    @tw.operator(lambda x, factor, y: torch.mul(x, factor, out=y))
    def times(x: Tensor, factor: int) -> Tensor:
        return torch.empty_like(x)

    def gradient_with(factor):
        times.backward(lambda grad_y: {"x": times(grad_y, factor)})
        torch.compiler.reset()  # as a new process would
        (x,) = leaves(2)
        y = torch.compile(lambda x: times(x, 3), fullgraph=True)(x)
        return torch.autograd.grad(y, x, torch.ones_like(x))[0].tolist()

    assert [gradient_with(2), gradient_with(3)] == [[2, 2], [3, 3]]


def test_an_operator_looks_like_its_function():
    assert (mix.__name__, repr(mix)) == ("mix", "<operator tilewright_custom_operators::mix>")
    assert pickle.loads(pickle.dumps(mix)) is copy.deepcopy(mix) is mix


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_runs_sample_by_sample():
    (x,) = leaves((3, 5))
    found = result_and_gradients(torch.vmap(cube, in_dims=1, out_dims=1), x)
    assert_close(found, result_and_gradients(lambda x: x**3, x))


def push_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "transform",
    [
        lambda x: push_tangent(cube, x),
        lambda x: push_tangent(cube.op, x),
        lambda x: push_tangent(torch.no_grad()(cube), x),
        lambda x: push_tangent(lambda x: mix([x], torch.ones(1)), x),
        lambda x: torch.func.jvp(cube, (x,), (x,)),
        lambda x: torch.func.jvp(torch.vmap(cube), (x,), (x,)),
        lambda x: torch.func.jacfwd(cube)(x),
        lambda x: torch.func.jacrev(cube)(x),
        lambda x: torch.func.grad(lambda x: cube(x).sum())(x),
        lambda x: torch.func.grad(lambda x: torch.vmap(cube)(x).sum())(x),
        lambda x: torch.func.grad(lambda x: torch.func.grad(lambda y: (cube(x) * y).sum())(x)[0])(
            x
        ),
    ],
)
def test_unsupported_transforms_raise(transform):
    with pytest.raises(NotImplementedError, match=r"no forward-mode|by torch\.func") as caught:
        transform(torch.randn(5))
    assert isinstance(caught.value, tw.Error)


def test_a_missing_gradient_raises_only_where_it_is_needed():
    product, (a, b) = make_product(), leaves((2, 2), (2, 2))
    with pytest.raises(NotImplementedError, match="product has no backward"):
        product(a, b).sum().backward()
    product.backward(lambda b, grad_c: {"a": grad_c @ b.T})
    with pytest.raises(NotImplementedError, match="b requires grad, but product has no gradient"):
        product(a, b).sum().backward()
    assert torch.autograd.gradcheck(product, (a, b.detach()))
    product.backward(lambda b, grad_c: {"a": grad_c @ b.T, "b": None})
    assert torch.autograd.grad(product(a, b).sum(), b, allow_unused=True) == (None,)


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda dc: {}, "takes dc, which is not among a, b, c, grad_c, needs_a, needs_b"),
        (lambda a: {}, "must take grad_c"),
        (lambda *args: {}, r"has \*args"),
        (lambda grad_c: (grad_c, grad_c), "returned a tuple, but must return a dict"),
        (lambda grad_c: {"x": grad_c}, r"returned the keys \['x'\]"),
        (lambda grad_c: {"a": [grad_c] * 2, "b": None}, r"returned 2 gradient\(s\) for a"),
    ],
)
def test_mistakes_in_a_backward(backward, message):
    product = make_product()
    with pytest.raises(tw.ArgumentError, match=message):
        product.backward(backward)
        product(*leaves((2, 2), (2, 2))).sum().backward()


def unannotated(x): ...
def takes_a_dict(x: dict) -> Tensor: ...
def returns_a_number(x: Tensor) -> float: ...
def returns_a_tuple_of_one(x: Tensor) -> tuple[Tensor]: ...
def misnamed(input: Tensor) -> Tensor: ...


def returns_its_input(x: Tensor) -> Tensor:
    return x.contiguous()


def returns_too_much(x: Tensor) -> Tensor:
    return x.clone(), x.clone()


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        (unannotated, "needs a type annotation for x, return"),
        (takes_a_dict, "x of takes_a_dict is annotated <class 'dict'>"),
        (returns_a_number, "an output must be a torch.Tensor"),
        (returns_a_tuple_of_one, "return two or more as a tuple"),
        (misnamed, r"not named like an input: \['x', 'y'\]"),
        (sine_and_cosine, r"returns 2 output\(s\), but its kernel has 1"),
        (returns_its_input, "must return new tensors"),
        (returns_too_much, r"returned 2 output\(s\)"),
    ],
)
def test_mistakes_in_a_declaration(declaration, message):
    x = torch.ones(3)
    with pytest.raises(tw.ArgumentError, match=message):
        tw.operator(lambda x, y: y.zero_())(declaration)(x)
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cube(), r"power\(x\): x is missing"),
        (lambda x: cube(x, x), "2 arguments are too many"),
        (lambda x: cube(x, x=x), "x is unknown, or given twice"),
        (lambda x: cube([1.0]), "x is a list, but power needs a torch.Tensor"),
        (lambda x: mix([x, 1.0], x), r"sources\[1\] is a float"),
        (lambda x: mix(x, x), "sources is a Tensor, but mix needs a list"),
        (lambda x: mix([x], x, x.numpy()), "bias is a ndarray"),
        (lambda x: mix([x], x, scale=x), "scale is a Tensor"),
    ],
)
def test_mistakes_in_a_call(call, message):
    with pytest.raises(tw.ArgumentError, match=message):
        call(torch.ones(3))


def test_the_example_in_the_manual(tmp_path):
    manual = (DOCS / "operators.md").read_text(encoding="utf-8")
    (example,) = [c for c in re.findall(r"```python\n(.*?)```", manual, re.S) if "@tw.kernel" in c]
    script = tmp_path / "example.py"
    script.write_text(example, encoding="utf-8")
    names = {"__name__": "example"}
    exec(compile(example, script, "exec"), names)

    inputs = leaves((7, 37), 37)
    found = result_and_gradients(lambda x, w: names["rms_norm"](x, w)[0], *inputs)
    plain = torch.nn.functional.rms_norm
    assert_close(found, result_and_gradients(lambda x, w: plain(x, [37], w, 1e-6), *inputs))
