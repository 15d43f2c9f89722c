"""Ctrl-C in work other than a launch: searches, simulations, checks and compilations."""

import pathlib
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import tilewright as tw
from support.processes import PATIENCE, finish, program, start
from tilewright import _core, offload, pipeline


def assert_stops(work):
    """Python itself would run a handler once, when `work` returns. This one raises the third time.

    The timer counts the processor's time, so the load on the machine does not matter.
    """
    runs = []

    def handler(*_):
        runs.append(None)
        if len(runs) == 3:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
            work()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def test_a_search():
    costs = pipeline.Costs(transfer=0.1, offload_bandwidth=1)
    before = pipeline.search(2, 3, costs, 2)
    assert_stops(lambda: pipeline.search(16, 256, costs, 10, 60))
    assert pipeline.search(2, 3, costs, 2) == before


def test_building_a_schedule():
    assert_stops(lambda: pipeline.build("v-half", 1024, 4096))


@pytest.fixture(scope="module")
def large():
    return pipeline.build("1f1b", 64, 1 << 16)


def test_simulating_and_ordering_a_schedule(large):
    assert_stops(lambda: pipeline.simulate(large))
    assert_stops(lambda: large.program(0))


def test_a_file_is_left_as_it_was(large, tmp_path):
    path = tmp_path / "schedule.csv"
    path.write_text("old")
    assert_stops(lambda: large.to_csv(path, transfers=True))
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_reading_and_drawing_a_schedule():
    schedule = pipeline.build("1f1b", 64, 1 << 13)
    report, saved = pipeline.simulate(schedule), pickle.dumps(schedule)
    assert_stops(lambda: pickle.loads(saved))
    assert_stops(report.svg)
    assert_stops(report.trace)


def test_planning_offloads():
    activations = [offload.Activation(1000, i, 400_000 - i) for i in range(200_000)]
    assert_stops(lambda: _core.offload.plan(activations, 100_000, 500, 500))


def test_one_operation_of_a_check():
    @tw.kernel
    def square(a, c):
        c[...] = a[...] @ a[...]

    def check(n):
        a, c = np.ones((n, n)), np.zeros((n, n))
        square.check(a, c)
        return c

    check(2)
    a, c = np.ones((1500, 1500)), np.zeros((1500, 1500))
    assert_stops(lambda: square.check(a, c))
    assert not c.any()
    assert (check(3) == 3).all()


def is_running(pid):
    try:
        return pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")
@pytest.mark.parametrize(
    "call",
    [
        "check_triple()",
        pytest.param("triple.tune(*np.ones((2, 9)), progress=False)", marks=pytest.mark.slow),
    ],
)
def test_the_compiler_dies_with_its_children_and_leaves_nothing(tmp_path, call):
    pids, cache, temporary = tmp_path / "pids", tmp_path / "cache", tmp_path / "temporary"
    temporary.mkdir()
    stuck_once = f"""
    [ -s "{pids}" ] && exec {_core.compiler()} "$@"
    trap "" INT TERM
    sleep {2 * PATIENCE} &
    echo $$ $! > "{pids}"
    wait"""
    source = f"""
    import glob
    try:
        {call}
    except KeyboardInterrupt:
        print(glob.glob("{cache}/*") + glob.glob("{temporary}/*"))
        check_triple()
    """
    process = start(
        tmp_path,
        source,
        before="import signal; signal.signal(signal.SIGINT, signal.default_int_handler)",
        CXX=program(tmp_path / "c++", stuck_once),
        TILEWRIGHT_CACHE_DIR=cache,
        TMPDIR=temporary,
    )
    wait_until(lambda: process.poll() is not None or (pids.exists() and pids.read_text()))
    process.send_signal(signal.SIGINT)
    assert finish(process) == "[]\n"
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))


def test_the_command_exits_quietly():
    source = """
import os, signal, sys, threading
from tilewright._cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
sys.exit(main("pipeline search -p 16 -m 256 --chunks 60 --memory 10 --offload-bandwidth 1".split()))
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (130, b"")
