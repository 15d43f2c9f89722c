"""`make gpu-check` must not call a step passed unless it ran and passed."""

import importlib.util
import pathlib

import pytest

SCRIPT = pathlib.Path(__file__).parents[1] / "gpu_check.py"


@pytest.fixture
def check(tmp_path):
    spec = importlib.util.spec_from_file_location("gpu_check", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.FOLDER, module.SITE = tmp_path, tmp_path / "site"
    return module


def shell(*lines):
    return [["sh", "-c", line] for line in lines]


def test_a_step_shows_the_part_that_failed(check):
    assert check.run_together("a", shell("echo 1; echo 2")) == ("passed", "2")
    failing = shell("echo fine", "echo broken >&2; exit 3")
    assert check.run_together("b", failing) == ("FAILED", "part 2 of 2: broken")


def test_a_step_is_stopped_at_the_limit(check):
    check.LIMIT = 0.2
    assert check.run_together("a", shell("sleep 600"))[0] == "TIMED OUT"


def test_the_build_comes_first_and_a_step_that_cannot_run_is_no_success(check, capsys):
    check.STEPS["build"] = lambda: shell("echo built")
    assert check.main(["build"]) == 0
    assert check.main(["bench-kernels"]) == 1
    *_, built, benchmark = (line for line in capsys.readouterr().out.splitlines() if "│ b" in line)
    assert "passed" in built
    assert "bench-kernels" in benchmark and "NOT RUN" in benchmark
