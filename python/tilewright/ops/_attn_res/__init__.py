"""Attention residuals. The kernels are in src/ops/attn_res."""

from tilewright.ops._attn_res.functions import attn_res, attn_res_batched, attn_res_merge
from tilewright.ops._attn_res.reference import attn_res_reference

__all__ = ["attn_res", "attn_res_batched", "attn_res_merge", "attn_res_reference"]
