"""Gives Python code the same tensor objects that it saved, though hooks have packed them.

Without hooks, `ctx.saved_tensors` holds the objects that forward saved. With them, autograd makes a
new tensor of whatever the unpack hook returns, and so loses identity, class and attributes. It has
no way to exempt a tensor, so the two methods by which Python gets saved tensors are wrapped. The
wrappers affect only the tensors for which a hook returned a `Packed`.
"""

import functools
from typing import Any

from tilewright._torch import Tensor, torch
from tilewright._torch_private import aliases, autograd_graph, compiled_code, nodes
from tilewright._torch_private.assumption import assumption


class Packed:
    """A pack hook's result that chooses which object Python code gets after unpacking."""

    __slots__ = ()

    def restore_identity(self, unpacked: Tensor, context: Any) -> Tensor:
        """Returns the object to use for `unpacked`. `context` is a custom function's, or None."""
        raise NotImplementedError


def _restore(packed: object, unpacked: Tensor, context: Any) -> Tensor:
    return packed.restore_identity(unpacked, context) if isinstance(packed, Packed) else unpacked


@functools.cache
def _wrap_methods() -> None:
    context_class: Any = torch.autograd.function.BackwardCFunction
    saved_class: Any = torch._C._autograd.SavedTensor
    stock_saved_tensors = context_class.saved_tensors
    stock_unpack = getattr(saved_class, "unpack", None)

    def saved_tensors(context: Any) -> tuple[Tensor, ...]:
        packs = [saved.data for saved in context._raw_saved_tensors]  # unpacking may clear them
        tensors: tuple[Tensor, ...] = stock_saved_tensors.__get__(context)
        if len(packs) != len(tensors):  # in a jvp, which gets the tensors saved for forward
            return tensors
        return tuple(_restore(*pair, context) for pair in zip(packs, tensors, strict=True))

    def unpack(saved: Any) -> Tensor:
        return _restore(saved.data, stock_unpack(saved), None)  # type: ignore[misc]

    compiled_code.hide_from_the_compiler(saved_tensors, unpack)
    context_class.saved_tensors = property(saved_tensors)
    if stock_unpack:  # newer releases get a checkpoint's arguments with it
        saved_class.unpack = unpack


@assumption("a custom function's context shows what hooks made of each saved tensor")
def enable_restore_identity() -> bool:
    """From the first call on, `Packed.restore_identity` is used."""
    _wrap_methods()
    tensor = torch.ones(1, device="cpu", requires_grad=True)

    class Original(Packed):
        def restore_identity(self, unpacked: Tensor, context: Any) -> Tensor:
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


def packed_by_producer(tensor: Tensor) -> list[Any]:
    """The results of the pack hook that `tensor.grad_fn` keeps, as far as that node shows them."""
    _saved_outputs_are_found()
    producer = nodes.producer(tensor)
    try:
        saves = autograd_graph.saves_under_hooks(producer) if producer else []
    except RuntimeError:  # backward has freed them
        return []
    return [each.data for each in saves]


def is_hidden_output(tensor: Tensor) -> bool:
    """In a pack hook, whether `tensor` is an output of a saving node that does not show its saves.

    Such nodes are those of `_foreach_` functions, of C++ functions and of writes to views. A node
    is made before its inputs are saved, so only an output's node can be the newest at its save.
    """
    _saved_outputs_are_found()
    root = aliases.root(tensor)
    node: nodes.Node = root.grad_fn
    # A node that shows its saves has a Python class of its own name, or is a custom function's.
    if node is None or type(node).__name__ == nodes.name(node) or autograd_graph.function_of(node):
        return False
    # A write to a view makes the base's node and then the view's. An input that is a view may get
    # a new node too, but then the saving node was made between the two.
    made = {each._sequence_nr() for each in (node, nodes.producer(tensor)) if each is not None}
    following = torch._C._autograd._get_sequence_nr()
    return made == set(range(following - len(made), following))


@assumption("a node either shows what hooks made of an output that it saved, or is the newest node")
def _saved_outputs_are_found() -> bool:
    x = torch.ones(1, device="cpu", requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(is_hidden_output, lambda _: x):
        output = x.exp()
    hidden: list[bool] = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: hidden.append(is_hidden_output(tensor)), lambda _: x
    ):
        torch._foreach_exp([x])[0].sin()[:].relu_().sin()
    return packed_by_producer(output) == [False] and hidden == [True, False, True, False]
