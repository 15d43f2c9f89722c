"""Works out which weights of the stages and the loss are one weight."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor, nn

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.captures import captured_weights
from tilewright.pipeline._runner.stage import Loss, Stage

Tied: TypeAlias = Sequence[Mapping[int, str] | Mapping[int | Literal["loss"], str]]


class Place(NamedTuple):
    stage: int
    in_loss: bool
    name: str

    def __str__(self) -> str:
        return f"{self.name} of {'the loss' if self.in_loss else f'stage {self.stage}'}"

    def weight_in(self, stage: Stage) -> Tensor:
        try:
            if self.in_loss:
                return stage.loss_weights[self.name]
            return stage.module.get_parameter(self.name)
        except (AttributeError, KeyError):
            owner = "the loss" if self.in_loss else f"stage {self.stage}"
            known = f"; it has {list(stage.loss_weights)}" if self.in_loss else ""
            raise ArgumentError(f"{owner} has no parameter {self.name!r} to tie{known}") from None


class Sighting(NamedTuple):
    """What one rank can see, or was told."""

    ties: list[set[Place]]
    loss: dict[Place, set[Place]]  # for each weight of the loss, its places in stages


def places_of(modules: Mapping[int, nn.Module]) -> dict[Tensor, set[Place]]:
    places: dict[Tensor, set[Place]] = {}
    for index, module in modules.items():
        for name, weight in module.named_parameters():
            places.setdefault(weight, set()).add(Place(index, False, name))
    return places


def look(modules: Mapping[int, nn.Module], loss: Loss | None, tied: Tied, stages: int) -> Sighting:
    places = places_of(modules)
    return Sighting(
        [each for each in places.values() if len(each) > 1] + [_declared(t, stages) for t in tied],
        {
            Place(stages - 1, True, name): places.get(weight, set())
            for name, weight in captured_weights(loss).items()
        },
    )


def agree(sightings: Sequence[Sighting], last_rank: int) -> list[list[Place]]:
    """The places of each tied weight, the original first."""
    groups = [tie for each in sightings for tie in each.ties]
    for place, seen in sightings[last_rank].loss.items():
        # Only the last rank's loss runs, and another's may name that rank's own stage instead.
        found = seen or {other for each in sightings for other in each.loss.get(place, ())}
        if found:
            groups.append({place, *found})
    return _merge_overlapping(groups)


def _declared(tie: object, stages: int) -> set[Place]:
    if not isinstance(tie, Mapping) or len(tie) < 2:
        raise ArgumentError(
            "each entry of tied must map two or more stages to the name of the weight in "
            f"them, as {{0: 'embed.weight', -1: 'head.weight'}} does, not {tie!r}"
        )
    for index in tie:
        if index != "loss" and not (isinstance(index, int) and -stages <= index < stages):
            raise ArgumentError(f"tied names stage {index!r}, but there are {stages} stages")
    return {
        Place(stages - 1, True, name) if index == "loss" else Place(index % stages, False, name)
        for index, name in tie.items()
    }


def _merge_overlapping(groups: Iterable[set[Place]]) -> list[list[Place]]:
    merged: list[set[Place]] = []
    for group in groups:
        joined = group.union(*(other for other in merged if other & group))
        merged = [other for other in merged if not other & group] + [joined]
    return sorted(map(sorted, merged))


def check_ties(ties_by_rank: list[dict[str, list[str]]]) -> None:
    """Each rank gives the signatures of its copies of each tied weight."""
    for label in sorted({label for ties in ties_by_rank for label in ties}):
        kinds = sorted({kind for ties in ties_by_rank for kind in ties.get(label, ())})
        if len(kinds) > 1:
            raise ArgumentError(f"{label} are tied, but one is {kinds[0]} and one {kinds[1]}")
