"""Attention residuals. The kernels are in src/ops/attn_res."""
