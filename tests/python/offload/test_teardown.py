"""Freeing a graph or an offloader leaves nothing behind."""

import pathlib
import platform

import pytest

from support import processes

SETTING = pathlib.Path("/sys/kernel/mm/transparent_hugepage/enabled")


def heap_takes_advice():
    is_glibc = platform.libc_ver()[0] == "glibc"
    return is_glibc and SETTING.exists() and "[madvise]" in SETTING.read_text()


@pytest.mark.skipif(not heap_takes_advice(), reason="it needs glibc, and huge pages on request")
def test_advice_about_huge_pages_ends_with_the_last_offloader(tmp_path):
    source = r"""
    import re, torch
    from tilewright.offload import Offloader

    def is_advised():
        flags = re.findall(r"\[heap\].*?VmFlags:(.*?)\n", open("/proc/self/smaps").read(), re.S)
        return any("hg" in each.split() for each in flags)

    def graph(offloader):
        with offloader:
            return torch.ones(1 << 14, requires_grad=True).exp().exp().sum()

    first, second = Offloader(0), Offloader(0)
    ballast = [bytearray(1 << 16) for _ in range(200)]  # so that the heap has grown
    seen = [is_advised()]
    graph(first).backward()
    loss = graph(second)
    del first, second
    seen.append(is_advised())
    loss.backward()
    seen.append(is_advised())
    third = Offloader(0)
    graph(third).backward()
    print(*seen, is_advised())
    """
    assert processes.run_script(tmp_path, source).split() == ["False", "True", "False", "True"]


@pytest.mark.parametrize("steps", [3_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_long_graph_is_freed(tmp_path, steps):
    """On a stack that is a 32nd of the usual one, so that a short graph can overflow it."""
    source = """
    import os, threading, weakref, torch
    from tilewright.offload import Offloader

    def recurrence(h, w, branches):
        return (h * w).tanh()

    def residual(h, w, branches):  # nothing on its longest path is saved
        branches.append(h.exp())
        return h + w

    def run(layer, min_bytes, backward):
        w, branches = torch.zeros(2, requires_grad=True), []
        h = torch.ones(2, requires_grad=True)
        first = weakref.ref(h)
        with Offloader("1GiB", min_bytes=min_bytes):
            for _ in range(int(os.environ["STEPS"])):
                h = layer(h, w, branches)
        if backward:
            h.sum().backward()
        del branches, h
        print(first() is None)

    threading.stack_size(256 << 10)
    for case in (recurrence, "64k", True), (recurrence, 0, False), (residual, 0, False):
        thread = threading.Thread(target=run, args=case)
        thread.start()
        thread.join()
    """
    assert processes.run_script(tmp_path, source, STEPS=steps).split() == ["True"] * 3
