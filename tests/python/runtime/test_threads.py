"""The GIL, Python's threads, OpenMP's threads, Ctrl-C and fork."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tilewright as tw
from benchmarks.given_outputs import layer_norm_backward, softmax
from support.processes import finish, run_script, start
from tilewright import _core

# Iteration i spins for as long as stuck[i] is set.
SPIN = """
@tw.kernel
def spin(stuck, entered):
    for i in tw.grid(stuck.shape[0]):
        entered[i] = 1
        print("in", i)
        while stuck[i] != 0:
            entered[i] = 1
"""


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def openmp(restore_threads):
    torch.set_num_threads(2)
    if _core.thread_count() != 2:
        pytest.skip("built without PyTorch's OpenMP")


def test_python_runs_while_a_kernel_does(tmp_path):
    source = """
import threading
stuck, entered = np.ones(1, np.int32), np.zeros(1, np.int32)
thread = threading.Thread(target=spin, args=(stuck, entered))
thread.start()
while not entered[0]:
    pass
stuck[0] = 0
thread.join()
"""
    assert run_script(tmp_path, SPIN + source) == "in 0\n"


def test_threads_may_share_a_kernel_from_its_first_call():
    kernel, threads = tw.kernel(softmax.__wrapped__), 4
    together = threading.Barrier(threads)

    def work(seed):
        x = np.random.default_rng(seed).normal(size=(200 + seed, 500))
        exact = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
        together.wait()
        for call in range(20):
            y = x.copy()
            kernel(y if (call + seed) % 2 else x, y)
            np.testing.assert_allclose(y, exact, rtol=1e-12)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))


def test_results_have_the_same_bits_on_any_number_of_threads(openmp):
    x, dy, weight = torch.randn(1031, 257), torch.randn(1031, 257), torch.randn(257)
    results = []
    for threads in [1, 2, 3, 7]:
        torch.set_num_threads(threads)
        outputs = torch.empty_like(x), torch.zeros(257), torch.zeros(257)
        layer_norm_backward(x, weight, dy, *outputs, 1e-5)
        results.append(outputs)
    for outputs in results[1:]:
        assert all(map(torch.equal, outputs, results[0]))


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("before", ["", "import torch"])
def test_pytorchs_thread_count_is_respected_and_its_pool_shared(before, tmp_path, openmp):
    source = """
    import os, threading, torch
    def census():
        return set(os.listdir("/proc/self/task"))
    def threads_started_by(work):
        before = census()
        work()
        print(len(census() - before), torch.get_num_threads())

    torch.set_num_threads(1)
    threads_started_by(check_triple)
    thread = threading.Thread(target=threads_started_by, args=(check_triple,))
    thread.start()
    thread.join()

    torch.set_num_threads(3)
    threads_started_by(lambda: check_triple(100))
    threads_started_by(check_triple)
    threads_started_by(torch.ones(1 << 22).exp_)
    """
    lines = run_script(tmp_path, source, before=before, OMP_NUM_THREADS=4).splitlines()
    assert lines == ["0 1", "0 1", "0 3", "2 3", "0 3"]


@pytest.mark.skipif(sys.platform != "linux", reason="lists libraries in /proc")
@pytest.mark.parametrize("before", ["", "import torch"])
def test_a_process_has_one_openmp_runtime(before, tmp_path):
    source = r"""
    import re, torch
    check_triple()
    torch.ones(1 << 22).exp_()
    print(len(set(re.findall(r"/\S*/lib[gi]?omp\S*", open("/proc/self/maps").read()))))
    """
    assert run_script(tmp_path, source, before=before).split() == ["1"]


def interrupt(tmp_path, source, lines_first, **settings):
    # A shell starts its background jobs with SIGINT ignored.
    before = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = start(tmp_path, source, before=before, **settings)
    for _ in range(lines_first):
        process.stdout.readline()
    process.send_signal(signal.SIGINT)
    return finish(process)


@pytest.mark.parametrize(("threads", "lines"), [(1, 1), (2, 2)])
def test_ctrl_c_stops_an_endless_loop(threads, lines, tmp_path, request):
    if threads > 1:
        request.getfixturevalue("openmp")
    source = """
try:
    spin(np.ones(1000, np.int32), np.zeros(1000, np.int32))
except KeyboardInterrupt:
    check_triple()
    print("stopped")
"""
    assert interrupt(tmp_path, SPIN + source, lines, OMP_NUM_THREADS=threads) == "stopped\n"


def test_ctrl_c_stops_a_worker_after_the_calling_thread_has_finished(tmp_path, openmp):
    source = """
    @tw.kernel
    def spin_on_worker(flag):
        for i in tw.grid(1000):
            # The caller is held in the first iteration until a worker is in the last.
            while i == 0 and flag[0] == 0:
                flag[1] = 1
            if i == 0:
                print("the caller is free")
            while i == 999:
                flag[0] = 1
    try:
        spin_on_worker(np.zeros(2, np.int32))
    except KeyboardInterrupt:
        print("stopped")
    """
    assert interrupt(tmp_path, source, 1, OMP_NUM_THREADS=2) == "stopped\n"


def test_ctrl_c_ends_a_program_whose_daemon_thread_is_in_a_kernel(tmp_path):
    source = """
import threading, time
class SlowToFinalise:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)  # the kernel wants the GIL while Python shuts down
import json
json.tenant = SlowToFinalise()
try:
    arguments = np.ones(1, np.int32), np.zeros(1, np.int32)
    threading.Thread(target=spin, args=arguments, daemon=True).start()
    while True:
        time.sleep(0.01)
except KeyboardInterrupt:
    print("stopped")
"""
    assert interrupt(tmp_path, SPIN + source, 1) == "stopped\n"


def test_a_signal_handler_may_launch_a_kernel_and_its_exception_ends_the_launch():
    @tw.kernel
    def endless(y):
        while True:
            y[0] = 1

    def handler(number, frame):
        if y[0] == 1 and not seen:
            seen.append(torch.empty(300, 400))
            softmax(torch.zeros(300, 400), seen[0])
            raise TimeoutError

    y, seen = torch.zeros(1), []
    previous = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
    try:
        with pytest.raises(TimeoutError):
            endless(y)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert y._version == 1
    torch.testing.assert_close(seen[0], torch.full((300, 400), 1 / 400))


def test_a_forked_child_can_run_and_compile_kernels(tmp_path):
    source = """
import os, signal, threading, warnings
warnings.simplefilter("ignore", DeprecationWarning)

def fork():
    check_triple()
    child = os.fork()
    if child == 0:
        signal.alarm(120)
        check_triple()
        y = np.zeros(1 << 21)
        triple(np.ones(1 << 21), y)
        os._exit(0 if (y == 3).all() else 1)
    print(os.waitpid(child, 0)[1])

fork()
thread = threading.Thread(target=fork)
thread.start()
thread.join()

# Once more, while another thread is in the middle of a launch.
stuck, entered = np.ones(1, np.int32), np.zeros(1, np.int32)
thread = threading.Thread(target=spin, args=(stuck, entered))
thread.start()
while not entered[0]:
    pass
fork()
stuck[0] = 0
thread.join()
"""
    lines = run_script(tmp_path, SPIN + source, OMP_NUM_THREADS=2).splitlines()
    assert sorted(lines) == ["0", "0", "0", "in 0"]


def test_a_tile_too_large_for_memory_is_an_error():
    @tw.kernel
    def running_sum(y, n):
        y[0] = tw.max(tw.cumsum(tw.full((n, n), 1.0), axis=0))

    with pytest.raises(tw.ArgumentError, match=r"not enough memory for a tile.*tw\.steps"):
        running_sum(np.zeros(1), 2**28)
