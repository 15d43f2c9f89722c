"""Transducer losses. The kernels are in src/ops/transducer; see docs/transducer.md."""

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
    "joint_rnnt_align",
    "joint_rnnt_loss",
    "joint_rnnt_loss_reference",
    "multiblank_rnnt_loss",
    "multiblank_rnnt_loss_reference",
    "rnnt_align",
    "rnnt_loss",
    "rnnt_loss_reference",
    "tdt_loss",
    "tdt_loss_reference",
]
