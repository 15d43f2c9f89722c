"""The benchmarks still run, and the PyTorch peers that they share with an example are right."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import whole_stack
from support.paths import ROOT
from tilewright import ops


def python(*arguments, **settings):
    paths = [str(ROOT / "examples"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def assert_same_with_gradients(found, expected, leaves):
    upstream = torch.randn_like(found)
    ours, theirs = (
        [y, *torch.autograd.grad(y, leaves, upstream.to(y.dtype))] for y in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, check_dtype=False, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("chunk", [1, 11, 1000])
def test_the_chunked_joint_is_the_padded_one(chunk, recompute):
    torch.manual_seed(0)
    shapes = (3, 7, 5), (3, 5, 5), (6, 5), (6,)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    encoder, predictor, weight, bias = leaves
    integers = torch.randint(5, (3, 4)), torch.tensor([7, 1, 4]), torch.tensor([2, 4, 0])
    logits = F.linear((encoder[:, :, None] + predictor[:, None]).relu(), weight, bias)
    found = whole_stack.chunked_joint(*leaves, *integers, chunk=chunk, recompute=recompute)
    assert_same_with_gradients(found, ops.rnnt_loss_reference(logits, *integers), leaves)


@pytest.mark.parametrize("count", [1, 3])
def test_unstacked_attention_residuals_are_the_stacked_ones(count):
    torch.manual_seed(0)
    shapes = [(2, 5, 7)] * count + [(7,)] * 3
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    *sources, query, norm_weight, output_weight = leaves
    found = whole_stack.unstacked_attn_res(sources, query, norm_weight, output_weight)
    expected = ops.attn_res_reference(sources, query, norm_weight, output_weight=output_weight)
    assert_same_with_gradients(found, expected, leaves)


@pytest.mark.slow
def test_new_processes_share_the_threads():
    program = (
        "import torch, whole_stack; torch.set_num_threads(6)\n"
        "print(*(whole_stack.in_new_processes(n, torch.get_num_threads) for n in (1, 2)))"
    )
    assert python("-c", program, MKL_DYNAMIC="false").stdout == "[6] [3, 3]\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")
def test_every_benchmark_runs_and_one_that_fails_stops_no_other():
    done = python("-m", "benchmarks", "--quick")
    assert done.returncode == 0, done.stdout + done.stderr
    sections = done.stdout.split("\n## ")[1:]
    assert sections and all("|---|" in section for section in sections)

    done = python("-m", "benchmarks", "--quick", "--timeline=false", "timeline", "launch")
    assert done.returncode == 1
    assert "| Launch |" in done.stdout and done.stdout.endswith("Failed: timeline\n")


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_tritons_kernels_compute_what_ours_do():
    program = """
import torch
from benchmarks.harness import assert_near
from benchmarks.machine_code.pairs import product_pairs, results_of, streaming_pairs
sizes = 128, torch.float16, "cpu"
for pair in [*streaming_pairs(*sizes), *product_pairs(*sizes)]:
    if pair.label != "tanh GELU":  # the interpreter has no libdevice
        assert_near(*results_of(pair), 2e-3)
"""
    done = python("-c", program, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr
