"""Passes each PyTorch function that a loss calls to a `MeanTracer`."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewright.pipeline._runner import builtin_losses
from tilewright.pipeline._runner.builtin_losses import Number
from tilewright.pipeline._runner.means import DIVISION, Mean, MeanTracer

_DIVISIONS = (torch.div, torch.true_divide, Tensor.div, Tensor.div_, Tensor.__truediv__)


class TracingMode(TorchFunctionMode):
    """Only observes calls, and changes no result."""

    def __init__(self, means: MeanTracer) -> None:
        super().__init__()
        self._means: MeanTracer | None = means
        # Under torch.compile tensors cannot be traced, but the divisors can still be recorded.
        self._compiled: list[tuple[str, Number]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            self._record_compiled(func, args, kwargs, result)
        elif self._means is not None:
            self._means.record(func, args, kwargs, result)
        return result

    def finish(self) -> list[Mean]:
        """Returns the means found in compiled code, and drops all references to tensors.

        An autograd node that recomputes under the modes of its forward pass may keep this mode
        alive.
        """
        found, self._compiled, self._means = self._compiled, [], None
        return [Mean(name, divisor, is_certain=name != DIVISION) for name, divisor in found]

    def _record_compiled(
        self, function: Any, args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        if not isinstance(result, Tensor) or result.ndim:
            return
        is_trained = result.requires_grad or not torch.is_grad_enabled()  # otherwise it is a metric
        if function in builtin_losses.LOSSES:
            call = builtin_losses.named_arguments(function, args, kwargs)
            if call["reduction"] in ("mean", "batchmean"):
                measure, operands = builtin_losses.divisor_of(function.__name__, call)
                self._compiled.append((function.__name__, measure(*operands)))
        elif function in (torch.mean, Tensor.mean) and is_trained:
            self._compiled.append(("mean", args[0].numel()))
        elif function in _DIVISIONS and is_trained:
            if isinstance(args[-1], Tensor):
                self._compiled.append((DIVISION, args[-1].detach()))
            elif isinstance(args[-1], int | float):
                self._compiled.append((DIVISION, args[-1]))
