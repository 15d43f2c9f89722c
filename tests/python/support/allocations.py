import itertools

import torch

from tilewright._torch_private.allocations import counting_bytes


def peak_bytes(function):
    """The most that PyTorch's CPU allocator has given out at once during the call."""
    with counting_bytes(torch.device("cpu")) as changes:
        function()
    return max(itertools.accumulate(changes), default=0)
