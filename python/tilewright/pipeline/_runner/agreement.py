"""Before a step sends anything, the ranks make sure that their calls fit together."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.batch import Batch, microbatch_sizes
from tilewright.pipeline._runner.boundary import trial_run
from tilewright.pipeline._runner.passage import Route
from tilewright.pipeline._runner.stage import Stage, undisturbed
from tilewright.pipeline._runner.team import Team

_REMEMBERED_LAYOUTS = 1024


class Call(NamedTuple):
    """What one rank says about its call."""

    method: str
    rows: dict[str, int]
    keywords: list[str]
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
        return Call(method, batch.rows(), list(batch.keywords), ties, signature)


class Layout(NamedTuple):
    """For each microbatch, its rows and its route through each of this rank's stages."""

    sizes: list[int]
    routes: list[dict[int, Route]]


class Agreement:
    def __init__(
        self, team: Team, placement: Sequence[int], stages: Mapping[int, Stage], microbatches: int
    ) -> None:
        self._team, self._placement, self._stages = team, placement, stages
        self._microbatches = microbatches
        self._layouts: dict[tuple[int, ...], Layout] = {}

    def reach(self, describe: Callable[[], Call], batch: Batch) -> Layout:
        """Raises on every rank or on none. Calls like earlier ones exchange one number a rank."""
        try:
            digest = hashlib.blake2b(repr(describe()).encode(), digest_size=7).digest()
            own = int.from_bytes(digest, "little")
        except Exception:
            own = -1  # is never remembered, so `together` will meet the error and report it
        key = tuple(self._team.stack(torch.tensor(own, device=self._team.device)).tolist())
        if key not in self._layouts:
            layout = self._lay_out(self._team.together(describe), batch)
            if len(self._layouts) == _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            self._layouts[key] = layout
        return self._layouts[key]

    def _lay_out(self, calls: list[Call], batch: Batch) -> Layout:
        sizes = microbatch_sizes(check_calls(self._team, self._stages, calls), self._microbatches)
        examples = dict(zip(sizes, batch.divide(sizes), strict=True))
        with undisturbed(self._stages.values(), self._team.device):
            routes = {size: self._routes(part) for size, part in examples.items()}
        return Layout(sizes, [routes[size] for size in sizes])

    def _routes(self, batch: Batch) -> dict[int, Route]:
        team, placement, stages = self._team, self._placement, self._stages
        boundaries, _ = trial_run(team, placement, stages, batch)
        return {index: Route(team, placement, stage, boundaries) for index, stage in stages.items()}


def check_calls(team: Team, stages: Mapping[int, Stage], calls: list[Call]) -> int:
    """Returns the number of rows in the batch."""
    if len({call.method for call in calls}) > 1:
        methods = ", ".join(f"{call.method} on rank {rank}" for rank, call in enumerate(calls))
        raise ArgumentError(f"all ranks must make the same call, not {methods}")
    check_ties([call.ties for call in calls])
    rows = _common_rows(calls)

    keywords = sorted({name for call in calls for name in call.keywords})
    takers = team.gather([k for k in keywords if any(s.takes(k) for s in stages.values())])
    for name in keywords:
        ranks = [rank for rank, taken in enumerate(takers) if name in taken]
        if not ranks:
            raise ArgumentError(f"the forward method of no stage takes the keyword {name!r}")
        for rank in ranks:
            if name not in calls[rank].keywords:
                raise ArgumentError(
                    f"rank {rank} was not given the keyword {name!r}, which its stage takes; "
                    "pass it on every rank"
                )
    return rows


def check_ties(ties_by_rank: list[dict[str, list[str]]]) -> None:
    for label in sorted({label for ties in ties_by_rank for label in ties}):
        kinds = sorted({kind for ties in ties_by_rank for kind in ties.get(label, ())})
        if len(kinds) > 1:
            raise ArgumentError(f"{label} are tied, but one is {kinds[0]} and one {kinds[1]}")


def _common_rows(calls: list[Call]) -> int:
    tensors = [(n, name, rank) for rank, c in enumerate(calls) for name, n in c.rows.items()]
    if not tensors:
        raise ArgumentError("the batch has no tensor to divide into microbatches")
    rows, first, first_rank = tensors[0]
    for other_rows, name, rank in tensors:
        if other_rows != rows:
            raise ArgumentError(
                f"{first} has {rows} rows on rank {first_rank}, but {name} has {other_rows} on "
                f"rank {rank}; tensors are divided along their first axis, so give one that all "
                "rows share a first axis of length 1"
            )
    if rows == 0:
        raise ArgumentError(f"the batch is empty: {first} has no rows")
    return rows
