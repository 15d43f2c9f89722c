"""The fused head, against PyTorch in float64 and against closed forms."""

import math

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
from support.allocations import peak_bytes
from tilewright import nn, ops
from tilewright.ops import _cross_entropy

ALL_OPTIONS = {"label_smoothing": 0.1, "logit_scale": -0.7, "softcap": 2.5, "z_loss": 0.03}


def problem(shape=(3, 7), width=5, classes=301, dtype=torch.float32):
    target = torch.randint(classes, shape)
    target.view(-1)[1::3] = -100
    floats = torch.randn(*shape, width), torch.randn(classes, width), torch.randn(classes)
    return *(x.to(dtype).requires_grad_() for x in floats), target


def results(function, input, weight, bias, target, upstream=None, **options):
    loss = function(input, weight, target, linear_bias=bias, **options)
    wanted = [x for x in (input, weight, bias) if x is not None and x.requires_grad]
    upstream = (
        torch.linspace(0.5, 3, loss.numel()).view(loss.shape) if upstream is None else upstream
    )
    return loss, *torch.autograd.grad(loss, wanted, upstream.to(loss))


def assert_right(input, linear_weight, bias, target, tolerance=2e-5, workspace=None, **options):
    tensors = input, linear_weight, bias
    weight = options.pop("weight", None)
    fused = lambda *args, **more: ops.linear_cross_entropy(  # noqa: E731
        *args, weight=weight, workspace=workspace, **more
    )
    exact = lambda *args, **more: ops.linear_cross_entropy_reference(  # noqa: E731
        *args, weight=weight if weight is None else weight.double(), **more
    )
    found = results(fused, *tensors, target, **options)
    wide = [
        x if x is None else x.detach().double().requires_grad_(x.requires_grad) for x in tensors
    ]
    expected = results(exact, *wide, target, **options)
    assert_close(found[0].double(), expected[0], rtol=min(tolerance, 2e-5), atol=0, equal_nan=True)
    for a, b in zip(found[1:], expected[1:], strict=True):
        assert_close(a.double(), b, rtol=tolerance, atol=tolerance * float(b.norm()) / 10)
    return found


@pytest.mark.usefixtures("every_back_end")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_option_at_once(reduction):
    weight = torch.rand(301) + 0.5
    assert_right(*problem(), weight=weight, reduction=reduction, workspace=6000, **ALL_OPTIONS)


@pytest.mark.usefixtures("every_back_end")
def test_no_option():
    input, weight, _, target = problem()
    assert_right(input, weight, None, target)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("option", ALL_OPTIONS)
def test_each_option(option, reduction):
    assert_right(*problem(), reduction=reduction, **{option: ALL_OPTIONS[option]})


def test_the_definition_is_pytorchs():
    input, weight, bias, target = problem((9,), dtype=torch.float64)
    options = {"weight": torch.rand(301).double(), "label_smoothing": 0.2}
    logits = torch.nn.functional.linear(input, weight, bias)
    expected = torch.nn.functional.cross_entropy(logits, target, **options)
    expected += 0.5 * logits[target >= 0].logsumexp(-1).square().mean()
    for function in (ops.linear_cross_entropy, ops.linear_cross_entropy_reference):
        found = function(input, weight, target, linear_bias=bias, z_loss=0.5, **options)
        assert_close(found, expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0), (2, 1, 3), (1300,)], ids=str)
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_any_leading_shape(shape, reduction):
    assert_right(*problem(shape), reduction=reduction, workspace="400KiB")


@pytest.mark.parametrize("classes", [2, 128, 129, 4099])
def test_any_number_of_classes(classes):
    assert_right(*problem(classes=classes))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_other_types_are_rounded_once(dtype):
    tolerance = 1e-12 if dtype is torch.float64 else torch.finfo(dtype).eps
    loss, *gradients = assert_right(*problem((40,), 5, 2100, dtype), tolerance, workspace="64KiB")
    assert loss.dtype is torch.promote_types(dtype, torch.float32)
    assert {each.dtype for each in gradients} == {dtype}


@pytest.mark.usefixtures("every_back_end")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_16_bit_products_of_a_gpu(dtype, monkeypatch):
    monkeypatch.setattr(_cross_entropy, "product_type", lambda head: dtype)
    monkeypatch.setattr(_cross_entropy.Executor, "on_gpu", lambda self: True)  # for its layout
    input, weight, bias, target = problem(dtype=dtype)
    found = results(ops.linear_cross_entropy, input, weight, bias, target)
    wide = [x.detach().double().requires_grad_() for x in (input, weight, bias)]
    expected = results(ops.linear_cross_entropy_reference, *wide, target)
    for a, b in zip(found, expected, strict=True):
        assert a.double().dist(b) < 4 * torch.finfo(dtype).eps * b.norm()


def test_strides_and_autocast_change_nothing():
    input, weight, bias, target = problem()
    expected = results(ops.linear_cross_entropy, input, weight, bias, target)
    views = [x.detach().mT.contiguous().mT.requires_grad_() for x in (input, weight)]
    with torch.autocast("cpu"):
        found = results(ops.linear_cross_entropy, *views, bias, target.T.int().contiguous().T)
    assert_close(found, expected)


def test_masked_classes_and_huge_logits():
    input, weight, bias, target = problem()
    target = target.clamp(max=20)
    masked = bias.detach().index_fill(0, torch.arange(100, 301), -math.inf).requires_grad_()
    loss, *gradients = results(ops.linear_cross_entropy, input, weight, masked, target)
    expected = results(ops.linear_cross_entropy, input, weight[:100], bias[:100], target)
    assert_close((loss, gradients[0], gradients[1][:100], gradients[2][:100]), expected)
    assert not gradients[1][100:].any()
    shifted = torch.full([301], 1e6)
    loss = ops.linear_cross_entropy(
        input, 0 * weight, target, linear_bias=shifted, label_smoothing=0.3
    )
    assert loss.item() == pytest.approx(math.log(301), 1e-6)


def test_an_ignored_row_is_never_read():
    input, weight, bias, target = problem((9,))
    expected = results(ops.linear_cross_entropy, input, weight, bias, target, reduction="none")
    poisoned = torch.where(target[:, None] < 0, math.nan, input.detach()).requires_grad_()
    upstream = torch.where(target < 0, math.inf, torch.linspace(0.5, 3, 9))
    found = results(
        ops.linear_cross_entropy, poisoned, weight, bias, target, upstream, reduction="none"
    )
    assert_close(found, expected, rtol=0, atol=0)


def test_a_class_may_be_the_ignored_one():
    input, weight, bias, target = problem(classes=3)
    assert_right(input, weight, bias, target.clamp(min=0).byte(), ignore_index=1)


@pytest.mark.parametrize(
    ("reduction", "trains_head", "has_grad", "products"),
    [
        ("mean", True, True, 3),
        ("none", True, True, 4),
        ("mean", False, True, 2),
        ("none", False, True, 2),
        ("mean", True, False, 1),
    ],
)
def test_only_kept_rows_and_wanted_gradients_cost_products(
    reduction, trains_head, has_grad, products, monkeypatch
):
    work = []
    multiply = _cross_entropy.Executor.multiply

    def counted(self, a, b, c, accumulate):
        work.append(a.numel() * b.shape[1])
        multiply(self, a, b, c, accumulate)

    monkeypatch.setattr(_cross_entropy.Executor, "multiply", counted)
    input, weight, _, target = problem()
    with torch.set_grad_enabled(has_grad):
        loss = ops.linear_cross_entropy(
            input, weight.requires_grad_(trains_head), target, reduction=reduction
        )
    if has_grad:
        loss.sum().backward()
    assert sum(work) == products * (target >= 0).sum() * weight.numel()


@pytest.mark.parametrize("trains_head", [True, False])
@pytest.mark.parametrize("rows", [64, 1024])
def test_memory_is_the_gradients_and_the_workspace(rows, trains_head):
    input, weight, _, target = problem((rows,), 64, 4000)
    weight.requires_grad_(trains_head)
    peak = peak_bytes(
        lambda: ops.linear_cross_entropy(input, weight, target, workspace="256KiB").backward()
    )
    assert peak < input.nbytes + trains_head * weight.nbytes + (300 << 10)


# The scenarios of three public reports: Liger-Kernel's 802 and 968, and ml-cross-entropy's 48.


@pytest.mark.parametrize("count", [4, torch.tensor(4)], ids=["int", "tensor"])
def test_microbatches_add_up_to_the_batch(count):
    input, weight = torch.randn(3, 3, 2), torch.zeros(8, 2, requires_grad=True)
    target = torch.tensor([[1, 2, 3], [4, -100, -100], [-100, -100, -100]])
    parts = [
        ops.linear_cross_entropy(x, weight, y, reduction="sum") / count
        for x, y in zip(input, target, strict=True)
    ]
    assert [part.item() for part in parts] == pytest.approx([1.559581, 0.519860, 0], abs=1e-6)
    whole = ops.linear_cross_entropy_reference(input, weight, target)
    assert_close(torch.autograd.grad(sum(parts), weight), torch.autograd.grad(whole, weight))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_no_labels_give_nan_and_zero_gradients(reduction):
    input, weight, bias, target = problem()
    loss = ops.linear_cross_entropy(
        input, weight, target * 0 - 100, linear_bias=bias, reduction=reduction
    )
    loss = loss if reduction == "mean" else loss / 0
    assert loss.isnan()
    assert not any(each.any() for each in torch.autograd.grad(loss, (input, weight, bias)))


def test_a_cap_and_a_scale():
    input, weight = torch.ones(1, requires_grad=True), torch.tensor([[60.0], [0.0]])
    loss, gradient = results(
        ops.linear_cross_entropy, input, weight, None, torch.tensor(1), torch.tensor(1), softcap=30
    )
    assert (loss.item(), gradient.item()) == pytest.approx((28.920827, 4.239049), 1e-5)
    loss = ops.linear_cross_entropy(input, weight, torch.tensor(1), logit_scale=1 / 16)
    assert loss.item() == pytest.approx(3.773245, 1e-6)


def test_each_row_has_its_own_upstream_gradient():
    input, weight = torch.tensor([[1.0], [2.0], [3.0]]), torch.zeros(2, 1, requires_grad=True)
    target, upstream = torch.tensor([-100, 0, 1]), torch.tensor([0, 2, 5])
    _, gradient = results(
        ops.linear_cross_entropy, input, weight, None, target, upstream, reduction="none"
    )
    assert gradient.tolist() == [[5.5], [-5.5]]


@pytest.mark.parametrize("product", [torch.float32, torch.float16], ids=str)
def test_a_loss_scale_arrives_before_float16_underflows(product, monkeypatch):
    monkeypatch.setattr(_cross_entropy, "product_type", lambda head: product)
    input = torch.zeros(4096, 1, dtype=torch.float16)
    input[0] = 1
    weight = torch.zeros(32768, 1, dtype=torch.float16, requires_grad=True)
    # Only the first row counts, and the factor stands for a mean over all of them.
    target = torch.tensor([0] + [-100] * 4095)
    classes = torch.full([32768], 1 / 4096)
    loss = ops.linear_cross_entropy(input, weight, target, weight=classes, reduction="sum")
    (loss * 65536).backward()
    assert weight.grad[1:].unique().tolist() == [2**-11]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_may_run_again(reduction):
    *tensors, target = problem()
    loss = ops.linear_cross_entropy(
        *tensors[:2], target, linear_bias=tensors[2], reduction=reduction
    )
    passes = [
        torch.autograd.grad(3 * loss.sum(), tensors, retain_graph=keep)
        for keep in (True, True, False)
    ]
    assert_close(passes[1:], passes[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    input, weight, _, target = problem()
    expected = results(ops.linear_cross_entropy, input, weight, None, target, torch.tensor(2))
    loss = torch.utils.checkpoint.checkpoint(
        ops.linear_cross_entropy, input, weight, target, use_reentrant=reentrant
    )
    (2 * loss).backward()
    assert_close((loss, input.grad, weight.grad), expected, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_compiles_as_one_graph_with_dynamic_shapes(reduction):
    compiled = torch.compile(
        ops.linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True
    )
    for shape in [(3, 7), (4, 9)]:
        tensors = problem(shape)
        found = results(compiled, *tensors, reduction=reduction, **ALL_OPTIONS)
        assert_close(
            found, results(ops.linear_cross_entropy, *tensors, reduction=reduction, **ALL_OPTIONS)
        )


def test_a_second_derivative_is_refused():
    input, weight, _, target = problem()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(
            ops.linear_cross_entropy(input, weight, target), input, create_graph=True
        )


def test_class_weights_have_no_gradient():
    input, weight, _, target = problem()
    loss = ops.linear_cross_entropy(
        input, weight, target, weight=torch.ones(301, requires_grad=True)
    )
    with pytest.raises(NotImplementedError, match="weight requires grad"):
        loss.backward()


def test_the_module_holds_the_options():
    input, weight, bias, target = problem()
    classes = torch.rand(301)
    module = nn.LinearCrossEntropyLoss(classes, **ALL_OPTIONS)
    module.reduction = "sum"
    expected = ops.linear_cross_entropy(
        input, weight, target, linear_bias=bias, weight=classes, reduction="sum", **ALL_OPTIONS
    )
    assert module(input, weight, target, bias) == expected
    assert list(module.state_dict()) == ["weight"] and "softcap=2.5" in repr(module)
    with pytest.raises(tw.ArgumentError, match="softcap is -1"):
        nn.LinearCrossEntropyLoss(softcap=-1)


@pytest.mark.usefixtures("every_back_end")
@pytest.mark.parametrize("bad", [301, -1, 2**32])
def test_a_bad_target_names_its_row(bad):
    input, weight, _, target = problem((1100,))
    target[[1050, 1070]] = bad
    with pytest.raises(tw.ArgumentError, match=f"row 1050: target is {bad}, .* 301 classes"):
        ops.linear_cross_entropy(input, weight, target)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "avg"}, "reduction is 'avg'"),
        ({"ignore_index": 0.5}, "ignore_index is 0.5"),
        ({"label_smoothing": 1.5}, "label_smoothing is 1.5"),
        ({"logit_scale": math.nan}, "logit_scale is nan"),
        ({"logit_scale": torch.ones(())}, "logit_scale is a Tensor"),
        ({"softcap": 0}, "softcap is 0"),
        ({"z_loss": -1}, "z_loss is -1"),
        ({"workspace": 100}, "workspace is 100 bytes, but one row needs 1224"),
        ({"workspace": "lots"}, "workspace"),
        ({"input": torch.ones(3, 7, 4)}, r"must be \(..., H\) and \(V, H\)"),
        ({"input": torch.ones(3, 7, 5, dtype=torch.int32)}, "input is torch.int32"),
        ({"linear_weight": torch.ones(0, 5)}, "there are 0 classes"),
        ({"linear_weight": torch.ones(301, 5, device="meta")}, "linear_weight on meta"),
        ({"linear_weight": torch.nn.Linear(5, 301)}, "linear_weight is a Linear"),
        ({"target": torch.ones(3, 7)}, "must hold class indices"),
        ({"target": torch.ones(21, dtype=torch.int64)}, r"must be \(3, 7\)"),
        ({"linear_bias": torch.ones(3)}, r"linear_bias has shape \(3,\)"),
        ({"weight": torch.ones(3)}, r"weight has shape \(3,\)"),
    ],
)
def test_bad_arguments(change, message):
    input, weight, _, target = problem()
    with pytest.raises(tw.ArgumentError, match=message):
        ops.linear_cross_entropy(
            **{"input": input, "linear_weight": weight, "target": target} | change
        )
