"""The joint network, a block of cells at a time. The matrix products are PyTorch's."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch
from tilewright.ops._transducer.lattice import Lattice, whole_number

ACTIVATIONS = ("relu", "tanh", "sigmoid")  # in the order of C++'s Activation

# A CPU's blocks should stay in its cache. A GPU's should dwarf the cost of a launch.
_WORKSPACE_A_THREAD = 2 << 20
_GPU_WORKSPACE = 512 << 20
_FEWEST_ROWS = 1024  # by default: with fewer, a wide layer's products wait for its weights


def product_type(encoder: Tensor, predictor: Tensor, real: torch.dtype) -> torch.dtype:
    """16-bit activations multiply in 16 bits on a GPU. Most CPUs are very slow at that."""
    if encoder.is_cpu or real is torch.float64:
        return real
    return torch.promote_types(encoder.dtype, predictor.dtype)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif total.is_cpu:  # which has no out_dtype
        total.addmm_(a.to(total.dtype), b.to(total.dtype))
    else:
        total += torch.mm(a, b, out_dtype=total.dtype)


def rows_within(workspace: int | None, cell: int, device: torch.device) -> int:
    """How many cells of that many bytes make a block."""
    if workspace is None:
        on_cpu = _WORKSPACE_A_THREAD * torch.get_num_threads()
        return max((on_cpu if device.type == "cpu" else _GPU_WORKSPACE) // cell, _FEWEST_ROWS)
    if whole_number("workspace", workspace) < cell:
        raise ArgumentError(f"workspace is {workspace} bytes, but one cell needs {cell}")
    return workspace // cell


def choose_runs(
    lattice: Lattice, flows: Tensor, scales: Tensor | None, skip_below: float
) -> tuple[Tensor, Tensor]:
    """The column and the row at which each frame's run of cells starts."""
    firsts = flows.new_empty(len(flows) * lattice.frames, dtype=torch.int64)
    offsets = firsts.new_zeros(len(firsts) + 1)
    _core.transducer.choose_runs(
        lattice.sizes, lattice.durations, flows, scales, skip_below, firsts, offsets[1:]
    )
    return firsts, offsets.cumsum_(0)


def described(
    lattice: Lattice, place: tuple[object, ...], logits: Tensor, bias: Tensor
) -> tuple[object, ...]:
    """What both kernels on a block of logits take first."""
    return (
        *(*place, logits[:, : lattice.variant.classes], bias),
        *(lattice.sizes, lattice.labels, lattice.durations, lattice.variant.blank),
    )


class _Block(NamedTuple):
    place: tuple[object, ...]  # what each kernel on a block takes first
    hidden: Tensor
    logits: Tensor  # without the bias, and with the weight's padding


class Joint:
    """`network` is the encoder's and the predictor's states, and the output layer's parameters."""

    def __init__(
        self,
        network: tuple[Tensor, Tensor, Tensor, Tensor | None],
        lattice: Lattice,
        activation: str,
        workspace: int | None,
        dropout: float = 0.0,
        seed: Tensor | None = None,
    ) -> None:
        encoder, predictor, weight, bias = network
        self._lattice = lattice
        self._real = lattice.weights.dtype
        self._classes = classes = lattice.variant.classes
        key = 0 if seed is None else int(seed)
        states = (encoder.contiguous(), predictor.contiguous())  # each row is read many times
        self._hidden = (*states, ACTIVATIONS.index(activation), float(dropout), key)

        dtype = product_type(encoder, predictor, self._real)
        self._weight = weight[:classes].to(dtype)
        if dtype.itemsize == 2 and classes % 8:  # tensor cores want rows of whole 16 bytes
            self._weight = torch.nn.functional.pad(self._weight, (0, 0, 0, -classes % 8))
        if bias is None:
            bias = weight.new_zeros(classes)
        self._bias = bias[:classes].to(self._real).contiguous()
        cell = sum(self._weight.shape) * self._weight.itemsize
        self._rows = rows_within(workspace, cell, weight.device)

    def score(self) -> None:
        """Writes the lattice's normalisers and weights."""
        lattice = self._lattice
        for block in self._blocks(lattice.weights, None, 0.0):
            _core.transducer.score_block(
                *self._described(block), lattice.variant.sigma, lattice.normalisers, lattice.weights
            )

    def add_gradients(
        self,
        grad_costs: Tensor,
        skip_below: float,
        states: list[Tensor],
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        """To those that are given. `states` is empty, or the encoder's and the predictor's."""
        lattice, classes = self._lattice, self._classes
        flows, scales = lattice.flows(grad_costs)
        options = (lattice.variant.fastemit_lambda, lattice.variant.clamp)
        for block in self._blocks(flows, scales, float(skip_below)):
            _core.transducer.gradient_block(
                *self._described(block), lattice.normalisers, flows, scales, *options
            )
            grad_logits = block.logits[:, :classes]
            if grad_bias is not None:
                grad_bias[:classes] += grad_logits.sum(0, dtype=self._real)
            if grad_weight is not None:
                _add_product(grad_weight[:classes], grad_logits.T, block.hidden)
            if states:
                grad_hidden = torch.mm(block.logits, self._weight, out=block.hidden)
                _core.transducer.activate_backward(
                    *block.place, *self._hidden, grad_hidden, *states
                )

    def _described(self, block: _Block) -> tuple[object, ...]:
        return described(self._lattice, block.place, block.logits, self._bias)

    def _blocks(self, flows: Tensor, scales: Tensor | None, skip_below: float) -> Iterator[_Block]:
        """The real cells, or with `scales` those that have a gradient. All share one memory."""
        firsts, offsets = choose_runs(self._lattice, flows, scales, skip_below)
        starts = offsets.tolist()
        total = starts[-1]
        classes, units = self._weight.shape
        hidden = self._weight.new_empty(min(self._rows, total), units)
        logits = self._weight.new_empty(len(hidden), classes)
        for row in range(0, total, self._rows):
            rows = min(self._rows, total - row)
            frames = bisect_right(starts, row) - 1, bisect_left(starts, row + rows)
            block = _Block((firsts, offsets, row, *frames), hidden[:rows], logits[:rows])
            _core.transducer.activate(*block.place, *self._hidden, block.hidden)
            torch.mm(block.hidden, self._weight.T, out=block.logits)
            yield block
