"""Shows `Means` each PyTorch function that a loss calls."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewright.pipeline._runner import stock_losses
from tilewright.pipeline._runner.means import DIVISION, Mean, Means
from tilewright.pipeline._runner.stock_losses import Number

_DIVISIONS = (torch.div, torch.true_divide, Tensor.div, Tensor.div_, Tensor.__truediv__)


class Watcher(TorchFunctionMode):
    """Changes no result."""

    def __init__(self, means: Means) -> None:
        super().__init__()
        self._means: Means | None = means
        # Compiled code cannot follow tensors, but it can return what it divides by.
        self._compiled: list[tuple[str, Number]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            self._note_compiled(func, args, kwargs, result)
        elif self._means is not None:
            self._means.note(func, args, kwargs, result)
        return result

    def finish(self) -> list[Mean]:
        """Returns the means in compiled code, and lets go of all tensors.

        A node that recomputes under the modes of its forward pass may keep the watcher alive.
        """
        found, self._compiled, self._means = self._compiled, [], None
        return [Mean(name, divisor, is_certain=name != DIVISION) for name, divisor in found]

    def _note_compiled(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if not isinstance(result, Tensor) or result.ndim:
            return
        is_trained = result.requires_grad or not torch.is_grad_enabled()  # or else a metric
        if function in stock_losses.LOSSES:
            call = stock_losses.named_arguments(function, args, kwargs)
            if call["reduction"] in ("mean", "batchmean"):
                measure, operands = stock_losses.divisor_of(function.__name__, call)
                self._compiled.append((function.__name__, measure(*operands)))
        elif function in (torch.mean, Tensor.mean) and is_trained:
            self._compiled.append(("mean", args[0].numel()))
        elif function in _DIVISIONS and is_trained:
            if isinstance(args[-1], Tensor):
                self._compiled.append((DIVISION, args[-1].detach()))
            elif isinstance(args[-1], int | float):
                self._compiled.append((DIVISION, args[-1]))
