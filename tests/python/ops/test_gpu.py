"""Every operator on a GPU's own tensors, against the CPU. `make gpu-check` adds memcheck.

No size is a multiple of a vector, so the last access of each kernel is at the edge of a tensor.
"""

import functools

import pytest
import torch

import tilewright as tw
from emulation.tensors import Foreign
from ops.transducer_samples import transcripts
from tilewright import _core, nn, ops

LENGTHS = [(3, 1), (1, 0), (7, 4)]
WIDTH, CLASSES, DURATIONS = 37, 11, [0, 1, 2]


def gelu(leaf, batch):
    x = leaf(5, WIDTH)
    slope = torch.autograd.grad(ops.gelu(x, "tanh").sum(), x, create_graph=True)[0]
    return ops.gelu(x), slope


def attn_res(leaf, batch):
    sources, query, gain = [leaf(5, WIDTH) for _ in range(3)], leaf(WIDTH) / 8, leaf(WIDTH)
    mixes, log_sums = ops.attn_res_batched(sources[:2], leaf(3, WIDTH) / 8)
    merged = ops.attn_res_merge(mixes[1], log_sums[1], sources[2], query, addend=sources[0])
    return ops.attn_res(sources, query, output_weight=gain), *merged


def losses(leaf, batch):
    logits = leaf(3, 7, 5, CLASSES)
    return (
        ops.rnnt_loss(logits, *batch, clamp=0.5),
        ops.tdt_loss(logits, *batch, DURATIONS),
        ops.multiblank_rnnt_loss(logits, *batch, [2, 3]),
        ops.rnnt_align(logits, *batch)[1],
    )


def joint(leaf, batch):
    network = leaf(3, 7, WIDTH), leaf(3, 5, WIDTH), leaf(CLASSES, WIDTH) / 8, leaf(CLASSES)
    options = {"activation": "tanh", "workspace": 2000}
    return (
        ops.joint_rnnt_loss(*network, *batch, dropout=0.1, **options),
        ops.joint_rnnt_loss(*network, *batch, durations=DURATIONS, **options),
        ops.joint_rnnt_align(*network, *batch, **options)[1],
    )


def called_joint(leaf, batch):
    encoder, predictor = leaf(3, 7, WIDTH), leaf(3, 5, WIDTH)
    module = nn.TransducerJoint(WIDTH, CLASSES, activation="tanh", workspace=2000).to(encoder)
    module.output.register_forward_hook(lambda _, inputs, logits: 2 * logits)
    return [module(encoder, predictor, *batch)]


OPERATORS = [gelu, attn_res, losses, joint, called_joint]


def results(operator, dtype, device):
    """Its results, and then the gradients."""
    torch.manual_seed(0)
    leaves = []

    def leaf(*shape):
        leaves.append(torch.randn(shape).to(device, dtype).requires_grad_())
        return leaves[-1]

    found = operator(leaf, transcripts(LENGTHS, 3, device=device))
    total = sum(x.float().sum() for x in found)
    return [x.detach().cpu().double() for x in (*found, *torch.autograd.grad(total, leaves))]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_gpu_agrees(operator, dtype):
    found = results(operator, dtype, "cuda")
    tw.synchronize()
    for a, b in zip(found, results(operator, dtype, "cpu"), strict=True):
        assert (a - b).norm() <= max(4 * torch.finfo(dtype).eps, 2e-5) * b.norm()


def test_no_kernel_is_left_out(monkeypatch):
    def launch(name, *arguments):
        unused.discard(name)
        if name == "choose_runs":  # the host reads its result, and nothing else's
            arguments[-1].fill_(1)

    unused = set()
    for module in (_core, _core.attn_res, _core.transducer):
        for name, kernel in list(vars(module).items()):
            if isinstance(kernel, _core.Launcher):
                unused.add(name)
                monkeypatch.setattr(module, name, functools.partial(launch, name))
    assert unused
    for operator in OPERATORS:
        results(operator, torch.float32, "cpu")
    assert not unused


@tw.kernel
def write_last(x):
    x[x.shape[0] - 1] = 1


def overrun():
    """Writes one element past a tensor of PyTorch's, which memcheck must report."""
    short = torch.zeros(3, device="cuda")

    def lie(description, card):
        description.device, description.number, description.data = 2, card, short.data_ptr()

    write_last(Foreign(torch.zeros(4), 0, lie))
    tw.synchronize()
