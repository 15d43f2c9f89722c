"""Recognises an RMS norm by trials, and runs `ops.rms_norm` in its place."""

import contextlib
import itertools
from typing import Any

from tilewright import ops
from tilewright._patch import trials
from tilewright._patch.layers import Layer
from tilewright._torch import Tensor, torch
from tilewright._torch_private import modules
from tilewright._torch_private.modules import Module
from tilewright.ops._types import FLOATS

_LEADING_SHAPES = (6,), (2, 3), (1, 2, 3)


def is_candidate(module: Module) -> bool:
    is_leaf = next(module.children(), None) is None
    return is_leaf and ("norm" in type(module).__name__.lower() or bool(_epsilons(module)))


def _epsilons(module: Module) -> list[float]:
    return [x for name, x in vars(module).items() if "eps" in name and isinstance(x, float)]


class Norm(Layer):
    def __init__(self, module: Module) -> None:
        """Raises Mismatch, and changes nothing, unless `module` is an RMS norm."""
        parameters = dict(module.named_parameters())
        if (
            len(parameters) > 1
            or [*module.buffers()]
            or any(x.ndim != 1 for x in parameters.values())
        ):
            raise trials.Mismatch(
                "it has a bias, a buffer or another tensor that an RMS norm has not"
            )
        self._weight = next(iter(parameters), None)
        shape = (
            parameters[self._weight].shape if self._weight else vars(module).get("normalized_shape")
        )
        self._width: int | None = shape[-1] if isinstance(shape, tuple) and shape else None
        # PyTorch's own, without an eps, takes that of the input's type.
        candidates = _epsilons(module) or [torch.finfo(torch.float32).eps]
        types = FLOATS if _epsilons(module) else (torch.float32,)
        for self._eps, self._offset in itertools.product(candidates, (0, 1)):
            self._ranks = {
                len(shape) + 1 for shape in _LEADING_SHAPES if self._agrees(module, shape)
            }
            if self._ranks:
                break
        else:
            raise trials.Mismatch("it does not compute an RMS norm over its last axis")

        #: The result's type, by those of the input and the weight.
        self._types: dict[tuple[torch.dtype, ...], torch.dtype] = {}
        x = torch.ones(*_LEADING_SHAPES[max(self._ranks) - 2], self._width or 8)
        for given, stored in itertools.product(types, FLOATS):
            with contextlib.suppress(trials.Mismatch):
                result = self._trial(module, x.to(given), torch.ones(x.shape[-1], dtype=stored))
                self._types[(given, stored) if self._weight else (given,)] = result.dtype
        # Code that follows may take a view that needs the same order of axes in memory.
        self._keeps_order = (
            x.ndim > 2
            and not self._trial(
                module, x.transpose(-2, -3).contiguous().transpose(-2, -3), torch.ones(x.shape[-1])
            ).is_contiguous()
        )
        self.description = "RMS norm" + " with a weight of 1 + w" * self._offset
        super().__init__(module)

    def _trial(self, module: Module, x: Tensor, weight: Tensor, training: bool = True) -> Any:
        return trials.call(module, {self._weight: weight} if self._weight else {}, training, x)

    def _agrees(self, module: Module, leading: tuple[int, ...]) -> bool:
        """Rows of several sizes show where eps goes, and any clamp."""
        root = max(self._eps, 1e-18) ** 0.5
        sizes = torch.tensor([1e-3 * root, root, 1e-2, 1, 30, 1e5], dtype=torch.float32)
        for width, training in zip(
            [self._width or 24, self._width or 40], (False, True), strict=True
        ):
            x = torch.randn(6, width, dtype=torch.float32) * sizes[:, None]
            x = x.view(*leading, width).requires_grad_()
            weight = (3 * torch.randn(width, dtype=torch.float32)).requires_grad_()
            scale = weight + self._offset if self._weight else None
            expected = ops.rms_norm_reference(x, scale, self._eps)
            try:
                found = self._trial(module, x, weight, training)
            except trials.Mismatch:
                return False
            if not trials.agree(found, expected, [x, weight], by_row=True):
                return False
        return True

    def compute(self, module: Module, x: Tensor) -> Tensor | None:
        weights = [getattr(module, self._weight)] if self._weight else []
        if not all(map(modules.is_ordinary, weights)):
            return None
        dtype = self._types.get((x.dtype, *(each.dtype for each in weights)))
        fits = all((each.shape, each.device) == (x.shape[-1:], x.device) for each in weights)
        if not (dtype and fits and x.ndim in self._ranks and x.stride(-1) == 1):
            return None
        weight = weights[0] if weights else None
        if weight is not None and self._offset:
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1
        if x.is_contiguous() or not self._keeps_order:
            return ops.rms_norm(x, weight, self._eps).to(dtype)
        order = [*sorted(range(x.ndim - 1), key=x.stride, reverse=True), x.ndim - 1]
        y = ops.rms_norm(x.permute(order), weight, self._eps)
        return y.movedim(tuple(range(x.ndim)), tuple(order)).to(dtype)
