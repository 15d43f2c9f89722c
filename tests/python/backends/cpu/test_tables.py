"""On the CPU, a costly function of one 16-bit float is looked up. No result may show that."""

import concurrent.futures

import pytest
import torch

import tilewright as tw

HALVES = [torch.bfloat16, torch.float16]


def costly(v):
    return tw.erf(v) / (3 + tw.tanh(v * v))


@tw.kernel
def apply(x, gain, y, scaled):
    for i in tw.tiles(x.shape[0], 1000):
        y[i] = costly(x[i])
        scaled[i] = gain[i] * costly(x[i])


def every_value(dtype):
    return torch.randperm(1 << 16).to(torch.int16).view(dtype)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def applied(x, gain):
    y, scaled = torch.empty_like(x), torch.empty_like(gain)
    apply(x, gain, y, scaled)
    return y, scaled


@pytest.mark.parametrize("dtype", HALVES)
def test_every_input_gives_what_computing_does_even_while_threads_race_to_fill_the_table(dtype):
    x, gain = every_value(dtype), torch.randn(1 << 16)
    y, scaled = applied(x.float(), gain)
    assert "static Table<" not in apply.source(x.float(), gain, y, scaled)
    assert apply.source(x, gain, y.to(dtype), scaled).count("static Table<") == 2
    applied(x[:1], gain[:1])  # compiles, but is too short to fill a table
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for found in pool.map(applied, [x] * 8, [gain] * 8):
            assert_same(found, (y.to(dtype), scaled))


def test_what_depends_on_anything_else_is_computed():
    @tw.kernel
    def others(x, shift, y, total):
        for i in tw.tiles(x.shape[0] - 1):
            y[i] = costly(x[i] + shift) + costly(x[i] + x[i + 1]) + costly(x[i] + i.index)
        total[0] = tw.sum(costly(x[:]))  # its order must not depend on a table being ready

    x = torch.zeros(4, dtype=torch.bfloat16)
    assert "static Table<" not in others.source(x, 1.0, x.clone(), torch.zeros(1))


def test_a_lookup_in_place_reads_before_it_writes():
    @tw.kernel
    def exchange(x, y):
        for i in tw.tiles(x.shape[0]):
            a, b = x[i], y[i]
            x[i] = b
            y[i] = costly(a)

    x, y = every_value(torch.bfloat16), every_value(torch.bfloat16)
    expected = y.clone(), applied(x.float(), x.float())[0].bfloat16()
    exchange(x, y)
    assert_same((x, y), expected)
