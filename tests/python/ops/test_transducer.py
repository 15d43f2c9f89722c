"""The transducer losses that take logits, and forced alignment."""

import functools
import json
import math
import pathlib
import re

import pytest
import torch
from torch.testing import assert_close

import emulation
import tilewright as tw
from ops.transducer_samples import (
    assert_agree,
    batch,
    constant_cost,
    differentiate,
    every_path,
    real_cells,
    transcripts,
)
from tilewright import _core, nn, ops
from tilewright.ops._executor import Executor

# From the tests of other libraries; each case names its source and licence.
VECTORS = json.loads(pathlib.Path(__file__).with_name("transducer_vectors.json").read_text())
AWKWARD = [(7, 3), (1, 4), (5, 0), (1, 0), (2, 9), (4, 17)]

TDT = {"durations": [2, 0, 1], "sigma": 0.05}
MULTIBLANK = {"big_blank_durations": [3, 2], "sigma": 0.05}
LOSSES = {
    "rnnt": (ops.rnnt_loss, ops.rnnt_loss_reference, {}),
    "tdt": (ops.tdt_loss, ops.tdt_loss_reference, TDT),
    "multiblank": (ops.multiblank_rnnt_loss, ops.multiblank_rnnt_loss_reference, MULTIBLANK),
}
SLOW = pytest.mark.slow


def assert_identical(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def vector_inputs(case):
    labels = torch.tensor(case["labels"], dtype=torch.int64)
    lengths = [torch.tensor(case[name]) for name in ("logit_lengths", "label_lengths")]
    return torch.tensor(case["logits"]), labels, *lengths


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["name"])
@pytest.mark.parametrize("suffix", ["", "_reference"])
def test_published_vectors(case, suffix):
    logits, *integers = vector_inputs(case)
    options = {
        name: case[name] for name in ("blank", "clamp", "durations", "sigma") if name in case
    }
    if case["grads_wrt"] == "log_probs":
        logits, options["fused_log_softmax"] = logits.log_softmax(-1), False
    loss = getattr(ops, ("tdt_loss" if "durations" in case else "rnnt_loss") + suffix)
    costs = loss(logits.requires_grad_(), *integers, reduction="none", **options)
    costs.sum().backward()
    assert_close(costs, torch.tensor(case["expected_costs"]), rtol=0, atol=2e-6)
    assert_close(logits.grad, torch.tensor(case["expected_grads"]), rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    "options",
    [{}, {"blank": 4}, {"blank": -2, "clamp": 0.05}, {"fused_log_softmax": False}],
    ids=str,
)
def test_torchaudio_agrees(options):
    theirs = pytest.importorskip("torchaudio.functional").rnnt_loss
    logits, *integers = batch([(9, 4), (3, 2), (5, 0), (1, 3)], 7, 3)
    inputs = logits.log_softmax(-1), *(x.clamp(min=0).int() for x in integers)
    assert_agree(ops.rnnt_loss, theirs, *inputs, **options)
    assert_close(ops.rnnt_loss(*inputs, **options), theirs(*inputs, **options))


@pytest.mark.usefixtures("every_back_end")
@pytest.mark.parametrize("name", LOSSES)
def test_tiny_lattices_against_every_path(name):
    loss, _, options = LOSSES[name]
    lengths = [(4, 2), (1, 2), (3, 0), (2, 3)]
    logits, targets, *rest = batch(lengths, 7, labels_below=3)

    def paths(x):
        for i, (t, u) in enumerate(lengths):
            yield every_path(x[i, :t, : u + 1], targets[i, :u].tolist(), **options)

    def enumerated(x, reduction):
        scores = [torch.stack([score for score, _ in sample]) for sample in paths(x)]
        return -torch.stack([each.logsumexp(0) for each in scores]).float()

    found = differentiate(loss, logits, targets, *rest, **options)
    assert_close(found, differentiate(enumerated, logits))

    frames, scores = ops.rnnt_align(logits, targets, *rest, **options)
    best = [max(sample) for sample in paths(logits)]
    assert_close(scores, torch.stack([score for score, _ in best]).float())
    assert frames.tolist() == [emitted + [-1] * (3 - len(emitted)) for _, emitted in best]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("classes", [7, 1031])
def test_awkward_sizes_with_fastemit(name, classes):
    loss, reference, options = LOSSES[name]
    inputs = batch(AWKWARD, classes, labels_below=classes - 4)
    assert_agree(loss, reference, *inputs, fastemit_lambda=0.01, **options)


@pytest.mark.parametrize("name", LOSSES)
def test_diagonals_longer_than_one_step(name):
    loss, _, options = LOSSES[name]
    logits, targets, frames, labels = batch([(270, 261)], 7, labels_below=3)
    _, gradient = differentiate(loss, logits, targets, frames, labels, **options)
    # Each label is emitted once, and what its class is not expected to get is its flow.
    tokens = logits[0, :, :, : 7 - len(options.get("durations", ()))].softmax(-1)
    u = torch.arange(261)
    other = (targets[0] + 1) % 3
    occupancy = gradient[0, :, u, other] / tokens[:, u, other]
    emitted = occupancy * tokens[:, u, targets[0]] - gradient[0, :, u, targets[0]]
    assert_close(emitted.sum(0), torch.ones(261))


@pytest.mark.parametrize("name", ["rnnt", *(pytest.param(n, marks=SLOW) for n in list(LOSSES)[1:])])
def test_gradcheck(name):
    loss, _, options = LOSSES[name]
    logits, *integers = batch([(3, 2), (2, 0)], 7, 3, torch.float64)
    assert torch.autograd.gradcheck(
        lambda x: loss(x, *integers, reduction="none", **options), logits.requires_grad_()
    )


@pytest.mark.parametrize(
    ("shape", "cost"),
    [
        ((2, 1024, 2), 704.23656),  # NVIDIA-NeMo/Speech#5929: more labels than a block has threads
        ((1, 1, 5), 3.218876),  # pytorch/audio#3048: one frame
        ((3, 0, 5), 4.828314),  # k2-fsa/k2#1149: no labels
        ((2, 10, 12), 27.420985),  # k2-fsa/fast_rnnt#25: more labels than frames
        ((700, 1100, 3), constant_cost(700, 1100, 3)),
    ],
)
def test_constant_logits_have_a_closed_form(shape, cost):
    t, u, classes = shape
    assert constant_cost(*shape) == pytest.approx(cost, rel=2e-7)
    logits = torch.zeros(1, t, u + 1, classes)
    found, gradient = differentiate(ops.rnnt_loss, logits, *transcripts([(t, u)], classes - 1))
    assert found.item() == pytest.approx(cost, rel=3e-7)
    # A path visits T + U cells, in which a blank is expected 1 / V times; it takes T.
    assert gradient[..., -1].sum().item() == pytest.approx((t + u) / classes - t, rel=1e-5)


@SLOW
@pytest.mark.usefixtures("every_back_end")
@pytest.mark.parametrize("shape", [(2, 1100, 2), (270, 261, 2), (2, 2, 1031)], ids=str)
def test_long_axes_on_every_back_end(shape):
    t, u, classes = shape
    logits = torch.zeros(1, t, u + 1, classes)
    cost, gradient = differentiate(ops.rnnt_loss, logits, *transcripts([(t, u)], classes - 1))
    assert cost.item() == pytest.approx(constant_cost(*shape), rel=3e-7)
    assert gradient[..., -1].sum().item() == pytest.approx((t + u) / classes - t, rel=1e-5)


@SLOW
@pytest.mark.usefixtures("every_back_end")
def test_strided_float16_and_clamp_on_every_back_end():
    logits, *integers = batch(AWKWARD, 7, dtype=torch.float16)
    strided = logits.transpose(0, 3).contiguous().transpose(0, 3)
    assert_agree(ops.rnnt_loss, ops.rnnt_loss_reference, strided, *integers, clamp=0.1)


def test_long_float32_gradients_are_accurate():
    logits, *integers = batch([(1000, 200)], 8)
    narrow, wide = (differentiate(ops.rnnt_loss, x, *integers) for x in (logits, logits.double()))
    assert [narrow[0].dtype, wide[0].dtype] == [torch.float32, torch.float64]
    assert narrow[0].item() == pytest.approx(wide[0].item(), rel=2e-7)
    assert (narrow[1] - wide[1]).norm() < 1e-5 * wide[1].norm()


def test_float64_keeps_its_digits():
    inputs = batch(AWKWARD, 9, dtype=torch.float64)
    found, expected = (differentiate(f, *inputs) for f in LOSSES["rnnt"][:2])
    assert_close(found, expected, rtol=1e-13, atol=1e-13)


def test_a_large_offset_costs_no_digits():
    logits, *integers = batch(AWKWARD, 9)
    assert_agree(ops.rnnt_loss, ops.rnnt_loss_reference, logits + 30000, *integers)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("rnnt", torch.float16),  # HawkAaron/warp-transducer#42
        ("rnnt", torch.bfloat16),  # NVIDIA-NeMo/Speech#15996
        ("tdt", torch.bfloat16),
        pytest.param("multiblank", torch.float16, marks=SLOW),
    ],
    ids=str,
)
def test_16_bit_logits_are_computed_in_float32(name, dtype):
    loss, _, options = LOSSES[name]
    logits, *integers = batch(AWKWARD, 37, 30, dtype)
    costs, gradient = differentiate(loss, logits, *integers, **options)
    wide_costs, wide_gradient = differentiate(loss, logits.float(), *integers, **options)
    assert_identical((costs, gradient), (wide_costs, wide_gradient.to(dtype)))


def test_strides_and_integer_types():  # NVIDIA-NeMo/Speech#5527
    logits, targets, frames, labels = batch(AWKWARD, 21)
    expected = differentiate(ops.rnnt_loss, logits, targets, frames, labels)
    wider = torch.cat([targets, targets], 1).int()
    integers = wider[:, : targets.shape[1]], frames.int().repeat_interleave(2)[::2], labels
    for view in (
        logits.transpose(1, 2).contiguous().transpose(1, 2),
        logits.transpose(0, 3).contiguous().transpose(0, 3),
        torch.cat([logits, logits], 3)[..., :21],
    ):
        assert_identical(differentiate(ops.rnnt_loss, view, *integers), expected)


@pytest.mark.parametrize("name", LOSSES)
def test_padding_is_never_read_and_has_no_gradient(name):  # pytorch/audio#2196
    loss, _, options = LOSSES[name]
    logits, targets, *lengths = batch(AWKWARD, 7, 3)
    costs, gradient = differentiate(loss, logits, targets, *lengths, **options)
    margins = (0, 0, 0, 70, 0, 2)
    padded = torch.nn.functional.pad(logits, margins)
    padded[~real_cells(padded, *lengths)] = math.nan
    targets = torch.nn.functional.pad(targets, (0, 5), value=10**12)
    found = differentiate(loss, padded, targets, *lengths, **options)
    assert_identical(found, (costs, torch.nn.functional.pad(gradient, margins)))
    assert not gradient[~real_cells(logits, *lengths)].any()


def test_an_empty_batch():
    logits, targets, frames, labels = (x[:0] for x in batch([(3, 2)], 5))
    costs, gradient = differentiate(ops.rnnt_loss, logits, targets, frames, labels)
    assert (costs.shape, gradient.shape) == ((0,), logits.shape)


def test_reductions():
    inputs = batch([(4, 3), (2, 0), (3, 2)], 5)
    costs = ops.rnnt_loss(*inputs, reduction="none")
    for reduction, divisor in {"sum": 1, "mean": 3, "mean_batch": 3, "mean_volume": 5}.items():
        assert_close(ops.rnnt_loss(*inputs, reduction=reduction), costs.sum() / divisor)
    assert_close(ops.rnnt_loss(*(x[1:2] for x in inputs), reduction="mean_volume"), costs[1])


def test_mean_per_label_is_parakeets_mean():
    parakeet = pytest.importorskip("transformers.loss.loss_tdt").tdt_loss
    logits, targets, *lengths = batch([(5, 3), (4, 1), (6, 2)], 7, 3)
    integers = targets.clamp(min=0), *lengths
    expected = parakeet(logits[..., :4], logits[..., 4:], *integers, 3, [0, 1, 2], reduction="mean")
    found = ops.tdt_loss(logits, *integers, [0, 1, 2], reduction="mean_per_label")
    torch.testing.assert_close(found, expected)


def test_mean_per_label_counts_no_labels_as_one():
    inputs = batch([(5, 3), (4, 0)], 7)
    a, b = ops.rnnt_loss(*inputs, reduction=None)
    torch.testing.assert_close(ops.rnnt_loss(*inputs, reduction="mean_per_label"), (a / 3 + b) / 2)


@pytest.mark.parametrize("name", LOSSES)
def test_delay_penalty_against_every_path(name):
    loss, reference, options = LOSSES[name]
    logits, targets, frames, labels = inputs = batch([(4, 2), (3, 1)], 7, 2)
    costs, _ = assert_agree(loss, reference, *inputs, **options, delay_penalty=0.3)
    for cost, x, y, t, u in zip(costs, logits, targets, frames.tolist(), labels, strict=True):
        paths = every_path(x[:t, : u + 1], y[:u].tolist(), **options)
        scores = [score + sum(0.3 * ((t - 1) / 2 - i) for i in at) for score, at in paths]
        torch.testing.assert_close(cost, -torch.stack(scores).logsumexp(0).float())


@pytest.mark.parametrize("name", LOSSES)
def test_the_delay_penalty_keeps_float64s_precision(name):
    loss, reference, options = LOSSES[name]
    logits, *rest = batch([(5, 3), (4, 2)], 7, 2)
    costs = [f(logits.double(), *rest, **options, delay_penalty=0.1) for f in (loss, reference)]
    torch.testing.assert_close(*costs, rtol=1e-13, atol=0)


def test_modules_are_called_as_nemo_calls_them():
    inputs = batch([(5, 3), (4, 2)], 7, 2)
    named = dict(zip(["acts", "labels", "act_lens", "label_lens"], inputs, strict=True))
    modules = (nn.RNNTLoss, nn.TDTLoss, nn.MultiblankRNNTLoss)
    for module, (loss, _, options) in zip(modules, LOSSES.values(), strict=True):
        expected = loss(*inputs, **options, delay_penalty=0.1, reduction="none")
        assert_identical(module(**options, delay_penalty=0.1, reduction=None)(**named), expected)
    module = nn.RNNTLoss()
    module.reduction = None  # as NeMo's RNNTLoss does around each call
    assert module(**named).shape == (2,)
    with pytest.raises(tw.ArgumentError, match="logits and acts are the same input"):
        module(inputs[0], **named)
    with pytest.raises(tw.ArgumentError, match="target_lengths is missing"):
        module(*inputs[:3])


def test_fastemit_scales_the_cost_and_the_labels_gradient():
    logits, *integers = batch([(5, 3), (2, 2)], 5)
    options = {"fused_log_softmax": False}
    costs, gradient = differentiate(ops.rnnt_loss, logits, *integers, **options)
    found = differentiate(ops.rnnt_loss, logits, *integers, fastemit_lambda=0.25, **options)
    assert_close(found, (1.25 * costs, gradient * torch.tensor([1.25] * 4 + [1])))
    without_grad = ops.rnnt_loss(logits, *integers, -1, -1, "none", False, fastemit_lambda=0.25)
    assert_identical(without_grad, found[0])


@pytest.mark.parametrize("name", ["rnnt", "tdt"])
def test_clamp_has_both_bounds_and_comes_before_the_reduction(name):
    loss, _, options = LOSSES[name]
    logits, *integers = batch([(5, 3), (4, 2)], 7, 3)
    logits.requires_grad_()
    (free,) = torch.autograd.grad(loss(logits, *integers, reduction="sum", **options), logits)
    (found,) = torch.autograd.grad(-64 * loss(logits, *integers, clamp=0.05, **options), logits)
    tokens = free[..., : 7 - len(options.get("durations", ()))]
    assert tokens.min() < -0.05 < 0.05 < tokens.max()
    tokens.clamp_(-0.05, 0.05)
    assert_close(found, -32 * free)


def test_omega_draws_plain_rnnt_from_pytorchs_generator():
    logits, *integers = batch([(5, 3), (4, 2)], 7, 3)
    plain = differentiate(lambda x, **k: ops.rnnt_loss(x[..., :4], *integers, **k), logits)
    assert_identical(differentiate(ops.tdt_loss, logits, *integers, omega=1.0, **TDT), plain)

    module = nn.TDTLoss(omega=0.25, **TDT)

    def draws():
        torch.manual_seed(1)
        return [module(logits, *integers) == plain[0].mean() for _ in range(200)]

    first = draws()
    assert 30 < sum(first) < 70
    assert draws() == first
    module.eval()
    assert not any(draws())


@pytest.mark.usefixtures("every_back_end")
def test_no_path_and_nan_stay_in_their_samples():
    logits, *integers = batch([(3, 2)] * 4, 5)
    clean = differentiate(ops.rnnt_loss, logits, *integers)
    logits[1, 1, :, -1] = -math.inf  # no blank leaves frame 1
    logits[2, 1, 1, 0] = math.nan
    costs, gradient = differentiate(ops.rnnt_loss, logits, *integers)
    assert costs[1] == math.inf
    assert not gradient[1].any()
    assert costs[2].isnan()
    assert gradient[2].isnan().all()
    assert_identical([costs[::3], gradient[::3]], [x[::3] for x in clean])
    frames, scores = ops.rnnt_align(logits, *integers)
    assert (frames[1:3] == -1).all()
    assert_close(scores[1:3], -costs[1:3], equal_nan=True)


def test_durations_that_cannot_land_on_the_last_frame():
    logits, *integers = batch([(5, 1), (4, 1)], 6, 3)
    costs, gradient = assert_agree(ops.tdt_loss, ops.tdt_loss_reference, logits, *integers, [0, 2])
    assert costs.isinf().tolist() == [True, False]
    assert not gradient[0].any()
    ops.tdt_loss(logits.requires_grad_(), *integers, [0, 2]).square().backward()
    assert not logits.grad[0].any()  # even where the gradient from above is infinite


def test_forbidden_classes_and_ignored_samples():
    logits, *integers = batch([(5, 3), (4, 2)], 7, 3)
    logits[0, :2, :, :3] = -math.inf  # no label before frame 2
    assert_agree(ops.rnnt_loss, ops.rnnt_loss_reference, logits, *integers)
    logits[1] = math.nan
    costs = ops.rnnt_loss(logits.requires_grad_(), *integers, reduction="none")
    costs[costs.isfinite()].sum().backward()
    assert logits.grad.isfinite().all()


def test_a_cost_too_large_to_have_digits_leaves_the_gradient_finite():
    logits, *integers = batch([(30, 20)] * 16, 5)
    costs, gradient = differentiate(ops.rnnt_loss, 1e25 * logits.double(), *integers)
    assert costs.isfinite().all()
    assert gradient.isfinite().all()


def test_ties_align_labels_early():
    frames, _ = ops.rnnt_align(torch.zeros(1, 4, 3, 2), *transcripts([(4, 2)], 1))
    assert frames.tolist() == [[0, 0]]


def test_results_repeat_whatever_the_threads():  # HawkAaron/warp-transducer#72
    logits, *integers = batch([(60, 20), (45, 33), (50, 8)], 100)
    loss = ops.rnnt_loss(logits.requires_grad_(), *integers)
    (first,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert_identical(torch.autograd.grad(loss, logits)[0], first)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        again = ops.rnnt_loss(logits, *integers)
        assert_identical((again, *torch.autograd.grad(again, logits)), (loss, first))
    finally:
        torch.set_num_threads(threads)


def test_memory_is_one_gradient_and_a_little_a_cell():  # NVIDIA-NeMo/Speech#11144
    logits, *integers = batch([(40, 20)] * 2, 512)

    def allocated(call):
        with torch.profiler.profile(profile_memory=True) as profile:
            call()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    def loss():
        return ops.rnnt_loss(logits.requires_grad_(), *integers)

    little = 48 * logits[..., 0].numel()
    assert allocated(loss) < little
    assert logits.nbytes <= allocated(lambda: loss().backward()) < logits.nbytes + little


@SLOW
@pytest.mark.parametrize(
    ("shape", "cost"),
    [
        ((33, 256, 64, 4096), 2497.9563),  # pytorch/audio#3736
        ((128, 256, 129, 1024), 2420.8122),  # HawkAaron/warp-transducer#95
    ],
)
def test_more_than_2_to_the_31_elements(shape, cost):
    samples, frames, columns, classes = shape
    # The second is expanded, since its gradient alone is 8 GiB.
    stored = shape if samples == 33 else (1, *shape[1:])
    logits = torch.ones(stored, dtype=torch.float16).expand(shape).requires_grad_()
    integers = transcripts([(frames, columns - 1)] * samples, 1)
    costs = ops.rnnt_loss(logits, *integers, reduction="none")
    assert_close(costs, torch.full((samples,), cost))
    (gradient,) = torch.autograd.grad(costs.sum(), logits)
    assert gradient[0, -1, -1, -1].item() == pytest.approx(1 / classes - 1, abs=5e-4)
    assert torch.equal(gradient[0], gradient[-1])


def changed(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


GOOD = {
    "logits": torch.zeros(2, 3, 3, 7),
    "targets": torch.tensor([[0, 1, 1], [2, 0, -1]]),
    "logit_lengths": torch.tensor([3, 2]),
    "target_lengths": torch.tensor([1, 2]),
}
BAD_SAMPLES = [
    ("logit_lengths", 1, 0, "sample 1: logit_lengths is 0, but a sample needs at least 1 frame"),
    ("logit_lengths", 1, -3, "sample 1: logit_lengths is -3"),
    ("logit_lengths", 1, 2**32 + 1, "sample 1: logit_lengths is 4294967297, but logits has only 3"),
    ("target_lengths", 0, -1, "sample 0: target_lengths is -1, but must not be negative"),
    ("target_lengths", 0, 4, "sample 0: target_lengths is 4, but targets has only 3"),
    # HawkAaron/warp-transducer#72
    ("target_lengths", 0, 3, "sample 0: target_lengths is 3, so the third axis of logits must be"),
    ("targets", (1, 1), 7, "sample 1: label 1 is 7, which is outside the 7 classes"),
    ("targets", (0, 0), -1, "sample 0: label 0 is -1, which is outside the 7 classes"),
    ("targets", (1, 0), 6, "sample 1: label 0 is 6, which is the blank"),
]


@pytest.mark.parametrize(("name", "index", "value", "message"), BAD_SAMPLES)
def test_a_bad_sample_is_named(name, index, value, message, monkeypatch):
    inputs = {**GOOD, name: changed(GOOD[name], index, value)}
    with pytest.raises(tw.ArgumentError, match="^" + re.escape(message)):
        ops.rnnt_loss(**inputs)

    # On a GPU that error comes later. Until then the sample costs NaN, and does no harm.
    monkeypatch.setattr(_core.transducer, "refuse_bad_samples", lambda *_: None)
    costs, gradient = differentiate(ops.rnnt_loss, *inputs.values())
    bad = index if isinstance(index, int) else index[0]
    assert costs[bad].isnan()
    assert not gradient[bad].any()
    expected = differentiate(ops.rnnt_loss, *GOOD.values())
    assert_identical([costs[1 - bad], gradient[1 - bad]], [x[1 - bad] for x in expected])


@pytest.mark.parametrize(
    ("function", "options"),
    [*((loss, options) for loss, _, options in LOSSES.values()), (ops.rnnt_align, {})],
)
def test_a_samples_error_names_the_function_that_was_called(function, options):
    with pytest.raises(tw.ArgumentError) as raised:
        function(**{**GOOD, "logit_lengths": torch.tensor([3, 4])}, **options)
    assert str(raised.value).splitlines() == [
        "sample 1: logit_lengths is 4, but logits has only 3 frames",
        f"in a call of {function.__name__}",
    ]


def test_on_a_gpu_a_bad_sample_is_checked_last_and_names_no_kernel(double, monkeypatch):
    def launch(name, kernel, *arguments):
        order.append(name)
        emulation.run(kernel, *arguments) if name == "refuse_bad_samples" else kernel(*arguments)

    order = []
    for name in ("load_samples", "score", "sweep_forward", "refuse_bad_samples"):
        kernel = getattr(_core.transducer, name)
        monkeypatch.setattr(_core.transducer, name, functools.partial(launch, name, kernel))
    monkeypatch.setattr(Executor, "on_gpu", lambda _: True)
    with pytest.raises(tw.ArgumentError) as raised:
        ops.rnnt_loss(**{**GOOD, "logit_lengths": torch.tensor([3, 4])})
    assert order == ["load_samples", "score", "sweep_forward", "refuse_bad_samples"]
    assert str(raised.value).splitlines() == [
        "sample 1: logit_lengths is 4, but logits has only 3 frames",
        "in an earlier call of a transducer loss or alignment on cuda:0",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blank": 7}, "blank is 7, which is outside the 7 classes"),  # warp-transducer#21
        ({"blank": -8}, "blank is -8, which is outside the 7 classes"),
        ({"blank": 1.0}, "blank is 1.0, but must be a whole number"),
        ({"logits": torch.zeros(2, 3, 7)}, "logits has shape (2, 3, 7), but must be (B, T, U + 1,"),
        ({"logits": torch.zeros(2, 0, 3, 7)}, "logit_lengths is 3, but logits has only 0 frames"),
        ({"logits": torch.zeros(2, 3, 0, 7)}, "must be at least U + 1 = 2, but it is 0"),
        ({"logits": torch.zeros(2, 3, 3, 0)}, "there are 0 classes"),
        ({"logits": torch.zeros(2, 3, 3, 7).long()}, "logits is torch.int64, but must be float"),
        ({"targets": torch.zeros(2, 3)}, "targets is torch.float32, but must be int32 or int64"),
        ({"targets": [[0], [0]]}, "targets is a list"),
        ({"targets": torch.zeros(3, 2).long()}, "logits has 2 samples, but targets has 3"),
        ({"target_lengths": torch.ones(1).long()}, "2 samples, but target_lengths has 1"),
        ({"target_lengths": torch.ones(2).long().to("meta")}, "but target_lengths on meta"),
        ({"fused_log_softmax": None}, "fused_log_softmax is None, but must be True or False"),
        ({"reduction": "average"}, "reduction is 'average', but must be one of mean, sum, none"),
        ({"fastemit_lambda": -0.1}, "fastemit_lambda is -0.1"),
        ({"delay_penalty": math.nan}, "delay_penalty is nan, but must be finite"),
        ({"clamp": math.nan}, "clamp is NaN"),
        ({"clamp": None}, "clamp is None, but must be a number"),
        ({"durations": []}, "durations is [], but no path can end without a positive one"),
        ({"durations": [0]}, "durations is [0], but no path can end without a positive one"),
        ({"durations": [1, -2]}, "durations is [1, -2], but each must be at least 0"),
        ({"durations": [1, 1]}, "durations is [1, 1], but must not hold 1 twice"),
        ({"durations": [0.5]}, "a duration is 0.5, but must be a whole number"),
        ({"durations": torch.ones(1)}, "a duration is tensor(1.), but must be a whole number"),
        ({"durations": 4}, "durations is 4, but must be a list"),
        ({"durations": range(7)}, "there are 7 classes, but the blank and 7 durations need"),
        ({"durations": range(4)}, "sample 1: label 0 is 2, which is the blank"),
        ({"durations": [1], "blank": 6}, "blank is 6, which is outside the 6 classes"),
        ({"durations": [1], "omega": 2}, "omega is 2, but must be a number from 0 to 1"),
        ({"durations": [1], "sigma": math.inf}, "sigma is inf, but must be finite"),
        ({"big_blank_durations": [2, 1]}, "is [2, 1], but each must be at least 2"),
        ({"big_blank_durations": [2], "blank": 0}, "big blanks need the classes just below it"),
        ({"big_blank_durations": [2], "blank": 3}, "sample 1: label 0 is 2, which is a big blank"),
    ],
)
def test_bad_arguments(changes, message):
    name = "tdt" if "durations" in changes else "rnnt"
    loss = LOSSES["multiblank" if "big_blank_durations" in changes else name][0]
    with pytest.raises(tw.ArgumentError, match=re.escape(message)):
        loss(**{**GOOD, **changes})


def test_modules_are_their_functions():
    inputs = batch([(5, 3), (4, 2)], 7, 2)
    common = {"blank": -2, "reduction": "sum", "fastemit_lambda": 0.5}
    modules = (nn.RNNTLoss, nn.TDTLoss, nn.MultiblankRNNTLoss)
    for module, (loss, _, options) in zip(modules, LOSSES.values(), strict=True):
        assert_identical(module(**options, **common)(*inputs), loss(*inputs, **options, **common))
    assert repr(nn.RNNTLoss(0, 2.0, "none", False)) == (
        "RNNTLoss(blank=0, clamp=2.0, reduction='none', fused_log_softmax=False, "
        "fastemit_lambda=0.0)"
    )


def test_under_compile_autocast_and_checkpointing():
    logits, *integers = batch([(5, 3), (4, 2)], 7, 3)
    module = nn.TDTLoss(omega=0.5, reduction="mean_volume", **TDT)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)

    def checkpointed(*inputs):
        return torch.utils.checkpoint.checkpoint(module, *inputs, use_reentrant=False)

    def steps(function):
        torch.manual_seed(0)
        losses = [function(logits.requires_grad_(), *integers) for _ in range(6)]
        return torch.stack(losses), [torch.autograd.grad(loss, logits) for loss in losses]

    expected = steps(module)
    assert len(expected[0].unique()) == 2
    for function in (compiled, checkpointed, torch.autocast("cpu")(module)):
        assert_identical(steps(function), expected)


def test_meta_tensors_and_second_derivatives():
    inputs = batch([(5, 3), (4, 2)], 7)
    costs, gradient = differentiate(ops.rnnt_loss, *(x.to("meta") for x in inputs))
    assert (costs.shape, gradient.shape) == ((2,), (2, 5, 4, 7))
    loss = ops.rnnt_loss(inputs[0].requires_grad_(), *inputs[1:])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(loss, inputs[0], create_graph=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("lengths_on", ["cpu", "cuda"])
def test_a_gpu_agrees_and_is_not_waited_for(name, lengths_on):
    loss, _, options = LOSSES[name]
    logits, targets, *lengths = batch([*AWKWARD, (3, 1100), (300, 280)], 40, 30)
    expected = differentiate(loss, logits, targets, *lengths, **options)
    inputs = logits.cuda(), targets.cuda(), *(x.to(lengths_on) for x in lengths)
    assert_close(differentiate(loss, *inputs, **options), expected, check_device=False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss(inputs[0].requires_grad_(), *inputs[1:], **options).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_gpu_reports_a_bad_sample_later():
    inputs = {**GOOD, "logit_lengths": torch.tensor([3, 4])}
    costs = ops.rnnt_loss(*(x.cuda() for x in inputs.values()), reduction="none")
    assert costs.isnan().tolist() == [False, True]
    with pytest.raises(tw.ArgumentError, match="sample 1: logit_lengths is 4"):
        tw.synchronize()
