"""Keeps a call in a graph though nothing uses its result.

Such a call may be there for a write that its operator did not declare. Only running it shows that,
and a compiler would drop it in silence.
"""

from tilewright._torch import torch
from tilewright._torch_private import dynamo
from tilewright._torch_private.dispatcher import Op

_traced: set[Op] = set()


def keep(op: Op) -> None:
    """Must be called whenever `op` is traced."""
    _traced.add(op)
    if dynamo.is_exporting():
        dynamo.keep_unused_calls(op, True)
    else:
        dynamo.on_finished_graph(_keep_in)


def _keep_in(root: torch.fx.GraphModule) -> None:
    """Marks only ops that have unused calls, since the backward graph repeats marked calls."""
    unused: dict[Op, bool] = {}
    for module in root.modules():
        if not isinstance(module, torch.fx.GraphModule):
            continue
        needed: set[torch.fx.Node] = set()
        for node in reversed(module.graph.nodes):
            if not needed.isdisjoint(node.users):
                needed.add(node)
            if node.target in _traced:
                unused[node.target] = unused.get(node.target, False) or node not in needed
            elif _has_effect(node):
                needed.add(node)
    for op, is_unused in unused.items():
        dynamo.keep_unused_calls(op, is_unused)


def _has_effect(node: torch.fx.Node) -> bool:
    in_place = node.op == "call_method" and str(node.target).endswith("_")
    return in_place or "out" in node.kwargs or node.is_impure()
