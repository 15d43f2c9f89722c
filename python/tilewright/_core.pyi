from collections.abc import Callable, Sequence
import enum
from typing import Any


class DType(enum.Enum):
    """An element type."""

    def __str__(self) -> str: ...

    def __repr__(self) -> str: ...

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
    def is_floating_point(self) -> bool: ...

class Tile:
    """An immutable array inside a kernel. A scalar is a tile with no axes."""

    def __add__(self, arg: Any | None, /) -> Tile: ...

    def __radd__(self, arg: Any | None, /) -> Tile: ...

    def __sub__(self, arg: Any | None, /) -> Tile: ...

    def __rsub__(self, arg: Any | None, /) -> Tile: ...

    def __mul__(self, arg: Any | None, /) -> Tile: ...

    def __rmul__(self, arg: Any | None, /) -> Tile: ...

    def __truediv__(self, arg: Any | None, /) -> Tile: ...

    def __rtruediv__(self, arg: Any | None, /) -> Tile: ...

    def __floordiv__(self, arg: Any | None, /) -> Tile: ...

    def __rfloordiv__(self, arg: Any | None, /) -> Tile: ...

    def __mod__(self, arg: Any | None, /) -> Tile: ...

    def __rmod__(self, arg: Any | None, /) -> Tile: ...

    def __pow__(self, arg: Any | None, /) -> Tile: ...

    def __rpow__(self, arg: Any | None, /) -> Tile: ...

    def __and__(self, arg: Any | None, /) -> Tile: ...

    def __rand__(self, arg: Any | None, /) -> Tile: ...

    def __or__(self, arg: Any | None, /) -> Tile: ...

    def __ror__(self, arg: Any | None, /) -> Tile: ...

    def __xor__(self, arg: Any | None, /) -> Tile: ...

    def __rxor__(self, arg: Any | None, /) -> Tile: ...

    def __lshift__(self, arg: Any | None, /) -> Tile: ...

    def __rlshift__(self, arg: Any | None, /) -> Tile: ...

    def __rshift__(self, arg: Any | None, /) -> Tile: ...

    def __rrshift__(self, arg: Any | None, /) -> Tile: ...

    def __matmul__(self, arg: Any | None, /) -> Tile: ...

    def __rmatmul__(self, arg: Any | None, /) -> Tile: ...

    def __eq__(self, arg: Any | None, /) -> Tile: ...

    def __ne__(self, arg: Any | None, /) -> Tile: ...

    def __lt__(self, arg: Any | None, /) -> Tile: ...

    def __le__(self, arg: Any | None, /) -> Tile: ...

    def __gt__(self, arg: Any | None, /) -> Tile: ...

    def __ge__(self, arg: Any | None, /) -> Tile: ...

    def __neg__(self) -> Tile: ...

    def __pos__(self) -> Tile: ...

    def __invert__(self) -> Tile: ...

    def __abs__(self) -> Tile: ...

    __array_ufunc__: None = None

    @property
    def dtype(self) -> DType: ...

    @property
    def ndim(self) -> int: ...

    @property
    def shape(self) -> tuple[Any, ...]: ...

    @property
    def T(self) -> Tile:
        """The axes in reverse order."""

    def to(self, dtype: Any) -> Tile:
        """
        Converts. Floats round to nearest, ties to even; a float saturates as an integer.
        """

    def reshape(self, *shape: Any) -> Tile:
        """As in NumPy; one extent may be -1."""

    def permute(self, *axes: Any) -> Tile:
        """Puts the axes in the given order."""

    def __getitem__(self, arg: Any | None, /) -> Tile: ...

    def __setitem__(self, arg0: Any | None, arg1: Any, /) -> None: ...

    def __iter__(self) -> None: ...

    def __index__(self) -> int: ...

    def __bool__(self) -> bool: ...

    def __repr__(self) -> str: ...

class Span:
    """A run of consecutive indices."""

    @property
    def start(self) -> Tile: ...

    @property
    def stop(self) -> Tile: ...

    @property
    def size(self) -> Tile: ...

    @property
    def index(self) -> Tile:
        """The indices, as an int64 tile."""

    def __add__(self, arg: Tile | float, /) -> Span: ...

    def __radd__(self, arg: Tile | float, /) -> Span: ...

    def __sub__(self, arg: Tile | float, /) -> Span: ...

class Tensor:
    """
    A tensor argument inside a kernel. Indexing loads, and assigning stores.
    """

    @property
    def dtype(self) -> DType: ...

    @property
    def ndim(self) -> int: ...

    @property
    def shape(self) -> tuple[Any, ...]: ...

    def __getitem__(self, arg: Any | None, /) -> Tile: ...

    def __setitem__(self, arg0: Any | None, arg1: Tile | float | None, /) -> None: ...

    def __iter__(self) -> None: ...

class TensorList:
    @property
    def size(self) -> Tile: ...

    def __getitem__(self, arg: Tile | float, /) -> Tensor: ...

    def __iter__(self) -> None: ...

def abs(x: Tile | float | None) -> Tile:
    """The absolute value."""

def floor(x: Tile | float | None) -> Tile:
    """Rounds down, keeping the type."""

def sqrt(x: Tile | float | None) -> Tile:
    """The square root."""

def rsqrt(x: Tile | float | None) -> Tile:
    """1 / sqrt(x)."""

def exp(x: Tile | float | None) -> Tile:
    """e to the power x."""

def log(x: Tile | float | None) -> Tile:
    """The natural logarithm."""

def log1p(x: Tile | float | None) -> Tile:
    """log(1 + x), accurate for small x."""

def tanh(x: Tile | float | None) -> Tile:
    """The hyperbolic tangent."""

def sigmoid(x: Tile | float | None) -> Tile:
    """1 / (1 + exp(-x))."""

def erf(x: Tile | float | None) -> Tile:
    """The error function."""

def sin(x: Tile | float | None) -> Tile:
    """The sine of x radians."""

def cos(x: Tile | float | None) -> Tile:
    """The cosine of x radians."""

def minimum(a: Tile | float | None, b: Tile | float | None) -> Tile:
    """The lesser element; NaN if either is NaN."""

def maximum(a: Tile | float | None, b: Tile | float | None) -> Tile:
    """The greater element; NaN if either is NaN."""

def logaddexp(a: Tile | float | None, b: Tile | float | None) -> Tile:
    """log(exp(a) + exp(b)), without overflow."""

def cdiv(a: Tile | float | None, b: Tile | float | None) -> Tile:
    """a / b, rounded up."""

def dot(a: Tile | float | None, b: Tile | float | None) -> Tile:
    """
    The matrix product, as NumPy's matmul. It accumulates in at least 32 bits.
    """

def where(condition: Tile | float, a: Tile | float | None, b: Tile | float | None) -> Tile:
    """a where the condition holds, and b elsewhere."""

def clamp(x: Tile | float, min: Any | None = None, max: Any | None = None) -> Tile:
    """x, brought within the given bounds."""

def random(seed: Tile | float, index: Tile | float) -> Tile:
    """
    Uniform float32 values in [0, 1) that depend on the two integers alone.
    """

def sum(x: Tile | float, axis: Any | None = None, keepdims: Any = False) -> Tile:
    """The sum over some axes, or all. Integers and booleans sum in int64."""

def mean(x: Tile | float, axis: Any | None = None, keepdims: Any = False) -> Tile:
    """The mean over some axes, or all."""

def max(x: Tile | float, axis: Any | None = None, keepdims: Any = False) -> Tile:
    """The largest element over some axes, or all; NaN if any is NaN."""

def min(x: Tile | float, axis: Any | None = None, keepdims: Any = False) -> Tile:
    """The smallest element over some axes, or all; NaN if any is NaN."""

def logsumexp(x: Tile | float, axis: Any | None = None, keepdims: Any = False) -> Tile:
    """log(sum(exp(x))) over some axes, or all, without overflow."""

def argmax(x: Tile | float, axis: Any | None = None, keepdims: Any = False) -> Tile:
    """
    Where the first largest element is. NaN counts as largest, and no elements give -1.
    """

def cumsum(x: Tile | float, axis: Any | None = None) -> Tile:
    """The running sum along an axis, or over the flattened tile."""

def zeros(shape: Any, dtype: Any | None = None) -> Tile:
    """A tile of zeros, by default float32. A span stands for its size."""

def full(shape: Any, value: Tile | float, dtype: Any | None = None) -> Tile:
    """A tile filled with `value`."""

def arange(start: Tile | float, stop: Any | None = None, step: Any = 1, dtype: Any | None = None) -> Tile:
    """The integers of a range, by default int64."""

def concat(tiles: Any, axis: Any = 0) -> Tile:
    """Joins tiles along an axis that they have."""

def span(start: Tile | float, stop: Tile | float) -> Span:
    """The indices from `start` up to `stop`."""

def load(x: Any | None, index: Any, where: Any | None = None, other: Any | None = None) -> Tile:
    """
    x[index], except that lanes where `where` is false are not touched, and give `other` (0).
    """

def store(x: Any | None, index: Any, tile: Tile | float, where: Any | None = None) -> None:
    """x[index] = tile, except in lanes where `where` is false."""

def accumulate(x: Any | None, index: Any, tile: Tile | float, where: Any | None = None) -> None:
    """
    x[index] += tile, summed over parallel iterations in an order that the shapes fix.
    """

def atomic_add(x: Any | None, index: Any, tile: Tile | float, where: Any | None = None) -> None:
    """x[index] += tile, each element atomically, in no fixed order."""

def static(n: Tile | float) -> int:
    """
    A size or an integer argument as a Python int. The kernel is compiled again for each new value.
    """

def at_most(n: Tile | float, limit: Any) -> Tile:
    """
    n, which the compiler may take to be at most `limit`. A launch where it is not is refused.
    """

def tiles(over: Any | None, size: Any | None, unroll: Any, body: Callable[[Span], None]) -> None: ...

def steps(over: Any | None, size: Any | None, unroll: Any, body: Callable[[Span], None]) -> None: ...

def grid(length: Any | None, body: Callable[[Tile], None]) -> None: ...

def count(arg0: Any, arg1: Any, arg2: Any, arg3: Callable[[Tile], None], /) -> None: ...

def repeat_while(arg0: Callable[[], object], arg1: Callable[[], None], /) -> None: ...

def break_loop() -> None: ...

def continue_loop() -> None: ...

class Variable(Tensor):
    def __init__(self, arg: Any, /) -> None: ...

    def get(self) -> Tile: ...

    def carry(self, arg0: Any, arg1: Any, arg2: str, /) -> Callable[[], Tile] | None: ...

class Branch:
    def __init__(self, arg0: Tile, arg1: Callable[[], None], arg2: Callable[[], None], /) -> None: ...

    def merge(self, then: Any | None, otherwise: Any | None, name: str) -> Tile: ...

def locate(arg0: str, arg1: int, arg2: int, arg3: int, arg4: str, /) -> None: ...

def annotate(arg: str, /) -> str: ...

def describe(arg: Any | None, /) -> str: ...

def constant_in(tile: Tile, /) -> float | None: ...

def truth(arg: Any, /) -> Tile: ...

def as_number(arg0: Tile, arg1: DType, /) -> Tile: ...

def require(arg0: Any, arg1: Sequence[object], /) -> None: ...

def print_line(arg: Sequence[object], /) -> None: ...

class Launcher:
    def __init__(self, arg0: str, arg1: Sequence[str], arg2: Sequence[bool], arg3: int, /) -> None: ...

    def __call__(self, /, *args: object, **kwargs: object) -> None: ...

    def _source(self, arg0: tuple, arg1: dict, arg2: str, /) -> str: ...

gelu: Launcher = ...

gelu_backward: Launcher = ...

gelu_double_backward: Launcher = ...

def cpu_target() -> str: ...

def cpu_targets() -> list[str]: ...

def compiler() -> str: ...

def cache_folder() -> str: ...

def thread_count() -> int: ...
