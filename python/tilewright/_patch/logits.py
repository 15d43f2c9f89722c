"""Lazy logits, which `cross_entropy` takes without computing them."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tilewright._patch import steps
from tilewright._patch.lazy import Form, Lazy, defer
from tilewright._patch.source import Source, is_eager
from tilewright._torch import Tensor, torch
from tilewright.ops import linear_cross_entropy
from tilewright.ops._types import FLOATS

_OnRows = Callable[[Any], Any]

_CROSS_ENTROPY = torch.nn.functional.cross_entropy
_SIGNATURE = inspect.signature(_CROSS_ENTROPY)


def output_layout(source: Source, *shape: int) -> Tensor | None:
    """The meta tensor for a linear layer's result, if its operands' types and devices agree."""
    tensors = source.tensors()
    types = {x.dtype for x in tensors}
    if not types <= set(FLOATS) or any(x.device != source.device for x in tensors):
        return None
    if source.modes.autocast and torch.float64 not in types:
        types = {source.modes.autocast}
    return torch.empty(shape, dtype=types.pop(), device="meta") if len(types) == 1 else None


def lazy_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As torch.nn.functional.linear."""
    tensors = (input, weight) if bias is None else (input, weight, bias)
    fits = is_eager(*tensors) and input.ndim > 1 and weight.shape[1:] == input.shape[-1:]
    if fits and (bias is None or bias.shape == weight.shape[:1]):
        source = Source("its logits", torch.nn.functional.linear, *tensors)
        layout = output_layout(source, *input.shape[:-1], len(weight))
        if layout is not None and layout.numel():
            return defer(source, Logits(range(len(weight))), layout, source.follow_weights(1))
    return torch.nn.functional.linear(input, weight, bias)


@dataclass(frozen=True)
class Logits(Form):
    """`scale * z`, or with a cap `cap * tanh(scale * z)`, where z is a part of the product."""

    classes: range
    #: The steps on the leading axes, which apply to the hidden values just as well.
    on_rows: tuple[_OnRows, ...] = ()
    scale: float = 1.0
    cap: float | None = None

    def after(self, step: steps.Step) -> Logits | None:
        match step:
            case steps.Copy():
                return self
            case steps.Scale(factor) if self.cap is None:
                return replace(self, scale=self.scale * factor)
            case steps.Scale(factor) if self.cap is not None:
                return replace(self, cap=self.cap * factor)
            case steps.Tanh() if self.cap is None:
                return replace(self, cap=1.0)
            case steps.Reshape(before, after) if before[-1:] == after[-1:]:
                reshape: _OnRows = operator.methodcaller("reshape", *after[:-1], -1)
                return replace(self, on_rows=(*self.on_rows, reshape))
            case steps.Index((*rows, slice() as classes)):
                index: _OnRows = operator.itemgetter(tuple(rows))
                return replace(self, classes=self.classes[classes], on_rows=(*self.on_rows, index))
        return None

    def fuse(self, lazy: Lazy, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if func is not _CROSS_ENTROPY:
            return None
        options = _SIGNATURE.bind(*args, **kwargs).arguments
        logits, target, weight = map(options.pop, ("input", "target", "weight"), [None] * 3)
        legacy = options.pop("size_average", None), options.pop("reduce", None)
        scale = self.scale * (1 if self.cap is None else self.cap)  # tanh is odd
        if not (
            logits is lazy
            and lazy.ndim == 2
            and legacy == (None, None)
            and is_eager(target, *([] if weight is None else [weight]))
            and (target.dtype, target.shape) == (torch.int64, lazy.shape[:1])
            and (weight is None or not weight.requires_grad)
            and 0 < abs(scale) < math.inf
        ):
            return None

        source = lazy.source
        with torch.set_grad_enabled(torch.is_grad_enabled() and source.modes.has_grad):
            hidden, *parameters = source.tensors()
            for step in self.on_rows:
                hidden = step(hidden)
            if len(self.classes) < len(parameters[0]):
                chosen = slice(self.classes.start, self.classes.stop, self.classes.step)
                parameters = [x[chosen] for x in parameters]
            with source.modes.autocasting():
                loss = linear_cross_entropy(
                    hidden,
                    parameters[0],
                    target,
                    linear_bias=parameters[1] if len(parameters) > 1 else None,
                    weight=weight,
                    logit_scale=scale,
                    softcap=self.cap and abs(self.cap),
                    **options,
                )
        source.is_fused = True
        is_widened = torch.is_autocast_enabled(source.device.type) and lazy.dtype.itemsize == 2
        return loss.to(torch.float32 if is_widened else lazy.dtype)
