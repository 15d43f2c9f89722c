"""Fused operators for PyTorch, with autograd. See docs/operators.md."""

from tilewright.ops._attn_res import *  # noqa: F403
from tilewright.ops._gelu import gelu as gelu
from tilewright.ops._gelu import gelu_reference as gelu_reference
from tilewright.ops._transducer import *  # noqa: F403
