"""What passes from one stage to the next, and how the ranks find that out."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.stage import Stage
from tilewright.pipeline._runner.team import Team
from tilewright.pipeline._runner.torch_private import alias

Values = Sequence[Tensor | None]


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    gradient: bool

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device, requires_grad=self.gradient)

    def __repr__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"{name}{list(self.shape)}{' with a gradient' if self.gradient else ''}"


class Load(NamedTuple):
    """Tensors with and without gradients travel apart, since PyTorch 2.10 cannot mix them."""

    variables: tuple[Tensor, ...]
    constants: tuple[Tensor, ...]

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> "Load":
        variables = tuple(each for each in tensors if each.requires_grad)
        return Load(variables, tuple(each for each in tensors if not each.requires_grad))


@dataclass(frozen=True)
class Boundary:
    """The arguments that one stage returns for the next."""

    specs: tuple[Spec | None, ...] = ()

    @staticmethod
    def of(values: Values) -> "Boundary":
        return Boundary(
            tuple(
                v if v is None else Spec(tuple(v.shape), v.dtype, v.requires_grad) for v in values
            )
        )

    def examples(self) -> Load:
        return Load.of([spec.empty("meta") for spec in self.specs if spec])

    def separate(self, values: Values, stage: int) -> Load:
        found = Boundary.of(values).specs
        if len(found) != len(self.specs) or not all(map(_fits, found, self.specs)):
            raise ArgumentError(
                f"stage {stage} returned {list(found)}, where it returned {list(self.specs)} for "
                "another microbatch of the same shapes; what passes between stages must not "
                "depend on the data, so pad it to a size that does not"
            )
        tensors = []
        for value, spec in zip(values, self.specs, strict=True):
            if value is not None and spec is not None:
                if spec.gradient and not value.requires_grad:  # as when a layer is dropped
                    value = value.detach().requires_grad_()
                tensors.append(alias(value.contiguous()))
        return Load.of(tensors)

    def merge(self, load: Load) -> Values:
        ways = {True: map(alias, load.variables), False: iter(load.constants)}
        return [None if spec is None else next(ways[spec.gradient]) for spec in self.specs]


def _fits(found: Spec | None, expected: Spec | None) -> bool:
    return found == expected or (found is not None and found._replace(gradient=True) == expected)


def values_of(output: Any, stage: int, device: torch.device) -> Values:
    values = output if isinstance(output, tuple | list) else [output]
    for value in values:
        if value is not None and not isinstance(value, Tensor):
            raise ArgumentError(
                f"stage {stage} returned a {type(value).__name__}; all stages but the last must "
                "return a tensor, or a tuple of tensors and None"
            )
        if value is not None and (value.device != device or value.layout != torch.strided):
            raise ArgumentError(
                f"stage {stage} returned a {value.layout} tensor on {value.device}; only dense "
                f"tensors on {device} can be sent"
            )
    return values


def trial_run(
    team: Team, placement: Sequence[int], stages: Mapping[int, Stage], batch: Batch
) -> tuple[dict[int, Boundary], dict[int, Values]]:
    """Passes `batch` through all stages but the last, since receivers must know shapes in advance.

    Returns the boundary before each of this rank's stages and before their successors, and the
    values there. They are real: a stage need not survive made-up ones, least of all as lengths.
    """
    values: dict[int, Values] = {0: []}
    failures: list[Exception] = []

    def advance(index: int) -> None:
        # Copies, since a stage may change its arguments in place.
        arguments = [each if each is None else each.clone() for each in values[index]]
        results = values_of(stages[index](arguments, batch.map(torch.clone)), index, team.device)
        values[index + 1] = [each if each is None else _leaf(each) for each in results]

    def tensors(index: int, peer: int) -> list[tuple[int, Tensor]]:
        return [(peer, each.detach()) for each in values.get(index, ()) if each is not None]

    for index, (source, destination) in enumerate(itertools.pairwise(placement)):
        if team.rank == source and index in values:
            try:
                advance(index)
            except Exception as error:
                failures.append(error)
        if team.rank == source != destination:
            team.tell(destination, Boundary.of(values[index + 1]) if index + 1 in values else None)
            team.exchange(tensors(index + 1, destination), [])
        elif team.rank == destination != source and (boundary := team.hear(source)):
            values[index + 1] = [spec and spec.empty(team.device) for spec in boundary.specs]
            team.exchange([], tensors(index + 1, source))

    def report() -> None:
        if failures:
            raise failures[0]

    team.together(report)
    return {index: Boundary.of(each) for index, each in values.items()}, values


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().requires_grad_(tensor.requires_grad)
