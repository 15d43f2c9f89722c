"""The shapes and types of the tensors that pass from one stage to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._errors import ArgumentError

Values = Sequence[Tensor | None]


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    gradient: bool

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def __repr__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"{name}{list(self.shape)}{' with a gradient' if self.gradient else ''}"


@dataclass(frozen=True)
class Boundary:
    """Describes the values that one stage returns as the next stage's arguments."""

    specs: tuple[TensorSpec | None, ...] = ()

    @staticmethod
    def of(values: Values) -> "Boundary":
        return Boundary(
            tuple(
                v if v is None else TensorSpec(tuple(v.shape), v.dtype, v.requires_grad)
                for v in values
            )
        )

    @property
    def tensors(self) -> list[TensorSpec]:
        """The tensors that are sent to the next stage."""
        return [spec for spec in self.specs if spec]

    @property
    def gradients(self) -> list[TensorSpec]:
        """The gradients that the next stage sends back."""
        return [spec for spec in self.specs if spec and spec.gradient]

    def check(self, values: Values, stage: int) -> None:
        found = Boundary.of(values).specs
        if len(found) != len(self.specs) or not all(map(_fits, found, self.specs)):
            raise ArgumentError(
                f"stage {stage} returned {list(found)}, where it returned {list(self.specs)} for "
                "another microbatch of the same shapes; what passes between stages must not "
                "depend on the data, so pad it to a size that does not"
            )


def _fits(found: TensorSpec | None, expected: TensorSpec | None) -> bool:
    """A value may stop requiring a gradient, as when a layer is dropped."""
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
