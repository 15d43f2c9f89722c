"""Recognises SiLU and GELU by trials. In a gated MLP they become `ops.gated`.

The MLP's own `forward` still runs. Its activation gives a lazy tensor, whose product is fused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright import ops
from tilewright._patch import steps, trials
from tilewright._patch.layers import Layer
from tilewright._patch.lazy import Form, Lazy, defer
from tilewright._patch.source import Source, is_eager
from tilewright._torch import Tensor, torch
from tilewright._torch_private import modules
from tilewright._torch_private.modules import Module
from tilewright.ops._gated import ACTIVATIONS
from tilewright.ops._types import FLOATS

_ALONE: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": ops.gelu,
    "gelu_tanh": functools.partial(ops.gelu, approximate="tanh"),
}
_TITLES = {"silu": "SiLU", "gelu": "GELU", "gelu_tanh": "tanh GELU"}


def is_candidate(name: str, module: Module) -> bool:
    """By its class's name or its own. The trials decide."""
    words = f"{type(module).__name__} {name.rpartition('.')[2]}".lower()
    is_bare = not [*module.parameters(), *module.buffers(), *module.children()]
    return is_bare and any(word in words for word in ("act", "gelu", "silu", "swish"))


def _is_in_order(x: Tensor) -> bool:
    """Whether PyTorch's element-wise results are contiguous, as those of `ops.gated` are."""
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


@dataclass(frozen=True)
class Gate(Form):
    kind: str

    def fuse(self, lazy: Lazy, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if (
            func not in steps.PRODUCTS
            or kwargs
            or torch.is_grad_enabled() != lazy.source.modes.has_grad
        ):
            return None
        up = args[1] if args[0] is lazy else args[0]
        if not is_eager(up) or not _is_in_order(up):
            return None
        if (up.shape, up.dtype, up.device) != (lazy.shape, lazy.dtype, lazy.device):
            return None
        lazy.source.is_fused = True
        return ops.gated(lazy.source.tensors()[0], up, self.kind)


def _lazy_gate(x: Tensor, kind: str) -> Lazy:
    layout = torch.empty(x.shape, dtype=x.dtype, device="meta")
    return defer(Source("its activations", _ALONE[kind], x), Gate(kind), layout)


class Activation(Layer):
    def __init__(self, module: Module, name: str, parent: Module | None) -> None:
        """`name` is its name in `parent`. Raises Mismatch, and changes nothing, if ours differs."""
        self._kind = _kind_of(module)
        self._is_gate = parent is not None and _is_gate_of(parent, name, self._kind)
        if self._kind == "silu" and not self._is_gate:
            raise trials.Mismatch("it is a SiLU that no trial showed to gate a product")
        self.description = _TITLES[self._kind] + ", fused with its gated product" * self._is_gate
        super().__init__(module)

    def compute(self, module: Module, x: Tensor) -> Tensor | None:
        if x.dtype not in FLOATS:
            return None
        if self._is_gate and _is_in_order(x) and not modules.has_foreign_hooks(module):
            return _lazy_gate(x, self._kind)
        return _ALONE[self._kind](x)


def _kind_of(module: Module) -> str:
    samples = trials.sample(8, 64), trials.sample(2, 4, 64)
    found = [trials.call(module, {}, bool(training), x) for training, x in enumerate(samples)]
    for kind, function in ACTIVATIONS.items():
        if all(trials.agree(y, function(x), [x]) for x, y in zip(samples, found, strict=True)):
            return kind
    raise trials.Mismatch("it is neither GELU nor SiLU")


class _Function(Module):
    """Stands for a part of an MLP in a trial."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function
        self.weight = torch.zeros(1, 1, dtype=torch.float32)  # some MLPs ask for its type


def _is_gate_of(parent: Module, name: str, kind: str) -> bool:
    """Whether `parent` multiplies the child's result by a tensor, and needs it for nothing else."""
    layers = {each: x for each, x in parent.named_children() if hasattr(x, "out_features")}
    inner = {id(parameter) for layer in layers.values() for parameter in layer.parameters()}
    if not layers or any(x.ndim > 1 and id(x) not in inner for x in parent.parameters()):
        return False
    made: list[Lazy] = []

    def lazily(x: Tensor) -> Tensor:
        made.append(_lazy_gate(x, kind))
        return made[-1]

    def stand_in(layer: Any) -> Module:
        """It costs no product, and reads no weight."""
        width = layer.out_features
        return _Function(lambda x: x.sum(-1, keepdim=True) + torch.ones(width, dtype=torch.float32))

    parts = {each: stand_in(layer) for each, layer in layers.items()} | {name: _Function(lazily)}
    for width in {getattr(layer, "in_features", 1) for layer in layers.values()}:
        try:
            trials.call(parent, parts, True, torch.ones(1, 2, width, dtype=torch.float32))
        except trials.Mismatch:
            made.clear()
        else:
            break
    return bool(made) and all(x.source.is_fused and not x.source.needed_by for x in made)
