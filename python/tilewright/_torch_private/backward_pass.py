"""The backward pass that is running."""

from collections.abc import Sequence
from typing import Any

from tilewright._torch import Tensor, torch
from tilewright._torch_private import dispatcher, launches
from tilewright._torch_private.assumption import assumption

_C: Any = torch._C


def is_last(gradients: Sequence[Tensor]) -> bool:
    """Whether a backward that got `gradients` runs untraced, and frees the graph as it goes."""
    _retained_graphs_are_seen()
    is_eager = dispatcher.is_plain_but_for_modes(gradients) and not launches.is_traced()
    return is_eager and not _C._autograd._get_current_graph_task_keep_graph()


@assumption("a backward can tell whether its graph is retained")
def _retained_graphs_are_seen() -> bool:
    seen = []
    y = torch.zeros((), requires_grad=True).exp()
    y.register_hook(lambda gradient: seen.append(is_last([gradient])))  # type: ignore[no-untyped-call]
    for retain in (True, False):
        torch.autograd.backward(y, retain_graph=retain)
    return seen == [False, True]
