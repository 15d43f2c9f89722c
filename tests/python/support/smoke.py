"""A pytest plugin that keeps one test of each part, for `make gpu-check STEPS=smoke`."""

import pytest


def part_of(item):
    """The tests that take `run` all try the same launch path, so one stands for its file."""
    return item.path, None if "run" in item.fixturenames else item.originalname


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    firsts = {}
    for item in items:
        firsts.setdefault(part_of(item), item)
    items[:] = firsts.values()
