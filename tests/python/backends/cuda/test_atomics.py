"""Atomics on elements that are narrower than the hardware's words."""

import re
import subprocess
import sys

import pytest
import torch

import emulation
import tilewright as tw
from emulation import nvrtc
from support.kernel_samples import assert_same
from support.paths import TESTS

NARROW = [torch.int8, torch.uint8, torch.int16, torch.float16, torch.bfloat16]


@tw.kernel
def count_thrice(counts):
    for _ in tw.grid(3):
        tw.atomic_add(counts, ..., 1)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16], ids=str)
def test_a_tensor_may_begin_and_end_inside_a_word(double, dtype):
    for start in range(4):
        for length in range(1, 10):
            memory = torch.arange(16).to(dtype)
            expected = memory.clone()
            expected[start : start + length] += 3
            emulation.run(count_thrice, memory[start : start + length])
            assert_same(memory, expected)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_views_and_lists(run, dtype):
    @tw.kernel
    def count_each(tables):
        for _, t in tw.grid(3, len(tables)):
            tw.atomic_add(tables[t], ..., 1)

    memory = torch.zeros(2, 5, 7, dtype=dtype)
    expected = memory.clone()
    expected[:, 1::2, 2:5] = 3
    run(count_each, list(memory[:, 1::2, 2:5]))
    assert_same(memory, expected)


def test_the_emulation_notices_an_atomic_past_a_tensor(double):
    def ignoring_ends(source):
        return source.replace("if (inside) return atomic_add_to", "return atomic_add_to")

    memory = torch.zeros(8, dtype=torch.int8)
    for view in (memory[:3], memory[1:4]):
        with (
            emulation.edited(ignoring_ends),
            pytest.raises(emulation.EmulationError, match=r"an atomic of 4 bytes .* is outside"),
        ):
            emulation.run(count_thrice, view)
        double.reset()


@pytest.mark.skipif(nvrtc.find("lib*/libnvrtc.so.*") is None, reason="needs NVRTC")
@pytest.mark.parametrize(("dtype", "bits"), [(torch.int8, 8), (torch.bfloat16, 16)], ids=str)
def test_nvidias_compiler_stores_only_the_element_at_an_end(dtype, bits):
    source = count_thrice.source(torch.zeros(3, dtype=dtype), target="cuda")
    assert re.search(rf"st\.volatile(\.global)?\.[ub]{bits}\b", nvrtc.compile(source).ptx)


def test_the_lock_exists_though_no_earlier_kernel_needed_a_mailbox(double):
    program = (
        "import emulation, numpy, backends.cuda.test_atomics as tests\n"
        "counts = numpy.zeros(3, numpy.int8)\n"
        "emulation.run(tests.count_thrice, counts)\n"
        "assert counts.tolist() == [3, 3, 3]"
    )
    subprocess.run([sys.executable, "-c", program], cwd=TESTS, check=True)
