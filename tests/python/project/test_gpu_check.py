"""`make gpu-check` must not call a step passed unless it ran and passed."""

import importlib.util
import subprocess
import types

import pytest

from support import smoke
from support.paths import ROOT

SCRIPT = ROOT / "tests/gpu_check.py"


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


def test_a_build_is_reused_only_for_the_same_sources(check, tmp_path, capsys):
    check.ROOT = tmp_path / "root"
    (source := check.ROOT / "src/a.cpp").parent.mkdir(parents=True)
    (script := check.ROOT / "python/tilewright/a.py").parent.mkdir(parents=True)
    stale = tmp_path / "cmake/a.o"
    check.STEPS["build"] = lambda: (
        check.build() and shell(f"mkdir {check.SITE}/tilewright; echo up")
    )
    check.STEPS["tests"], check.require_gpu = lambda: shell("true"), lambda _: None

    def builds():
        assert check.main(["tests"]) == 0
        return "[build-1] up" in capsys.readouterr().out

    source.write_text("1")
    assert builds() and not builds()
    stale.touch()
    script.write_text("1")
    assert builds() and stale.exists()
    source.write_text("2")
    assert builds() and not stale.exists()


def test_output_appears_while_a_step_runs(check, tmp_path):
    check.LIMIT, check.print = 60, lambda text, **_: (tmp_path / text.split()[1]).touch()
    waiting = f"echo seen; until [ -e {tmp_path}/seen ]; do sleep 0.01; done"
    assert check.run_together("a", shell(waiting)) == ("passed", "seen")


@pytest.mark.slow
def test_a_bad_import_and_a_hung_test_leave_the_others_to_run(check, tmp_path):
    (tmp_path / "test_a.py").write_text("import a_module_that_is_missing")
    (tmp_path / "test_b.py").write_text(
        "import pytest, time\npytestmark = pytest.mark.gpu\n"
        "def test_hangs(): time.sleep(600)\ndef test_passes(): pass"
    )
    check.TEST_LIMIT, check.WORKERS = 1, 1
    (command,) = check.tests(str(tmp_path))
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in output and "a_module_that_is_missing" in output


def test_smoke_keeps_one_case_of_each_test_and_one_kernel_test_of_each_file():
    def item(path, name, *fixtures):
        return types.SimpleNamespace(path=path, originalname=name, fixturenames=fixtures)

    kept = [item("a", "f"), item("a", "g"), item("a", "h", "run"), item("b", "h", "run")]
    items = [*kept, item("a", "f", "again"), item("a", "i", "run")]
    smoke.pytest_collection_modifyitems(items)
    assert items == kept
