"""Finding and running the C++ compiler, and what it is given."""

import re
import shutil

import numpy as np
import pytest

import tilewright as tw
from support.processes import CountingCompiler, program
from tilewright import _core


def increment(x):
    x[:] += 1


def compile_and_run():
    x = np.zeros(3, np.float32)
    tw.kernel(increment)(x)
    assert x.tolist() == [1, 1, 1]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))


def test_without_a_compiler_the_error_says_what_to_install(tmp_path, monkeypatch):
    kernel, x = tw.kernel(increment), np.zeros(3)
    with monkeypatch.context() as bare:
        bare.delenv("CXX", raising=False)
        bare.setenv("PATH", str(tmp_path))
        with pytest.raises(tw.Error, match=r"no C\+\+ compiler.*apt install g\+\+.*set CXX"):
            kernel(x)
        assert "tilewright_kernel" in kernel.source(x)
    kernel(x)
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["no-such-compiler", "/no/such/compiler -O2", "/"])
def test_cxx_that_is_no_program(name, monkeypatch):
    monkeypatch.setenv("CXX", name)
    with pytest.raises(tw.Error, match=f"CXX is '{name}', which is not a program.*Install"):
        compile_and_run()


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        ("echo 'unknown option -std=c++20' >&2; exit 3", r"unknown option.*exited with 3.*GCC 11"),
        (r"printf '\377\376'; exit 1", "exited with 1"),
        ("kill -9 $$", "killed by signal 9"),
        ("exit 0", "failed to build a kernel"),
        ('while [ "$1" != -o ]; do shift; done; echo text > "$2"', "cannot load.*check that CXX"),
    ],
)
def test_a_failing_compiler_is_quoted_and_nothing_is_kept(commands, message, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(program(tmp_path / "broken", commands)))
    with pytest.raises(tw.Error, match=re.compile(message, re.DOTALL)):
        compile_and_run()
    assert not list(tmp_path.glob("cache/*"))


def test_a_compiler_that_cannot_be_started(tmp_path, monkeypatch):
    compiler = program(tmp_path / "compiler", "")
    compiler.write_text("#!/no/such/interpreter\n")
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(tw.Error, match="set CXX"):
        compile_and_run()


def test_paths_may_hold_spaces_and_shell_characters(tmp_path, monkeypatch):
    folder = tmp_path / "my tools; $(touch stray) `touch stray` 'a\" & *"
    compiler = CountingCompiler(folder / "c++")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", str(compiler.path))
    monkeypatch.setenv("TMPDIR", str(folder))
    compile_and_run()
    assert len(compiler.runs) == 1
    assert not (tmp_path / "stray").exists()
    assert sorted(path.name for path in folder.iterdir()) == ["c++", "c++.log"]


def test_arguments_in_cxx_are_passed_on_without_a_shell(tmp_path, monkeypatch):
    compiler = CountingCompiler(tmp_path / "c++")
    monkeypatch.setenv("CXX", f"{compiler.path} -DUNUSED=$HOME;true")
    compile_and_run()
    assert compiler.runs[0].startswith("-DUNUSED=$HOME;true ")


def test_a_bare_name_in_cxx_is_not_sought_in_the_working_folder(tmp_path, monkeypatch):
    expected = shutil.which("true")
    monkeypatch.chdir(program(tmp_path / "true", "exit 1").parent)
    monkeypatch.setenv("CXX", "true")
    assert _core.compiler() == expected


@pytest.mark.parametrize("name", ["g++", "clang++"])
def test_either_compiler_will_do(name, monkeypatch):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    monkeypatch.setenv("CXX", name)
    compile_and_run()


def test_an_unknown_cpu_target_lists_those_that_work(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CPU", "avx9000")
    with pytest.raises(tw.Error, match=r"TILEWRIGHT_CPU is 'avx9000', but .* baseline"):
        compile_and_run()


TEXT = 'MARK */ "); }\n#error MARK \\ %s %n {} ??/ é\u2028'


def test_the_authors_text_never_reaches_generated_code(capsys):
    def function(MARK, double, worker, größe, label: tw.Const[str]):
        """MARK"""
        for int in tw.grid(MARK.shape[0]):
            assert MARK[int] < worker, TEXT
            double[int] = MARK[int] * größe
        print(TEXT, label, "\0", worker)

    function.__name__ = function.__qualname__ = TEXT
    kernel = tw.kernel(function)
    x, y = np.array([1.0, 2.0]), np.zeros(2)
    source = kernel.source(x, y, 5, 3, TEXT)
    assert "MARK" not in source
    assert source.isascii()

    kernel(x, y, 5, 3, TEXT)
    assert y.tolist() == [3, 6]
    assert capsys.readouterr().out == f"{TEXT} {TEXT} \0 5\n"
    with pytest.raises(tw.ArgumentError) as failure:
        kernel(x, y, 2, 3, TEXT)
    assert f": {TEXT}\n" in str(failure.value)
    assert f"in the call {TEXT}(MARK: float64 (2,)" in str(failure.value)
