"""The operators as PyTorch modules. See docs/operators.md."""

from tilewright.nn._attn_res import *  # noqa: F403
from tilewright.nn._gelu import GELU as GELU
from tilewright.nn._transducer import *  # noqa: F403
