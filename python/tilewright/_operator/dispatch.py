"""PyTorch's dispatcher: how to join it, and when a call may go round it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tilewright._torch import Tensor, torch

Result = TypeVar("Result")
#: Gives an operator's result, from its inputs and the tensors among them.
Run = Callable[[tuple[Any, ...], list[Tensor]], Result]

_C: Any = torch._C

# With any other key, on a tensor or on the thread, something wants to see or change the call:
# a tracer, a mode, a subclass, torch.func, another device or layout, a lazy negation.
_SPECIAL_KEYS = ~(
    _C.DispatchKeySet(_C.DispatchKey.CPU)
    .add(_C.DispatchKey.BackendSelect)
    .add(_C.DispatchKey.ADInplaceOrView)
    .add(_C.DispatchKey.AutogradCPU)
    .add(_C.DispatchKey.AutocastCPU)
    .add(_C.DispatchKey.CUDA)
    .add(_C.DispatchKey.AutogradCUDA)
    .add(_C.DispatchKey.AutocastCUDA)
    .raw_repr()
)

_libraries: list[torch.library.Library] = []  # a library takes its operators with it when freed


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += tensors_among(value)
    return tensors


def is_plain(tensors: list[Tensor]) -> bool:
    """Whether the dispatcher would do nothing but call autograd and then the kernel."""
    if _C._has_torch_function(tensors) or _C._autograd._profiler_enabled():
        return False
    keys: int = _C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        keys |= _C._dispatch_keys(tensor).raw_repr()
    return not keys & _SPECIAL_KEYS


def without_autocast(function: Callable[..., Result], arguments: Sequence[Any]) -> Result:
    if not _C._is_any_autocast_enabled():
        return function(*arguments)
    with _C._DisableAutocast():
        return function(*arguments)


def _fresh_name(function: Callable[..., Any]) -> tuple[str, str]:
    """A name that is taken gets a number, so that earlier definitions and their graphs live on."""
    package = (function.__module__ or "").partition(".")[0].strip("_")
    namespace = "tilewright" if package == "tilewright" else f"tilewright_{package}"
    namespace, stem = (
        re.sub(r"\W", "x", word, flags=re.ASCII)
        for word in (namespace, function.__name__.strip("_") or "operator")
    )
    names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    return namespace, next(n for n in names if not hasattr(getattr(torch.ops, namespace), n))


def register(
    declaration: Callable[..., Any],
    schema: str,
    *,
    allocate: Callable[..., Any],
    compute: Run[Any],
    differentiate: Callable[[Run[Any], tuple[Any, ...], list[Tensor]], Any],
) -> torch._ops.OpOverload:
    """Defines a custom op. `differentiate` is to call the Run that it gets, and record that."""

    # torch.library.register_autograd would drop forward-mode tangents in silence.
    def autograd(keys: Any, *inputs: Any) -> Any:
        def run(inputs: tuple[Any, ...], _: list[Tensor]) -> Any:
            with _C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & _C._after_autograd_keyset, *inputs)

        return differentiate(run, inputs, tensors_among(inputs))

    # As torch.compiler.disable, which would import the whole compiler now.
    @torch._compile._disable_dynamo
    def backend(*inputs: Any) -> Any:
        return compute(inputs, tensors_among(inputs))

    namespace, name = _fresh_name(declaration)
    library: Any = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
    _libraries.append(library)
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    library.impl(name, backend, "CompositeExplicitAutograd")
    library.impl(name, autograd, "Autograd", with_keyset=True)
    op: torch._ops.OpOverload = getattr(getattr(torch.ops, namespace), name).default
    torch.library.register_fake(op, allocate, lib=library)
    return op
