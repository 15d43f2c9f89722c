"""What passes from one stage to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._errors import ArgumentError

Values = Sequence[Tensor | None]


class Spec(NamedTuple):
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
    """The arguments that one stage returns for the next."""

    specs: tuple[Spec | None, ...] = ()

    @staticmethod
    def of(values: Values) -> "Boundary":
        return Boundary(
            tuple(
                v if v is None else Spec(tuple(v.shape), v.dtype, v.requires_grad) for v in values
            )
        )

    @property
    def tensors(self) -> list[Spec]:
        """What goes forward."""
        return [spec for spec in self.specs if spec]

    @property
    def gradients(self) -> list[Spec]:
        """What comes back."""
        return [spec for spec in self.specs if spec and spec.gradient]

    def check(self, values: Values, stage: int) -> None:
        found = Boundary.of(values).specs
        if len(found) != len(self.specs) or not all(map(_fits, found, self.specs)):
            raise ArgumentError(
                f"stage {stage} returned {list(found)}, where it returned {list(self.specs)} for "
                "another microbatch of the same shapes; what passes between stages must not "
                "depend on the data, so pad it to a size that does not"
            )


def _fits(found: Spec | None, expected: Spec | None) -> bool:
    """A value may lack its gradient, as when a layer is dropped."""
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
