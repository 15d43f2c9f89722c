"""The operators as PyTorch modules. See docs/operators.md."""

from tilewright.nn._attn_res import AttnRes, AttnResStream, BlockAttnRes
from tilewright.nn._cross_entropy import LinearCrossEntropyLoss
from tilewright.nn._gelu import GELU
from tilewright.nn._transducer import MultiblankRNNTLoss, RNNTLoss, TDTLoss, TransducerJoint

__all__ = [
    "GELU",
    "AttnRes",
    "AttnResStream",
    "BlockAttnRes",
    "LinearCrossEntropyLoss",
    "MultiblankRNNTLoss",
    "RNNTLoss",
    "TDTLoss",
    "TransducerJoint",
]
