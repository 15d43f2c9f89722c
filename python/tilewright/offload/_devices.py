"""What goes with each call to an engine."""

import warnings

from tilewright import _core
from tilewright._torch import Tensor, torch


def current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def hold_for_current_stream(tensor: Tensor) -> None:
    """Its memory may belong to another stream, which would reuse it as soon as it is freed."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def warn_of_failure(engine: _core.offload.Engine) -> None:
    if reason := engine.take_warning():
        warnings.warn(
            f"{reason}. What cannot be offloaded stays in memory, so the budget may be exceeded.",
            RuntimeWarning,
            stacklevel=2,
        )
