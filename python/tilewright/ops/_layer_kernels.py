"""The kernels of src/ops/layers.cpp. As Python's kernels, they are PyTorch operators too."""

from tilewright import _core
from tilewright._core import Tensor
from tilewright._frontend.kernel import kernel
from tilewright._frontend.parameters import Const


@kernel
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _core.record_rms_norm(x, weight, eps)


@kernel
def gated(gate: Tensor, up: Tensor, activation: Const[int]) -> Tensor:
    return _core.record_gated(gate, up, activation)
