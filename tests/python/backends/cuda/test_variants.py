"""A large call gets code for its own size classes and alignment, which no other call may run."""

import pytest
import torch
import torch.nn.functional as F

import emulation
import tilewright as tw
from backends.cuda.sources import stages_of
from benchmarks.given_outputs import gelu, layer_norm_backward, softmax
from support.kernel_samples import assert_near, assert_same, sample


def shifted(x):
    """A copy that starts one element past an aligned address."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def padded(x):
    return F.pad(x, (0, 1))[..., :-1]


def test_each_call_finds_a_variant_that_is_right_for_it(gpu):
    for rows, width in [(8, 1024), (8, 1000), (9, 1001), (7, 776), (300, 17), (2, 20_000), (2, 9)]:
        x = sample((rows, width))
        y = torch.empty_like(x)
        gpu(softmax, x, y)
        assert_near(y, x.double().softmax(1))


@pytest.mark.parametrize("move", [shifted, padded])
def test_alignment_changes_no_bit(gpu, move):
    x = sample((8, 1024))
    first, second = torch.empty_like(x), move(torch.empty_like(x))
    gpu(softmax, x, first)
    gpu(softmax, move(x), second)
    assert_same(second, first)


@pytest.mark.parametrize("length", [100_000, 65_539])
def test_alignment_changes_no_bit_of_a_long_sum(gpu, length):
    @tw.kernel
    def row_sums(x, y):
        for i in tw.grid(x.shape[0]):
            y[i] = tw.sum(x[i, :length])

    x, (first, second) = sample((8, 100_000)), torch.empty(2, 8)
    gpu(row_sums, x, first)
    gpu(row_sums, shifted(x), second)
    assert_same(second, first)


def test_sizes_of_one_class_share_their_code(double):
    with emulation.recorded() as sources:
        for rows, width in [(8, 1032), (11, 1200), (50, 1360)]:
            emulation.run(softmax, sample((rows, width)), torch.empty(rows, width))
        assert len(sources) <= 2  # with and without a last, partial tile
        sources.clear()
        for rows, width in [(1, 1), (3, 100), (40, 33)]:
            emulation.run(softmax, sample((rows, width)), torch.empty(rows, width))
        assert len(sources) == 1


def test_an_aligned_row_is_loaded_once_and_stays_in_registers():
    @tw.kernel
    def centre(x, y):
        for i in tw.tiles(x.shape[0]):
            y[i, :] = x[i, :] - tw.mean(x[i, :], axis=1, keepdims=True)

    for kernel in (softmax, centre):
        for width in (64, 1000, 4096, 16384):
            stages = stages_of(kernel, *torch.empty(2, 512, width, dtype=torch.bfloat16))
            assert stages.count(".load<") == 1
            assert not [word for word in ("aligned<", "in_shared", "spilled") if word in stages]


def test_offsets_past_32_bits(double):
    memory = torch.empty((1 << 31) + 8192, dtype=torch.uint8)  # only two pages of it are touched

    @tw.kernel
    def invert(x):
        for i in tw.grid(x.shape[0]):
            x[i, :] = 255 - x[i, :]

    for stride in (4096, (1 << 31) + 4096):
        x = memory.as_strided((2, 4096), (stride, 1)).copy_(torch.randint(256, (2, 4096)))
        expected = 255 - x
        emulation.run(invert, x)
        assert_same(x, expected)


@pytest.mark.parametrize("length", [8192, 8200, 8201])
def test_a_vector_of_whole_or_partial_tiles(gpu, length):
    x, y = sample(length), torch.empty(length)
    gpu(gelu, x, y)
    assert_near(y, F.gelu(x.double(), approximate="tanh"))


@pytest.mark.parametrize("shape", [(40, 256), (37, 200), (5, 3000)])
def test_sums_along_rows_and_down_columns(gpu, shape):
    x, weight, bias = (
        each.double().requires_grad_() for each in map(sample, (shape, shape[1], shape[1]))
    )
    dy = sample(shape)
    F.layer_norm(x, shape[1:], weight, bias).backward(dy.double())
    found = torch.empty(shape), torch.zeros(shape[1]), torch.zeros(shape[1])
    gpu(layer_norm_backward, x.detach().float(), weight.detach().float(), dy, *found, 1e-5)
    torch.testing.assert_close(found, (x.grad.float(), weight.grad.float(), bias.grad.float()))


def test_a_rows_value_is_updated_in_memory_once(gpu):
    """Every thread of a row holds its sum."""

    @tw.kernel
    def add_sums(x, totals, others, y):
        for i in tw.tiles(x.shape[0]):
            sums = tw.sum(x[i, :], axis=1)
            totals[i] += sums
            tw.atomic_add(others, i, sums)
            y[i, :] = x[i, :] - sums[:, None]

    x = torch.randint(9, (50, 512)).float()
    found = torch.ones(50), torch.ones(50), torch.empty_like(x)
    gpu(add_sums, x, *found)
    assert_same(found, (x.sum(1) + 1, x.sum(1) + 1, x - x.sum(1, keepdim=True)))


def test_a_division_by_a_rows_value_is_correctly_rounded(gpu):
    @tw.kernel
    def divide(x, by, y):
        for i in tw.tiles(x.shape[0]):
            y[i, :] = x[i, :] / by[i, None]

    special = torch.tensor([0.0, -0.0, 1e-45, 1e-38, 3e38, torch.inf, torch.nan, -1, 2 - 2**-23])
    by = torch.cat([special, torch.rand(40) * 2.0 ** torch.randint(-40, 40, (40,))])
    x = torch.randn(len(by), 1024) * (2.0 ** torch.randint(-140, 120, (256,))).repeat_interleave(4)
    x[:, : 8 * len(special) : 8] = special
    y = torch.empty_like(x)
    gpu(divide, x, by, y)
    assert_same(y, x / by[:, None])
    assert "divide_all" in stages_of(divide, x, by, y)


@tw.kernel
def scatter(x, index, y):
    y[index[:]] = x[:]


@pytest.mark.parametrize("places", [1, 7, 5000])
def test_the_last_of_a_blocks_colliding_stores_wins(gpu, places):
    x, index, y = sample(700), torch.randint(places, (700,)), torch.zeros(places)
    gpu(scatter, x, index, y)
    expected = torch.zeros(places)
    for value, place in zip(x, index, strict=True):
        expected[place] = value
    assert_same(y, expected)
    assert "in_turn<" in stages_of(scatter, x, index, y)


@tw.kernel
def embedding_gradient(dy, ids, table):
    for i in tw.tiles(ids.shape[0], 4):
        tw.accumulate(table, (ids[i], slice(None)), dy[i, :], where=(ids[i] >= 0)[:, None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_a_large_target_is_accumulated_by_every_block(gpu, dtype):
    ids = torch.randint(-1, 20, (200,)) * 1000
    dy = (torch.randn(200, 64) * 2.0 ** torch.randint(-9, 20, (200, 1))).to(dtype)
    if dtype.is_floating_point:
        ids[:3] = 5
        dy[:3, :5] = torch.tensor(
            [
                [torch.inf, torch.inf, torch.nan, 2.0**30, 1e-40],
                [1, -torch.inf, 1, 1, 1e-40],
                [1, 1, 1, -(2.0**30), 0],
            ]
        )
    table = torch.zeros(22_000, 64, dtype=dtype)
    table[::2000] = 3
    expected = table.double().index_add(0, ids[ids >= 0], dy[ids >= 0].double())
    gpu(embedding_gradient, dy, ids, table)
    assert_same(table, expected.to(dtype))
    assert "group" not in stages_of(embedding_gradient, dy, ids, table)


def test_both_runs_of_a_large_accumulation_find_the_same_terms(gpu, capsys):
    """A store of 16 bits widens the packs, and so changes how the sums round."""

    @tw.kernel
    def count_sums(x, halves, counts):
        for i in tw.grid(x.shape[0]):
            halves[i, :] = x[i, :]
            tw.accumulate(counts, tw.sum(x[i, :]).bitcast(tw.int32) & 0xFFFFF, 1)
            if i == 7:
                print("once")

    x, counts = sample((100, 512)), torch.zeros(1 << 20)
    halves = torch.empty_like(x, dtype=torch.bfloat16)
    gpu(count_sums, x, halves, counts)
    assert counts.sum() == 100
    assert_same(halves, x.bfloat16())
    assert capsys.readouterr().out == "once\n"
    assert "atomic_max" in stages_of(count_sums, x, halves, counts)
