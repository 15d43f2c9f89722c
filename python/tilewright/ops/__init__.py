"""Fused operators for PyTorch, with autograd. See docs/operators.md."""

from tilewright.ops import pruned
from tilewright.ops._attn_res.functions import attn_res, attn_res_batched, attn_res_merge
from tilewright.ops._attn_res.reference import attn_res_reference
from tilewright.ops._cross_entropy import linear_cross_entropy, linear_cross_entropy_reference
from tilewright.ops._gated import gated, gated_reference
from tilewright.ops._gelu import gelu, gelu_reference
from tilewright.ops._rms_norm import rms_norm, rms_norm_reference
from tilewright.ops._transducer.joint import joint_rnnt_align, joint_rnnt_loss
from tilewright.ops._transducer.losses import (
    multiblank_rnnt_loss,
    rnnt_align,
    rnnt_loss,
    tdt_loss,
)
from tilewright.ops._transducer.reference import (
    joint_rnnt_loss_reference,
    multiblank_rnnt_loss_reference,
    rnnt_loss_reference,
    tdt_loss_reference,
)

__all__ = [
    "attn_res",
    "attn_res_batched",
    "attn_res_merge",
    "attn_res_reference",
    "gated",
    "gated_reference",
    "gelu",
    "gelu_reference",
    "joint_rnnt_align",
    "joint_rnnt_loss",
    "joint_rnnt_loss_reference",
    "linear_cross_entropy",
    "linear_cross_entropy_reference",
    "multiblank_rnnt_loss",
    "multiblank_rnnt_loss_reference",
    "pruned",
    "rms_norm",
    "rms_norm_reference",
    "rnnt_align",
    "rnnt_loss",
    "rnnt_loss_reference",
    "tdt_loss",
    "tdt_loss_reference",
]
