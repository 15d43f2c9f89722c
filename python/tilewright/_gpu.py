"""Waiting for kernels on GPUs."""

import atexit

from tilewright import _core


def synchronize() -> None:
    """Waits for every GPU that has run a kernel, and shows what kernels printed there.

    Raises ArgumentError if one met a bad index or a failed assertion. Until a kernel has run on a
    GPU it does nothing.
    """
    _core.synchronize_gpus()


@atexit.register
def _report_at_exit() -> None:
    """A program that never synchronises still sees what its kernels reported."""
    if _core.any_kernel_can_report():
        synchronize()
