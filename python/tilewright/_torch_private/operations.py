"""Watches the operations that PyTorch's dispatcher runs, and runs them again.

A dispatch mode sees each operation after autocast and autograd, so a replay involves neither.
"""

import contextlib
import functools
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


def _is_watching() -> bool:
    count = _C._len_torch_dispatch_stack()
    return bool(count) and isinstance(_C._get_dispatch_stack_at(count - 1), _Watcher)


# Under any mode these choose another algorithm, which rounds differently, if the test holds for
# their arguments. PyTorch's samples of all its operations show no others.
_MODE_SENSITIVE: dict[str, Callable[..., bool]] = {
    "matmul": lambda a, b: a.ndim == b.ndim == 3 and a.shape[0] != b.shape[0],
    "cross_entropy_loss": lambda _x, _y, weight=None, *_: weight is not None,
    "linalg_svdvals": lambda *_: True,
    "linalg_eigvals": lambda *_: True,
    "linalg_eigvalsh": lambda *_: True,
}


def _run_sensitive(name: str, stock: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if not (_is_watching() and _MODE_SENSITIVE[name](*args)):
        return stock.call_boxed(keys, *args, **kwargs)
    watcher = _C._pop_torch_dispatch_stack(None)
    try:
        return getattr(torch.ops.aten, name).default(*args, **kwargs)
    finally:
        _C._push_on_torch_dispatch_stack(watcher)


@functools.cache
def _hide_sensitive_operations() -> Any:
    """The key comes before autograd splits an operation up, and is on only under modes and for
    subclasses. The kernels last as long as the library that this returns."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for name in _MODE_SENSITIVE:
        stock = torch.library.get_kernel(f"aten::{name}", "PythonTLSSnapshot")
        kernel = functools.partial(_run_sensitive, name, stock)
        library.impl(name, kernel, "PythonTLSSnapshot", with_keyset=True)
    compiled_code.hide_from_the_compiler(_run_sensitive, _Watcher.__torch_dispatch__)
    return library


def watching(handler: Handler) -> contextlib.AbstractContextManager[Any]:
    """In the block, `handler(operation, args, kwargs)` runs this thread's operations. It misses a
    few that write to none of their inputs."""
    _hide_sensitive_operations()
    _operations_are_seen()
    return _Watcher(handler)


def stop_watching_this_node() -> None:
    """For a backward pass within a `watching` block, since some derivatives are sensitive to modes
    too. Autograd puts the mode back when the running node ends."""
    if _is_watching() and nodes.is_in_backward():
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
        torch.linalg.svdvals(y[None])
        y.neg_().t()
    found = {schema.name: (schema, is_inside) for schema, is_inside in seen}
    negation, is_inside = found["aten::neg_"]
    return (
        not found.keys() & {"aten::cos", "aten::_linalg_svd"}
        and (negation.written, "pointwise" in negation.tags, is_inside) == ((0,), True, False)
        and found["aten::t"][0].is_view
        and found["aten::floor"][1]
    )
