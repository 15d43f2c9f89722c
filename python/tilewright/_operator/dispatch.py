"""Registers an operator with torch.library."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tilewright._operator import unused_calls
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dispatcher, dynamo
from tilewright._torch_private.dispatcher import Op

Result = TypeVar("Result")
#: Gives an operator's result, from its inputs and the tensors among them.
Run = Callable[[tuple[Any, ...], list[Tensor]], Result]

_libraries: list[torch.library.Library] = []  # freeing a library unregisters its operators


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += tensors_among(value)
    return tensors


def spans_devices(tensors: list[Tensor]) -> bool:
    """Whether some of `tensors` are on the CPU, and some are not."""
    on_cpu = [tensor.is_cpu for tensor in tensors if isinstance(tensor, Tensor)]
    return any(on_cpu) and not all(on_cpu)


def _fresh_name(function: Callable[..., Any]) -> tuple[str, str]:
    """A name that is taken gets a number, so that earlier definitions and graphs stay valid."""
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
    tags: Sequence[torch.Tag],
    *,
    allocate: Callable[..., Any],
    compute: Run[Any],
    differentiate: Callable[[Run[Any], tuple[Any, ...], list[Tensor]], Any],
) -> tuple[Op, Op]:
    """Defines a custom op, and an overload of it for calls that span devices.

    A CUDA graph would not read a CPU tensor again when it is replayed, so the overload is tagged to
    stay out of CUDA graphs. `differentiate` must call its `Run`, and record the call for autograd.
    """
    namespace, name = _fresh_name(declaration)
    library: Any = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
    _libraries.append(library)
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *tags)

    @dynamo.untraced
    def backend(*inputs: Any) -> Any:
        return compute(inputs, tensors_among(inputs))

    def define(overload: str, *more_tags: torch.Tag) -> Op:
        # torch.library.register_autograd would drop forward-mode tangents in silence.
        def autograd(keys: Any, *inputs: Any) -> Any:
            def run(inputs: tuple[Any, ...], _: list[Tensor]) -> Any:
                return dispatcher.call_below_autograd(op, keys, inputs)

            return differentiate(run, inputs, tensors_among(inputs))

        def fake(*inputs: Any) -> Any:
            unused_calls.keep(op)
            return allocate(*inputs)

        full_name = f"{name}.{overload}".removesuffix(".default")
        library.define(full_name + schema, tags=(*tags, *more_tags))
        library.impl(full_name, backend, "CompositeExplicitAutograd")
        library.impl(full_name, autograd, "Autograd", with_keyset=True)
        op: Op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
        torch.library.register_fake(op, fake, lib=library)
        return op

    return define("default"), define("across_devices", torch.Tag.cudagraph_unsafe)
