"""GELU as a module."""

from tilewright import ops
from tilewright._torch import Tensor, torch
from tilewright.ops._gelu import check_approximate


class GELU(torch.nn.Module):
    """As torch.nn.GELU, computed by `ops.gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        check_approximate(approximate)
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return ops.gelu(input, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"
