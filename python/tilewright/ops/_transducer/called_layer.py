"""The joint for an output layer that must be called, a block of cells at a time.

The layer and the activation are PyTorch's to differentiate. The kernels go from a block's logits to
the lattice, and from the lattice's flows back to that block's gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright import _core
from tilewright._operator.autograd import NoDerivativeError
from tilewright._torch import Tensor, torch
from tilewright.ops._output_layer import BlockCalls, between_graphs
from tilewright.ops._transducer import arguments, blocks, joint
from tilewright.ops._transducer.lattice import Lattice, Variant, real_type

_NAME = "the joint's output layer"


class Network(NamedTuple):
    encoder: Tensor
    predictor: Tensor
    layer: torch.nn.Module
    classes: int  # about how many outputs the layer has, which sets the size of a block


@between_graphs(_NAME)
def loss(
    network: Network,
    integers: tuple[Tensor, Tensor, Tensor],
    *,
    activation: str,
    blank: int,
    clamp: float,
    reduction: str,
    fastemit_lambda: float,
    durations: Sequence[int] | None,
    sigma: float,
    skip_below: float,
    workspace: int | None,
    dropout: float = 0.0,
    omega: float = 0.0,
) -> Tensor:
    """As `joint_rnnt_loss`, but backward skips no cell."""
    arguments.check_reduction(reduction)
    joint.check_options(activation, dropout, omega, skip_below, durations)
    frames = [] if durations is None else arguments.tdt_durations(durations)
    plain = arguments.draw_plain(omega)

    def variant_for(classes: int) -> Variant:
        variant = Variant.checked(classes, blank, frames, [], sigma, fastemit_lambda, clamp)
        return variant.plain_if(plain)

    scorer = _Scorer(network, integers, frames, variant_for)
    stand_ins = scorer.score(activation, dropout, workspace)
    return arguments.reduce(_Costs.apply(scorer.lattice, *stand_ins), integers[2], reduction)


@between_graphs(_NAME)
@torch.no_grad()
def align(
    network: Network,
    integers: tuple[Tensor, Tensor, Tensor],
    *,
    activation: str,
    blank: int,
    durations: Sequence[int] | None,
    sigma: float,
    workspace: int | None,
) -> tuple[Tensor, Tensor]:
    """As `joint_rnnt_align`."""
    arguments.check_choice("activation", activation, blocks.ACTIVATIONS)
    lasting = [] if durations is None else arguments.tdt_durations(durations)
    scorer = _Scorer(
        network, integers, lasting, lambda n: Variant.checked(n, blank, lasting, [], sigma)
    )
    scorer.score(activation, 0.0, workspace)
    weights = scorer.lattice.weights
    frames = weights.new_empty(integers[0].shape, dtype=torch.int64)
    scores = weights.new_empty(len(frames))
    scorer.lattice.write_alignment(frames, scores)
    return frames, scores


class _Block(NamedTuple):
    """Some frames and columns of one sample: whole frames, or a part of one."""

    encoder: Tensor
    predictor: Tensor
    place: tuple[int, int, int]  # its first row among all real cells, and its range of frames


class _Scorer:
    """Writes a lattice, which is made once the first logits have shown their width and type."""

    lattice: Lattice

    def __init__(
        self,
        network: Network,
        integers: tuple[Tensor, Tensor, Tensor],
        durations: list[int],
        variant_for: Callable[[int], Variant],
    ) -> None:
        joint.check_states(network.encoder, network.predictor, *integers)
        self._network, self._integers = network, integers
        self._durations, self._variant_for = durations, variant_for
        self._runs: tuple[Tensor, Tensor] | None = None

    def score(self, activation: str, dropout: float, workspace: int | None) -> list[Tensor]:
        """Gives the stand-ins of every block: see `_Score`."""
        encoder, predictor, layer, classes = self._network
        calls = BlockCalls(layer, _NAME)
        dtype = calls.input_type(torch.result_type(encoder, predictor), encoder.device)
        real = torch.promote_types(dtype, real_type(encoder, predictor))

        def hidden(frames: Tensor, columns: Tensor) -> Tensor:
            cells = getattr(torch, activation)(frames[:, None] + columns).flatten(0, 1)
            return torch.dropout(cells, dropout, train=True).to(dtype)

        cell = (encoder.shape[2] + classes) * real.itemsize
        rows = blocks.rows_within(workspace, cell, encoder.device)
        stand_ins: list[Tensor] = []
        for *states, place in _blocks(encoder.to(real), predictor.to(real), self._integers, rows):
            stand_ins += calls(hidden, functools.partial(self._consume, place), *states)
        return stand_ins

    def _consume(self, place: tuple[int, int, int], logits: Tensor, again: bool) -> Any:
        if self._runs is None:
            self._runs = self._make_lattice(logits)
        return _Score.apply(logits, self.lattice, (*self._runs, *place), again)

    def _make_lattice(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        encoder, predictor, *_ = self._network
        arguments.check_floats(f"the result of {_NAME}", logits, "rows", "classes")
        real = real_type(encoder, predictor, logits)
        kept = joint.allocate_lattice(encoder, predictor, real, self._durations)
        self.lattice = Lattice(self._variant_for(logits.shape[1]), kept)
        with self.lattice.screened(*self._integers, joint=True):
            return blocks.choose_runs(self.lattice, self.lattice.weights, None, 0.0)


def _blocks(
    encoder: Tensor, predictor: Tensor, integers: tuple[Tensor, ...], rows: int
) -> Iterator[_Block]:
    """The real cells, in the order of `choose_runs`. There is always a block, if only of no cells.

    Unlike slices, the parts of a split do not each get a gradient as large as the whole.
    """
    row, padded = 0, encoder.shape[1]
    samples = zip(encoder, predictor, integers[1].tolist(), integers[2].tolist(), strict=True)
    for sample, (frames, columns, length, labels) in enumerate(samples):
        frames, columns = frames[: max(length, 0)], columns[: max(labels + 1, 0)]
        if not (len(frames) and len(columns)):  # the lattice refuses it
            continue
        first, parts = sample * padded, columns.split(rows)
        for some in frames.split(max(rows // len(columns), 1)):
            for part in parts:
                yield _Block(some, part, (row, first, first + len(some)))
                row += len(some) * len(part)
            first += len(some)
    if row == 0:
        yield _Block(encoder.flatten(0, 1)[:0], predictor.flatten(0, 1)[:0], (0, 0, 0))


class _Score(torch.autograd.Function):
    """Writes a block's part of the lattice.

    Its results hold no data. They stand in for the lattice's weights and for the costs, so that
    `_Costs` can send it the flows and the scales as their gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, lattice: Lattice, place: tuple[Any, ...], again: bool
    ) -> tuple[Tensor, Tensor]:
        variant, weights = lattice.variant, lattice.weights
        if not again:
            _core.transducer.score_block(
                *_described(lattice, place, logits), variant.sigma, lattice.normalisers, weights
            )
        ctx.save_for_backward(logits, *place[:2], *lattice.kept)
        ctx.variant, ctx.place = variant, place[2:]
        return weights.new_zeros(()).expand_as(weights), weights.new_zeros(()).expand(len(weights))

    @staticmethod
    def backward(ctx: Any, flows: Tensor, scales: Tensor) -> tuple[Tensor | None, ...]:
        logits, firsts, offsets, *kept = ctx.saved_tensors
        variant = ctx.variant
        lattice = Lattice(variant, kept)
        gradient = logits.clone(memory_format=torch.contiguous_format)  # the layer may need its own
        gradient[:, variant.classes :] = 0
        _core.transducer.gradient_block(
            *_described(lattice, (firsts, offsets, *ctx.place), gradient),
            *(lattice.normalisers, flows, scales, variant.fastemit_lambda, variant.clamp),
        )
        return gradient, None, None, None


def _described(lattice: Lattice, place: tuple[Any, ...], logits: Tensor) -> tuple[object, ...]:
    no_bias = lattice.weights.new_zeros(lattice.variant.classes)
    return blocks.described(lattice, place, logits, no_bias)


class _Costs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lattice: Lattice, *stand_ins: Tensor) -> Tensor:
        costs = lattice.weights.new_empty(len(lattice.weights))
        lattice.write_costs(costs)
        ctx.save_for_backward(*lattice.kept)
        ctx.variant, ctx.blocks = lattice.variant, len(stand_ins) // 2
        return costs

    @staticmethod
    def backward(ctx: Any, grad_costs: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NoDerivativeError("the joint has no second derivative (create_graph=True)")
        lattice = Lattice(ctx.variant, list(ctx.saved_tensors))
        # Anomaly detection reads a gradient's padding too.
        return None, *lattice.flows(grad_costs, torch.zeros_like) * ctx.blocks
