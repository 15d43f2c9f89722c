"""Finds tied weights: parameters that several stages, or a stage and the loss, share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor, nn

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.captures import captured_weights
from tilewright.pipeline._runner.stage import Loss, StageModule

Tied: TypeAlias = Sequence[Mapping[int, str] | Mapping[int | Literal["loss"], str]]


class WeightName(NamedTuple):
    stage: int
    in_loss: bool
    name: str

    def __str__(self) -> str:
        return f"{self.name} of {'the loss' if self.in_loss else f'stage {self.stage}'}"

    def weight_in(self, stage: StageModule) -> Tensor:
        try:
            if self.in_loss:
                return stage.loss_weights[self.name]
            return stage.module.get_parameter(self.name)
        except (AttributeError, KeyError):
            owner = "the loss" if self.in_loss else f"stage {self.stage}"
            known = f"; it has {list(stage.loss_weights)}" if self.in_loss else ""
            raise ArgumentError(f"{owner} has no parameter {self.name!r} to tie{known}") from None


class LocalTies(NamedTuple):
    """The ties that one rank finds in its modules and its loss, or that `tied` declares."""

    ties: list[set[WeightName]]
    loss: dict[WeightName, set[WeightName]]  # each loss weight's names in the stages


def weight_names(modules: Mapping[int, nn.Module]) -> dict[Tensor, set[WeightName]]:
    places: dict[Tensor, set[WeightName]] = {}
    for index, module in modules.items():
        for name, weight in module.named_parameters():
            places.setdefault(weight, set()).add(WeightName(index, False, name))
    return places


def find_local_ties(
    modules: Mapping[int, nn.Module], loss: Loss | None, tied: Tied, stages: int
) -> LocalTies:
    places = weight_names(modules)
    return LocalTies(
        [each for each in places.values() if len(each) > 1] + [_declared(t, stages) for t in tied],
        {
            WeightName(stages - 1, True, name): places.get(weight, set())
            for name, weight in captured_weights(loss).items()
        },
    )


def merge_ties(by_rank: Sequence[LocalTies], last_rank: int) -> list[list[WeightName]]:
    """Merges all ranks' ties. Returns the names of each tied weight, the original first."""
    groups = [tie for each in by_rank for tie in each.ties]
    for place, seen in by_rank[last_rank].loss.items():
        # Prefer the last rank's view: on another rank, the loss may refer to that rank's own stage.
        found = seen or {other for each in by_rank for other in each.loss.get(place, ())}
        if found:
            groups.append({place, *found})
    return _merge_overlapping(groups)


def _declared(tie: object, stages: int) -> set[WeightName]:
    if not isinstance(tie, Mapping) or len(tie) < 2:
        raise ArgumentError(
            "each entry of tied must map two or more stages to the name of the weight in "
            f"them, as {{0: 'embed.weight', -1: 'head.weight'}} does, not {tie!r}"
        )
    for index in tie:
        if index != "loss" and not (isinstance(index, int) and -stages <= index < stages):
            raise ArgumentError(f"tied names stage {index!r}, but there are {stages} stages")
    return {
        WeightName(stages - 1, True, name)
        if index == "loss"
        else WeightName(index % stages, False, name)
        for index, name in tie.items()
    }


def _merge_overlapping(groups: Iterable[set[WeightName]]) -> list[list[WeightName]]:
    merged: list[set[WeightName]] = []
    for group in groups:
        joined = group.union(*(other for other in merged if other & group))
        merged = [other for other in merged if not other & group] + [joined]
    return sorted(map(sorted, merged))


def check_ties(ties_by_rank: list[dict[str, list[str]]]) -> None:
    """Refuses tied weights whose copies differ. The argument has each rank's `tie_signatures`."""
    for label in sorted({label for ties in ties_by_rank for label in ties}):
        kinds = sorted({kind for ties in ties_by_rank for kind in ties.get(label, ())})
        if len(kinds) > 1:
            raise ArgumentError(f"{label} are tied, but one is {kinds[0]} and one {kinds[1]}")
