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


def pruned(leaf, batch):
    (symbols, frames, labels), lm, am = batch, leaf(3, 5, WIDTH), leaf(3, 7, WIDTH)
    boundary = torch.stack([0 * frames, 0 * frames, labels, frames], 1)
    shared = {"symbols": symbols, "termination_symbol": -1, "boundary": boundary}
    simple, occupancies = ops.pruned.rnnt_loss_smoothed(lm, am, **shared, return_grad=True)
    ranges = ops.pruned.get_rnnt_prune_ranges(*occupancies, boundary, 3)
    logits = torch.add(*ops.pruned.do_rnnt_pruning(am, lm, ranges))
    network = am, lm, leaf(CLASSES, WIDTH) / 8, None
    return (
        simple,
        ops.pruned.rnnt_loss_pruned(logits, ranges=ranges, **shared),
        ops.joint_rnnt_loss(*network, *batch, ranges=ranges, activation="gelu"),
    )


def decoding(leaf, batch):
    encoder, embedding = leaf(3, 7, WIDTH).float(), leaf(CLASSES, WIDTH).float()
    module = nn.TransducerJoint(WIDTH, CLASSES, durations=DURATIONS).to(encoder)
    found = module.decode(encoder, batch[1], lambda labels, _: (embedding[labels], None))
    return *found, encoder, embedding


OPERATORS = [gelu, attn_res, losses, joint, called_joint, pruned, decoding]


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
    def launch(name, kernel, *arguments):
        unused.discard(name)
        # The host reads the results of these three, and nothing else's.
        if name in ("choose_runs", "index_windows"):
            arguments[-1].fill_(1)
        if name == "greedy_step":
            kernel(*arguments)

    unused = set()
    for module in (_core, _core.attn_res, _core.transducer):
        for name, kernel in list(vars(module).items()):
            if isinstance(kernel, _core.Launcher):
                unused.add(name)
                monkeypatch.setattr(module, name, functools.partial(launch, name, kernel))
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
