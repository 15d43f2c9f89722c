"""Kernels as differentiable PyTorch operators."""

from tilewright._operator.definition import Operator, operator

__all__ = ["Operator", "operator"]
