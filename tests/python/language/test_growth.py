"""The cost of a kernel grows in step with its size, up to a limit that is refused quickly."""

import numpy as np
import pytest

import tilewright as tw
from language.growing_kernels import CASES
from support.processes import run_script


@pytest.mark.parametrize("name", CASES)
def test_a_small_kernel_matches_numpy(run, name):
    case = CASES[name]
    n = min(case.usual, 40 if name.startswith("sum_of_i") else 5)  # long sums have their own form
    x, y, _ = case.arguments(n)
    run(case.kernel(), x, y, n)
    np.testing.assert_allclose(y, case.expected(n), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "pyramid"])
def test_a_kernel_of_ten_times_the_usual_size_matches_numpy(run, name):
    case = CASES[name]
    x, y, n = case.arguments(10 * case.usual)
    run(case.kernel(), x, y, n)
    np.testing.assert_allclose(y, case.expected(n), rtol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_code_grows_linearly(name):
    case = CASES[name]
    kernel, unit = case.kernel(), min(case.usual, 75)  # shorter chains may be vectorised
    for target in ("ir", "cpu", "cuda"):
        small, middle, large = (
            kernel.source(*case.arguments(times * unit), target=target).count("\n")
            for times in (1, 4, 10)
        )
        # A straight line gives 3, and a parabola 6.6.
        assert large - small <= 4 * (middle - small), target


def test_one_step_of_a_stencil_keeps_no_tile():
    case = CASES["stencil_2d"]
    assert "= scratch<" not in case.kernel().source(*case.arguments(1))
    assert "= scratch<" in case.kernel().source(*case.arguments(2))


@pytest.mark.parametrize("name", ["tile_chain", "launch_value_with_sharing"])
def test_a_kernel_past_the_limit_is_refused(name):
    case = CASES[name]
    with pytest.raises(tw.KernelError, match=r"limit of 30000 operations; use a run-time loop"):
        case.kernel()(*case.arguments(40_000))


def test_long_chains_need_little_stack(tmp_path, pytestconfig):
    source = f"""
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor

        sys.path.insert(0, {str(pytestconfig.rootpath / "tests" / "python")!r})
        from language.growing_kernels import CASES

        def use(name, n=1000):
            case = CASES[name]
            kernel = case.kernel()
            x, y, _ = arguments = case.arguments(n)
            for target in ("ir", "cuda"):
                kernel.source(*arguments, target=target)
            kernel.export({str(tmp_path / "chain")!r}, *arguments)
            kernel.check(*arguments)
            return np.allclose(y, case.expected(n), rtol=1e-4)

        threading.stack_size(128 << 10)
        chains = [name for name in CASES if name.startswith("sum_of") or "sharing" in name]
        print(set(ThreadPoolExecutor(1).map(use, ["tile_chain", *chains])))
    """
    assert run_script(tmp_path, source) == "{True}\n"


@tw.kernel
def number_each(xs, ys):
    for t in tw.grid(len(ys)):
        ys[t][:] = xs[t][:] + t


def test_interleaved_lists_are_told_apart_exactly():
    matrix = np.zeros((5, 600), np.float32)
    xs, ys = list(matrix.T[::2]), list(matrix.T[1::2])
    number_each(xs, ys)
    assert (matrix[:, 1::2] == np.arange(300)).all()
    xs[17] = matrix[::-1, 401]
    with pytest.raises(tw.ArgumentError, match=r"ys\[200\] is written, and overlaps xs\[17\]"):
        number_each(xs, ys)
