"""Whatever is nested too deeply gets a KernelError that names it, the limit and the cure."""

import sys

import numpy as np
import pytest

import tilewright as tw
from frontend.python_programs import load


@pytest.fixture(autouse=True)
def default_recursion_limit():
    """torch.compile raises the limit, and leaves it so."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(limit)


def nested(kind, depth=5000):
    value = 1.0
    for _ in range(depth):
        value = kind([value])
    return value


class Endless:
    @property
    def value(self):
        return self.value


def kernel_of(body, helpers=""):
    lines = "".join(f" {line}\n" for line in body.splitlines())
    text = f"def case(y, n, c: tw.Const = 0):\n{lines}{helpers}"
    namespace = {"tw": tw, "DEEP": nested(list), "endless": Endless()}
    return tw.kernel(load(text, f"<case {hash(text)}>", namespace)["case"])


def elifs(count, name):
    return "if n < 0:\n pass\n" + "".join(f"elif {name} == {k}:\n y[0] = 1\n" for k in range(count))


def refusal(subject, line=r"\d+"):
    limit = f"Python's recursion limit, which is {sys.getrecursionlimit()}"
    pattern = rf"^<case -?\d+>:{line}: {subject}.* nested too deeply for {limit}; \w+"
    return pytest.raises(tw.KernelError, match=pattern)


BUILD = "v = {}\nfor _ in tuple(range(1000)):\n v = {}\n"
CASES = {
    "unary": ("y[0] = " + "-" * 700 + "n", "this expression", 2),
    "power": ("y[0] = " + " ** ".join(["y[0]"] * 700), "this expression", 2),
    "methods": ("y[0] = n" + ".to(tw.int32)" * 400, "this expression", 2),
    "conditional": (
        "y[0] = " + "".join(f"1 if n == {k} else " for k in range(300)) + "0",
        "loops",
        2,
    ),
    "comparison": ("y[0] = " + " < ".join(["y[0]"] * 400), "loops and branches", 2),
    "elif": (elifs(250, "n"), "loops and branches", r"\d\d+"),
    "iterators": (BUILD.format("(n,)", "map(abs, v)") + "y[0] = sum(v)", "iterators", 5),
    "global": ("pass\ny[0] = len(DEEP)", "a value", 3),
    "printed": (BUILD.format("n", "[v]") + "print(v)", "a value", 5),
    "printed constant": (BUILD.format("1", "[[v]]") + "print(v)", "a value", 5),
    "carried": (BUILD.format("n", "(v,)") + "for _ in range(n):\n v = v", "a value", 5),
    "cyclic": ("a, b = [n], [n]\na.append(a)\nb.append(b)\ny[0] = a == b", "a value", 5),
    "property": ("y[0] = endless.value", "a value", 2),
}


@pytest.mark.parametrize("name", CASES)
def test_deep_nesting_in_a_kernel(name):
    body, subject, line = CASES[name]
    with refusal(subject, line):
        kernel_of(body).check(np.zeros(1), 1)


def test_a_long_chain_of_calls():
    helpers = "".join(f"def f{k}(v):\n return f{k + 1}(v) + 1\n" for k in range(300))
    with refusal("calls", r"\d\d+"):
        kernel_of("y[0] = f0(n)", helpers).check(np.zeros(1), 1)


def test_a_long_chain_of_elifs_on_constants():
    with refusal("loops and branches", 1):
        kernel_of(elifs(1200, "c")).check(np.zeros(1), 1)


@pytest.mark.parametrize("kind", [tuple, list])
def test_a_deep_constant(kind):
    with refusal("a value", 1):
        kernel_of("y[0] = n").check(np.zeros(1), 1, nested(kind))


def test_a_global_tuple_of_any_depth_is_guarded():
    kernel, y = kernel_of("y[0] = len(DEEP)"), np.zeros(1)
    for _ in range(2):
        kernel.__wrapped__.__globals__["DEEP"] = nested(tuple, 200_000)
        kernel.check(y, 1)
        assert y[0] == 1


def test_a_deep_expression_elsewhere_in_the_file():
    limit = sys.getrecursionlimit()
    text = "def case(y):\n y[0] = 1\ndef other(n):\n return " + "+".join("n" * 4 * limit)
    sys.setrecursionlimit(3 * limit)
    try:
        function = load(text, "<case 0>", {})["case"]
    finally:
        sys.setrecursionlimit(limit)
    if sys.version_info[:2] != (3, 11):
        pytest.skip("only in Python 3.11 does the recursion limit bound `ast.parse`")
    with refusal("an expression in this function's file", 1):
        tw.kernel(function)


def test_a_kernel_that_is_called_from_deep_in_a_recursion():
    kernel = kernel_of("y[0] = " + "-" * 100 + "n")

    def descend(levels):
        return descend(levels - 1) if levels else kernel.check(np.zeros(1), 1)

    with refusal("the calls that lead to the kernel", 2):
        descend(sys.getrecursionlimit() - 250)


def test_raising_the_limit_is_a_cure():
    kernel, y, limit = kernel_of(CASES["unary"][0]), np.zeros(1), sys.getrecursionlimit()
    sys.setrecursionlimit(3 * limit)
    try:
        kernel.check(y, 5)
    finally:
        sys.setrecursionlimit(limit)
    assert y[0] == 5
