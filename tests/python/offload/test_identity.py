"""Backward gets the tensors that it would get without the offloader."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from offload.helpers import UNIT, Storages, assert_identical, batch
from tilewright.offload import Offloader


class Tagged(torch.Tensor):
    pass


class TaggedParameter(torch.nn.Parameter):
    pass


KINDS = {
    "parameter": lambda: torch.nn.Parameter(batch()),
    "frozen parameter": lambda: torch.nn.Parameter(batch(), requires_grad=False),
    "parameter subclass": lambda: TaggedParameter(batch()),
    "view of a parameter": lambda: torch.nn.Parameter(batch())[:],
    "leaf": lambda: batch().requires_grad_(),
    "buffer": batch,
    "activation": lambda: batch().requires_grad_() + 1,
    "subclass": lambda: batch().as_subclass(Tagged),
    "subclass activation": lambda: batch().requires_grad_().as_subclass(Tagged),
}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


@pytest.fixture(params=[0, "1GB"])
def offloader(request):
    return Offloader(0, min_bytes=request.param)


def assert_as_plain(scenario, offloader):
    results = []
    for block in contextlib.nullcontext(), offloader:
        torch.manual_seed(0)
        results.append(scenario(block))
    assert results[1] == results[0]
    return results[0]


class Look(torch.autograd.Function):
    @staticmethod
    def forward(context, x, tensor, look):
        context.save_for_backward(None, tensor)
        context.look = look
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.look(context.saved_tensors[1])
        return gradient, None, None


@pytest.mark.parametrize("is_held", [True, False])
def test_a_custom_function_gets_what_it_saved(make, offloader, is_held):
    def scenario(block):
        tensor, seen = make(), []
        tensor.scale = 3
        with block:
            y = Look.apply(batch().requires_grad_(), tensor, seen.append)
            tensor = tensor if is_held else None
        y.sum().backward()
        (saved,) = seen
        return saved is tensor, type(saved), saved.scale, saved.requires_grad, saved.tolist()

    is_same, _, scale, *_ = assert_as_plain(scenario, offloader)
    assert (is_same, scale) == (is_held, 3)


def test_a_tensor_with_attributes_still_moves():
    offloader, seen = Offloader(0, min_bytes=0), []
    with offloader:
        tensor = batch()
        y = Look.apply(batch().requires_grad_(), tensor, seen.append)
        tensor.later = 1
        del tensor
    y.sum().backward()
    assert (offloader.report().bytes_read, seen[0].later) == (UNIT, 1)


def test_gradients_can_be_accumulated_in_an_attribute(offloader):
    weight, x = torch.nn.Parameter(batch()), batch().requires_grad_()
    with offloader:
        y = Look.apply(x, weight, lambda saved: setattr(saved, "main_grad", 5))
    y.sum().backward()
    assert weight.main_grad == 5


def test_a_checkpoint_gets_its_arguments_back(make, offloader):
    def scenario(block):
        tensor, x = make(), batch().requires_grad_()
        tensor.scale = 3
        scaled = lambda x, t: (x * t * getattr(t, "scale", 1)).sin()  # noqa: E731
        with block:
            y = checkpoint(scaled, x, tensor, use_reentrant=False)
        return torch.autograd.grad(y.sum(), x)[0].tolist()

    assert_as_plain(scenario, offloader)


@pytest.mark.parametrize("is_held", [True, False])
def test_backward_follows_a_swap_of_data(make, offloader, is_held):
    def scenario(block):
        tensor, x = make(), batch().requires_grad_()
        with block:
            y = x * tensor
        tensor.data = torch.full_like(x, 7)
        tensor = tensor if is_held else None
        return torch.autograd.grad(y.sum(), x)[0].unique().tolist()

    assert assert_as_plain(scenario, offloader) == [7]


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(context, gradient):
        return gradient * (1 - context.saved_tensors[0] ** 2)


@pytest.mark.parametrize("squash", [torch.tanh, Tanh.apply])
@pytest.mark.parametrize(
    "use",
    [
        torch.sin,
        lambda h: checkpoint(torch.sin, h, use_reentrant=False),
        lambda h: checkpoint(torch.sin, h, use_reentrant=True),
    ],
)
def test_a_model_that_swaps_its_activations(offloader, squash, use):
    """As binary networks do. The producing node sees the old values, and consumers see the new."""

    def scenario(block):
        x = batch().requires_grad_()
        with block:
            y = x
            for swaps in (0, 1, 2, 1, 0):
                h = squash(y)
                y = use(h)
                for _ in range(swaps):
                    h.data = h.data.sign() - h.data / 2
                    y = y + h * h
            del h
        y.sum().backward()
        return x.grad.tolist()

    assert_as_plain(scenario, offloader)


def write_to_a_view(x):
    return (x * 1)[1:].sigmoid_()


def view_of_a_written_base(x):
    """The view's node is out of date, so autograd replaces it when the view is next used."""
    view = (base := x * 1)[1:]
    base[:].mul_(2)
    return view


HIDDEN_PRODUCERS = {
    "foreach": lambda x: torch._foreach_exp([x, x])[0],
    "foreach that saves no output": lambda x: torch._foreach_neg([x, x])[0],
    "view of a foreach": lambda x: torch._foreach_exp([x, x])[0][1:],
    "write to a view": write_to_a_view,
    "base of a written view": lambda x: write_to_a_view(x)._base,
    "view of a written base": view_of_a_written_base,
}


@pytest.mark.parametrize("produce", HIDDEN_PRODUCERS.values(), ids=HIDDEN_PRODUCERS)
@pytest.mark.parametrize("in_block", [True, False])
@pytest.mark.parametrize("is_held", [True, False])
def test_a_swap_of_an_output_whose_node_hides_its_saves(offloader, produce, in_block, is_held):
    def scenario(block):
        x, scale = batch().requires_grad_(), torch.ones((), requires_grad=True)

        def swap(h):
            h.data = torch.full_like(h, 7)
            return h if is_held else None

        with block:
            h = produce(x)
            size, loss = h.numel(), (h * scale).sum()
            if in_block:
                h = swap(h)
                loss = loss + x.sin().sum()
        if not in_block:
            h = swap(h)
        loss.backward()
        return scale.grad.item() / size, x.grad.tolist()

    assert assert_as_plain(scenario, offloader)[0] == 7


def test_tensors_move_though_many_others_are_held():
    offloader, storages, x = Offloader(0, min_bytes=UNIT), Storages(), batch().requires_grad_()
    with offloader:
        held = [x[0, :2].exp() for _ in range(200)]
        for _ in range(8):
            x = storages.watch(x.t().exp().clamp(max=1))
            assert storages.alive() <= 2 * UNIT
    assert len(held) == 200


def test_a_swap_does_not_reach_a_saved_output(offloader):
    """Pipelines free a stage's output in this way, once they have sent it."""
    x = batch().requires_grad_()
    with offloader:
        y = x.exp()
        loss = y.sum()
    y.data = torch.empty(0)
    assert_identical(torch.autograd.grad(loss, x)[0], x.exp())


@pytest.mark.parametrize("checksum", [False, True])
def test_a_weight_can_be_released_and_gathered_again(checksum):
    weight, x = torch.nn.Parameter(batch()), batch().requires_grad_()
    with Offloader(0, min_bytes=0, checksum=checksum):
        y = (x * weight).sum()
    shard, storage = weight.detach().clone(), weakref.ref(weight.untyped_storage())
    weight.data = torch.empty(0)
    assert storage() is None
    weight.data = shard
    assert_identical(torch.autograd.grad(y, x)[0], shard)


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="too old")
def test_backward_can_free_a_reloaded_storage():
    offloader, sizes = Offloader(0, min_bytes=0), []

    def free(saved):
        saved.untyped_storage().resize_(0)
        sizes.append(saved.untyped_storage().nbytes())

    x = batch().requires_grad_()
    with offloader:
        y = Look.apply(x.exp(), batch(), free).sum()
    assert_identical(torch.autograd.grad(y, x)[0], x.exp())
    assert (offloader.report().bytes_read, sizes) == (2 * UNIT, [0])


OUTPUTS = {
    "built in": torch.exp,
    "custom": Tanh.apply,
    "in place": lambda x: x.exp().clone().relu_(),
    "in place on a view": lambda x: x[:].relu_(),
    "overwritten": lambda x: x.exp().add_(1),
    "in a list": lambda x: torch._foreach_exp([x, x])[0],
}


@pytest.mark.parametrize("output", OUTPUTS.values(), ids=OUTPUTS)
@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_graph_needs_no_garbage_collector(make, offloader, output, is_swapped):
    def graph():
        tensor = make()
        y = output(batch().requires_grad_() * tensor)
        y.successor = y.sin().detach()
        if is_swapped:
            y.data = y.data + 1
        storages.watch(tensor)
        return storages.watch(y)

    storages = Storages()
    gc.disable()
    try:
        with offloader:
            graph()
            outlasts_the_block = graph()
        del outlasts_the_block
        assert storages.alive() == 0
    finally:
        gc.enable()


def test_a_custom_function_may_use_any_name_and_forward_mode(offloader):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.name = "square"
            context.save_for_backward(x, y := x * x)
            context.save_for_forward(x)
            return y

        @staticmethod
        def backward(context, gradient):
            return 2 * context.saved_tensors[0] * gradient

        jvp = backward

    x, dual = batch().requires_grad_(), torch.autograd.forward_ad
    with offloader, dual.dual_level():
        y, slope = dual.unpack_dual(Square.apply(dual.make_dual(x, torch.ones_like(x))))
    assert_identical((slope, *torch.autograd.grad(y.sum(), x)), (2 * x, 2 * x))
