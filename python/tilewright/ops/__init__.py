"""Fused operators for PyTorch, with autograd. See docs/operators.md."""

from tilewright.ops._gelu import gelu, gelu_reference

__all__ = ["gelu", "gelu_reference"]
