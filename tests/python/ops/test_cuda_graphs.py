"""Operators under torch.compile(mode="reduce-overhead"), which records CUDA graphs."""

import gc

import pytest
import torch
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from ops.test_transducer_joint import network
from ops.transducer_samples import batch
from tilewright import ops
from tilewright.ops._executor import Executor

LENGTHS = [(6, 3), (4, 2)]
DURATIONS = [0, 1, 2]


def left_out(function, *inputs):
    """The name of the first op that Inductor would keep out of a CUDA graph, if there is one."""
    graph = make_fx(function)(*inputs)
    for node in graph.graph.nodes:
        node.meta.pop("val", None)
    node = get_first_incompatible_cudagraph_node(graph)
    return node and node.target.name()


def on_a_gpu(*tensors):
    return [torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in tensors]


def test_the_joint_stays_out_of_a_graph_in_both_directions():
    inputs = network()
    assert left_out(lambda *x: ops.joint_rnnt_loss(*x), *inputs) == "tilewright::joint_loss"
    assert left_out(lambda *x: ops.joint_rnnt_align(*x), *inputs) == "tilewright::joint_align"
    loss = ops.joint_rnnt_loss(inputs[0].requires_grad_(), *inputs[1:])
    found = left_out(lambda: torch.autograd.grad(loss, inputs[0]))
    assert found == "tilewright::joint_loss_backward"


@pytest.mark.parametrize(
    ("omega", "lengths_on_cpu", "reads_the_host"),
    [(0.0, False, False), (0.5, False, True), (0.0, True, True)],
)
def test_a_loss_stays_out_only_if_it_reads_a_tensor_on_the_host(
    omega, lengths_on_cpu, reads_the_host
):
    tags = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "tilewright":
                tags.append(torch.Tag.cudagraph_unsafe in op.tags)
            return op(*args, **(kwargs or {}))

    inputs = batch(LENGTHS, 9, 4)
    with FakeTensorMode(allow_non_fake_inputs=True), Spy():
        logits, targets, *lengths = on_a_gpu(*inputs)
        lengths = inputs[2:] if lengths_on_cpu else lengths
        ops.tdt_loss(logits, targets, *lengths, DURATIONS, omega=omega, reduction="none")
    assert tags == [reads_the_host]


def test_a_users_operator_can_stay_out():
    @tw.operator(lambda x, y: y.fill_(x.item()), tags=[torch.Tag.cudagraph_unsafe])
    def spread(x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(3)

    assert left_out(lambda x: spread(x), torch.ones(())) == spread.op.name()


def test_a_table_of_durations_is_not_copied_from_the_host():
    graph = make_fx(lambda: Executor(torch.empty(0)).from_values([0, 1, 4]))()
    assert graph().tolist() == [0, 1, 4]
    assert not list(graph.buffers()) and not graph.graph.find_nodes(op="get_attr")


def test_no_tensor_outlives_a_call():
    def alive():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    inputs = batch(LENGTHS, 9, 4)
    ops.tdt_loss(*inputs, DURATIONS)
    before = alive()
    ops.tdt_loss(*inputs, [0, 1, 47])  # a graph's pool would reuse the memory of any that did
    assert alive() == before


def logits_and(lengths_on):
    logits, targets, frames, labels = batch(LENGTHS, 9, 4)
    frames[1] = torch.randint(2, 7, ())
    return logits.cuda(), targets.cuda(), frames.to(lengths_on), labels.to(lengths_on)


def joint_inputs():
    inputs = network(LENGTHS)
    inputs[5][1] = torch.randint(2, 7, ())
    return [x.cuda() for x in inputs]


CASES = {
    "rnnt": (ops.rnnt_loss, lambda: logits_and("cuda")),
    "lengths on the host": (ops.rnnt_loss, lambda: logits_and("cpu")),
    "tdt": (lambda *x: ops.tdt_loss(*x, DURATIONS), lambda: logits_and("cuda")),
    "omega": (lambda *x: ops.tdt_loss(*x, DURATIONS, omega=0.5), lambda: logits_and("cuda")),
    "multiblank": (lambda *x: ops.multiblank_rnnt_loss(*x, [2, 3]), lambda: logits_and("cuda")),
    "joint": (lambda *x: ops.joint_rnnt_loss(*x, dropout=0.2), joint_inputs),
    "attn_res": (
        lambda x, query: ops.attn_res([x, x.sin()], query).square().sum(),
        lambda: (torch.randn(5, 33, device="cuda"), torch.randn(33, device="cuda")),
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_replays_follow_new_data(name):
    loss, make_inputs = CASES[name]

    def function(x, *rest):
        return 3 * loss(x.tanh(), *rest)  # so that there is a graph on either side

    def step(function, seed, x, *rest):
        torch.manual_seed(seed)
        x = x.detach().requires_grad_()
        value = function(x, *rest)
        value.backward()
        return value.detach().clone(), x.grad.clone()

    torch.compiler.reset()
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    with torch._inductor.config.patch(fallback_random=True):
        for seed in range(6):  # a warm-up, a recording, and replays
            inputs = make_inputs()
            torch.compiler.cudagraph_mark_step_begin()
            assert_close(step(compiled, seed, *inputs), step(function, seed, *inputs))
