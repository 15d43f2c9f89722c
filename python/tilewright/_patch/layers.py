"""What the replacements of norms and activations share."""

from typing import Any

from tilewright._patch import trials
from tilewright._patch.overrides import Override
from tilewright._patch.source import is_eager
from tilewright._torch import Tensor, torch
from tilewright._torch_private.modules import Module


class Layer(Override):
    """A function of one tensor. A call that the trials did not cover runs the module's own code."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._settings = trials.Settings(module)

    def compute(self, module: Module, x: Tensor) -> Tensor | None:
        raise NotImplementedError

    def obstacle(self, module: Module) -> str | None:
        return None if self._settings.hold_for(module) else "its attributes have changed"

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # torch.compile fuses these itself, and inference has nothing to save.
        is_wanted = not torch.compiler.is_compiling() and (
            module.training or torch.is_grad_enabled()
        )
        if is_wanted and len(args) == 1 and not kwargs and is_eager(*args):
            result = None if self.obstacle(module) else self.compute(module, *args)
            if result is not None:
                return result
        return self.stock(module, *args, **kwargs)
