"""What only a real GPU can show: PyTorch's own streams, graphs, autograd and compiler."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tilewright as tw
from benchmarks.given_outputs import layer_norm_backward, matmul, softmax
from runtime.test_cuda_launch import add_all, gather, show, triple
from tilewright import ops

pytestmark = pytest.mark.gpu


def keep_busy():
    """Queues about a second of work on the current stream."""
    torch.cuda._sleep(2_000_000_000)


def test_a_launch_follows_the_current_stream_and_does_not_wait():
    x, y = torch.zeros(2, 1000, device="cuda")
    add_all([x, x], y)
    x.fill_(0)  # loading a kernel may wait, PyTorch's too
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        keep_busy()
        x.fill_(2)
        add_all([x, x], y)
        assert not stream.query()
    tw.synchronize()
    assert stream.query()
    assert (y == 4).all()


def test_a_graph_captures_first_calls_lists_and_workspaces():
    xs = list(torch.ones(300, 5, device="cuda"))
    y, picked = torch.zeros(5, device="cuda"), torch.zeros(2, device="cuda")
    index = torch.tensor([4, 0], device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tw.kernel(add_all.__wrapped__)(xs, y)
        tw.kernel(gather.__wrapped__)(y, index, picked)
    for total in (300, 301):
        graph.replay()
        assert picked.tolist() == [total, total]
        xs[299] += 1
    index[1] = 5
    graph.replay()
    with pytest.raises(tw.ArgumentError, match="index 5 is out of range"):
        tw.synchronize()


def test_a_bad_index_leaves_the_gpu_usable():
    x, y = torch.tensor([5.0, 6.0], device="cuda"), torch.ones(3, device="cuda")
    gather(x, torch.tensor([1, 2**40, 0], device="cuda"), y)
    with pytest.raises(tw.ArgumentError, match="earlier call of gather on cuda:0"):
        tw.synchronize()
    assert y.tolist() == [6, 0, 5]


def test_print_and_check(capsys):
    x = torch.tensor([1.5, -2.0], device="cuda")
    show(x.cpu())
    expected = capsys.readouterr().out
    show(x)
    triple.check(x, x, expect={"y": 3 * x})
    assert capsys.readouterr().out == expected
    assert x.tolist() == [4.5, -6]


def test_pinned_and_plain_host_tensors_do_not_mix_with_a_gpus():
    for x in (torch.ones(3), torch.ones(3).pin_memory()):
        with pytest.raises(tw.ArgumentError, match="y is on cuda:0, but x is on the CPU"):
            triple(x, torch.ones(3, device="cuda"))


def test_the_last_card_need_not_be_the_current_one():
    x = torch.ones(1000, device=f"cuda:{torch.cuda.device_count() - 1}")
    triple(x, x)
    assert torch.cuda.current_device() == 0
    assert (x == 3).all()


def test_more_than_two_billion_elements():
    x = torch.ones(2**31 + 5, dtype=torch.int8, device="cuda")
    triple(x, x)
    assert x.min() == x.max() == 3


@pytest.mark.parametrize("shape", [(70_001, 33), (1000, 4096), (3, 1_000_003)])
def test_softmax_fills_the_card(shape):
    x = torch.randn(shape, device="cuda")
    softmax(x, y := torch.empty_like(x))
    assert_close(y, x.double().softmax(-1).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_products_of_small_integers_are_exact(dtype):
    a, b = (torch.randint(-8, 9, shape, device="cuda") for shape in ((515, 1031), (1031, 259)))
    matmul(a.to(dtype), b.to(dtype), c := torch.empty(515, 259, device="cuda"))
    assert torch.equal(c.double(), a.double() @ b.double())


def test_accumulated_gradients_repeat_bit_for_bit():
    x, dy = torch.randn(2, 20_000, 768, device="cuda")
    weight = torch.randn(768, device="cuda")
    sums = torch.zeros(2, 2, 768, device="cuda")
    for dweight, dbias in sums:
        layer_norm_backward(x, weight, dy / 128, torch.empty_like(x), dweight, dbias, 1e-5)
    assert torch.equal(*sums)
    assert_close(sums[0, 1], (dy.double().sum(0) / 128).float())


@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
def test_gelu_trains(mode):
    def loss(x):
        return ops.gelu(2 * x).sum()

    step = loss if mode == "eager" else torch.compile(loss, mode=mode, fullgraph=True)
    for _ in range(4):  # the later ones replay a CUDA graph
        x = torch.randn(257, 1031, device="cuda", requires_grad=True)
        step(x).backward()
        exact = x.detach().double().requires_grad_()
        F.gelu(2 * exact).sum().backward()
        assert_close(x.grad, exact.grad.float())
