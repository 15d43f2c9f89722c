"""`pipeline.auto`, which makes a pipeline of an unsplit model."""

import tilewright._torch  # noqa: F401  (first, so that a missing PyTorch is explained)
from tilewright.pipeline._auto.planning import ModelRunner, auto

__all__ = ["ModelRunner", "auto"]
