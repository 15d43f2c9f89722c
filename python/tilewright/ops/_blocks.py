"""What the operators share that run a linear layer in blocks. See src/ops/blocked_linear.h."""

from tilewright import _core
from tilewright._torch import Tensor, torch


def workspace_text(workspace: float | str | None) -> str | None:
    """A size as text, because torch.compile cannot trace the parser of sizes."""
    if isinstance(workspace, (int, float)) and torch.compiler.is_dynamo_compiling():
        workspace = torch.fx.experimental.symbolic_shapes.guard_scalar(workspace)
    if isinstance(workspace, int):
        workspace = min(workspace, 2**62)  # the parser's limit, which sys.maxsize is above
    return None if workspace is None else str(workspace)


def workspace_bytes(text: str | None) -> int | None:
    return None if text is None else _core.parse_bytes(text, "workspace")


def padded_weight(weight: Tensor, product_type: torch.dtype) -> Tensor:
    """`weight` in the type of the products. Tensor cores need rows of a multiple of 16 bytes."""
    weight = weight.to(product_type)
    if weight.itemsize == 2 and len(weight) % 8:
        return torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % 8))
    return weight
