"""The fused head as a module."""

from tilewright import _core, ops
from tilewright._torch import Tensor, torch
from tilewright.ops._blocks import workspace_bytes
from tilewright.ops._cross_entropy import checked_options

_OPTIONS = (
    *("reduction", "ignore_index", "label_smoothing"),
    *("logit_scale", "softcap", "z_loss", "workspace"),
)


class LinearCrossEntropyLoss(torch.nn.Module):
    """`ops.linear_cross_entropy` as a module.

    The head's weight is an argument of each call, since it is often tied to an embedding. The
    options are attributes, which may be changed between calls.
    """

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        workspace: int | str | None = None,
    ) -> None:
        super().__init__()
        values = reduction, ignore_index, label_smoothing, logit_scale, softcap, z_loss, workspace
        options = checked_options(*values)
        _core.cross_entropy.check_options(options)
        workspace_bytes(options.workspace)
        self.register_buffer("weight", weight)
        vars(self).update(zip(_OPTIONS, values, strict=True))

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        linear_bias: Tensor | None = None,
    ) -> Tensor:
        options = {name: getattr(self, name) for name in _OPTIONS}
        return ops.linear_cross_entropy(
            input, linear_weight, target, linear_bias=linear_bias, weight=self.weight, **options
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in _OPTIONS)
