"""The tracer of torch.compile. Importing it takes seconds, so this module does not."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tilewright._torch import torch
from tilewright._torch_private.assumption import assumption

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function, reason: str | None = None) -> Function:
    """As torch.compiler.disable. The error under `fullgraph=True` quotes `reason`."""
    wrapper = torch._compile._disable_dynamo(function)
    if reason:
        vars(wrapper).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    return cast(Function, wrapper)


def is_exporting() -> bool:
    """PyTorch 2.10's is_exporting() is true under torch.compile too, but its flag is right."""
    return getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting())


def example_size(size: int | torch.SymInt) -> int:
    """The value that a size has in the call that is being traced. It adds no guard."""
    if isinstance(size, int):
        return size
    _sizes_have_examples()
    node: Any = size.node
    return int(node.hint) if node.has_hint() else 2


def constant_when_traced(function: Function) -> Function:
    """As torch.compiler.assume_constant_result."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_traced
def may_break_graph() -> bool:
    """Whether the torch.compile that is tracing this call allows more than one graph."""
    tracer = sys.modules["torch._dynamo.symbolic_convert"]
    tracing = getattr(tracer.tls, "current_tx", None)
    flags = ("one_graph", "export", "error_on_graph_break")
    return tracing is not None and not any(getattr(tracing, flag, True) for flag in flags)


def on_finished_graph(callback: Callable[[torch.fx.GraphModule], None]) -> None:
    """If torch.compile is tracing, `callback` gets its graph before the back end does."""
    if tracer := sys.modules.get("torch._dynamo.symbolic_convert"):
        _graphs_can_be_seen()
        tracing = getattr(tracer.tls, "current_tx", None)
        if tracing is not None and callback not in tracing.output.register_finalizer_fns:
            tracing.output.add_graph_finalizer(callback)


def keep_unused_calls(target: Callable[..., Any], keep: bool) -> None:
    """Sets whether a call of `target` stays in a graph though nothing uses its result."""
    _unused_calls_can_be_kept()
    if keep:
        torch.fx.node.has_side_effect(target)
    else:
        torch.fx.node._side_effectful_functions.discard(target)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` was given, or else `module`."""
    if type(module).__module__.startswith("torch._"):
        _compiled_modules_keep_the_original()
    return getattr(module, "_orig_mod", module)


# Compiling something here would wait for the lock that the caller's own compilation holds.
@assumption("torch.compile keeps its tracer in a thread's state, and hands out its graphs")
def _graphs_can_be_seen() -> bool:
    tracer = sys.modules["torch._dynamo.symbolic_convert"]
    tracer.tls.current_tx = marker = object()
    found = tracer.InstructionTranslator.current_tx()
    return found is marker and hasattr(tracer.OutputGraph, "add_graph_finalizer")


@assumption("a symbolic size keeps its example, and a marked function is not traced")
def _sizes_have_examples() -> bool:
    from torch.fx.experimental.sym_node import SymNode

    marked = torch.compiler.assume_constant_result(lambda: None)  # type: ignore[no-untyped-call]
    return (
        hasattr(SymNode, "hint")
        and hasattr(SymNode, "has_hint")
        and vars(marked) == vars(constant_when_traced(lambda: None))
    )


@assumption("a function can be said to have side effects, and then to have none")
def _unused_calls_can_be_kept() -> bool:
    def function() -> None: ...

    graph, sizes = torch.fx.Graph(), []
    graph.call_function(function)
    for keep in (True, False):
        keep_unused_calls(function, keep)
        graph.eliminate_dead_code()
        sizes.append(len(graph.nodes))
    return sizes == [1, 0]


@assumption("a compiled module keeps the original as _orig_mod")
def _compiled_modules_keep_the_original() -> bool:
    module = torch.nn.Identity()
    return getattr(torch.compile(module, backend="eager"), "_orig_mod", None) is module
