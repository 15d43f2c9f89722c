"""Pruned RNN-T: the simple loss, its windows, and the losses inside them."""

import itertools
import json
import math
import pathlib
import re

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
from ops.transducer_samples import assert_agree, differentiate, every_path, transcripts
from tilewright import _core, nn, ops
from tilewright.ops import pruned

CASES = json.loads(pathlib.Path(__file__).with_name("pruned_vectors.json").read_text())["cases"]
LENGTHS = [(7, 5), (3, 4), (4, 0), (6, 2)]


def boundary_of(frames, labels):
    return torch.stack([0 * frames, 0 * frames, labels, frames], 1)


def simple_inputs(lengths=LENGTHS, classes=11, dtype=torch.float32):
    """lm, am, symbols, the blank and the boundary."""
    symbols, frames, labels = transcripts(lengths, classes - 1)
    lm, am = (2 * torch.randn(len(lengths), n.max(), classes) for n in (labels + 1, frames))
    return [lm.to(dtype), am.to(dtype), symbols, classes - 1, boundary_of(frames, labels)]


def smoothed(lm, am, symbols, blank, boundary, lm_only=0.0, am_only=0.0, **options):
    return pruned.rnnt_loss_smoothed(lm, am, symbols, blank, lm_only, am_only, boundary, **options)


def plain_smoothed(lm, am, symbols, blank, boundary, lm_only=0.0, am_only=0.0, **options):
    """The definition, with every cell's log-probabilities in float64."""
    dtype, lm, am = torch.promote_types(lm.dtype, torch.float32), lm.double(), am.double()
    scores = (1 - lm_only - am_only) * (am[:, :, None] + lm[:, None]).log_softmax(-1)
    if lm_only:
        scores = scores + lm_only * lm.log_softmax(-1)[:, None]
    if am_only:
        unigram = lm.softmax(-1).mean((0, 1))
        scores = scores + am_only * (am + unigram.log()).log_softmax(-1)[:, :, None]
    batch = scores, symbols, boundary[:, 3], boundary[:, 2], blank
    return ops.rnnt_loss_reference(*batch, fused_log_softmax=False, **options).to(dtype)


def windows_for(lengths, size):
    """Windows that follow random logits, and the transcripts."""
    _, _, symbols, _, boundary = inputs = simple_inputs(lengths, 4)
    _, occupancies = smoothed(*inputs, return_grad=True)
    ranges = pruned.get_rnnt_prune_ranges(*occupancies, boundary, size)
    return ranges, [symbols, boundary[:, 3], boundary[:, 2]]


def network(ranges, symbols, units=19, classes=11):
    states = [torch.randn(len(ranges), n, units) for n in (ranges.shape[1], symbols.shape[1] + 1)]
    return [*states, torch.randn(classes, units) / units**0.5, torch.randn(classes)]


def unfused(encoder, predictor, weight, bias, symbols, frames, labels, ranges, **options):
    logits = torch.add(*pruned.do_rnnt_pruning(encoder, predictor, ranges)).relu() @ weight.T + bias
    boundary = boundary_of(frames, labels)
    return pruned.rnnt_loss_pruned(logits, symbols, ranges, -1, boundary, **options)


def check_vectors(case):
    given = {name: torch.tensor(value) for name, value in case.items()}
    am, lm = given["am"].requires_grad_(), given["lm"].requires_grad_()
    shared = {name: case[name] for name in ("termination_symbol", "delay_penalty")}
    shared |= {"symbols": given["symbols"], "boundary": given["boundary"], "reduction": "none"}

    def check(name, costs):
        expected = [given[f"{name}_{part}"] for part in ("costs", "grad_am", "grad_lm")]
        found = [costs, *torch.autograd.grad(costs.sum(), [am, lm])]
        assert_close(found, expected, rtol=1e-5, atol=1e-5)

    scales = {name: case[name] for name in ("lm_only_scale", "am_only_scale")}
    costs, (px, py) = pruned.rnnt_loss_smoothed(lm, am, **scales, **shared, return_grad=True)
    check("smoothed", costs)
    assert_close([px, py], [-given["px_grad"], -given["py_grad"]], rtol=1e-5, atol=1e-5)
    # The file's windows were chosen from the negated occupancies: see its note.
    ranges = pruned.get_rnnt_prune_ranges(-px, -py, given["boundary"], case["s_range"])
    assert_close(ranges, given["ranges"])
    logits = 2 * torch.add(*pruned.do_rnnt_pruning(am, lm, ranges)).tanh()
    check("pruned", pruned.rnnt_loss_pruned(logits, ranges=ranges, **shared))


@pytest.mark.parametrize("case", CASES)
def test_the_vectors_of_fast_rnnt(case):
    check_vectors(case)


@pytest.mark.usefixtures("every_back_end")
def test_a_vector_on_every_back_end():
    check_vectors(CASES[1])


@pytest.mark.parametrize("scales", [(0, 0), (0.25, 0), (0.1, 0.2), (0, 1)])
def test_the_smoothed_loss_is_its_definition(scales):
    assert_agree(smoothed, plain_smoothed, *simple_inputs(), *scales, delay_penalty=0.1)


def test_sizes_beyond_one_tile():
    inputs = simple_inputs([(70, 3), (3, 66)], 131)
    found, expected = (differentiate(f, *inputs, 0.25, 0.1) for f in (smoothed, plain_smoothed))
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() < 1e-5 * b.norm()


def test_the_simple_loss_without_a_boundary_is_the_full_loss():
    lm, am, symbols, blank, boundary = simple_inputs([(5, 3)] * 2)
    expected = ops.rnnt_loss(am[:, :, None] + lm[:, None], symbols, boundary[:, 3], boundary[:, 2])
    assert_close(pruned.rnnt_loss_simple(lm, am, symbols, blank), expected)


def check_disagreement(nats, dtype, tolerance):
    lm, am, *rest = simple_inputs(dtype=dtype)
    am[:, ::2, 0] += nats
    lm[:, 1::2, 0] -= nats
    lm[:, 1::2, 1] += nats
    am[:, ::2, 1] -= nats
    found, expected = (differentiate(f, lm, am, *rest, 0.25) for f in (smoothed, plain_smoothed))
    assert_close(found, expected, rtol=tolerance, atol=tolerance)


# Logits of n nats are themselves rounded by n * 6e-8 in float32.
@pytest.mark.parametrize("nats", [20, 39, 45, 100, 1000])
def test_am_and_lm_may_disagree_by_any_amount(nats):
    check_disagreement(nats, torch.float32, 1e-6 * nats)


@pytest.mark.slow
@pytest.mark.parametrize("nats", [1, 100, 495, 550, 5000])
def test_float64_keeps_its_digits(nats):
    check_disagreement(nats, torch.float64, 1e-10)


@pytest.mark.usefixtures("every_back_end")
def test_disagreement_on_every_back_end():
    check_disagreement(200, torch.float32, 2e-4)


@pytest.mark.slow
def test_16_bit_and_strided_inputs():
    lm, am, symbols, blank, boundary = simple_inputs(dtype=torch.bfloat16)
    am = am.transpose(0, 1).contiguous().transpose(0, 1)
    assert_agree(smoothed, plain_smoothed, lm, am, symbols.int(), blank, boundary.int(), 0.2, 0.1)


def test_padding_nan_and_forbidden_classes_stay_where_they_are():
    lm, am, symbols, *rest = simple_inputs()
    am[3, :, symbols[3, 0]] = -math.inf
    clean = differentiate(smoothed, lm, am, symbols, *rest, 0.25)
    assert clean[0].isinf().tolist() == [False, False, False, True]
    assert not any(x[3].any() or x.isnan().any() for x in clean[1:])
    am[1, 3:] = lm[2, 1:] = am[0, 0, 0] = math.nan
    found = differentiate(smoothed, lm, am, symbols, *rest, 0.25)
    assert all(x[0].isnan().any() for x in found)
    assert_close([x[1:] for x in found], [x[1:] for x in clean], rtol=0, atol=0)
    assert not found[2][1, 3:].any()


def test_a_class_that_lm_always_forbids():
    lm, am, symbols, *rest = simple_inputs()
    symbols[symbols == 0] = 1
    results = []
    for logit in (-math.inf, -200):
        lm[..., 0] = logit
        results.append(differentiate(smoothed, lm, am, symbols, *rest, 0.1, 0.1))
    assert_close(*results)


def plain_windows(px, py, labels, frames, size):
    """The three steps of the paper, for one sample."""
    below = torch.cat([0 * py[:1], px[:, :-1]])
    worth = torch.stack([py[p : p + size].sum(0) - below[p] for p in range(len(py) - size + 1)])
    starts = worth.argmax(0).tolist()
    starts[frames - 1 :] = [max(labels - size + 1, 0)] * (len(starts) - frames + 1)
    starts = [min(starts[t:]) for t in range(len(starts))]
    for t in reversed(range(len(starts) - 1)):
        starts[t] = max(starts[t], starts[t + 1] - size + 1)
    return [min(start, (size - 1) * t) for t, start in enumerate(starts)]


@pytest.mark.parametrize("size", [3, 5, 12, 99])
def test_windows_follow_the_paper_and_leave_a_path(size):
    lengths = [(70, 20), (9, 17), (5, 0), (33, 1)]
    px, py = torch.randint(99, (4, 20, 71)).float(), torch.randint(99, (4, 21, 70)).float()
    symbols, frames, labels = transcripts(lengths, 3)
    boundary = boundary_of(frames, labels)
    ranges, size = pruned.get_rnnt_prune_ranges(px, py, boundary, size), min(size, 21)
    starts = [plain_windows(px[i], py[i], u, t, size) for i, (t, u) in enumerate(lengths)]
    assert_close(ranges, torch.tensor(starts)[..., None] + torch.arange(size))
    logits = torch.zeros(*ranges.shape, 4)
    assert pruned.rnnt_loss_pruned(logits, symbols, ranges, 3, boundary).isfinite()


def test_narrow_windows_are_widened():  # k2-fsa/fast_rnnt#25
    with pytest.warns(UserWarning, match="s_range is 3, .* windows have 6 columns"):
        ranges, (symbols, *_) = windows_for([(2, 10)], 3)
    cost = pruned.rnnt_loss_pruned(torch.zeros(1, 2, 6, 12), symbols, ranges, 11)
    assert_close(cost, torch.tensor(12 * math.log(12)))  # one path is left


def test_the_pruned_loss_sums_the_paths_in_its_windows():
    ranges, (symbols, frames, labels) = windows_for(LENGTHS, 3)
    full = torch.randn(4, 7, 6, 5)
    logits = full.gather(2, ranges[..., None].expand(-1, -1, -1, 5))
    boundary = boundary_of(frames, labels)
    costs = pruned.rnnt_loss_pruned(logits, symbols, ranges, 4, boundary, reduction="none")
    for i, (t, u) in enumerate(LENGTHS):
        scores = []
        for score, at in every_path(full[i, :t, : u + 1], symbols[i, :u].tolist()):
            ends = [0, *(sum(frame <= now for frame in at) for now in range(t))]
            spans = zip(ranges[i].tolist(), itertools.pairwise(ends), strict=False)
            scores += [score] * all(a in window and b in window for window, (a, b) in spans)
        assert_close(costs[i], -torch.stack(scores).logsumexp(0).float())


def fused_agrees(ranges, integers, workspace=None, skip_below=1e-8, **options):
    def fused(*inputs, **options):
        return ops.joint_rnnt_loss(*inputs, workspace=workspace, skip_below=skip_below, **options)

    inputs = [*network(ranges, integers[0]), *integers]
    reference = ops.joint_rnnt_loss_reference
    return inputs, assert_agree(fused, reference, *inputs, ranges=ranges, **options)


@pytest.mark.usefixtures("every_back_end")
def test_the_fused_joint_takes_windows():
    ranges, integers = windows_for(LENGTHS, 3)
    inputs, found = fused_agrees(ranges, integers, workspace=2000, delay_penalty=0.2)
    assert_close(differentiate(unfused, *inputs, ranges, delay_penalty=0.2), found)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"durations": [0, 1, 2]}, {"big_blank_durations": [2]}])
def test_windows_on_the_other_lattices(options):
    fused_agrees(*windows_for(LENGTHS, 3), **options, activation="silu")


def test_only_the_windows_get_logits(monkeypatch):
    def counted(*arguments):
        rows.append(len(arguments[-1]))
        kernel(*arguments)

    rows, kernel = [], _core.transducer.activate
    monkeypatch.setattr(_core.transducer, "activate", counted)
    fused_agrees(*windows_for(LENGTHS, 3), skip_below=0)
    assert rows == [sum(t * min(u + 1, 3) for t, u in LENGTHS)] * 2


def test_a_window_of_all_columns_is_the_full_loss():
    ranges, integers = windows_for(LENGTHS, 6)
    inputs = [*network(ranges, integers[0]), *integers]
    full = differentiate(ops.joint_rnnt_loss, *inputs)
    assert_close(differentiate(ops.joint_rnnt_loss, *inputs, ranges=ranges), full, rtol=0, atol=0)
    assert_close(differentiate(unfused, *inputs, ranges), full)
    assert_close(ops.joint_rnnt_align(*inputs, ranges=ranges), ops.joint_rnnt_align(*inputs))


def odd_windows():
    """The first sample's go back, the third's miss its only column, and padding is rubbish."""
    ranges, integers = windows_for(LENGTHS, 3)
    ranges[0] = torch.tensor([0, 2, 1, 0, 2, 3, 3])[:, None] + torch.arange(3)
    ranges[2, 1] += 1
    ranges[1, 3:] = -7
    ranges[3, 2:5] = torch.arange(2, 5)
    return ranges, integers


def test_windows_that_leave_no_path():
    ranges, integers = odd_windows()
    inputs, found = fused_agrees(ranges, integers, workspace=500)
    assert found[0].isinf().tolist() == [False, False, True, False]
    assert not found[1][2].any()
    assert not found[2][2].any()
    assert_close(differentiate(unfused, *inputs, ranges.clamp(min=0)), found)


@pytest.mark.parametrize("workspace", [None, 240, 1000])
def test_a_hooked_layer_takes_windows(workspace):
    ranges, integers = odd_windows()
    joint = nn.TransducerJoint(19, 11, reduction="none", workspace=workspace, delay_penalty=0.1)
    states = [x.requires_grad_() for x in network(ranges, integers[0])[:2]]

    def results():
        costs = joint(*states, *integers, ranges=ranges)
        gradients = torch.autograd.grad(costs.sum(), [*states, *joint.parameters()])
        return costs, gradients, joint.align(*states, *integers, ranges=ranges)

    expected = results()
    joint.output.register_forward_hook(lambda *_: None)
    assert_close(results(), expected)
    assert joint(*(x[:0] for x in (*states, *integers)), ranges=ranges[:0]).shape == (0,)
    with pytest.raises(tw.ArgumentError, match="sample 0: the window of frame 0 holds 9"):
        joint(*states, *integers, ranges=ranges + 9)


def icefall_step(lm, am, weight, symbols, boundary):
    simple, occupancies = smoothed(lm, am, symbols, -1, boundary, 0.25, 0.1, return_grad=True)
    ranges = pruned.get_rnnt_prune_ranges(*occupancies, boundary, 3)
    batch = am, lm, weight, weight[0], symbols, boundary[:, 3], boundary[:, 2]
    return simple + unfused(*batch, ranges) + ops.joint_rnnt_loss(*batch, ranges=ranges)


def test_under_compile_and_checkpointing_and_on_empty_batches():
    lm, am, symbols, _, boundary = simple_inputs()
    floats = [x.requires_grad_() for x in (lm, am, torch.randn(11, 11))]

    def results(function, *first, **options):
        loss = function(*first, *floats, symbols, boundary, **options)
        return loss, torch.autograd.grad(loss, floats)

    expected = results(icefall_step)
    assert_close(results(torch.compile(icefall_step, backend="aot_eager")), expected)
    checkpoint = torch.utils.checkpoint.checkpoint
    assert_close(results(checkpoint, icefall_step, use_reentrant=False), expected)
    empty = icefall_step(lm[:0], am[:0], floats[2], symbols[:0], boundary[:0])
    assert not any(x.any() for x in torch.autograd.grad(empty, floats))
    assert icefall_step(*(x.to("meta") for x in (*floats, symbols, boundary))).shape == ()


def test_no_labels_at_all():  # k2-fsa/k2#1149
    zeros, symbols = torch.zeros(1, 3, 5), torch.zeros(1, 0, dtype=torch.int64)
    cost, occupancies = pruned.rnnt_loss_simple(zeros[:, :1], zeros, symbols, 0, return_grad=True)
    ranges = pruned.get_rnnt_prune_ranges(*occupancies, None, 5)
    found = cost, pruned.rnnt_loss_pruned(zeros[:, :, None], symbols, ranges, 0)
    assert_close(torch.stack(found), torch.full((2,), 3 * math.log(5)))


def calls(boundary=((0, 0, 2, 3), (0, 0, 1, 2)), window=(0, 1), blank=0, **options):
    """Each function, on two samples. `window` is the second sample's second."""
    am, lm, symbols = torch.zeros(2, 3, 5), torch.zeros(2, 3, 5), torch.ones(2, 2).long()
    ranges, boundary = torch.tensor([[[0, 1], [1, 2], [1, 2]]] * 2), torch.tensor(boundary)
    ranges[1, 1] = torch.tensor(window)
    px, py, logits = torch.zeros(2, 2, 4), torch.zeros(2, 3, 3), torch.zeros(2, 3, 2, 5)
    joint = am, lm, torch.zeros(5, 5), None, symbols, torch.tensor([3, 2]), torch.tensor([2, 1])
    size = options.pop("s_range", 2)
    return {
        "rnnt_loss_simple": lambda: pruned.rnnt_loss_simple(
            lm, am, symbols, blank, boundary, **options
        ),
        "rnnt_loss_smoothed": lambda: smoothed(lm, am, symbols, blank, boundary, **options),
        "get_rnnt_prune_ranges": lambda: pruned.get_rnnt_prune_ranges(px, py, boundary, size),
        "do_rnnt_pruning": lambda: pruned.do_rnnt_pruning(am, lm, ranges),
        "rnnt_loss_pruned": lambda: pruned.rnnt_loss_pruned(
            logits, symbols, ranges, blank, boundary, **options
        ),
        "joint_rnnt_loss": lambda: ops.joint_rnnt_loss(*joint, ranges=ranges),
    }


@pytest.mark.parametrize("name", ["rnnt_loss_simple", "get_rnnt_prune_ranges", "rnnt_loss_pruned"])
@pytest.mark.parametrize(
    "row", [(0, 0, 3, 2), (0, 0, 1, 4), (0, 0, -1, 2), (0, 0, 1, 0), (1, 0, 1, 2), (0, 1, 1, 2)]
)
def test_a_bad_boundary_names_its_sample(name, row):
    with pytest.raises(tw.ArgumentError) as raised:
        calls(boundary=[(0, 0, 2, 3), row])[name]()
    assert str(raised.value).splitlines() == [
        f"sample 1: boundary is {row}, but must be (0, 0, labels, frames), with 0 to 2 labels and "
        "1 to 3 frames",
        f"in a call of {name}",
    ]


@pytest.mark.parametrize("name", ["do_rnnt_pruning", "rnnt_loss_pruned", "joint_rnnt_loss"])
@pytest.mark.parametrize(("window", "bad"), [((2, 3), 3), ((-1, 0), -1)])
def test_a_window_outside_the_lattice_names_its_sample(name, window, bad):
    message = f"^sample 1: the window of frame 1 holds {bad}, but .* 0 to 2\nin a call of {name}$"
    with pytest.raises(tw.ArgumentError, match=message):
        calls(window=window)[name]()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("rnnt_loss_pruned", {"window": (0, 2)}, "holds 2 in place of 1, but its columns must be"),
        ("rnnt_loss_pruned", {"rnnt_type": "modified"}, "rnnt_type is 'modified', but only"),
        ("rnnt_loss_simple", {"rnnt_type": "constrained"}, "rnnt_type is 'constrained'"),
        ("rnnt_loss_simple", {"blank": 1}, "sample 0: label 0 is 1, which is the blank"),
        ("rnnt_loss_simple", {"blank": 5}, "blank is 5, which is outside the 5 classes"),
        ("rnnt_loss_simple", {"boundary": [(2, 3), (1, 2)]}, "(2, 2), but must be (B, 4)"),
        ("rnnt_loss_simple", {"reduction": "max"}, "reduction is 'max'"),
        ("rnnt_loss_smoothed", {"lm_only": 2}, "lm_only_scale is 2, but must be a number from"),
        ("get_rnnt_prune_ranges", {"s_range": 0}, "s_range is 0, but must be at least 1"),
        ("get_rnnt_prune_ranges", {"s_range": 2.0}, "s_range is 2.0, but must be a whole number"),
    ],
)
def test_bad_arguments(name, changes, message):
    with pytest.raises(tw.ArgumentError, match=re.escape(message)):
        calls(**changes)[name]()


def test_until_a_gpu_reports_it_a_bad_sample_costs_nan(monkeypatch):
    monkeypatch.setattr(_core.transducer, "refuse_bad_samples", lambda *_: None)
    late = calls(boundary=[(0, 0, 2, 3), (0, 0, 9, 9)], reduction="none")
    outside = calls(window=(7, 8), reduction="none")
    for call in (late["rnnt_loss_simple"], late["rnnt_loss_pruned"], outside["rnnt_loss_pruned"]):
        assert call().isnan().tolist() == [False, True]
