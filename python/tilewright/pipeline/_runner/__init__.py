"""Runs and measures pipelines on `torch.distributed`."""

import tilewright._torch  # noqa: F401  (first, so that a missing PyTorch is explained)
from tilewright.pipeline._runner.profiling import profile
from tilewright.pipeline._runner.runner import Runner

__all__ = ["Runner", "profile"]
