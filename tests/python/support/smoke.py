"""A pytest plugin that keeps one case of each test, for `make gpu-check STEPS=smoke`."""

import pytest


def group_of(item):
    """Tests that take `run` all use the same launch path, so each file needs only one of them."""
    return item.path, None if "run" in item.fixturenames else item.originalname


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    firsts = {}
    for item in items:
        firsts.setdefault(group_of(item), item)
    items[:] = firsts.values()
