"""The nodes of autograd's graph, and which of them is running."""

from collections.abc import Callable
from typing import Any

from tilewright._torch import Tensor, torch
from tilewright._torch_private.assumption import assumption

Node = Any

_EDGES = "tilewright.edges"


def _safe_to_free(node: Node) -> Node:
    """Lets a graph of any depth be freed, though its nodes have been given Python objects.

    PyTorch frees a graph in a loop, but recurses at each node that has such an object, and a long
    graph then overflows the stack. So each node also holds its inputs' nodes in a tuple. They are
    freed with that tuple, and Python limits how deep the freeing of containers recurses.
    """
    pending = [node]
    while pending:
        each = pending.pop()
        if each is not None and _EDGES not in (metadata := each.metadata):
            metadata[_EDGES] = edges = each.next_functions
            for earlier, _ in edges:
                pending.append(earlier)
    return node


def producer(tensor: Tensor) -> Node | None:
    """`tensor.grad_fn`, for code that reads the node of every tensor in a graph."""
    return _safe_to_free(tensor.grad_fn)


def name(node: Node) -> str:
    return str(type(node).name(node))  # a custom function may have set `ctx.name`


def is_cast_parameter(node: Node) -> bool:
    _casts_are_detected()
    return name(node) == "ToCopyBackward0" and isinstance(
        getattr(node.next_functions[0][0], "variable", None), torch.nn.Parameter
    )


@assumption("autograd says whether it is in backward, and which node is running")
def _backward_is_detected() -> bool:
    def state() -> tuple[bool, Node]:
        return torch._C._current_graph_task_id() != -1, torch._C._current_autograd_node()

    seen, y = [], torch.ones((), device="cpu", requires_grad=True).exp()
    node: Node = y.grad_fn
    node.register_prehook(lambda _: seen.append(state()))
    y.backward()  # type: ignore[no-untyped-call]
    return seen == [(True, node)] and state() == (False, None)


@assumption("the node that casts a parameter is a ToCopyBackward0")
def _casts_are_detected() -> bool:
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.float32, device="cpu"))
    return is_cast_parameter(weight.bfloat16().grad_fn)


@assumption("the node of a batch norm says whether it was training")
def _batch_norms_show_training() -> bool:
    x, ones = torch.eye(2, device="cpu", requires_grad=True), torch.ones(2, device="cpu")
    nodes: list[Node] = [
        torch.nn.functional.batch_norm(x, ones.clone(), ones.clone(), training=training).grad_fn
        for training in (False, True)
    ]
    return [node._saved_training for node in nodes] == [False, True]


def is_in_backward() -> bool:
    _backward_is_detected()
    return torch._C._current_graph_task_id() != -1


@assumption("autograd calls a queued function when backward ends")
def _callbacks_are_called() -> bool:
    seen, x = [], torch.ones((), device="cpu", requires_grad=True)
    x.register_hook(lambda _: after_backward(lambda: seen.append(x.grad is not None)))  # type: ignore[no-untyped-call]
    x.exp().backward()  # type: ignore[no-untyped-call]
    return seen == [True]


def after_backward(function: Callable[[], None]) -> None:
    """Calls `function` when the backward pass that this thread is in has ended."""
    _callbacks_are_called()
    torch.autograd.Variable._execution_engine.queue_callback(function)


def running() -> Node | None:
    """The node whose backward this thread is in."""
    _backward_is_detected()
    return _safe_to_free(torch._C._current_autograd_node())


def was_training(batch_norm: Node) -> bool:
    """Some back ends' nodes exist only in training, and lack the attribute."""
    _batch_norms_show_training()
    return bool(getattr(batch_norm, "_saved_training", True))
