"""Checks, before a step sends anything, that the calls on all ranks are consistent."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.batch import (
    TARGET,
    Batch,
    RowCounts,
    common_rows,
    microbatch_sizes,
)
from tilewright.pipeline._runner.communicator import Communicator
from tilewright.pipeline._runner.list_guard import ListGuard
from tilewright.pipeline._runner.microbatches import split_batch
from tilewright.pipeline._runner.stage import StageModule
from tilewright.pipeline._runner.stage_graph import Boundary
from tilewright.pipeline._runner.tied_weights import check_ties

_MAX_CACHED_LAYOUTS = 1024


class CallDescription(NamedTuple):
    """One rank's description of its call to the Runner, which the other ranks receive."""

    method: str
    rows: RowCounts
    keywords: list[str]
    differentiable: dict[str, str]  # see `Batch.differentiable`
    ties: dict[str, list[str]]  # see `GradientSync.tie_signatures`
    signature: str  # everything else that the batch's layout depends on

    @staticmethod
    def of(
        method: str, batch: Batch, stages: Mapping[int, StageModule], ties: dict[str, list[str]]
    ) -> "CallDescription":
        if 0 in stages and not batch.inputs and not batch.keywords:
            raise ArgumentError(f"{method} needs the inputs on the rank of the first stage")
        autocast = [
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
        ]
        modules = [list(stage.signature()) for stage in stages.values()]
        signature = repr((list(batch.signature()), modules, autocast))
        differentiable = batch.differentiable() if torch.is_grad_enabled() else {}
        return CallDescription(
            method, batch.rows(), list(batch.keywords), differentiable, ties, signature
        )


@dataclasses.dataclass
class BatchLayout:
    """How a batch is split and routed. Calls with the same shapes share one layout."""

    sizes: list[int]  # the rows of each microbatch
    holders: dict[str, list[int]]  # the ranks that were given each tensor that needs a gradient
    read_elsewhere: dict[int, list[str]]  # by stage, the arguments read later on other ranks
    # By the stage that follows and the microbatch's rows. Known once such a call has succeeded.
    boundaries: dict[tuple[int, int], Boundary] | None = None


class CallChecker:
    def __init__(
        self,
        comm: Communicator,
        placement: Sequence[int],
        stages: Mapping[int, StageModule],
        microbatches: int,
    ) -> None:
        self._comm, self._placement, self._stages = comm, placement, stages
        self._microbatches = microbatches
        self._layouts: dict[tuple[float, ...], BatchLayout] = {}
        self.lists = ListGuard()

    def check(
        self, describe: Callable[[], CallDescription], batch: Batch, loss_scale: float
    ) -> tuple[BatchLayout, float]:
        """Returns the batch's layout, and the loss scale of the rank that computes the loss.

        A mistake raises on every rank. For a known layout, the ranks exchange only two numbers
        each.
        """
        try:
            digest = hashlib.blake2b(repr(describe()).encode(), digest_size=6).digest()
            own = int.from_bytes(digest, "little"), float(loss_scale)
        except Exception:
            own = -1, 1.0  # -1 is never cached, so `run_on_all` below raises the error on all ranks
        key, scales = self._comm.gather_numbers(*own)
        if key not in self._layouts:
            layout = self._make_layout(self._comm.run_on_all(describe), batch)
            if len(self._layouts) == _MAX_CACHED_LAYOUTS:
                self._layouts.clear()
            self._layouts[key] = layout
        scale = scales[self._placement[-1]]
        # Ranks other than the last may leave loss_scale at its default.
        check_scales([scale, *(each for each in scales if each != 1)])
        return self._layouts[key], scale

    def _make_layout(self, calls: list[CallDescription], batch: Batch) -> BatchLayout:
        comm, placement = self._comm, self._placement
        if len({call.method for call in calls}) > 1:
            methods = ", ".join(f"{call.method} on rank {rank}" for rank, call in enumerate(calls))
            raise ArgumentError(f"all ranks must make the same call, not {methods}")
        check_ties([call.ties for call in calls])
        rows = common_rows([call.rows for call in calls], self._microbatches)
        sizes = microbatch_sizes(rows, self._microbatches)
        keywords = sorted({name for call in calls for name in call.keywords})

        def taken() -> dict[int, list[str]]:
            split_batch(self.lists.guard(batch, sizes), sizes)  # raises if it cannot be rebuilt
            return {i: list(filter(stage.takes, keywords)) for i, stage in self._stages.items()}

        takers = {index: names for each in comm.run_on_all(taken) for index, names in each.items()}
        for name in keywords:
            _check_keyword(name, calls, {placement[i] for i, own in takers.items() if name in own})
        takers[len(placement) - 1].append(TARGET)
        elsewhere = [(i, name) for i in takers if placement[i] != comm.rank for name in takers[i]]
        later = {own: sorted({name for i, name in elsewhere if i > own}) for own in self._stages}
        holders = {
            name: [rank for rank, call in enumerate(calls) if name in call.differentiable]
            for name in sorted({name for call in calls for name in call.differentiable})
        }
        return BatchLayout(sizes, holders, later)


def check_scales(scales: Sequence[float]) -> None:
    if len(set(scales)) > 1:
        raise ArgumentError(
            f"the ranks gave different values of loss_scale, {sorted(set(scales))}; their "
            "GradScalers must agree, so change no gradient on just one rank before scaler.step"
        )


def _check_keyword(name: str, calls: list[CallDescription], takers: set[int]) -> None:
    if not takers:
        raise ArgumentError(f"the forward method of no stage takes the keyword {name!r}")
    differentiable = {
        v for call in calls for v, argument in call.differentiable.items() if argument == name
    }
    for rank in sorted(takers):
        if name not in calls[rank].keywords:
            raise ArgumentError(
                f"rank {rank} was not given the keyword {name!r}, which its stage takes; "
                "pass it on every rank"
            )
        if missing := differentiable - calls[rank].differentiable.keys():
            raise ArgumentError(
                f"{min(missing)} requires a gradient on another rank, but not on rank {rank}, "
                "whose stage takes it; call requires_grad_() on it there too"
            )
