import builtins
import enum
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any, Final, TypeAlias, overload

from . import attn_res as attn_res
from . import cross_entropy as cross_entropy
from . import functions as functions
from . import offload as offload
from . import pipeline as pipeline
from . import transducer as transducer
from .functions import *  # noqa: F403

_Value: TypeAlias = Tile | float
_Integer: TypeAlias = Tile | int
_Extent: TypeAlias = _Integer | Span
_Shape: TypeAlias = _Extent | Sequence[_Extent]
_Entry: TypeAlias = _Extent | slice | EllipsisType | None
_Index: TypeAlias = _Entry | tuple[_Entry, ...]
_Axes: TypeAlias = int | Sequence[int] | None
_DType: TypeAlias = DType | Any  # PyTorch's and NumPy's will do

class DType(enum.Enum):
    """An element type."""

    bool = 0
    uint8 = 1
    int8 = 2
    int16 = 3
    int32 = 4
    int64 = 5
    float16 = 6
    bfloat16 = 7
    float32 = 8
    float64 = 9

    @property
    def itemsize(self) -> int:
        """Bytes in one element."""

    @property
    def is_floating_point(self) -> builtins.bool: ...

class Tile:
    """An immutable array inside a kernel. A scalar is a tile with no axes."""

    dtype: Final[DType]
    ndim: Final[int]
    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each size that is known at compile time, and a scalar tile for the others."""

    @property
    def T(self) -> Tile:
        """The axes in reverse order."""

    def to(self, dtype: _DType) -> Tile:
        """Converts. Floats round to nearest, ties to even; a float saturates as an integer."""

    def bitcast(self, dtype: _DType) -> Tile:
        """The same bits as another type of the same width."""

    def reshape(self, *shape: _Shape) -> Tile:
        """As in NumPy; one extent may be -1."""

    def permute(self, *axes: int | Sequence[int]) -> Tile:
        """Puts the axes in the given order."""

    def __getitem__(self, index: _Index, /) -> Tile: ...
    def __setitem__(self, index: _Index, value: _Value, /) -> None: ...
    def __len__(self) -> int: ...
    def __index__(self) -> int: ...
    def __bool__(self) -> bool: ...
    def __add__(self, other: _Value, /) -> Tile: ...
    def __radd__(self, other: _Value, /) -> Tile: ...
    def __sub__(self, other: _Value, /) -> Tile: ...
    def __rsub__(self, other: _Value, /) -> Tile: ...
    def __mul__(self, other: _Value, /) -> Tile: ...
    def __rmul__(self, other: _Value, /) -> Tile: ...
    def __truediv__(self, other: _Value, /) -> Tile: ...
    def __rtruediv__(self, other: _Value, /) -> Tile: ...
    def __floordiv__(self, other: _Value, /) -> Tile: ...
    def __rfloordiv__(self, other: _Value, /) -> Tile: ...
    def __mod__(self, other: _Value, /) -> Tile: ...
    def __rmod__(self, other: _Value, /) -> Tile: ...
    def __pow__(self, other: _Value, /) -> Tile: ...
    def __rpow__(self, other: _Value, /) -> Tile: ...
    def __and__(self, other: _Value, /) -> Tile: ...
    def __rand__(self, other: _Value, /) -> Tile: ...
    def __or__(self, other: _Value, /) -> Tile: ...
    def __ror__(self, other: _Value, /) -> Tile: ...
    def __xor__(self, other: _Value, /) -> Tile: ...
    def __rxor__(self, other: _Value, /) -> Tile: ...
    def __lshift__(self, other: _Value, /) -> Tile: ...
    def __rlshift__(self, other: _Value, /) -> Tile: ...
    def __rshift__(self, other: _Value, /) -> Tile: ...
    def __rrshift__(self, other: _Value, /) -> Tile: ...
    def __matmul__(self, other: _Value, /) -> Tile: ...
    def __rmatmul__(self, other: _Value, /) -> Tile: ...
    def __eq__(self, other: _Value, /) -> Tile: ...  # type: ignore[override]
    def __ne__(self, other: _Value, /) -> Tile: ...  # type: ignore[override]
    def __lt__(self, other: _Value, /) -> Tile: ...
    def __le__(self, other: _Value, /) -> Tile: ...
    def __gt__(self, other: _Value, /) -> Tile: ...
    def __ge__(self, other: _Value, /) -> Tile: ...
    def __neg__(self) -> Tile: ...
    def __pos__(self) -> Tile: ...
    def __invert__(self) -> Tile: ...
    def __abs__(self) -> Tile: ...

class Span:
    """A run of consecutive indices."""

    start: Final[Tile]
    stop: Final[Tile]
    size: Final[Tile]
    @property
    def index(self) -> Tile:
        """The indices, as an int64 tile."""

    def __add__(self, shift: _Integer, /) -> Span: ...
    def __radd__(self, shift: _Integer, /) -> Span: ...
    def __sub__(self, shift: _Integer, /) -> Span: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Tile]: ...

class Tensor:
    """A tensor argument inside a kernel. Indexing loads, and assigning stores."""

    dtype: Final[DType]
    ndim: Final[int]
    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each size that is known at compile time, and a scalar tile for the others."""

    def __getitem__(self, index: _Index, /) -> Tile: ...
    def __setitem__(self, index: _Index, value: _Value, /) -> None: ...
    def __len__(self) -> int: ...
    def view(self, *index: _Index) -> View:
        """Names a part for copy_async, by spans, slices and integers."""

def abs(x: _Value) -> Tile:
    """The absolute value."""

def rsqrt(x: _Value) -> Tile:
    """1 / sqrt(x)."""

def minimum(a: _Value, b: _Value) -> Tile:
    """The lesser element; NaN if either is NaN."""

def maximum(a: _Value, b: _Value) -> Tile:
    """The greater element; NaN if either is NaN."""

def logaddexp(a: _Value, b: _Value) -> Tile:
    """log(exp(a) + exp(b)), without overflow."""

def cdiv(a: _Value, b: _Value) -> Tile:
    """a / b, rounded up."""

def dot(a: Tile, b: Tile) -> Tile:
    """The matrix product, as NumPy's matmul. It accumulates in at least 32 bits."""

def where(condition: _Value, a: _Value, b: _Value) -> Tile:
    """a where the condition holds, and b elsewhere."""

def clamp(x: _Value, min: _Value | None = None, max: _Value | None = None) -> Tile:
    """x, brought within the given bounds."""

def random(seed: _Integer, index: _Integer) -> Tile:
    """Uniform float32 values in [0, 1) that depend on the two integers alone."""

def sum(x: Tile, axis: _Axes = None, keepdims: bool = False) -> Tile:
    """The sum over some axes, or all. Integers and booleans sum in int64."""

def mean(x: Tile, axis: _Axes = None, keepdims: bool = False) -> Tile:
    """The mean over some axes, or all."""

def max(x: Tile, axis: _Axes = None, keepdims: bool = False) -> Tile:
    """The largest element over some axes, or all; NaN if any is NaN."""

def min(x: Tile, axis: _Axes = None, keepdims: bool = False) -> Tile:
    """The smallest element over some axes, or all; NaN if any is NaN."""

def logsumexp(x: Tile, axis: _Axes = None, keepdims: bool = False) -> Tile:
    """log(sum(exp(x))) over some axes, or all, without overflow."""

def argmax(x: Tile, axis: int | None = None, keepdims: bool = False) -> Tile:
    """Where the first largest element is. NaN counts as largest, and no elements give -1."""

def cumsum(x: Tile, axis: int | None = None) -> Tile:
    """The running sum along an axis, or over the flattened tile."""

def scan(
    combine: Callable[[Any, Any], Any],
    tiles: Tile | Sequence[_Value],
    axis: int,
    reverse: builtins.bool = False,
) -> Any:
    """The inclusive scan of a tile or a tuple, by an associative combine(earlier, later)."""

def sort(tile: Tile, axis: int = -1, descending: builtins.bool = False) -> tuple[Tile, Tile]:
    """The sorted values, and where they were. It is stable, and NaN is the largest."""

def topk(tile: Tile, k: _Integer, axis: int = -1) -> tuple[Tile, Tile]:
    """The first k values and indices of the descending sort."""

def zeros(shape: _Shape, dtype: _DType = None) -> Tile:
    """A tile of zeros, by default float32. A span stands for its size."""

def output(shape: _Shape, dtype: _DType = None) -> Tensor:
    """A new tensor for the kernel to return, by default of float32. It starts as zeros."""

def full(shape: _Shape, value: _Value, dtype: _DType = None) -> Tile:
    """A tile filled with `value`."""

def arange(
    start: _Integer, stop: _Integer | None = None, step: int = 1, dtype: _DType = None
) -> Tile:
    """The integers of a range, by default int64."""

def concat(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Joins tiles along an axis that they have."""

def stack(tiles: Sequence[_Value], axis: int = 0) -> Tile:
    """Joins tiles of one shape along a new axis."""

def span(start: _Integer, stop: _Integer) -> Span:
    """The indices from `start` up to `stop`."""

def load(
    x: Tensor, index: _Index, where: Tile | bool | None = None, other: _Value | None = None
) -> Tile:
    """x[index], except that lanes where `where` is false are not touched, and give `other` (0)."""

def store(x: Tensor, index: _Index, tile: _Value, where: Tile | bool | None = None) -> None:
    """x[index] = tile, except in lanes where `where` is false."""

def accumulate(x: Tensor, index: _Index, tile: _Value, where: Tile | bool | None = None) -> None:
    """x[index] += tile, summed over parallel iterations in an order that the shapes fix."""

def atomic_add(x: Tensor, index: _Index, tile: _Value, where: Tile | bool | None = None) -> None:
    """x[index] += tile, each element atomically, in no fixed order."""

def static(n: _Integer) -> int:
    """A size or an integer argument as a Python int. Each new value compiles the kernel again."""

def at_most(n: _Integer, limit: int) -> Tile:
    """n, which the compiler may take to be at most `limit`. A launch where it is not is refused."""

class View:
    """A part of a tensor or a buffer, named for a copy but not loaded."""

class Queue:
    """A ring of buffers. Each goes round by acquire, push, pop and release."""

    def acquire(self) -> Tensor:
        """The next free buffer, once its copies have ended."""

    def push(self, buffer: Tensor) -> None:
        """Hands on an acquired buffer."""

    def pop(self) -> Tensor:
        """The buffer that was pushed first, once its copies have ended."""

    def release(self, buffer: Tensor) -> None:
        """Gives a buffer back."""

def queue(shape: _Shape, dtype: _DType, depth: int = 2) -> Queue:
    """A ring of `depth` buffers in a core's local memory."""

def scratch(shape: _Shape, dtype: _DType) -> Tensor:
    """A buffer in a core's local memory. `:` means its valid extent."""

def copy_async(target: Tensor | View, source: Tensor | View) -> None:
    """Starts a copy between a view of a tensor and a buffer."""

def barrier() -> None:
    """Waits for all of this core's copies."""

def probe(name: str, tile: _Value, at: _Index = None) -> Tile:
    """Names a tile for `check(expect=...)`, and returns it. It costs nothing when compiled."""

class Device:
    """The device that `check` models. Times are in seconds, and rates are for one core."""

    def __init__(
        self,
        cores: int = 8,
        *,
        local_bytes: int | str = 262144,
        copy_alignment: int | str = 32,
        preferred_copy_bytes: int | str = 512,
        copy_latency: float = 100e-9,
        copy_bandwidth: float | str = 50e9,
        vector_rate: float = 20e9,
    ) -> None: ...
    cores: Final[int]
    local_bytes: Final[int]
    copy_alignment: Final[int]
    preferred_copy_bytes: Final[int]
    copy_latency: Final[float]
    copy_bandwidth: Final[float]
    vector_rate: Final[float]

class CheckReport:
    """What a checked kernel did. Counts are exact; times are modelled, not measured."""

    results: Final[Any]
    bytes_read: Final[int]
    bytes_written: Final[int]
    bytes_moved: Final[int]
    operations: Final[int]
    scratch_bytes: Final[int]
    unwritten: Final[dict[str, int]]
    modelled_seconds: Final[float]
    modelled_busy_seconds: Final[dict[str, float]]
    def timeline(self) -> str:
        """The modelled timeline, for a terminal."""

    def svg(self) -> str:
        """The modelled timeline, as a picture."""

    def trace(self) -> str:
        """The modelled timeline, as JSON for Perfetto."""

# The rest serves the package itself.

class TensorList:
    size: Final[Tile]
    def __getitem__(self, index: _Integer, /) -> Tensor: ...
    def __iter__(self) -> Iterator[Tensor]: ...

class Variable(Tensor):
    def __init__(self, first: _Value, /) -> None: ...
    def get(self) -> Tile: ...

class Carried:
    def __init__(self, initial: _Value, name: str, /) -> None: ...
    def get(self) -> Tile: ...
    def set(self, first: _Value, next: _Value, /) -> Callable[[], Tile] | None: ...

def widen(held: _Value, first: _Value, next: _Value, name: str, /) -> Callable[[], Tile] | None: ...
def is_in_scope(tile: Tile, /) -> bool: ...
def is_weak(tile: Tile, /) -> bool: ...

class Match(enum.IntEnum):
    identical = ...
    equal = ...
    type = ...

class Branch:
    def __init__(
        self, condition: Tile, then: Callable[[], None], otherwise: Callable[[], None], /
    ) -> None: ...
    def merge(self, then: _Value | None, otherwise: _Value | None, name: str) -> Tile: ...

def tiles(
    over: _Extent, size: _Integer | None, unroll: int, body: Callable[[Span], None]
) -> None: ...
def steps(
    over: _Extent, size: _Integer | None, unroll: int, body: Callable[[Span], None]
) -> None: ...
def grid(length: _Integer, body: Callable[[Tile], None]) -> None: ...
def count(
    start: _Integer, stop: _Integer, step: _Integer, body: Callable[[Tile], None], /
) -> None: ...
def repeat_while(condition: Callable[[], _Value], body: Callable[[], None], /) -> None: ...
def split(
    length: _Integer, align: _Integer, cores: _Integer, body: Callable[[Span], None], /
) -> None: ...
def break_loop() -> None: ...
def continue_loop() -> None: ...
def locate(file: str, line: int, column: int, end_column: int, source: str, /) -> None: ...
def annotate(message: str, /) -> str: ...
def describe(value: object, /) -> str: ...
def constant_in(tile: Tile, /) -> float | None: ...
def truth(value: _Value, /) -> Tile: ...
def as_number(scalar: Tile, dtype: DType, /) -> Tile: ...
def require(condition: _Value, message: Sequence[object], /) -> None: ...
def print_line(pieces: Sequence[object], /) -> None: ...
def name_output(tensor: Tensor, name: str, replace: bool, /) -> None: ...
def return_outputs(result: object, /) -> None: ...

class TensorType:
    def __init__(self, dtype: object, shape: Sequence[int], device: int, /) -> None: ...

class Specialised:
    name: str
    inputs: tuple[str, ...]
    results: tuple[str | None, ...]
    returns_tuple: bool
    written_inputs: list[int]
    uses_atomics: bool
    has_lists: bool
    address: int
    identity: int
    def run(self, inputs: Sequence[object], /) -> Any: ...
    def backward(
        self, wanted: Sequence[int], gradients: Sequence[object], repeatable: bool, /
    ) -> Specialised: ...
    def unread_by_backward(self, wanted: Sequence[int], /) -> list[int]: ...
    def positions_of(self, names: Sequence[str], /) -> list[int]: ...
    def symbolic_results(
        self,
    ) -> tuple[
        list[tuple[str, DType, list[int], Any]],
        list[tuple[int, int]],
        list[tuple[int, list[int], DType]],
    ]: ...
    def ir(self) -> str: ...

class Launcher:
    @overload
    def __init__(
        self, name: str, parameters: Sequence[str], constants: Sequence[bool], positional: int, /
    ) -> None: ...
    @overload
    def __init__(self, kernel: Specialised, /) -> None: ...
    def __call__(self, /, *args: object, **kwargs: object) -> Any: ...
    def _specialise(
        self, args: tuple[object, ...], kwargs: dict[str, object], /
    ) -> tuple[Specialised, tuple[Any, ...]]: ...
    def _launch_unless(
        self,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        refuse: Callable[[list[Any]], None],
        /,
    ) -> None: ...
    def _check(
        self,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        expect: dict[str, object],
        rtol: float | None,
        atol: float | None,
        finite: bool,
        device: Device,
        /,
    ) -> CheckReport: ...
    def _tune(
        self,
        args: tuple[object, ...],
        choices: int,
        keywords_for: Callable[[int], dict[str, object]],
        identity: str,
        seconds: float,
        again: bool,
        progress: Callable[[float], object],
        /,
    ) -> tuple[int, list[int], float, float, int]: ...
    def _export(
        self, args: tuple[object, ...], kwargs: dict[str, object], path: str, target: str, /
    ) -> None: ...
    def _source(
        self, args: tuple[object, ...], kwargs: dict[str, object], target: str, /
    ) -> str: ...

gelu: Launcher
gelu_backward: Launcher
gelu_double_backward: Launcher

def record_rms_norm(x: Tensor, weight: Tensor | None, eps: _Value, /) -> Tensor: ...
def record_gated(gate: Tensor, up: Tensor, activation: int, /) -> Tensor: ...
def size_class(arguments: dict[str, object], /) -> list[int]: ...
def cpu_target() -> str: ...
def cpu_targets() -> list[str]: ...
def compiler() -> str: ...
def cache_folder() -> str: ...
def thread_count() -> int: ...
def parse_bytes(size: object, name: str, /) -> int: ...
def gpus() -> str: ...
def synchronize_gpus() -> None: ...
def any_kernel_can_report() -> bool: ...
