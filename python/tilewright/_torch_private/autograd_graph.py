"""The nodes of an autograd graph: what they are, and running one of them by hand."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils import checkpoint

from tilewright._torch_private.assumption import assumption

Gradients = Sequence[Tensor | None]

_GENERATED_NAME = re.compile(r"\w+Backward\d+")
# torch.compile and reentrant checkpointing each run a whole backward pass in one node.
_WHOLE_PASSES = {"CompiledFunctionBackward", "CheckpointFunctionBackward"}


def function_of(node: Node) -> type | None:
    """The `torch.autograd.Function` that made `node`, if one did."""
    return getattr(node, "_forward_cls", None)


def is_generated(node: Node) -> bool:
    """Whether `node` is one of PyTorch's formulas, which have no effects and skip unwanted work."""
    return function_of(node) is None and _GENERATED_NAME.fullmatch(node.name()) is not None


def runs_a_whole_pass(node: Node) -> bool:
    return node.name() in _WHOLE_PASSES


def leaf_of(node: Node) -> Tensor | None:
    """The tensor whose `.grad` the node adds to, if it is such a node."""
    return getattr(node, "variable", None) if not node.next_functions else None


def has_accumulation_hooks(leaf: Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def has_hooks_on_results(node: Node) -> bool:
    """Whether `node.register_hook` was called. All of a node's hooks share one dict."""
    with node.register_hook(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref() or ()) > 1


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saves_under_hooks(node: Node) -> list[Any]:
    """The saves that `node` made under hooks. Each has an `unpack_hook`, and the `data` for it."""
    fields = [getattr(node, name) for name in _saved_names(type(node))]
    saved = [each for field in fields for each in (field if isinstance(field, tuple) else [field])]
    return [each for each in saved if each is not None and each.unpack_hook]


def is_plain_checkpoint(hook: Callable[..., Tensor]) -> bool:
    """Whether `hook` recomputes, with no `context_fn`. A selective one can recompute only once."""
    if getattr(hook, "__module__", None) != checkpoint.__name__:
        return False
    recompute = getattr(_captured(hook, "frame"), "recompute_fn", None)
    return isinstance(_captured(recompute, "recompute_context"), contextlib.nullcontext)


def _captured(function: Any, name: str) -> Any:
    """A closure's variable, or None if it is missing, which only costs an optimisation."""
    names = function.__code__.co_freevars if inspect.isfunction(function) else ()
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def finish_nodes(nodes: Sequence[tuple[Any, Gradients, Sequence[int]]]) -> None:
    """Gives each node its gradients, and carries on the backward pass along the listed edges.

    The nodes' own hooks do not run, and nor is anything computed for their other edges.
    """

    def run(_: Tensor) -> None:
        for node, gradients, numbers in nodes:
            results, edges = node(*gradients), node.next_functions
            found = [number for number in numbers if results[number] is not None]
            if found:
                # Unlike the public function, this sums a gradient over broadcast axes.
                torch.autograd.graph._engine_run_backward(
                    tuple(GradientEdge(*edges[number]) for number in found),
                    tuple(results[number] for number in found),
                    False,
                    False,
                    (),
                    allow_unreachable=True,
                    accumulate_grad=True,
                )

    # A node computes the results that the running pass asks for, so run them inside a tiny pass
    # that asks for these edges. It also lets a checkpointed region recompute once for all.
    wanted = [GradientEdge(*node.next_functions[n]) for node, _, numbers in nodes for n in numbers]
    start = torch.zeros((), device="cpu", requires_grad=True)
    end = start.clone()
    end.register_hook(run)  # type: ignore[no-untyped-call]
    torch.autograd.grad([end], [get_gradient_edge(start), *wanted], allow_unused=True)


def _product() -> tuple[Tensor, Tensor]:
    x = torch.ones(2, 3, dtype=torch.float64, device="cpu", requires_grad=True)
    return x, torch.full((3,), 5.0, dtype=torch.float32, device="cpu", requires_grad=True)


@assumption("a node of an autograd graph shows its kind, its hooks and its saved tensors")
def _nodes_can_be_read() -> bool:
    x, weight = _product()
    hooked, plain = (x * weight).grad_fn, (x * weight).grad_fn
    assert hooked is not None and plain is not None
    hooked.register_hook(lambda *_: None)
    weight.register_post_accumulate_grad_hook(lambda _: None)  # type: ignore[no-untyped-call]
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.clone):
        packed = (x * weight).grad_fn
    assert packed is not None

    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

    custom = Copy.apply(x).grad_fn
    return (
        (is_generated(plain), is_generated(custom)) == (True, False)
        and (function_of(plain), function_of(custom)) == (None, Copy)
        and leaf_of(get_gradient_edge(x).node) is x
        and (has_hooks_on_results(hooked), has_hooks_on_results(plain)) == (True, False)
        and (has_accumulation_hooks(weight), has_accumulation_hooks(x)) == (True, False)
        and [each.unpack_hook for each in saves_under_hooks(packed)] == [Tensor.clone] * 2
        and not saves_under_hooks(plain)
    )


@assumption("a node that is called by hand computes only what the running pass asks for")
def _nodes_can_be_finished() -> bool:
    x, weight = _product()
    y, calls, computed = x * weight, list[Tensor](), list[Tensor | None]()
    y.register_hook(calls.append)  # type: ignore[no-untyped-call]

    class RecordingNode:
        next_functions = get_gradient_edge(y).node.next_functions

        def __call__(self, gradient: Tensor) -> Any:
            computed.extend(y.grad_fn(gradient))  # type: ignore[misc, operator]
            return computed

    finish_nodes([(RecordingNode(), [torch.ones_like(y)], [1])])
    skipped = not calls and computed[0] is None and x.grad is None
    return skipped and weight.grad is not None and weight.grad.tolist() == [2, 2, 2]


def require_graphs() -> None:
    """Call before the functions here, which run too often to check for themselves."""
    _nodes_can_be_read()
    _nodes_can_be_finished()
