import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw
from tilewright import _cli, _core, _demo, _demo_language_model, _timing, _whole_stack

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"  # as if it were not installed
EXTRA = "pip install 'tilewright[torch]'"


@pytest.fixture
def python(tmp_path):
    """Runs Python in an empty folder."""

    def run(*arguments, **settings):
        settings["PYTHONPATH"] = str(Path(tw.__file__).parents[1])
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | settings,
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run


def command(name):
    return f"from tilewright._cli import main; raise SystemExit(main(['{name}']))"


def facts_in(output):
    return dict(line.split(maxsplit=1) for line in output.splitlines())


def test_importing_leaves_pytorch_alone(python):
    code = "from tilewright import *; import sys, tilewright._cli; print('torch' in sys.modules)"
    assert python("-c", code).stdout == "False\n"


@pytest.mark.parametrize(
    "use",
    [
        "import tilewright; tilewright.operator",
        "from tilewright import ops",
        "import tilewright.nn",
    ],
)
def test_missing_pytorch_names_the_extra(python, use):
    last_line = python("-c", WITHOUT_TORCH + use).stderr.splitlines()[-1]
    assert last_line.startswith("ModuleNotFoundError") and EXTRA in last_line


def test_unknown_attributes_are_still_missing():
    assert not hasattr(tw, "operators")


def test_info(python, tmp_path):
    cache = str(tmp_path / ("[bold] :smile: " + "long" * 30))
    done = python("-m", "tilewright", "info", TILEWRIGHT_CACHE_DIR=cache, OMP_NUM_THREADS="1")
    facts = facts_in(done.stdout)
    assert done.returncode == 0
    assert (facts["version"], facts["cache"], facts["threads"]) == (tw.__version__, cache, "1")
    assert facts["target"].startswith(_core.cpu_target())
    assert facts["compiler"] == _core.compiler()
    assert facts["GPU"].startswith(("none: ", "cuda:0 (")) and "driver" in facts["GPU"]


def test_info_finds_nvrtc_without_a_driver(monkeypatch, capsys, tmp_path):
    library = tmp_path / "lib64" / "libnvrtc.so.13"
    library.parent.mkdir()
    library.touch()
    monkeypatch.setitem(sys.modules, "nvidia", None)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert _cli.main(["info"]) == 0
    assert facts_in(capsys.readouterr().out)["NVRTC"] == str(library)


def test_info_says_what_is_missing(python):
    done = python("-c", WITHOUT_TORCH + command("info"), PATH="", CXX="", TILEWRIGHT_CPU="z80")
    facts = facts_in(done.stdout)
    assert done.returncode == 0
    assert "no C++ compiler" in facts["compiler"] and "set CXX" in facts["compiler"]
    assert "TILEWRIGHT_CPU is 'z80'" in facts["target"]
    assert EXTRA in facts["PyTorch"]


def test_no_command_shows_the_commands(capsys):
    assert _cli.main([]) == 2
    assert re.search(r"info .*demo ", capsys.readouterr().out, re.S)


def test_demo_with_numpy_alone(python):
    done = python("-c", WITHOUT_TORCH + command("demo"), PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stdout + done.stderr
    for text in ("GELU", "softmax", "layer norm", "matmul", EXTRA, "result is right"):
        assert text in done.stdout
    assert not re.search(r"\d\.\dx\b", done.stdout)  # no gain is claimed without a fair peer


def test_demo_without_a_compiler(python, tmp_path):
    settings = {"PATH": "", "CXX": "", "TILEWRIGHT_CACHE_DIR": str(tmp_path)}
    done = python("-c", WITHOUT_TORCH + command("demo"), **settings)
    assert done.returncode == 1
    assert "no C++ compiler" in done.stderr and "Traceback" not in done.stderr


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(_demo, "median_times", lambda calls: _timing.median_times(calls, 0))


@pytest.fixture
def trained(monkeypatch):
    """The demo's training runs give the curves in this list."""
    curves = []

    def runs(size, steps):
        return [(f"run {i}", _whole_stack.Result(curve, 1.0, 0)) for i, curve in enumerate(curves)]

    monkeypatch.setattr(_whole_stack, "runs", runs)
    monkeypatch.setattr(_demo_language_model, "runs", lambda steps: [])
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")  # or the demo sets it for later tests
    return curves


def test_demo_trains_the_whole_stack(python):
    done = python("-m", "tilewright", "demo")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"^ *(\S.*?) +(\d+) MiB .* (\d+\.\d\d) +(\d+\.\d\d) ", done.stdout, re.M)
    if sys.platform == "linux":
        (plain, _, fitted), rows = rows[:3], rows[3:]
        assert int(fitted[1]) <= _demo_language_model.GROWTH >> 20 < int(plain[1]) / 2
        assert fitted[2:] == plain[2:] and float(plain[3]) < float(plain[2])
    assert [label for label, *_ in rows] == [run.label for run in _whole_stack.RUNS]
    (plain_growth, *plain_losses), *others = ([*map(float, row[1:])] for row in rows)
    assert plain_losses[1] < 0.9 * plain_losses[0]
    for _, *losses in others:
        assert losses == pytest.approx(plain_losses, rel=1e-4)
    assert others[-1][0] < plain_growth


@pytest.mark.parametrize("fault", [0.0, float("nan")])
def test_demo_fails_on_a_wrong_kernel(untimed, trained, monkeypatch, capsys, fault):
    def faulty(x, y):
        _demo.gelu(x, y)
        y[-1] = fault

    monkeypatch.setattr(_demo, "_CASES", [dataclasses.replace(_demo._CASES[0], kernel=faulty)])
    assert _cli.main(["demo"]) == 1
    assert re.search("GELU.*WRONG", capsys.readouterr().out, re.S)


@pytest.mark.parametrize(("last", "status"), [(2.0, 0), (2.001, 1), (float("nan"), 1)])
def test_demo_fails_on_another_loss_curve(trained, monkeypatch, capsys, last, status):
    monkeypatch.setattr(_demo, "_CASES", [])
    trained += [[3.0, 2.0], [3.0, last]]
    assert _cli.main(["demo"]) == status
    assert ("WRONG" in capsys.readouterr().out) == bool(status)


def test_timing_takes_turns_and_ignores_outliers(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(_timing.time, "perf_counter", lambda: now[0])

    def taking(name, *durations):
        def call():
            now[0] += durations[order.count(name)]
            order.append(name)

        return call

    warm_up = (90, 80, 1, 1)
    calls = [taking("a", *warm_up, 1, 50, 1, 2, 1), taking("b", *warm_up, 3, 3, 4, 4, 70)]
    assert _timing.median_times(calls, seconds=0) == [1, 4]
    assert "".join(order) == "ab" + "aaabbb" + "ab" * 5


def test_times_are_shown_with_three_digits():
    shown = [_timing.format_time(t) for t in (2.5e-5, 9.997e-4, 0.01234, 1.5)]
    assert shown == ["25 us", "1 ms", "12.3 ms", "1.50 s"]
