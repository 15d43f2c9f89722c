"""Tests, once, that PyTorch behaves as its private API is assumed to."""

import threading
from collections.abc import Callable

import torch  # not from tilewright._torch, since a kernel takes the tensors of any version

from tilewright._errors import Error

#: The tests that have passed.
verified: set[Callable[[], bool]] = set()


def broken(claim: str) -> Error:
    """The error for an assumption that has turned out to be false."""
    return Error(
        f"Tilewright assumes that {claim}, but in PyTorch {torch.__version__} that is not so; "
        "upgrade Tilewright, or use a PyTorch that its README lists as tested"
    )


class _TestThread(threading.Thread):
    """A new thread has none of the caller's modes, hooks or autocast, and is not in backward.

    An executor will not do, since it refuses work once the main thread has ended.
    """

    def __init__(self, test: Callable[[], bool]) -> None:
        super().__init__()
        self.test, self.passed = test, False
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self.passed = bool(self.test())
        except Exception as error:
            self.error = error


def assumption(claim: str) -> Callable[[Callable[[], bool]], Callable[[], None]]:
    """Turns a test of `claim` into a function that raises unless the test passes.

    Within a test these functions do nothing, so a test can call the code that requires it.
    """

    def decorate(test: Callable[[], bool]) -> Callable[[], None]:
        def require() -> None:
            if test in verified or isinstance(threading.current_thread(), _TestThread):
                return
            thread = _TestThread(test)
            thread.start()
            thread.join()
            if not thread.passed:
                raise broken(claim) from thread.error
            verified.add(test)

        # torch.compile then calls `require` while tracing, and does not trace it. This is all that
        # `assume_constant_result` does, apart from importing the compiler, which takes seconds.
        vars(require).update(_dynamo_marked_constant=True)
        return require

    return decorate
