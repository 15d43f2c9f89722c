"""The form of the IR, as `source` shows it before and after each pass."""

import os
import re
import subprocess
import sys

import pytest
import torch

import tilewright as tw

X = torch.ones(4, 6)


@tw.kernel
def fibonacci(y):
    for r in tw.grid(y.shape[0]):
        older, newer, unused = 0, 1, 0.0
        for _ in range(r):
            older, newer, unused = newer, older + newer, unused * 2
            if newer > 50:
                break
        y[r] = older


@tw.kernel
def matmul(a, b, c):
    for i, j in tw.tiles(c.shape):
        total = tw.zeros((i.size, j.size))
        for k in tw.steps(a.shape[1]):
            total += tw.dot(a[i, k], b[k, j])
        c[i, j] = total


def lines_with(operation, text):
    return [line for line in text.splitlines() if re.search(rf"(^ *|= ){operation}\b", line)]


def test_a_loop_lists_what_it_carries_and_its_jumps_pass_that_on():
    text = fibonacci.source(torch.zeros(5, dtype=torch.int64), target="ir")
    (loop,) = lines_with("for", text)
    results, carried = loop.split(" = for ")
    for part in (results, carried):
        assert re.findall(r"%([a-z]+)_\d+:", part) == ["newer", "older", "unused"]
    assert [line.count("%") for line in lines_with("(break|yield)", text)] == [3, 3]
    assert not lines_with("buffer", text)


def test_a_value_that_is_only_carried_is_dead():
    y = torch.zeros(5, dtype=torch.int64)
    assert "unused" not in fibonacci.source(y, target="ir:remove_dead_code")
    lowered = fibonacci.source(y, target="ir:lower_carried_values")
    assert len(lines_with("buffer", lowered)) == 2
    assert not lines_with("yield", lowered)


def test_carried_values_change_all_at_once(run):
    y = torch.zeros(13, dtype=torch.int64)
    run(fibonacci, y)
    assert y.tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 34, 34, 34]


def test_a_branch_yields_its_results():
    @tw.kernel
    def choose(x, y, flag):
        if flag:
            low, high = x[0, :], x[1, :]
        else:
            low, high = 0, x[2, :]
        y[0, :] = high - low

    text = choose.source(X, X.clone(), True, target="ir")
    (branch,) = lines_with("if", text)
    assert re.findall(r"%([a-z]+)_\d+: float32\[", branch) == ["high", "low"]
    assert len(lines_with("yield", text)) == 2


def test_a_dot_keeps_its_types_and_its_accumulator_until_a_back_end_decides():
    a, c = X.bfloat16(), torch.zeros(4, 4)

    def after(target):
        text = matmul.source(a, a.T, c, target=target)
        (dot,) = lines_with("dot", text)
        operands = re.findall(r"%\w+", dot.split(" = dot ")[1])
        return [re.search(rf"{name}: (\w+)", text)[1] for name in operands]

    assert after("ir") == ["bfloat16", "bfloat16"]
    assert after("ir:fuse_dots") == ["bfloat16", "bfloat16", "float32"]
    assert after("ir:legalise_dots") == ["bfloat16", "bfloat16"]
    assert "in place" in matmul.source(a, a.T, c, target="ir:legalise_dots")
    assert after("ir:cuda:legalise_dots") == ["bfloat16", "bfloat16"]


def test_a_product_with_two_users_does_not_take_an_accumulator(run):
    @tw.kernel
    def twice(a, c):
        old = c[0, :, :]
        product = tw.dot(a[:, :], a[:, :].T)
        c[0, :, :] = old + product
        c[1, :, :] = product

    a, c = torch.arange(6.0).reshape(2, 3), torch.ones(2, 2, 2)
    run(twice, a, c)
    assert torch.equal(c, torch.stack([1 + a @ a.T, a @ a.T]))


@pytest.mark.parametrize("left", [torch.bool, torch.int8, torch.int64, torch.float16], ids=str)
@pytest.mark.parametrize("right", [torch.bfloat16, torch.float64], ids=str)
def test_a_dot_of_two_types(run, left, right):
    a = torch.randint(0, 4, (5, 7)).to(left)
    b = torch.randint(-4, 4, (7, 3)).to(right)
    c = torch.zeros(5, 3)
    run(matmul, a, b, c)
    assert torch.equal(c, a.float() @ b.float())


@pytest.mark.parametrize("prefix", ["ir:", "ir:cuda:"])
def test_each_pass_can_be_shown_alone_or_with_all_others(prefix):
    arguments = X, X.T, torch.zeros(4, 4)
    everything = matmul.source(*arguments, target=prefix + "all")
    names = re.findall(r"^# after (\w+)$", everything, re.MULTILINE)
    assert ("separate_sinks" in names) == (prefix == "ir:cuda:") != ("prefetch_tiles" in names)
    for name in names:
        alone = matmul.source(*arguments, target=prefix + name)
        assert alone.count("# after") == names.count(name)
        assert all(part.strip() in everything for part in alone.split("# after"))


@pytest.mark.parametrize("name", ["", "fuse", "separate_sinks", "cuda"])
def test_an_unknown_pass_is_refused_with_the_known_ones(name):
    with pytest.raises(tw.ArgumentError, match=f"the pass '{name}'.*one of expand_staging, "):
        matmul.source(X, X.T, torch.zeros(4, 4), target="ir:" + name)


def test_the_code_does_not_depend_on_the_hash_seed(tmp_path):
    script = tmp_path / "moments.py"
    script.write_text("""
import numpy, tilewright as tw

@tw.kernel
def moments(x, y):
    for r in tw.grid(x.shape[0]):
        a = b = c = d = 0.0
        for j in range(x.shape[1]):
            a, b, c, d = a + x[r, j], b + a, c + b, d + c
        y[r] = d

print(moments.source(numpy.zeros((2, 2)), numpy.zeros(2)))
""")
    sources = {
        subprocess.check_output([sys.executable, script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "123"
    }
    assert len(sources) == 1
