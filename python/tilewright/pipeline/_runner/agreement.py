"""Before a step sends anything, the ranks make sure that their calls fit together."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.batch import TARGET, Batch, Rows, common_rows, microbatch_sizes
from tilewright.pipeline._runner.boundary import Boundary
from tilewright.pipeline._runner.division import divide
from tilewright.pipeline._runner.lists import Lists
from tilewright.pipeline._runner.stage import Stage
from tilewright.pipeline._runner.team import Team
from tilewright.pipeline._runner.ties import check_ties

_REMEMBERED_LAYOUTS = 1024

Boundaries = dict[tuple[int, int], Boundary]  # by the stage that follows and the microbatch's rows


class Call(NamedTuple):
    """What one rank says about its call."""

    method: str
    rows: Rows
    keywords: list[str]
    variables: dict[str, str]
    ties: dict[str, list[str]]
    signature: str  # all else that the layout depends on

    @staticmethod
    def of(
        method: str, batch: Batch, stages: Mapping[int, Stage], ties: dict[str, list[str]]
    ) -> "Call":
        if 0 in stages and not batch.inputs and not batch.keywords:
            raise ArgumentError(f"{method} needs the inputs on the rank of the first stage")
        autocast = [
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
        ]
        modules = [list(stage.signature()) for stage in stages.values()]
        signature = repr((list(batch.signature()), modules, autocast))
        variables = batch.variables() if torch.is_grad_enabled() else {}
        return Call(method, batch.rows(), list(batch.keywords), variables, ties, signature)


@dataclasses.dataclass
class Layout:
    """What calls with the same shapes have in common."""

    sizes: list[int]  # the rows of each microbatch
    holders: dict[str, list[int]]  # the ranks that were given each tensor that needs a gradient
    read_elsewhere: dict[int, list[str]]  # for each stage, what later ones on other ranks take
    boundaries: Boundaries | None = None  # known once such a call has succeeded


class Agreement:
    def __init__(
        self, team: Team, placement: Sequence[int], stages: Mapping[int, Stage], microbatches: int
    ) -> None:
        self._team, self._placement, self._stages = team, placement, stages
        self._microbatches = microbatches
        self._layouts: dict[tuple[float, ...], Layout] = {}
        self.lists = Lists()

    def reach(
        self, describe: Callable[[], Call], batch: Batch, loss_scale: float
    ) -> tuple[Layout, float]:
        """Raises on every rank or on none. Calls like earlier ones exchange two numbers a rank.

        Also returns the loss scale of the rank that computes the loss.
        """
        try:
            digest = hashlib.blake2b(repr(describe()).encode(), digest_size=6).digest()
            own = int.from_bytes(digest, "little"), float(loss_scale)
        except Exception:
            own = -1, 1.0  # is never remembered, so `together` will meet the error and report it
        key, scales = self._team.compare(*own)
        if key not in self._layouts:
            layout = self._lay_out(self._team.together(describe), batch)
            if len(self._layouts) == _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            self._layouts[key] = layout
        scale = scales[self._placement[-1]]
        # The other ranks may leave it out.
        check_scales([scale, *(each for each in scales if each != 1)])
        return self._layouts[key], scale

    def _lay_out(self, calls: list[Call], batch: Batch) -> Layout:
        team, placement = self._team, self._placement
        if len({call.method for call in calls}) > 1:
            methods = ", ".join(f"{call.method} on rank {rank}" for rank, call in enumerate(calls))
            raise ArgumentError(f"all ranks must make the same call, not {methods}")
        check_ties([call.ties for call in calls])
        rows = common_rows([call.rows for call in calls], self._microbatches)
        sizes = microbatch_sizes(rows, self._microbatches)
        keywords = sorted({name for call in calls for name in call.keywords})

        def taken() -> dict[int, list[str]]:
            divide(self.lists.withhold(batch, sizes), sizes)  # raises if it cannot be rebuilt
            return {i: list(filter(stage.takes, keywords)) for i, stage in self._stages.items()}

        takers = {index: names for each in team.together(taken) for index, names in each.items()}
        for name in keywords:
            _check_keyword(name, calls, {placement[i] for i, own in takers.items() if name in own})
        takers[len(placement) - 1].append(TARGET)
        elsewhere = [(i, name) for i in takers if placement[i] != team.rank for name in takers[i]]
        variables = sorted({name for call in calls for name in call.variables})
        return Layout(
            sizes,
            {name: [r for r, c in enumerate(calls) if name in c.variables] for name in variables},
            {own: sorted({name for i, name in elsewhere if i > own}) for own in self._stages},
        )


def check_scales(scales: Sequence[float]) -> None:
    if len(set(scales)) > 1:
        raise ArgumentError(
            f"the ranks gave different values of loss_scale, {sorted(set(scales))}; their "
            "GradScalers must agree, so change no gradient on just one rank before scaler.step"
        )


def _check_keyword(name: str, calls: list[Call], takers: set[int]) -> None:
    if not takers:
        raise ArgumentError(f"the forward method of no stage takes the keyword {name!r}")
    variables = {v for call in calls for v, argument in call.variables.items() if argument == name}
    for rank in sorted(takers):
        if name not in calls[rank].keywords:
            raise ArgumentError(
                f"rank {rank} was not given the keyword {name!r}, which its stage takes; "
                "pass it on every rank"
            )
        if missing := variables - calls[rank].variables.keys():
            raise ArgumentError(
                f"{min(missing)} requires a gradient on another rank, but not on rank {rank}, "
                "whose stage takes it; call requires_grad_() on it there too"
            )
