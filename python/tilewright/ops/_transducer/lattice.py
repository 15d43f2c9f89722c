"""A batch of lattices, and the launches that the losses and the joint share.

src/ops/transducer/kernels.h describes the tensors.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch


class Variant(NamedTuple):
    """Which loss it is, with options that have been checked."""

    classes: int
    blank: int
    durations: tuple[int, ...]
    big_blanks: tuple[int, ...]
    sigma: float
    fastemit_lambda: float
    clamp: float

    @classmethod
    def checked(
        cls,
        classes: int,
        blank: int,
        durations: Sequence[int],
        big_blanks: Sequence[int],
        sigma: float = 0.0,
        fastemit_lambda: float = 0.0,
        clamp: float = -1.0,
    ) -> Variant:
        variant = cls(
            classes,
            whole_number("blank", blank),
            tuple(whole_number("a duration", frames) for frames in durations),
            tuple(whole_number("a duration", frames) for frames in big_blanks),
            _real_number("sigma", sigma),
            _real_number("fastemit_lambda", fastemit_lambda),
            _real_number("clamp", clamp),
        )
        return variant._replace(blank=_core.transducer.checked_blank(*variant))

    @property
    def tokens(self) -> int:
        return self.classes - len(self.durations)

    def plain_if(self, plain: Tensor | None) -> Variant:
        """RNN-T on the token classes alone, if omega's draw says so."""
        if plain is None or not plain.item():
            return self
        return self._replace(classes=self.tokens, durations=(), sigma=0.0)


def whole_number(name: str, value: Any) -> int:
    with suppress(TypeError):
        if -(2**63) <= (number := operator.index(value)) < 2**63:
            return number
    raise ArgumentError(f"{name} is {value!r}, but must be a whole number that fits 64 bits")


def _real_number(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise ArgumentError(f"{name} is {value!r}, but must be a number")
    return float(value)


def _table(durations: tuple[int, ...], device: torch.device) -> Tensor | None:
    """Made on the device for each call.

    A copy from the host would wait for a GPU, and a CUDA graph cannot record it. A table that
    outlived the call could lie in a graph's memory pool, which reuses all but inputs and outputs.
    """
    if not durations:
        return None
    table = torch.empty(len(durations), dtype=torch.int64, device=device)
    for entry, frames in zip(table.unbind(), durations, strict=True):
        entry.fill_(frames)
    return table


def real_type(*tensors: Tensor | None) -> torch.dtype:
    """The type of the costs, and of arithmetic on the logits."""
    wide = any(x is not None and x.dtype is torch.float64 for x in tensors)
    return torch.float64 if wide else torch.float32


def allocate(
    like: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    durations: list[int],
    big_blanks: list[int],
    normalised: bool = True,
) -> list[Tensor]:
    """What a Lattice keeps from forward to backward, for `shape` = (B, T, U + 1)."""
    samples, frames, columns = shape
    arcs = _core.transducer.arc_count(len(durations), len(big_blanks))
    heads = (2 if durations else 1) if normalised else 0
    return [
        like.new_empty((samples, 2), dtype=torch.int32),
        like.new_empty((samples, columns), dtype=torch.int32),
        like.new_empty((samples, 2 * heads, frames, columns), dtype=dtype),
        like.new_empty((samples, arcs, frames + 1, columns + 2), dtype=dtype),
        like.new_empty((samples, frames + 1, columns + 2), dtype=torch.float64),
    ]


class Lattice:
    def __init__(self, variant: Variant, kept: list[Tensor]) -> None:
        self.variant, self.kept = variant, kept
        self.sizes, self.labels, normalisers, self.weights, self.alpha = kept
        self.normalisers = normalisers if normalisers.shape[1] else None
        self.frames, self.columns = normalisers.shape[2:]
        self.device = self.weights.device
        self.durations = _table(variant.durations, self.device)
        self.big_blanks = _table(variant.big_blanks, self.device)
        self._graph = (self.weights, self.sizes, self.durations, self.big_blanks)

    @contextmanager
    def screened(self, *integers: Tensor, joint: bool = False) -> Iterator[None]:
        """Takes in targets and lengths, around the launches that need them.

        A bad sample is an error at once, unless that would mean waiting for a GPU. Then it is left
        empty, and its error comes after those launches, so that none of them is called off.
        """
        patient = self.device.type != "cpu"
        variant = self.variant
        inputs = (
            *(x.to(self.device, non_blocking=patient) for x in integers),
            *(self.frames, self.columns, variant.tokens, variant.blank, len(variant.big_blanks)),
        )
        if joint or not patient:
            _core.transducer.refuse_bad_samples(*inputs, joint)
        _core.transducer.screen(*inputs, self.sizes, self.labels)
        yield
        if patient and not joint:
            _core.transducer.refuse_bad_samples(*inputs, joint)

    def write_costs(self, costs: Tensor) -> None:
        lambda_ = self.variant.fastemit_lambda
        _core.transducer.sweep_forward(*self._graph, lambda_, self.alpha, costs)

    def write_alignment(self, frames: Tensor, scores: Tensor) -> None:
        _core.transducer.align(*self._graph, self.alpha, frames, scores)

    def flows(
        self, grad_costs: Tensor, make: Callable[[Tensor], Tensor] = torch.empty_like
    ) -> tuple[Tensor, Tensor]:
        """Each arc's probability, and the factor on each sample's gradient."""
        beta, flows = torch.empty_like(self.alpha), make(self.weights)
        scales = flows.new_empty(grad_costs.shape)
        upstream = grad_costs.contiguous()  # or `sum` would compile a kernel of its own
        _core.transducer.sweep_backward(*self._graph, self.alpha, upstream, beta, flows, scales)
        return flows, scales
