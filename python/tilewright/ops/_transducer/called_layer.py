"""The joint for an output layer that is not a plain linear map, and so must be called.

PyTorch computes and differentiates the activation and the layer, a block of cells at a time. The
C++ driver chooses the blocks, scores each block's logits, and computes their gradient.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright import _core
from tilewright._operator.autograd import NoDerivativeError
from tilewright._torch import Tensor, torch
from tilewright.ops._blocks import workspace_bytes, workspace_text
from tilewright.ops._executor import Executor
from tilewright.ops._output_layer import BlockCalls, between_graphs
from tilewright.ops._transducer import arguments, joint
from tilewright.ops._transducer.lattice import (
    LossOptions,
    Transcripts,
    allocate_lattice,
    lattice_driver,
)
from tilewright.ops._types import real_type

_NAME = "the joint's output layer"

Interval = tuple[int, int]
#: Gives a row of encoder + predictor for each cell of a block, from the rows that the block uses.
Adder = Callable[[Tensor, Tensor], Tensor]
#: A block's first row and its interval of frames, its adder, and that function's arguments.
Block = tuple[tuple[int, int, int], Adder, Tensor, Tensor]


class CalledNetwork(NamedTuple):
    encoder: Tensor
    predictor: Tensor
    layer: torch.nn.Module
    classes: int  # an estimate of the layer's outputs, which only sets the size of a block


@between_graphs(_NAME)
def loss(
    network: CalledNetwork,
    transcripts: Transcripts,
    *,
    ranges: Tensor | None,
    activation: str,
    blank: int,
    clamp: float,
    reduction: str | None,
    fastemit_lambda: float,
    delay_penalty: float,
    durations: Sequence[int] | None,
    big_blank_durations: Sequence[int] | None,
    sigma: float,
    skip_below: float,
    workspace: int | str | None,
    dropout: float = 0.0,
    omega: float = 0.0,
) -> Tensor:
    """As `joint_rnnt_loss`, but backward skips no cell."""
    arguments.check_reduction(reduction)
    joint.check_options(activation, dropout, omega, skip_below, durations)
    frames, as_rnnt = arguments.optional_durations(durations), arguments.draw_rnnt(omega)
    big_blanks = arguments.listed("big_blank_durations", big_blank_durations)
    options = LossOptions(
        "TransducerJoint", blank, frames, big_blanks, sigma, fastemit_lambda, clamp
    )._replace(delay_penalty=delay_penalty, as_rnnt=as_rnnt, ranges=ranges)
    scorer = _Scorer(network, transcripts, options)
    placeholders = scorer.score(activation, dropout, workspace)
    costs = _Costs.apply(scorer, *placeholders)
    return arguments.reduce(costs, transcripts.target_lengths, reduction)


@between_graphs(_NAME)
@torch.no_grad()
def align(
    network: CalledNetwork,
    transcripts: Transcripts,
    *,
    ranges: Tensor | None,
    activation: str,
    blank: int,
    durations: Sequence[int] | None,
    big_blank_durations: Sequence[int] | None,
    sigma: float,
    workspace: int | str | None,
) -> tuple[Tensor, Tensor]:
    """As `joint_rnnt_align`."""
    arguments.check_choice("activation", activation, joint.ACTIVATIONS)
    lasting = arguments.optional_durations(durations)
    big_blanks = arguments.listed("big_blank_durations", big_blank_durations)
    options = LossOptions("TransducerJoint.align", blank, lasting, big_blanks, sigma, ranges=ranges)
    scorer = _Scorer(network, transcripts, options)
    scorer.score(activation, 0.0, workspace)
    scores = scorer.new_costs()
    frames = scores.new_empty(transcripts.targets.shape, dtype=torch.int64)
    scorer.driver.finish(scores, frames)
    return frames, scores


class _Scorer:
    """Scores all blocks. It makes the lattice once the first logits show their width and type."""

    def __init__(
        self, network: CalledNetwork, transcripts: Transcripts, options: LossOptions
    ) -> None:
        joint.check_states(network.encoder, network.predictor, transcripts, options.ranges)
        self._network, self._transcripts, self.options = network, transcripts, options
        self.lattice: list[Tensor] = []

    def score(self, activation: str, dropout: float, workspace: int | str | None) -> list[Tensor]:
        """Returns every block's placeholders: see `_ScoreBlock`."""
        encoder, predictor, layer, classes = self._network
        calls = BlockCalls(layer, _NAME)
        dtype = calls.input_type(torch.result_type(encoder, predictor), encoder.device)
        real = torch.promote_types(dtype, real_type(encoder, predictor))

        def hidden(add: Adder, frames: Tensor, columns: Tensor) -> Tensor:
            cells = joint.ACTIVATIONS[activation](add(frames, columns))
            return torch.dropout(cells, dropout, train=True).to(dtype)

        cell_bytes = (encoder.shape[2] + classes) * real.itemsize
        limit = workspace_bytes(workspace_text(workspace))
        rows = _core.transducer.rows_per_block(Executor(encoder), cell_bytes, limit)
        _, logit_lengths, target_lengths = self._transcripts
        batch = (
            encoder.to(real),
            predictor.to(real),
            logit_lengths.tolist(),
            target_lengths.tolist(),
        )
        ranges = self.options.ranges
        blocks = (
            _whole_blocks(*batch, rows) if ranges is None else _window_blocks(*batch, rows, ranges)
        )
        placeholders: list[Tensor] = []
        for position, add, *states in blocks:
            consume = functools.partial(self._consume, position)
            placeholders += calls(functools.partial(hidden, add), consume, *states)
        return placeholders

    def _consume(self, position: tuple[int, int, int], logits: Tensor, is_repeat: bool) -> Any:
        if not self.lattice:
            self._make_lattice(logits)
        return _ScoreBlock.apply(logits, self, position, is_repeat)

    def _make_lattice(self, logits: Tensor) -> None:
        encoder, predictor, *_ = self._network
        arguments.check_floats(f"the result of {_NAME}", logits, "rows", "classes")
        real, self.classes = real_type(encoder, predictor, logits), logits.shape[1]
        self.no_bias = encoder.new_zeros(self.classes, dtype=real)
        cells = joint.cells_of(encoder, predictor)
        self.lattice = allocate_lattice(self.no_bias, cells, self.options)
        self.driver = lattice_driver(self.lattice, self.classes, self.options)
        self.runs = self.driver.begin_blocks(self._transcripts.beside(encoder))

    def new_costs(self) -> Tensor:
        return self.no_bias.new_empty(len(self._network.encoder))


def _whole_blocks(
    encoder: Tensor, predictor: Tensor, heights: list[int], labels: list[int], rows: int
) -> Iterator[Block]:
    def add(frames: Tensor, columns: Tensor) -> Tensor:
        return (frames[:, None] + columns).flatten(0, 1)

    sizes = encoder.shape[1], predictor.shape[1]
    blocks = _core.transducer.rectangular_blocks(heights, labels, *sizes, rows)
    frames = _split(encoder.flatten(0, 1), (block[1] for block in blocks))
    columns = _split(predictor.flatten(0, 1), (block[2] for block in blocks))
    for row, t, u in blocks:
        yield (row, *t), add, frames[t], columns[u]


def _window_blocks(
    encoder: Tensor,
    predictor: Tensor,
    heights: list[int],
    labels: list[int],
    rows: int,
    ranges: Tensor,
) -> Iterator[Block]:
    """Each is a rectangle of `ranges`, without the cells beyond its sample's labels."""

    def add(t: Tensor, u: Tensor, frames: Tensor, columns: Tensor) -> Tensor:
        return frames.index_select(0, t) + columns.index_select(0, u)

    _, height, width = ranges.shape
    blocks = _core.transducer.rectangular_blocks(heights, labels, height, width, rows)
    frames = _split(encoder.flatten(0, 1), (block[1] for block in blocks))
    windows, samples, row = ranges.cpu().long().flatten(0, 1), predictor.unbind(), 0
    for _, t, (first, stop) in blocks if len(windows) else ():
        sample, slot = divmod(first, width)
        u = windows[t[0] : t[1], slot : slot + stop - first]
        # Bad windows are refused later, when the first block's logits have shown the classes.
        is_real = (u >= 0) & (u <= min(labels[sample], predictor.shape[1] - 1))
        cells = [arguments.beside(encoder, x) for x in (is_real.nonzero()[:, 0], u[is_real])]
        if count := len(cells[0]):
            yield (row, *t), functools.partial(add, *cells), frames[t], samples[sample]
            row += count
    if row == 0:  # the layer must still show its classes
        yield (0, 0, 0), torch.add, frames[0, 0], predictor.flatten(0, 1)[:0]


def _split(rows: Tensor, intervals: Iterable[Interval]) -> dict[Interval, Tensor]:
    """The rows of each interval. Unlike slices, the parts do not each get a full-size gradient."""
    cuts = sorted({0, len(rows), *itertools.chain(*intervals)})
    parts = [(0, 0), *itertools.pairwise(cuts)]
    return dict(zip(parts, torch.split(rows, [end - start for start, end in parts]), strict=True))


class _ScoreBlock(torch.autograd.Function):
    """Writes a block's part of the lattice.

    Its two results are placeholders that hold no data. They are shaped as the lattice's weights and
    as the costs, so that `_Costs` can send back the posteriors and the scales as their gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, scorer: _Scorer, position: tuple[int, int, int], is_repeat: bool
    ) -> tuple[Tensor, Tensor]:
        if not is_repeat:
            block = _core.transducer.BlockPosition(*scorer.runs, *position)
            scorer.driver.forward_block(block, logits, scorer.no_bias)
        ctx.save_for_backward(logits, scorer.no_bias, *scorer.runs, *scorer.lattice)
        ctx.options, ctx.position = scorer.options, position
        *_, weights, _ = scorer.lattice
        return weights.new_zeros(()).expand_as(weights), weights.new_zeros(()).expand(len(weights))

    @staticmethod
    def backward(ctx: Any, posteriors: Tensor, scales: Tensor) -> tuple[Tensor | None, ...]:
        logits, no_bias, firsts, offsets, *lattice = ctx.saved_tensors
        driver = lattice_driver(lattice, logits.shape[1], ctx.options)
        gradient = logits.clone(memory_format=torch.contiguous_format)  # the layer may need them
        gradient[:, driver.classes :] = 0
        block = _core.transducer.BlockPosition(firsts, offsets, *ctx.position)
        driver.backward_block(block, gradient, no_bias, (posteriors, scales))
        return gradient, None, None, None


class _ZeroingExecutor(Executor):
    """For tensors that become gradients, whose padding anomaly detection reads too."""

    def empty_like(self, array: Tensor) -> Tensor:
        return torch.zeros_like(array)


class _Costs(torch.autograd.Function):
    """Computes the costs from the finished lattice."""

    @staticmethod
    def forward(ctx: Any, scorer: _Scorer, *placeholders: Tensor) -> Tensor:
        costs = scorer.new_costs()
        scorer.driver.finish(costs, None)
        ctx.save_for_backward(*scorer.lattice)
        ctx.options, ctx.classes = scorer.options, scorer.classes
        ctx.blocks = len(placeholders) // 2
        return costs

    @staticmethod
    def backward(ctx: Any, grad_costs: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NoDerivativeError("the joint has no second derivative (create_graph=True)")
        executor = _ZeroingExecutor(grad_costs)
        driver = lattice_driver(ctx.saved_tensors, ctx.classes, ctx.options, executor)
        return None, *driver.begin_backward(grad_costs.contiguous()) * ctx.blocks
