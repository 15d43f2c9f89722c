"""CUDA streams and warnings, which the calls to an engine need."""

import warnings

from tilewright import _core
from tilewright._torch import Tensor, torch

CPU = torch.device("cpu")


def current_stream(device: torch.device) -> int:
    """`device` is that of an engine: the CPU or a GPU."""
    return 0 if device == CPU else torch.cuda.current_stream(device).cuda_stream


def record_current_stream(tensor: Tensor) -> None:
    """The tensor's memory may belong to another stream, which would reuse it once it is freed."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def warn_of_failure(engine: _core.offload.Engine) -> None:
    if reason := engine.take_warning():
        warnings.warn(
            f"{reason}. What cannot be offloaded stays in memory, so the budget may be exceeded.",
            RuntimeWarning,
            stacklevel=2,
        )
