"""Attention residuals in plain PyTorch."""

from collections.abc import Sequence

from tilewright._torch import Tensor, torch


def attn_res_reference(
    sources: Sequence[Tensor] | Tensor,
    query: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    output_weight: Tensor | None = None,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """What `attn_res` computes, in plain PyTorch."""
    stacked = sources if isinstance(sources, Tensor) else torch.stack(list(sources))
    values = stacked.to(torch.promote_types(stacked.dtype, torch.float32))

    def rms_norm(x: Tensor, weight: Tensor | None) -> Tensor:
        unit = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
        return unit if weight is None else unit * weight.to(x.dtype)

    weights = (rms_norm(values, norm_weight) * query.to(values.dtype)).sum(-1).softmax(0)
    mix = (weights.unsqueeze(-1) * values).sum(0)
    if output_weight is not None:
        mix = rms_norm(mix, output_weight)
    return (mix.to(stacked.dtype), weights) if return_weights else mix.to(stacked.dtype)
