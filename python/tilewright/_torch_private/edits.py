"""Tensors that share memory, and the counters by which autograd notices edits in place."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright._torch_private.assumption import assumption


def editable_alias(tensor: Tensor) -> Tensor:
    """An alias that passes gradients on, is no leaf or view, and has its own version counter."""
    _aliases_are_separate()
    result: Tensor = torch.ops.aten._unsafe_view.default(tensor, tensor.shape)
    return result


def edit_count(tensor: Tensor) -> int:
    """How often `tensor` or a view of it was changed in place. Inference tensors keep no count."""
    _aliases_are_separate()
    return 0 if tensor.is_inference() else tensor._version


@assumption("_unsafe_view shares a tensor's memory, but not its version counter")
def _aliases_are_separate() -> bool:
    leaf = torch.ones(2, 3, device="cpu").T.requires_grad_()
    alias = editable_alias(leaf)
    alias.mul_(3)
    (gradient,) = torch.autograd.grad(alias.sum(), leaf)
    found = alias._version, leaf._version, leaf[0, 0].item(), gradient[0, 0].item()
    return found == (1, 0, 3, 3)
