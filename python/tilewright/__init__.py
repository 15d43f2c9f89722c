"""Tilewright: a tile-kernel compiler, and fused training operators written in its language."""

import builtins as _builtins
import importlib as _importlib
import typing as _typing

from tilewright import _core
from tilewright._core import (
    CheckReport,
    Device,
    DType,
    Queue,
    Span,
    Tensor,
    Tile,
    abs,
    accumulate,
    arange,
    argmax,
    at_most,
    atomic_add,
    barrier,
    cdiv,
    clamp,
    concat,
    copy_async,
    cumsum,
    dot,
    full,
    load,
    logaddexp,
    logsumexp,
    max,
    maximum,
    mean,
    min,
    minimum,
    probe,
    queue,
    random,
    rsqrt,
    scratch,
    span,
    static,
    store,
    sum,
    where,
    zeros,
)
from tilewright._core.functions import *  # noqa: F403
from tilewright._errors import (
    ArgumentError,
    CheckError,
    Error,
    InternalError,
    KernelError,
    ScheduleError,
    StaleTensorError,
)
from tilewright._frontend.kernel import Kernel, kernel
from tilewright._frontend.loops import grid, split, steps, tiles
from tilewright._frontend.parameters import Const
from tilewright._frontend.tuning import Tuning
from tilewright._gpu import synchronize

__version__ = "0.1.0"

float64 = DType.float64
float32 = DType.float32
float16 = DType.float16
bfloat16 = DType.bfloat16
int64 = DType.int64
int32 = DType.int32
int16 = DType.int16
int8 = DType.int8
uint8 = DType.uint8
bool = DType.bool

# These need PyTorch, so they load on first use, and `import *` leaves them out.
if _typing.TYPE_CHECKING:
    from tilewright import nn as nn
    from tilewright import ops as ops
    from tilewright._operator import Operator as Operator
    from tilewright._operator import operator as operator
else:

    def __getattr__(name):
        if name in ("nn", "ops"):
            return _importlib.import_module(f"tilewright.{name}")
        if name in ("Operator", "operator"):
            return getattr(_importlib.import_module("tilewright._operator"), name)
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")


__all__ = [
    "ArgumentError",
    "CheckError",
    "CheckReport",
    "Const",
    "DType",
    "Device",
    "Error",
    "InternalError",
    "Kernel",
    "KernelError",
    "Queue",
    "ScheduleError",
    "Span",
    "StaleTensorError",
    "Tensor",
    "Tile",
    "Tuning",
    "abs",
    "accumulate",
    "arange",
    "argmax",
    "at_most",
    "atomic_add",
    "barrier",
    "bfloat16",
    "bool",
    "cdiv",
    "clamp",
    "concat",
    "copy_async",
    "cumsum",
    "dot",
    "float16",
    "float32",
    "float64",
    "full",
    "grid",
    "int8",
    "int16",
    "int32",
    "int64",
    "kernel",
    "load",
    "logaddexp",
    "logsumexp",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "probe",
    "queue",
    "random",
    "rsqrt",
    "scratch",
    "span",
    "split",
    "static",
    "steps",
    "store",
    "sum",
    "synchronize",
    "tiles",
    "uint8",
    "where",
    "zeros",
]
# `from tilewright import *` must not replace a builtin, such as `round`, that programs already use.
__all__ += sorted(vars(_core.functions).keys() - vars(_builtins).keys())
