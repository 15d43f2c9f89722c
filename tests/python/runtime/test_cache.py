"""The cache of compiled kernels. A new Kernel object has nothing in memory, like a new process."""

import os
import shutil
import stat
import subprocess

import numpy as np
import pytest

import tilewright as tw
from support.processes import CountingCompiler, finish, run_script, start
from tilewright import _core


def scale(factor=2):
    @tw.kernel
    def kernel(x):
        x[:] *= factor

    x = np.ones(3, np.float32)
    kernel(x)
    assert x.tolist() == [factor] * 3


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "new" / "cache"
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def compiler(tmp_path, monkeypatch, cache):
    counting = CountingCompiler(tmp_path / "c++")
    monkeypatch.setenv("CXX", str(counting.path))
    return counting


def test_a_second_process_compiles_nothing(tmp_path, compiler):
    for seed in [1, 2]:
        run_script(tmp_path, "check_triple()", PYTHONHASHSEED=seed)
    assert len(compiler.runs) == 1


def test_the_key_covers_the_code(compiler):
    for factor in [2, 3, 2, 3]:
        scale(factor)
    assert len(compiler.runs) == 2


def test_the_key_covers_the_target(compiler, monkeypatch):
    for target in 2 * _core.cpu_targets():
        monkeypatch.setenv("TILEWRIGHT_CPU", target)
        scale()
    assert len(compiler.runs) == len(_core.cpu_targets())


def test_the_key_covers_the_compiler_and_its_arguments(compiler, monkeypatch):
    scale()
    compiler.path.write_text(compiler.path.read_text() + "# upgraded\n")
    scale()
    monkeypatch.setenv("CXX", f"{compiler.path} -g0")
    scale()
    assert len(compiler.runs) == 3


def test_it_is_private_whatever_the_umask(cache):
    umask = os.umask(0)
    try:
        scale()
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache.parent, cache, *cache.iterdir())]
    assert modes == [0o700, 0o700, 0o600]


def flip_a_bit(entry):
    contents = bytearray(entry.read_bytes())
    contents[-2000] ^= 1
    entry.write_bytes(contents)


def give_away(entry):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(entry, 12345, -1)


DAMAGE = {
    "emptied": lambda entry: os.truncate(entry, 0),
    "truncated": lambda entry: os.truncate(entry, entry.stat().st_size - 4096),
    "corrupted": flip_a_bit,
    "writable by others": lambda entry: entry.chmod(0o666),
    "owned by another user": give_away,
    "folder deleted": lambda entry: shutil.rmtree(entry.parent),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_entry_that_cannot_be_trusted_is_replaced(damage, cache, compiler):
    scale()
    DAMAGE[damage](*cache.iterdir())
    scale()
    scale()
    assert len(compiler.runs) == 2


def test_it_stays_within_256_mib_and_removes_only_its_own_files(cache):
    cache.mkdir(parents=True)
    names = [f"{age:016x}.kernel" for age in range(4)] + ["notes.txt", "mine.kernel"]
    for age, name in enumerate(names):
        with open(cache / name, "wb") as file:
            file.truncate(100 << 20)
        os.utime(cache / name, (0, 1e9 - age))
    scale()
    assert [(cache / name).exists() for name in names] == [True, True, False, False, True, True]


def test_eight_processes_may_race_on_an_empty_cache(tmp_path, cache):
    racers = [start(tmp_path, "print(); input(); check_triple(9)") for _ in range(8)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    for racer in racers:
        finish(racer)
    assert [path.suffix for path in cache.iterdir()] == [".kernel"]


@pytest.mark.parametrize("name", ["file", "file/below", "loop", "x" * 300])
def test_kernels_run_without_a_usable_folder(name, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("kept")
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / name))
    monkeypatch.setenv("TMPDIR", str(tmp_path / name))
    scale()
    assert (tmp_path / "file").read_text() == "kept"


def test_a_read_only_folder_still_serves_what_it_holds(cache, compiler):
    scale(2)
    cache.chmod(0o500)
    scale(2)
    scale(3)
    cache.chmod(0o700)
    assert len(compiler.runs) == 2


def test_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert _core.cache_folder() == str(tmp_path / "xdg/tilewright")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert _core.cache_folder().startswith(str(tmp_path / "home"))

    monkeypatch.delenv("HOME")
    monkeypatch.chdir(tmp_path)
    scale()
    assert not list(tmp_path.iterdir())


LIMIT_FILES = """
import resource
def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
"""


def test_an_entry_that_does_not_fit_leaves_nothing_behind(tmp_path, cache):
    run_script(tmp_path, "check_triple(9)")
    (entry,) = cache.iterdir()
    size = entry.stat().st_size
    entry.unlink()
    run_script(tmp_path, f"limit_files({size - 1}); check_triple(9)", before=LIMIT_FILES)
    assert not list(cache.iterdir())


def test_with_no_room_anywhere_the_error_says_so_and_a_later_call_works(tmp_path, cache):
    source = """
    limit_files(100)
    try:
        check_triple(9)
    except tw.Error as error:
        print(error)
    limit_files(1 << 30)
    check_triple(9)
    """
    assert "is full or not writable; set TMPDIR" in run_script(tmp_path, source, before=LIMIT_FILES)


def mounting(disk, options):
    """A command that runs another with a tmpfs at `disk`. No other process sees the mount."""
    disk.mkdir()
    mount = f'mount -t tmpfs -o {options} tmpfs "$0" && exec "$@"'
    launcher = ["unshare", "--mount", "sh", "-c", mount, disk]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"]).returncode != 0:
        pytest.skip("cannot mount a tmpfs")
    return launcher


@pytest.mark.parametrize("options", ["size=4k", "ro", "noexec"])
def test_the_cache_and_tmpdir_on_a_full_read_only_or_noexec_disk(options, tmp_path):
    disk = tmp_path / "disk"
    settings = {"TILEWRIGHT_CACHE_DIR": disk, "TMPDIR": disk}
    run_script(tmp_path, "check_triple(9)", launcher=mounting(disk, options), **settings)


def test_a_noexec_tmpdir_costs_no_extra_compilation(tmp_path, compiler):
    launcher = mounting(tmp_path / "disk", "noexec")
    for _ in range(2):
        run_script(tmp_path, "check_triple(9)", launcher=launcher, TMPDIR=tmp_path / "disk")
    assert len(compiler.runs) == 1
