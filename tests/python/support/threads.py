"""Runs kernels on other numbers of threads."""

import contextlib

import torch


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_same_on_any_threads(compute):
    results = []
    for count in (1, 2, 7):
        with threads(count):
            results.append(compute().contiguous().view(torch.uint8))
    assert all(torch.equal(result, results[0]) for result in results)
