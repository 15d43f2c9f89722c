"""Tilewright: a tile-kernel compiler, and fused training operators written in its language."""

import builtins as _builtins
import importlib as _importlib
import typing as _typing

from tilewright import _core
from tilewright._core import CheckReport as CheckReport
from tilewright._core import Device as Device
from tilewright._core import DType as DType
from tilewright._core import Queue as Queue
from tilewright._core import Span as Span
from tilewright._core import Tensor as Tensor
from tilewright._core import Tile as Tile
from tilewright._core import abs as abs
from tilewright._core import accumulate as accumulate
from tilewright._core import arange as arange
from tilewright._core import argmax as argmax
from tilewright._core import at_most as at_most
from tilewright._core import atomic_add as atomic_add
from tilewright._core import barrier as barrier
from tilewright._core import cdiv as cdiv
from tilewright._core import clamp as clamp
from tilewright._core import concat as concat
from tilewright._core import copy_async as copy_async
from tilewright._core import cumsum as cumsum
from tilewright._core import dot as dot
from tilewright._core import full as full
from tilewright._core import load as load
from tilewright._core import logaddexp as logaddexp
from tilewright._core import logsumexp as logsumexp
from tilewright._core import max as max
from tilewright._core import maximum as maximum
from tilewright._core import mean as mean
from tilewright._core import min as min
from tilewright._core import minimum as minimum
from tilewright._core import output as output
from tilewright._core import probe as probe
from tilewright._core import queue as queue
from tilewright._core import random as random
from tilewright._core import rsqrt as rsqrt
from tilewright._core import scan as scan
from tilewright._core import scratch as scratch
from tilewright._core import sort as sort
from tilewright._core import span as span
from tilewright._core import stack as stack
from tilewright._core import static as static
from tilewright._core import store as store
from tilewright._core import sum as sum
from tilewright._core import topk as topk
from tilewright._core import where as where
from tilewright._core import zeros as zeros
from tilewright._core.functions import *  # noqa: F403
from tilewright._errors import ArgumentError as ArgumentError
from tilewright._errors import CheckError as CheckError
from tilewright._errors import Error as Error
from tilewright._errors import InternalError as InternalError
from tilewright._errors import KernelError as KernelError
from tilewright._errors import ScheduleError as ScheduleError
from tilewright._errors import StaleTensorError as StaleTensorError
from tilewright._frontend.kernel import Kernel as Kernel
from tilewright._frontend.kernel import kernel as kernel
from tilewright._frontend.loops import grid as grid
from tilewright._frontend.loops import split as split
from tilewright._frontend.loops import steps as steps
from tilewright._frontend.loops import tiles as tiles
from tilewright._frontend.parameters import Const as Const
from tilewright._frontend.tuning import Tuning as Tuning
from tilewright._gpu import synchronize as synchronize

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
    from tilewright._patch import Patch as Patch
    from tilewright._patch import patch as patch
    from tilewright.offload._fit import fit as fit
else:

    def __getattr__(name):
        if name in ("nn", "ops"):
            return _importlib.import_module(f"tilewright.{name}")
        if name in ("Operator", "operator"):
            return getattr(_importlib.import_module("tilewright._operator"), name)
        if name in ("Patch", "patch"):
            return getattr(_importlib.import_module("tilewright._patch"), name)
        if name == "fit":
            return _importlib.import_module("tilewright.offload._fit").fit
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")

    # `import *` must not replace a builtin, such as `round`, that programs already use.
    _left_out = vars(_core.functions).keys() & vars(_builtins).keys()
    __all__ = [name for name in dir() if not name.startswith("_") and name not in _left_out]
