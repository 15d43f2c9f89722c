"""The fused joint, and the example that trains with it."""

import math
import re
import sys

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
import train_transducer
from ops.transducer_samples import assert_agree, differentiate, transcripts
from tilewright import _core, nn, ops
from tilewright.ops._transducer import joint as joint_module

LENGTHS = [(6, 3), (1, 5), (4, 0), (3, 2)]
UNITS, CLASSES = 19, 11
CELL = 4 * (UNITS + CLASSES)  # bytes of workspace


def network(lengths=LENGTHS, units=UNITS, classes=CLASSES, dtype=torch.float32):
    frames, labels = map(max, zip(*lengths, strict=True))
    states = [torch.randn(len(lengths), n, units) for n in (frames, labels + 1)]
    floats = [*states, torch.randn(classes, units) / units**0.5, torch.randn(classes)]
    return [*(x.to(dtype) for x in floats), *transcripts(lengths, 3)]


def unfused(encoder, predictor, weight, bias, gain=1):
    return ((encoder[:, :, None] + predictor[:, None]).relu() * gain) @ weight.T + bias


def agrees(*inputs, workspace=None, **options):
    def fused(*inputs, **options):
        return ops.joint_rnnt_loss(*inputs, workspace=workspace, **options)

    return assert_agree(fused, ops.joint_rnnt_loss_reference, *inputs, **options)


@tw.kernel
def uniform(seed: int, out):
    for i in tw.tiles(out.shape[0]):
        out[i] = tw.random(seed, i.index)


@pytest.mark.usefixtures("every_back_end")
def test_dropout_has_one_mask_in_forward_and_backward():
    inputs = network()
    torch.manual_seed(5)
    found = differentiate(ops.joint_rnnt_loss, *inputs, dropout=0.25, workspace=17 * CELL)
    torch.manual_seed(5)
    draws = torch.empty(4, 6, 6, UNITS)
    uniform(int(torch.randint(2**62, ())), draws.view(-1))

    def masked(*inputs, **options):
        logits = unfused(*inputs[:4], gain=(draws >= 0.25) / 0.75)
        return ops.rnnt_loss_reference(logits, *inputs[4:], **options)

    assert_close(found, differentiate(masked, *inputs))


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
@pytest.mark.parametrize("workspace", [None, CELL, 5 * CELL + 1])
def test_activations_and_workspaces(activation, workspace):
    agrees(*network(), activation=activation, workspace=workspace)


@pytest.mark.parametrize(
    ("activation", "module", "dtype"),
    [
        ("gelu", torch.nn.GELU(), torch.float32),
        ("silu", torch.nn.SiLU(), torch.float32),
        ("leaky_relu", torch.nn.LeakyReLU(), torch.float64),
    ],
)
def test_activations_are_pytorchs_modules(activation, module, dtype):
    def plain(encoder, predictor, weight, bias, *integers, **options):
        hidden = module(encoder.double()[:, :, None] + predictor[:, None])
        return ops.rnnt_loss_reference(hidden @ weight.double().T + bias, *integers, **options)

    inputs = network(dtype=dtype)
    found = differentiate(ops.joint_rnnt_loss, *inputs, activation=activation, skip_below=0)
    exact = {"rtol": 1e-12, "atol": 1e-12} if dtype == torch.float64 else {}
    assert_close(found, [x.to(dtype) for x in differentiate(plain, *inputs)], **exact)
    joint = nn.TransducerJoint(UNITS, CLASSES, activation=activation, dtype=dtype)
    assert_close(joint.logits(inputs[0], inputs[0]), joint.output(module(2 * inputs[0])))


def test_multi_blank():
    encoder, predictor, *rest = inputs = network()
    options = {"big_blank_durations": [2, 4], "sigma": 0.05}
    agrees(*inputs, **options, delay_penalty=0.1, workspace=7 * CELL)
    joint, integers = nn.TransducerJoint(UNITS, CLASSES, **options), rest[2:]
    logits = joint.logits(encoder[:, :, None], predictor[:, None])
    for _ in ("fused", "called"):
        expected = ops.multiblank_rnnt_loss(logits, *integers, **options)
        assert_close(joint(encoder, predictor, *integers), expected)
        expected = ops.rnnt_align(logits, *integers, **options)
        assert_close(joint.align(encoder, predictor, *integers), expected)
        joint.output.register_forward_hook(lambda *_: None)


def test_a_module_from_before_the_newer_options():
    encoder, predictor, _, _, *integers = network()
    joint = nn.TransducerJoint(UNITS, CLASSES)
    expected = joint(encoder, predictor, *integers)
    del joint.delay_penalty, joint.big_blank_durations
    assert torch.equal(joint(encoder, predictor, *integers), expected)
    joint.delay_penalty = 0.5
    assert joint(encoder, predictor, *integers) != expected
    assert "delay_penalty=0.5" in repr(joint)


def test_wide_layers_and_long_transcripts():
    agrees(*network([(3, 70), (2, 33)], 131, 1031), workspace=400_000)


def test_strided_states():
    inputs = network()
    inputs[:3] = [x.mT.contiguous().mT for x in inputs[:3]]
    agrees(*inputs)


def test_options_and_no_bias():
    inputs = network()
    inputs[3] = None
    agrees(*inputs, blank=4, clamp=0.05, fastemit_lambda=0.1, sigma=0.1)


@pytest.mark.parametrize("omega", [0.0, 1.0])
def test_tdt(omega):
    agrees(*network(), durations=[0, 1, 3], sigma=0.05, omega=omega, workspace=7 * CELL)


@pytest.mark.slow
@pytest.mark.usefixtures("every_back_end")
def test_tdt_on_every_back_end():
    agrees(*network(), durations=[0, 1, 3], clamp=0.1, activation="tanh", workspace=17 * CELL)


def test_gradcheck():
    *floats, targets, frames, labels = network([(3, 2), (2, 0)], 3, 4, torch.float64)

    def loss(*floats):
        torch.manual_seed(1)
        options = {"activation": "tanh", "dropout": 0.3, "reduction": "none", "skip_below": 0}
        return ops.joint_rnnt_loss(*floats, targets, frames, labels, **options)

    assert torch.autograd.gradcheck(loss, [x.requires_grad_() for x in floats])


def test_mixed_types_under_autocast():
    inputs = network()
    inputs[:2] = inputs[0].bfloat16(), inputs[1].half()
    with torch.autocast("cpu"):
        found = agrees(*inputs)
    assert [x.dtype for x in found] == [torch.float32, *(x.dtype for x in inputs[:4])]


def test_16_bit_products_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(joint_module, "product_type", lambda *_: torch.float16)
    inputs = network()
    found = differentiate(ops.joint_rnnt_loss, *inputs, workspace=9 * CELL)
    for a, b in zip(found, differentiate(ops.joint_rnnt_loss_reference, *inputs), strict=True):
        assert 0 < (a - b).norm() < 2 * torch.finfo(torch.float16).eps * b.norm()


@pytest.mark.parametrize("wanted", [0, 1, 2, 3])
def test_frozen_inputs(wanted):
    inputs = network()
    everything = differentiate(ops.joint_rnnt_loss, *inputs)
    costs = ops.joint_rnnt_loss(
        *(x.requires_grad_(i == wanted) for i, x in enumerate(inputs)), reduction="none"
    )
    costs.backward(torch.linspace(1, -2.5, 4))
    assert torch.equal(inputs[wanted].grad, everything[1 + wanted])


@pytest.fixture
def rows_in_backward(monkeypatch):
    """The size of each block whose gradient is taken."""
    rows, kernel = [], _core.transducer.gradient_block

    def counted(*arguments):
        rows.append(len(arguments[5]))
        kernel(*arguments)

    monkeypatch.setattr(_core.transducer, "gradient_block", counted)
    return rows


@pytest.mark.parametrize("threshold", [1e-8, 1e-4])
def test_skipping_saves_work_within_its_bound(threshold, rows_in_backward):
    inputs = network([(343, 70)])
    cells = 343 * 71
    exact = differentiate(ops.joint_rnnt_loss, *inputs, skip_below=0, workspace=5000 * CELL)
    assert sum(rows_in_backward) == cells
    assert max(rows_in_backward) == 5000
    rows_in_backward.clear()
    found = differentiate(ops.joint_rnnt_loss, *inputs, skip_below=threshold)
    assert sum(rows_in_backward) < cells / 2
    assert_close(found[0], exact[0])
    # The bias's gradient is the sum of the logits' gradients, which is what the bound is on.
    rounding = 1e-6 * exact[4].abs().sum()
    assert (found[4] - exact[4]).abs().sum() < 2 * threshold * cells + rounding
    for a, b in zip(found[1:], exact[1:], strict=True):
        assert (a - b).norm() < (1e-6 + 10 * threshold) * b.norm()


def test_padding_nan_and_dead_ends_stay_where_they_are():
    inputs = network([(6, 3), (4, 2), (5, 1), (2, 2)])
    options = {"durations": [0, 2]}  # so the third sample cannot end
    clean = agrees(*inputs, **options)
    assert clean[0].isinf().tolist() == [False, False, True, False]
    assert not clean[1][2].any()
    inputs[0][1, 4:] = inputs[1][1, 3:] = math.nan
    assert_close(differentiate(ops.joint_rnnt_loss, *inputs, **options), clean, rtol=0, atol=0)
    inputs[0][0, 0, 0] = math.nan
    found = differentiate(ops.joint_rnnt_loss, *inputs, **options)
    for a, b in zip(found[:3], clean[:3], strict=True):
        assert a[0].isnan().any()
        assert_close(a[1:], b[1:])


def test_results_repeat():
    inputs = network([(50, 20), (33, 25), (41, 9)], 64, 40)
    first, second = (differentiate(ops.joint_rnnt_loss, *inputs) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)


def test_an_empty_batch():
    inputs = [x if i in (2, 3) else x[:0] for i, x in enumerate(network())]
    costs, *gradients = differentiate(ops.joint_rnnt_loss, *inputs)
    assert costs.shape == (0,)
    assert not any(x.any() for x in gradients)


def test_the_module():
    encoder, predictor, _, _, *integers = network()
    joint = nn.TransducerJoint(UNITS, 8, durations=[0, 1, 2], dropout=0.5, omega=0.5, sigma=0.05)
    assert len({joint(encoder, predictor, *integers).item() for _ in range(3)}) == 3
    joint.eval()
    logits = joint.logits(encoder[:, :, None], predictor[:, None])
    assert_close(logits, unfused(encoder, predictor, *joint.parameters()))
    options = {"durations": [0, 1, 2], "sigma": 0.05}
    for _ in range(8):
        assert_close(
            joint(encoder, predictor, *integers), ops.tdt_loss(logits, *integers, **options)
        )
    aligned = joint.align(encoder, predictor, *integers)
    assert_close(aligned, ops.rnnt_align(logits, *integers, **options))


def test_compiled_and_checkpointed_calls_draw_their_own_masks():
    encoder, predictor, _, _, *integers = network()
    joint = nn.TransducerJoint(UNITS, CLASSES, dropout=0.5)

    def twice(x):
        return torch.stack([joint(x, predictor, *integers) for _ in range(2)])

    def step(function):
        torch.manual_seed(3)
        losses = function(encoder.requires_grad_())
        return losses, torch.autograd.grad(losses.sum(), [encoder, *joint.parameters()])

    expected = step(twice)
    assert expected[0][0] != expected[0][1]
    assert_close(step(torch.compile(twice, backend="aot_eager", fullgraph=True)), expected)
    checkpoint = torch.utils.checkpoint.checkpoint
    assert_close(step(lambda x: checkpoint(twice, x, use_reentrant=False)), expected)


@pytest.mark.slow
def test_new_lengths_compile_nothing():
    joint = nn.TransducerJoint(UNITS, CLASSES, reduction="none")
    compiled = torch.compile(joint, fullgraph=True, dynamic=True)

    def compare(lengths):
        encoder, predictor, _, _, *integers = network(lengths)
        results = [f(encoder.requires_grad_(), predictor, *integers) for f in (compiled, joint)]
        assert_close(*[(costs, torch.autograd.grad(costs.sum(), encoder)) for costs in results])

    compare([(9, 4), (3, 2), (5, 0)])
    with torch.compiler.set_stance("fail_on_recompile"):
        compare([(12, 6), (30, 2)])


@pytest.mark.parametrize(
    ("workspace", "rows"), [("1KiB", 8), ("0.6 kB", 5), (1.2e3, 10), (sys.maxsize, 43)]
)
def test_a_workspace_is_any_size(workspace, rows, rows_in_backward):
    encoder, predictor, *rest = network()
    differentiate(ops.joint_rnnt_loss, encoder, predictor, *rest, workspace=workspace, skip_below=0)
    assert max(rows_in_backward) == rows

    joint = nn.TransducerJoint(UNITS, CLASSES, workspace=workspace, skip_below=0)
    torch.compiler.reset()
    compiled = torch.compile(joint, backend="eager", fullgraph=True, dynamic=True)
    rows_in_backward.clear()
    compiled(encoder, predictor, *rest[2:]).backward()
    assert max(rows_in_backward) == rows


def test_a_module_refuses_a_bad_size_when_it_is_made():
    with pytest.raises(tw.ArgumentError, match='workspace is "1 lot"'):
        nn.TransducerJoint(UNITS, CLASSES, workspace="1 lot")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"predictor": torch.zeros(3, 6, UNITS)}, "encoder has 4 samples, but predictor has 3"),
        ({"predictor": torch.zeros(4, 6, 5)}, "encoder has 19 hidden units, but predictor has 5"),
        ({"predictor": torch.zeros(4, 5, UNITS)}, "sample 1: target_lengths is 5, so the second"),
        (
            {"encoder": torch.zeros(4, 5, UNITS)},
            "sample 0: logit_lengths is 6, but encoder has only",
        ),
        ({"weight": torch.zeros(UNITS, CLASSES)}, "19 hidden units, but weight has 11"),
        ({"bias": torch.zeros(3)}, "weight has 11 classes, but bias has 3"),
        ({"activation": "elu"}, "activation is 'elu', but must be one of relu, tanh, sigmoid"),
        ({"dropout": 1.5}, "dropout is 1.5, but must be a number from 0 to 1"),
        ({"skip_below": -1}, "skip_below is -1"),
        ({"omega": 0.1}, "omega is 0.1, but only TDT has one"),
        ({"workspace": 119}, "workspace is 119 bytes, but one cell needs 120"),
        ({"workspace": "large"}, 'workspace is "large"'),
        ({"logit_lengths": torch.tensor([6, 0, 4, 3])}, "1 frame\nin a call of joint_rnnt_loss"),
    ],
)
def test_bad_arguments(changes, message):
    names = ["encoder", "predictor", "weight", "bias", "targets", "logit_lengths", "target_lengths"]
    with pytest.raises(tw.ArgumentError, match=re.escape(message)):
        ops.joint_rnnt_loss(**{**dict(zip(names, network(), strict=True)), **changes})


def test_the_example_learns_its_transcripts():
    assert train_transducer.train() == train_transducer.TRANSCRIPTS


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("durations", [None, [0, 1, 2]])
def test_a_gpu_agrees(dtype, durations):
    inputs = network([(50, 20), (33, 70), (41, 0)], 136, 1025)
    inputs[:2] = [x.to(dtype) for x in inputs[:2]]

    def on(device):
        torch.manual_seed(1)
        options = {"dropout": 0.1, "durations": durations, "workspace": 1 << 20}
        return differentiate(ops.joint_rnnt_loss, *(x.to(device) for x in inputs), **options)

    for a, b in zip(on("cuda"), on("cpu"), strict=True):
        error = (a.cpu().float() - b).norm() / b.float().norm()
        assert error < max(4 * torch.finfo(dtype).eps, 2e-5)
