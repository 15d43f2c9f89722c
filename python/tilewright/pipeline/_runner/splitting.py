"""Splits a backward pass into an input pass and a weight pass, and runs no hook twice.

A *fork* is an autograd node that leads both to the stage's inputs and to some weights. The input
pass saves the gradient that reaches each fork, and the weight pass calls the fork again for its
other results. Where that is not known to be safe, the fork's weights get their gradients in the
input pass.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from tilewright._errors import StaleTensorError
from tilewright._torch_private import autograd_graph as graphs
from tilewright._torch_private.version_counters import edit_count

Edges = dict[Node, list[Node]]

# Modules whose autograd functions leave the tensors that other nodes have saved as they are.
_TRUSTED_FUNCTIONS = ("tilewright", "torch.nn.modules")
# Modules whose hooks can return a saved tensor more than once.
_REPEATABLE_HOOKS = ("tilewright", "torch.autograd.graph")


class SplitBackward:
    def __init__(self, leaves: list[Tensor], forks: dict[Node, list[int]], *, copies: bool) -> None:
        """`leaves` get their gradients in the input pass. `forks` lists each deferred edge.

        `copies` protects the saved gradients from a custom backward that overwrites its argument.
        """
        self._leaves, self._forks, self._copies = leaves, forks, copies
        self._saved: dict[Node, graphs.Gradients] = {}
        self._edits: list[tuple[Tensor, int]] = []

    def backward_input(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        def save(fork: Node, found: graphs.Gradients) -> None:
            if self._copies:
                found = [each if each is None else each.clone() for each in found]
            self._saved[fork] = found
            self._edits += [(each, edit_count(each)) for each in found if each is not None]

        hooks = [fork.register_prehook(lambda g, fork=fork: save(fork, g)) for fork in self._forks]
        try:
            torch.autograd.backward(outputs, gradients, retain_graph=True, inputs=self._leaves)
        finally:
            for hook in hooks:
                hook.remove()

    def backward_weight(self) -> None:
        if any(edit_count(gradient) != count for gradient, count in self._edits):
            raise StaleTensorError(
                "a hook changed in place a gradient that the weight pass still needs; return a "
                "new tensor from the hook, or use a schedule with whole backward passes"
            )
        graphs.finish_nodes([(fork, g, self._forks[fork]) for fork, g in self._saved.items()])


def graph_below(outputs: Iterable[Tensor]) -> Edges:
    """Each node that the gradients of `outputs` reach, with the nodes that follow it."""
    graphs.require_graphs()
    children: Edges = {}
    pending = [get_gradient_edge(each).node for each in outputs if each.requires_grad]
    while pending:
        node = pending.pop()
        if node not in children:
            children[node] = [child for child, _ in node.next_functions if child is not None]
            pending += children[node]
    return children


def leaves_among(nodes: Iterable[Node]) -> list[Tensor]:
    return [leaf for node in nodes if (leaf := graphs.leaf_of(node)) is not None]


def find_split(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> SplitBackward | None:
    """None if the pass from `outputs` to the leaves `inputs` must be run in one piece."""
    children = graph_below(outputs)
    if any(map(graphs.runs_a_whole_pass, children)):
        return None
    parents: Edges = {node: [] for node in children}
    for node, below in children.items():
        for child in below:
            parents[child].append(node)

    early = _reach({get_gradient_edge(each).node for each in inputs} & children.keys(), parents)
    if not all(get_gradient_edge(each).node in early for each in outputs):
        return None
    while forced := _not_deferrable(early, children):
        early |= _reach(_reach(forced, children), parents)

    # A custom backward may overwrite what it saved, which a fork may have saved too.
    functions = {graphs.function_of(node) for node in early} - {None}
    forks = _forks(early, children)
    if not forks or not all(_is_from(each, _TRUSTED_FUNCTIONS) for each in functions):
        return None
    return SplitBackward(leaves_among(early), forks, copies=bool(functions))


def _reach(starts: Iterable[Node], neighbours: Edges) -> set[Node]:
    reached = set(starts)
    pending = list(reached)
    while pending:
        fresh = set(neighbours[pending.pop()]) - reached
        reached |= fresh
        pending += fresh
    return reached


def _forks(early: set[Node], children: Edges) -> dict[Node, list[int]]:
    """The nodes of the input pass with edges that leave it, and the numbers of those edges."""
    return {
        node: [n for n, (to, _) in enumerate(node.next_functions) if to and to not in early]
        for node, below in children.items()
        if node in early and not early.issuperset(below)
    }


def _not_deferrable(early: set[Node], children: Edges) -> set[Node]:
    """Nodes outside the input pass that must join it, with all that follows them."""
    forced: set[Node] = set()
    owners: dict[Node, Node] = {}
    for fork in _forks(early, children):
        pending = [child for child in children[fork] if child not in early]
        if not _is_repeatable(fork):
            forced.update(pending)
        while pending:
            node = pending.pop()
            if node not in owners:
                owners[node] = fork
                pending += children[node]
                # Such a hook may update the weight, so it must not be deferred.
                if any(map(graphs.has_accumulation_hooks, leaves_among([node]))):
                    forced.add(node)
            elif owners[node] is not fork:  # it would run once for each fork
                forced.add(node)
    return forced


def _is_repeatable(fork: Node) -> bool:
    if not graphs.is_generated(fork) or graphs.has_hooks_on_results(fork):
        return False
    hooks = [each.unpack_hook for each in graphs.saves_under_hooks(fork)]
    return all(_is_from(h, _REPEATABLE_HOOKS) or graphs.is_plain_checkpoint(h) for h in hooks)


def _is_from(thing: object, packages: tuple[str, ...]) -> bool:
    module = getattr(getattr(thing, "__self__", thing), "__module__", None)
    return f"{module}.".startswith(tuple(f"{each}." for each in packages))
