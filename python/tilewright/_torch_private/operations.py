"""Watches the operations that PyTorch's dispatcher runs, and runs them again.

A dispatch mode sees each operation after autocast and autograd, so a replay involves neither.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode

from tilewright._torch import torch
from tilewright._torch_private import compiled_code, nodes
from tilewright._torch_private.assumption import assumption

_C: Any = torch._C

Operation = Callable[..., Any]
Arguments = tuple[Any, ...]
Handler = Callable[[Operation, Arguments, dict[str, Any]], Any]


class Schema(NamedTuple):
    name: str  # as in "aten::add_"
    tags: frozenset[str]
    parameters: tuple[str, ...]
    written: tuple[int, ...]  # indices into `parameters`
    is_view: bool


def schema_of(operation: Any) -> Schema:
    """A higher-order operation has only its name."""
    if not isinstance(operation, torch._ops.OpOverload):
        return Schema(str(operation), frozenset(), (), (), False)
    arguments = operation._schema.arguments
    return Schema(
        operation._schema.name,
        frozenset(tag.name for tag in operation.tags),
        tuple(each.name for each in arguments),
        tuple(
            i for i, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write
        ),
        operation.is_view,
    )


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handler = handler

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would leave its functions uncompiled

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import the compiler, which takes seconds and much memory

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Any = None
    ) -> Any:
        return self.handler(func, args, kwargs or {})


def watching(handler: Handler) -> contextlib.AbstractContextManager[Any]:
    """In the block, `handler(operation, args, kwargs)` runs each operation of this thread."""
    _operations_are_seen()
    compiled_code.hide_from_the_compiler(_Watcher.__torch_dispatch__)
    return _Watcher(handler)


def stop_watching_this_node() -> None:
    """For a backward pass within a `watching` block. Under any mode, some derivatives take another
    path, which rounds differently. Autograd puts the mode back when the running node ends."""
    count = _C._len_torch_dispatch_stack()
    top = _C._get_dispatch_stack_at(count - 1) if count else None
    if isinstance(top, _Watcher) and nodes.is_in_backward():
        _C._pop_torch_dispatch_stack(None)


def is_in_custom_function() -> bool:
    """Only an autograd.Function's forward and inference mode turn forward-mode AD off."""
    return not _C._is_fwd_grad_enabled()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Operations in the block run as they are: no mode, no autocast and no graph."""
    with (
        _C.DisableTorchFunction(),
        _C._DisableTorchDispatch(),
        _C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


@assumption("a dispatch mode sees each operation, and a node of backward can leave it")
def _operations_are_seen() -> bool:
    seen: list[tuple[Schema, bool]] = []

    def note(operation: Operation, args: Arguments, kwargs: dict[str, Any]) -> Any:
        seen.append((schema_of(operation), is_in_custom_function()))
        return operation(*args, **kwargs)

    class Floor(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
            return x.floor()

    x = torch.ones(2, device="cpu", requires_grad=True)
    with watching(note):
        y = x.sin()
        node: Any = y.grad_fn
        node.register_prehook(lambda _: stop_watching_this_node())
        torch.autograd.grad(y, x, x)
        with isolated():
            x.cos()
        Floor.apply(x)
        y.neg_().t()
    found = {schema.name: (schema, is_inside) for schema, is_inside in seen}
    negation, is_inside = found["aten::neg_"]
    return (
        "aten::cos" not in found
        and (negation.written, "pointwise" in negation.tags, is_inside) == ((0,), True, False)
        and found["aten::t"][0].is_view
        and found["aten::floor"][1]
    )
