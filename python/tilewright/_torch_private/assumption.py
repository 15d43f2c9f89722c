"""Tests, once, that PyTorch behaves as its private API is assumed to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tilewright._errors import Error
from tilewright._torch import torch


def assumption(claim: str) -> Callable[[Callable[[], bool]], Callable[[], None]]:
    """Turns a test of `claim` into a function that raises unless the test passes."""

    def decorate(test: Callable[[], bool]) -> Callable[[], None]:
        @functools.cache
        def require() -> None:
            # A new thread has none of the caller's modes, hooks or autocast.
            with ThreadPoolExecutor(1) as thread:
                outcome = thread.submit(test)
            if outcome.exception() or not outcome.result():
                raise Error(
                    f"Tilewright assumes that {claim}, but in PyTorch {torch.__version__} that is "
                    "not so; upgrade Tilewright, or use a PyTorch that its README lists as tested"
                ) from outcome.exception()

        return require

    return decorate
