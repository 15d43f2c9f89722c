"""Says where PyTorch's split of a backward pass, into input and weight gradients, is right.

The input pass notes the gradient at each *fork*, a node with edges towards both the inputs and
some weights. The weight pass restarts from each fork. That silently drops or doubles gradients
unless every weight hangs from exactly one fork.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from tilewright.pipeline._runner.torch_private import has_accumulation_hooks

# torch.compile and reentrant checkpointing each run a whole backward pass in one node, once.
_INDIVISIBLE = {"CompiledFunctionBackward", "CheckpointFunctionBackward"}


class Split(NamedTuple):
    forks: list[Node]
    weights: list[Tensor]

    def prepare(self) -> None:
        """Call before the input pass."""
        for fork in self.forks:
            _repeat_first_gradient(fork)
        for weight in self.weights:
            # PyTorch would adopt the first gradient and add to it in place, though it may be the
            # very tensor that is on its way to another rank.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)


def _repeat_first_gradient(fork: Node) -> None:
    """Restarting a fork runs its output's hooks again, on a gradient that they have changed."""
    noted: list[Any] = []

    def hook(gradients: Any) -> Any:
        if noted:
            return noted.pop()
        noted.append(gradients)
        return None

    fork.register_prehook(hook)


def _reach(starts: Sequence[Node], neighbours: dict[Node, list[Node]]) -> set[Node]:
    reached, pending = set(starts), list(starts)
    while pending:
        fresh = set(neighbours[pending.pop()]) - reached
        reached |= fresh
        pending += fresh
    return reached


def find_split(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Split | None:
    """None if the pass from `outputs` to the leaves `inputs` must be run in one piece."""
    roots = [get_gradient_edge(output).node for output in outputs]
    children: dict[Node, list[Node]] = {}
    parents: dict[Node, list[Node]] = {root: [] for root in roots}
    several_outputs = set()  # 2.10 adds up such a fork's gradients
    pending = list(parents)
    while pending:
        node = pending.pop()
        if node.name() in _INDIVISIBLE:
            return None
        children[node] = []
        for child, output_number in node.next_functions:
            if child is None:
                continue
            if child not in parents:
                parents[child] = []
                pending.append(child)
            parents[child].append(node)
            children[node].append(child)
            if output_number:
                several_outputs.add(child)

    sinks = [get_gradient_edge(tensor).node for tensor in inputs]
    if not all(sink in parents for sink in sinks):
        return None
    input_side = _reach(sinks, parents)
    if not input_side.issuperset(roots):
        return None

    forks: list[Node] = []
    weight_side: set[Node] = set()
    for node, below in children.items():
        if node in input_side and not input_side.issuperset(below):
            branch = _reach([child for child in below if child not in input_side], children)
            if node in several_outputs or not weight_side.isdisjoint(branch):
                return None
            forks.append(node)
            weight_side |= branch
    weights = [node.variable for node in weight_side if hasattr(node, "variable")]
    if not weights or any(map(has_accumulation_hooks, weights)):
        return None
    return Split(forks, weights)
