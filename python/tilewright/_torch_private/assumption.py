"""Tests, once, that PyTorch behaves as its private API is assumed to."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

import torch  # not from tilewright._torch, since a kernel takes the tensors of any version

from tilewright._errors import Error


def broken(claim: str) -> Error:
    """The error for an assumption that has turned out to be false."""
    return Error(
        f"Tilewright assumes that {claim}, but in PyTorch {torch.__version__} that is not so; "
        "upgrade Tilewright, or use a PyTorch that its README lists as tested"
    )


def _run_on_a_new_thread(test: Callable[[], bool]) -> bool | Exception:
    """A new thread has none of the caller's modes, hooks or autocast, and is not in backward."""
    outcome: bool | Exception = False

    def run() -> None:
        nonlocal outcome
        try:
            outcome = bool(test())
        except Exception as error:
            outcome = error

    # Not an executor, which refuses work once the main thread has ended.
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return outcome


def assumption(claim: str) -> Callable[[Callable[[], bool]], Callable[[], None]]:
    """Turns a test of `claim` into a function that raises unless the test passes."""

    def decorate(test: Callable[[], bool]) -> Callable[[], None]:
        @functools.cache
        def check() -> None:
            outcome = _run_on_a_new_thread(test)
            if outcome is not True:
                raise broken(claim) from (outcome or None)

        def require() -> None:
            check()

        # torch.compile then calls it while tracing, and does not trace it. This is all that
        # `assume_constant_result` does, but for importing the compiler, which takes seconds.
        vars(require).update(_dynamo_marked_constant=True, cache_clear=check.cache_clear)
        return require

    return decorate
