"""The cost of tracing grows in step with the kernel. Counts stand in for time."""

import textwrap

import numpy as np
import pytest

import tilewright as tw
from frontend.python_programs import load
from tilewright._frontend import values
from tilewright._frontend.expressions import Evaluator


def early_returns(count):
    cases = "".join(f" if v < {k}:\n  return v * {k}\n" for k in range(count))
    return f"def f(v):\n{cases} return -v\ny[0] = f(x[0] * n)"


def partial_returns(count):
    cases = "".join(
        f" if v > {k}:\n  v = v - 0.5\n  if v == 2:\n   return {k}.0\n" for k in range(count)
    )
    return f"def f(v):\n{cases} return v\ny[0] = f(x[0] * n)"


def returns_within_calls(depth):
    step = " if v > 1:\n  if v == 2.5:\n   return 0.0\n return f{}(v + 1)\n"
    levels = "".join(f"def f{k + 1}(v):\n{step.format(k)}" for k in range(depth))
    return f"def f0(v):\n return v\n{levels}y[0] = f{depth}(x[0] * n)"


def widening_loops(depth):
    """Each level is a function, since Python allows only 20 loops in one."""
    levels = "".join(
        f"def f{k + 1}():\n t = 0\n for _ in range(n // n):\n  t += f{k}()\n return t\n"
        for k in range(depth)
    )
    return f"def f0():\n return x[0]\n{levels}y[0] = f{depth}()"


def widening_names(count):
    names = [f"t{k}" for k in range(count)]
    body = "".join(f" {name} += x[0]\n" for name in names)
    return f"{' = '.join(names)} = 0\nfor _ in range(n):\n{body}y[0] = {' + '.join(names)}"


def delay_line(count):
    names = ", ".join(f"t{k}" for k in range(1, count))
    loop = f"for _ in range(n):\n t0, {names} = {names}, x[0]"
    return f"t0, {names} = [0] * {count}\n{loop}\ny[0] = t0 + t{count - 1}"


def constant_of_outer_loop(depth):
    loops = "".join(f"{' ' * k}for i{k} in range(1):\n" for k in range(depth))
    return f"{loops}{' ' * depth}y[0] = x[0] * (n, 1)[i0]"


def long_sum(count):
    return "y[0] = " + " + ".join(["x[0]"] * count)


def long_condition(count):
    return "y[0] = " + " and ".join(f"n != {k + 4}" for k in range(count))


def function_of(body):
    text = "def case(x, n, y):\n" + textwrap.indent(body, " ") + "\n"
    return load(text, f"<case {hash(body)}>", {})["case"]


@pytest.fixture
def cost(monkeypatch):
    """Checks a kernel against Python, and counts the expressions that were traced."""
    calls, value = [], Evaluator.value
    monkeypatch.setattr(Evaluator, "value", lambda *given: calls.append(0) or value(*given))

    def measure(body):
        calls.clear()
        function, x = function_of(body), np.array([1.5])
        kernel = tw.kernel(function)
        for n in (1, 3):
            expected, y = np.zeros(1), np.zeros(1)
            function(x, n, expected)
            kernel.check(x, n, y)
            assert y[0] == expected[0]
        return len(calls)

    return measure


@pytest.mark.parametrize(
    ("make", "usual"),
    [
        (early_returns, 20),
        (partial_returns, 10),
        (widening_names, 20),
        (delay_line, 20),
        (constant_of_outer_loop, 2),
        (long_sum, 100),
        (long_condition, 20),
    ],
)
def test_ten_times_the_size_is_ten_times_the_work(cost, make, usual):
    assert cost(make(10 * usual)) <= 12 * cost(make(usual))


def test_nested_loops_that_widen_do_not_double_the_work(cost):
    assert cost(widening_loops(20)) <= 4 * cost(widening_loops(10))


def test_returns_within_calls_do_not_double_the_work(cost):
    assert cost(returns_within_calls(16)) <= 3 * cost(returns_within_calls(8))


def test_any_value_is_usable_after_several_returns(cost):
    returns = "".join(f" if n == {k}:\n  return {k}\n" for k in range(3, 20))
    first = "def f():\n if n == 0:\n  return 0\n d = {1: x[0] * n}\n"
    cost(f"{first}{returns} return d[1]\ny[0] = f()")


def test_a_lookup_does_not_read_the_whole_dict(cost, monkeypatch):
    parts, parts_of = [], values.parts_of
    monkeypatch.setattr(values, "parts_of", lambda value: parts.append(0) or parts_of(value))

    def work(count):
        parts.clear()
        table = f"d = dict(((k, 0), -k) for k in range({count}))\n"
        cost(table + "y[0] = sum(d[k] for k in d) + sorted(d, key=d.get)[0][0]")
        return len(parts)

    assert work(300) <= 12 * work(30)


@pytest.mark.parametrize("count", [3, 12])
def test_early_returns_on_every_back_end(run, count):
    function, x = function_of(partial_returns(count)), np.array([0.5])
    kernel = tw.kernel(function)
    for n in range(0, 14):
        expected, y = np.zeros(1), np.zeros(1)
        function(x, n, expected)
        run(kernel, x, n, y)
        assert y[0] == expected[0]


def test_a_kernel_that_is_too_large_is_refused():
    with pytest.raises(
        tw.KernelError, match="more than 1,000,000 expressions; use a run-time loop"
    ):
        tw.kernel(function_of("y[0] = len([0] * 10**10)")).check(np.ones(1), 1, np.ones(1))
