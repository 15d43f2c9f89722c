"""Handing Python code the very tensors that it saved, though hooks packed them.

Without hooks, `ctx.saved_tensors` holds the objects that forward saved. With them, autograd makes a
new tensor of whatever the unpack hook returns, and so loses identity, class and attributes. It has
no way to exempt a tensor, so the two methods by which Python gets saved tensors are wrapped. They
change only what a `Packed` was unpacked to.
"""

import functools
from typing import Any

from tilewright._torch import Tensor, torch
from tilewright._torch_private import aliases, autograd_graph, compiled_code, nodes
from tilewright._torch_private.assumption import assumption


class Packed:
    """The base of what a pack hook returns, if it is to have the last word."""

    __slots__ = ()

    def present(self, unpacked: Tensor, context: Any) -> Tensor:
        """What Python code gets for `unpacked`. `context` is a custom function's, or None."""
        raise NotImplementedError


def _present(packed: object, unpacked: Tensor, context: Any) -> Tensor:
    return packed.present(unpacked, context) if isinstance(packed, Packed) else unpacked


@functools.cache
def _wrap_methods() -> None:
    context_class: Any = torch.autograd.function.BackwardCFunction
    saved_class: Any = torch._C._autograd.SavedTensor
    stock_saved_tensors = context_class.saved_tensors
    stock_unpack = getattr(saved_class, "unpack", None)

    def saved_tensors(context: Any) -> tuple[Tensor, ...]:
        packs = [saved.data for saved in context._raw_saved_tensors]  # unpacking may clear them
        tensors: tuple[Tensor, ...] = stock_saved_tensors.__get__(context)
        if len(packs) != len(tensors):  # in a jvp, which gets what was saved for forward
            return tensors
        return tuple(_present(*pair, context) for pair in zip(packs, tensors, strict=True))

    def unpack(saved: Any) -> Tensor:
        return _present(saved.data, stock_unpack(saved), None)  # type: ignore[misc]

    compiled_code.hide_from_the_compiler(saved_tensors, unpack)
    context_class.saved_tensors = property(saved_tensors)
    if stock_unpack:  # by which newer releases get the arguments of a checkpoint
        saved_class.unpack = unpack


@assumption("a custom function's context shows what hooks made of each saved tensor")
def present_packed_tensors() -> bool:
    """From the first call on, `Packed.present` is used."""
    _wrap_methods()
    tensor = torch.ones(1, device="cpu", requires_grad=True)

    class Original(Packed):
        def present(self, unpacked: Tensor, context: Any) -> Tensor:
            return tensor

    class Save(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Tensor) -> Tensor:
            context.save_for_backward(None, x)
            return x.clone()

    with torch.autograd.graph.saved_tensors_hooks(lambda _: Original(), lambda _: tensor.detach()):
        result = Save.apply(tensor)
    nothing, saved = result.grad_fn.saved_tensors
    return nothing is None and saved is tensor and result.grad_fn._forward_cls is Save


def _packed_by_producer(tensor: Tensor) -> list[Any] | None:
    if (producer := nodes.producer(tensor)) is None:
        return []
    # A node with no class of its own, as for a write to a view, does not show its saves.
    for node in filter(None, map(nodes.producer, (aliases.root(tensor), tensor))):
        is_generated = autograd_graph.is_generated(node) and type(node).__name__ == node.name()
        if not (is_generated or autograd_graph.function_of(node)):
            return None
    try:
        return [each.data for each in autograd_graph.saves_under_hooks(producer)]
    except RuntimeError:  # backward has freed them
        return []


@assumption("a node shows what hooks made of an output that it saved")
def _saves_show() -> bool:
    x = torch.ones(1, device="cpu", requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: "packed", lambda _: x):
        return _packed_by_producer(x.exp()) == ["packed"]


def packed_by_producer(tensor: Tensor) -> list[Any] | None:
    """What pack hooks returned for the node that made `tensor`. None if that cannot be seen."""
    _saves_show()
    return _packed_by_producer(tensor)
