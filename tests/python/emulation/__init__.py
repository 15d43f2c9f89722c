"""CUDA without a GPU: doubles of the driver and of NVRTC, behind the product's own launch path.

The C++ half is in tests/cuda. docs/cuda.md says what this can and cannot prove.
"""

from emulation.compiler import edited, recorded
from emulation.driver import Double, EmulationError, double, is_available
from emulation.tensors import on_gpu, run, run_on_real_gpu

__all__ = [
    "Double",
    "EmulationError",
    "double",
    "edited",
    "is_available",
    "on_gpu",
    "recorded",
    "run",
    "run_on_real_gpu",
]
