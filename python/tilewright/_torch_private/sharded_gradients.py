"""Ends FSDP2's backward pass at a time of the caller's choice."""

from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from tilewright._torch_private.assumption import broken


def finish_backward(root: FSDPModule) -> None:
    """Reduces the gradients that backward passes without synchronisation have left below `root`.

    A test of this needs a process group, so only the method's presence is checked.
    """
    state: Any = root._get_fsdp_state()
    if not hasattr(state, "_register_root_post_backward_final_callback"):
        raise broken("FSDP2 ends a backward pass in a callback that its root queues")
    if state._is_root:  # it is not before its first call
        # The callback can be queued only from within a backward pass.
        leaf = torch.zeros((), requires_grad=True)
        leaf.register_hook(lambda _: state._register_root_post_backward_final_callback())  # type: ignore[no-untyped-call]
        torch.autograd.backward(leaf)
