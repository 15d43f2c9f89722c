"""Attention residuals as modules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from tilewright import ops
from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch
from tilewright._torch_private import modules
from tilewright.ops._attn_res.arguments import check_eps, check_fits, check_rows
from tilewright.ops._types import real_type


def _check_count(name: str, value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ArgumentError(f"{name} is {value!r}, but must be a positive integer")


class AttnRes(torch.nn.Module):
    """One layer's mix of its sources, computed by `ops.attn_res`.

    `query` starts at zero, which makes the mix a mean, and `norm_weight` at one. With
    `output_norm`, the mix goes through an RMS norm whose weight is `output_weight`.
    """

    def __init__(
        self,
        width: int,
        eps: float = 1e-6,
        *,
        output_norm: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_count("width", width)
        check_eps(eps)
        self.width, self.eps = width, eps

        def vector() -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(width, device=device, dtype=dtype))

        self.query = vector()
        self.norm_weight = vector()
        self.output_weight = vector() if output_norm else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.query)
        torch.nn.init.ones_(self.norm_weight)
        if self.output_weight is not None:
            torch.nn.init.ones_(self.output_weight)

    def forward(
        self, sources: Sequence[Tensor] | Tensor, *, return_weights: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        return ops.attn_res(
            sources,
            self.query,
            self.norm_weight,
            self.eps,
            output_weight=self.output_weight,
            return_weights=return_weights,
        )

    def extra_repr(self) -> str:
        return f"{self.width}, eps={self.eps}, output_norm={self.output_weight is not None}"


_MIX_FORWARD = AttnRes.forward  # read at import, before anything can patch it


class BlockAttnRes(torch.nn.Module):
    """Attention residuals for a stack of `layers` layers, summed in blocks of `block_size`.

        x = attn_res(embedding)
        for layer in layers:
            x = x.add(layer(x.hidden))
        output = x.hidden

    Attention and MLP each count as a layer. The last block may be short, and blocks of 1 are the
    Full variant. `mixes` holds an `AttnRes` for each layer's input, and one for the output. If
    one of them has a hook or has been replaced, each layer calls its own.
    """

    def __init__(
        self,
        width: int,
        layers: int,
        block_size: int = 1,
        eps: float = 1e-6,
        *,
        output_norm: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_count("layers", layers)
        _check_count("block_size", block_size)
        self.width, self.layers, self.block_size = width, layers, block_size
        self.mixes = torch.nn.ModuleList(
            AttnRes(width, eps, output_norm=output_norm, device=device, dtype=dtype)
            for _ in range(layers + 1)
        )

    @property
    def eps(self) -> float:
        """The `eps` of the mixes. Setting it changes them all."""
        return cast(AttnRes, self.mixes[0]).eps

    @eps.setter
    def eps(self, eps: float) -> None:
        for mix in self.mixes.modules():
            if isinstance(mix, AttnRes):
                mix.eps = eps

    def forward(self, embedding: Tensor) -> AttnResStream:
        check_rows("embedding", embedding)
        if embedding.shape[-1] != self.width:
            raise ArgumentError(
                f"embedding has shape {tuple(embedding.shape)}, but the width is {self.width}"
            )
        mixes = tuple(self.mixes)
        if not all(modules.calls_only(mix, _MIX_FORWARD) and mix.eps == self.eps for mix in mixes):
            return _call_mix(_Stack(mixes, self.block_size), 0, (embedding,), None)

        # Parameters are read only here, since FSDP gathers them only during this call.
        def gathered(rows: Sequence[Tensor]) -> Tensor:
            stacked = torch.stack(list(rows))
            return stacked.to(real_type(embedding, stacked))

        plain = cast(tuple[AttnRes, ...], mixes)
        queries = gathered([mix.query for mix in plain])
        queries = queries * gathered([mix.norm_weight for mix in plain])
        weights = [mix.output_weight for mix in plain]
        present = [weight for weight in weights if weight is not None]
        rows = iter(gathered(present).unbind() if present else ())
        gains = tuple(None if weight is None else next(rows) for weight in weights)
        eps = self.eps
        if torch.compiler.is_dynamo_compiling():  # a symbolic float cannot leave a checkpoint
            eps = torch.fx.experimental.symbolic_shapes.guard_scalar(eps)
        stack = _Stack(mixes, self.block_size, queries.unbind(), gains, eps)
        return _open_block(stack, 0, (embedding,))

    def extra_repr(self) -> str:
        return f"layers={self.layers}, block_size={self.block_size}"


@dataclass(frozen=True, eq=False)
class _Stack:
    """The settings and parameters that all streams of one forward pass share."""

    mixes: tuple[torch.nn.Module, ...]
    block_size: int
    #: A query and a gain for each mix, or none if the mixes must be called.
    queries: tuple[Tensor, ...] = ()
    gains: tuple[Tensor | None, ...] = ()
    eps: float = 0.0


@dataclass(frozen=True, eq=False, repr=False)
class AttnResStream:
    """Replaces the residual stream between two layers. `BlockAttnRes` makes the first one.

    A stream never changes, so checkpointing can run a layer again from the same stream.
    """

    #: The next layer's input or, after the last layer, the stack's output.
    hidden: Tensor

    _plan: _Stack
    _layer: int
    _blocks: tuple[Tensor, ...]  # the embedding, and the sum of each finished block
    _running_sum: Tensor | None
    _ahead: tuple[tuple[Tensor, Tensor], ...]  # phase one's results for the block's later layers

    # Not __add__: torch.compile takes any sum with a tensor for an operation of its graph.
    def add(self, output: Tensor) -> AttnResStream:
        """The stream after one more layer, whose result was `output`."""
        self._check(output)
        stack, layer, total = self._plan, self._layer + 1, self._running_sum
        if not stack.queries:
            total = output if total is None else total + output
            if layer % stack.block_size:
                return _call_mix(stack, layer, self._blocks, total)
            return _call_mix(stack, layer, (*self._blocks, total), None)
        if not self._ahead:
            block = output if total is None else total + output
            return _open_block(stack, layer, (*self._blocks, block))

        mix, log_sum = self._ahead[0]
        query, gain = stack.queries[layer], stack.gains[layer]
        if total is None:
            total = output
            hidden = ops.attn_res_merge(
                mix, log_sum, total, query, None, stack.eps, output_weight=gain
            )
        else:
            hidden, total = ops.attn_res_merge(
                mix, log_sum, total, query, None, stack.eps, output_weight=gain, addend=output
            )
        return AttnResStream(hidden, stack, layer, self._blocks, total, self._ahead[1:])

    def __repr__(self) -> str:
        layers = len(self._plan.mixes) - 1
        return (
            f"<AttnResStream of {tuple(self.hidden.shape)} after {self._layer} of {layers} layers>"
        )

    def _check(self, output: Tensor) -> None:
        if self._layer + 1 == len(self._plan.mixes):
            raise ArgumentError(
                f"BlockAttnRes was made for {self._layer} layers, but this is the output of one "
                "more; attention and MLP each count as a layer"
            )
        name = f"the output of layer {self._layer}"
        check_fits(name, output, self.hidden.shape, "the embedding", self.hidden)
        if self.hidden.requires_grad and not torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} is added with gradients off, which would cut off the layers before it; "
                "to checkpoint a function of the stream, pass use_reentrant=False"
            )


def _call_mix(
    stack: _Stack, layer: int, blocks: tuple[Tensor, ...], total: Tensor | None
) -> AttnResStream:
    hidden = stack.mixes[layer]([*blocks] if total is None else [*blocks, total])
    return AttnResStream(hidden, stack, layer, blocks, total, ())


def _open_block(stack: _Stack, layer: int, blocks: tuple[Tensor, ...]) -> AttnResStream:
    """Phase one, for the block that starts at `layer`. The output's mix counts as a layer."""
    queries, gain = stack.queries[layer : layer + stack.block_size], stack.gains[layer]
    if len(queries) == 1:
        hidden = ops.attn_res(blocks, queries[0], None, stack.eps, output_weight=gain)
        return AttnResStream(hidden, stack, layer, blocks, None, ())
    mixes, log_sums = ops.attn_res_batched(blocks, torch.stack(queries), None, stack.eps)
    hidden = mixes[0]
    if gain is not None:  # a single source is its own mix, which leaves only the norm
        hidden = ops.attn_res([hidden], queries[0], None, stack.eps, output_weight=gain)
    pending = tuple(zip(mixes[1:], log_sums[1:], strict=True))
    return AttnResStream(hidden, stack, layer, blocks, None, pending)
