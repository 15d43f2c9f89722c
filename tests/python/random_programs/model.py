"""`tw` in NumPy: runs a kernel's text as plain Python, and shares no code with Tilewright.

Python's own numbers stand for the language's weak scalars.
"""

import builtins
import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from random_programs import dtypes
from random_programs.dtypes import FLOATS, arithmetic, convert, promote, real

globals().update({name: name for name in dtypes.ALL})

_CHOSEN_TILE_SIZE = 7


class UnspecifiedError(Exception):
    """The language allows several results here, such as a sum that depends on its order."""


def _require_exact(terms, magnitude):
    """Multiples of 2**-8 that total less than 2**16 add up in float32 with no rounding at all."""
    if np.any(terms[np.isfinite(terms)] % 2.0**-8) or np.any(magnitude >= 2.0**16):
        raise UnspecifiedError


def _finite_size(terms):
    return np.where(np.isfinite(terms), np.abs(terms), 0).astype("float64")


def _is_negative_zero(values):
    return (values == 0) & np.signbit(values)


# Tiles.


def _type(x):
    return x.dtype if isinstance(x, Tile) else type(x)


def _data(x, dtype=None):
    data = x.data if isinstance(x, Tile) else x
    return data if dtype is None else convert(data, dtype)


def _binary(function, result_type=lambda dtype: dtype):
    def operation(a, b):
        dtype = result_type(promote(_type(a), _type(b)))
        return Tile(function(_data(a, dtype), _data(b, dtype)), dtype)

    return operation


def _operator(function, result_type=lambda dtype: dtype):
    operation = _binary(function, result_type)
    return operation, lambda a, b: operation(b, a)


def _comparison(function):
    def operation(a, b):
        dtype = promote(_type(a), _type(b))
        dtype = dtype if dtype in FLOATS else "int64"
        return Tile(function(_data(a, dtype), _data(b, dtype)), "bool")

    return operation


def _unary(function, result_type=arithmetic):
    return lambda x: Tile(function(_data(x, result_type(x.dtype))), result_type(x.dtype))


def _dividing(function):
    def divide(a, b):
        assert b.dtype.kind == "f" or b.all(), "the generator made a zero divisor"
        return function(a, b)

    return divide


class Tile:
    def __init__(self, data, dtype):
        self.data = convert(data, dtype)
        self.dtype = dtype
        self.shape = self.data.shape

    __add__, __radd__ = _operator(np.add)
    __sub__, __rsub__ = _operator(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply)
    __truediv__, __rtruediv__ = _operator(np.divide, real)
    __floordiv__, __rfloordiv__ = _operator(_dividing(np.floor_divide))
    __mod__, __rmod__ = _operator(_dividing(np.mod))
    __and__, __rand__ = _operator(np.bitwise_and)
    __or__, __ror__ = _operator(np.bitwise_or)
    __xor__, __rxor__ = _operator(np.bitwise_xor)
    __lshift__, __rlshift__ = _operator(np.left_shift)
    __rshift__, __rrshift__ = _operator(np.right_shift)
    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)
    __lt__, __le__ = _comparison(np.less), _comparison(np.less_equal)
    __gt__, __ge__ = _comparison(np.greater), _comparison(np.greater_equal)
    __neg__, __invert__ = _unary(np.negative), _unary(np.invert)

    def __bool__(self):
        return builtins.bool(self.data)

    def __index__(self):
        return int(self.data)

    def to(self, dtype):
        return Tile(self.data, dtype)

    def bitcast(self, dtype):
        if np.any(self.data != self.data):
            raise UnspecifiedError  # arithmetic may give any NaN
        stored = dtypes.encode(self.data, self.dtype)
        return Tile(
            dtypes.decode(stored.view("uint16" if dtype == "bfloat16" else dtype), dtype), dtype
        )

    def reshape(self, *shape):
        return Tile(self.data.reshape(_extents(shape)), self.dtype)

    def permute(self, *axes):
        return Tile(self.data.transpose(axes), self.dtype)

    @property
    def T(self):
        return Tile(self.data.T, self.dtype)

    def __getitem__(self, index):
        return Tile(self.data[_subscript(index)], self.dtype)

    def __setitem__(self, index, value):
        self.data[_subscript(index)] = _data(value, self.dtype)


def _extents(shape):
    return [extent.size if isinstance(extent, Span) else extent for extent in shape]


def full(shape, value, dtype=None):
    return Tile(np.broadcast_to(_data(value), _extents(shape)), dtype or value.dtype)


def arange(*ends):
    return Tile(np.arange(*ends), "int64")


def joined_type(types):
    return functools.reduce(lambda a, b: a if a == b else promote(a, b), types)


def _joining(function):
    def join(tiles, axis):
        dtype = joined_type([tile.dtype for tile in tiles])
        return Tile(function([_data(tile, dtype) for tile in tiles], axis), dtype)

    return join


concat, stack = _joining(np.concatenate), _joining(np.stack)


def where(condition, a, b):
    dtype = promote(_type(a), _type(b))
    return Tile(np.where(condition.data, _data(a, dtype), _data(b, dtype)), dtype)


def cdiv(a, b):
    return a // b + (a % b != 0)


def _transcendental(function):
    return lambda x: Tile(function(_data(x, "float64")), real(x.dtype))


minimum = _binary(lambda a, b: np.where((b < a) | (b != b), b, a))
maximum = _binary(lambda a, b: np.where((b > a) | (b != b), b, a))
abs = _unary(np.abs)
floor = _unary(np.floor)
round = _unary(np.rint)
sqrt = _unary(np.sqrt, real)
exp, log, log1p, tanh = map(_transcendental, (np.exp, np.log, np.log1p, np.tanh))
exp2, expm1 = map(_transcendental, (np.exp2, np.expm1))
erf = _transcendental(np.vectorize(math.erf, otypes=["float64"]))
sigmoid = _transcendental(lambda x: 1 / (1 + np.exp(-x)))

# Reductions.


def _summed(function, x, axis, **options):
    if x.dtype not in FLOATS:
        return Tile(function(_data(x, "int64"), axis, **options), "int64")
    _require_exact(x.data, _finite_size(x.data).sum(axis))
    return Tile(function(x.data, axis, **options) + 0, arithmetic(x.dtype))


def sum(x, axis=None, keepdims=False):
    total = _summed(np.sum, x, axis, keepdims=keepdims)
    # One term may be passed on as it is, or added to 0.0.
    if x.dtype in FLOATS and total.data.size == x.data.size and _is_negative_zero(x.data).any():
        raise UnspecifiedError
    return total


def mean(x, axis, keepdims=False):
    return sum(x, axis, keepdims) / math.prod(x.shape[i] for i in np.atleast_1d(axis))


def cumsum(x, axis):
    return _summed(np.cumsum, x, axis)


def scan(combine, tiles, axis, reverse):
    if isinstance(tiles, Tile):
        return scan(lambda p, q: (combine(*p, *q),), (tiles,), axis, reverse)[0]
    zeros = [Tile(0, tile.dtype) for tile in tiles]
    types = [result.dtype for result in combine(zeros, zeros)]
    arrays = np.broadcast_arrays(*(tile.data for tile in tiles))
    results = [Tile(array.copy(), dtype) for array, dtype in zip(arrays, types, strict=True)]
    lines = [np.moveaxis(result.data, axis, 0)[:: -1 if reverse else 1] for result in results]
    for i in range(1, len(lines[0])):
        pair = (list(map(Tile, (line[at] for line in lines), types)) for at in (i - 1, i))
        for line, value in zip(lines, combine(*pair), strict=True):
            line[i] = value.data
    return results


def sort(x, axis, descending):
    # Sorting backwards and then reversing keeps ties in their order.
    flip = functools.partial(np.flip, axis=axis if descending else ())
    order = flip(np.argsort(flip(x.data), axis, kind="stable"))
    order = x.shape[axis] - 1 - order if descending else order
    return Tile(np.take_along_axis(x.data, order, axis), x.dtype), Tile(order, "int64")


def topk(x, k, axis):
    return [Tile(part.data.take(range(k), axis), part.dtype) for part in sort(x, axis, True)]


def _extreme(function, end):
    def reduce(x, axis=None, keepdims=False):
        if x.dtype in FLOATS:
            limits = (-np.inf, np.inf)
        elif x.dtype == "bool":
            limits = (False, True)
        else:
            limits = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        result = function(x.data, axis, keepdims=keepdims, initial=limits[end])
        if x.dtype in FLOATS:
            negative = _is_negative_zero(x.data)
            signs = [
                zeros.any(axis, keepdims=keepdims) for zeros in (negative, (x.data == 0) ^ negative)
            ]
            if np.any((result == 0) & signs[0] & signs[1]):
                raise UnspecifiedError
        return Tile(result, arithmetic(x.dtype))

    return reduce


max, min = _extreme(np.max, 0), _extreme(np.min, 1)


def argmax(x, axis, keepdims=False):
    if x.shape[axis] == 0:
        return Tile(np.full_like(x.data.sum(axis, keepdims=keepdims), -1, "int64"), "int64")
    return Tile(np.argmax(x.data, axis, keepdims=keepdims), "int64")


def dot_type(a, b):
    return promote(promote(a, b), "int32")


def dot(a, b):
    dtype = dot_type(a.dtype, b.dtype)
    a, b = _data(a, dtype), _data(b, dtype)
    if dtype not in FLOATS:
        return Tile(a @ b, dtype)
    # Factors that are multiples of 2**-4 have exact products.
    for factor in (a, b):
        _require_exact(factor / 16, np.where(np.isfinite(factor), np.abs(factor), np.inf))
    _require_exact(np.zeros(0), np.abs(a) @ np.abs(b))
    if a.shape[-1] == 1 and 1 in (a.ndim, b.ndim) and np.any(a @ b == 0):
        raise UnspecifiedError  # as for a sum of one term
    return Tile(a @ b + 0, dtype)


# Spans and loops.


@dataclass(frozen=True)
class Span:
    start: int
    stop: int

    @property
    def size(self):
        return self.stop - self.start

    @property
    def index(self):
        return arange(self.start, self.stop)

    def __add__(self, offset):
        return Span(self.start + offset, self.stop + offset)


def span(start, stop):
    return Span(start, builtins.max(start, stop))


def steps(over, size=_CHOSEN_TILE_SIZE, unroll=1):
    over = over if isinstance(over, Span) else span(0, over)
    starts = range(over.start, over.stop, size)
    return [Span(start, builtins.min(start + size, over.stop)) for start in starts]


def tiles(over, size=None, unroll=1):
    if not isinstance(over, tuple):
        return steps(over, size or _CHOSEN_TILE_SIZE)
    return itertools.product(*map(tiles, over, size or [None] * len(over)))


grid = range


def static(n):
    return n


def at_most(n, limit):
    return n


# Memory.


def _subscript(index):
    entries = index if isinstance(index, tuple) else (index,)
    return tuple(slice(e.start, e.stop) if isinstance(e, Span) else _data(e) for e in entries)


class Tensor:
    def __init__(self, stored, dtype):
        self.stored, self.dtype, self.shape = stored, dtype, stored.shape
        self._sums = None

    def __getitem__(self, index):
        self.settle()
        return Tile(dtypes.decode(self.stored[_subscript(index)], self.dtype), self.dtype)

    def __setitem__(self, index, value):
        self.settle()
        self.stored[_subscript(index)] = dtypes.encode(_data(value), self.dtype)

    def add(self, index, value, where):
        """Sums are rounded to the tensor's type only when it is next used."""
        if self._sums is None:
            self._sums = self[...].data
            self._magnitude = np.array(_finite_size(self._sums))
        terms = _data(value, arithmetic(self.dtype))
        if where is not None:
            terms = np.where(where.data, terms, np.zeros_like(terms))
        terms = np.broadcast_to(terms, np.shape(self._sums[_subscript(index)]))
        np.add.at(self._sums, _subscript(index), terms)
        if self.dtype in FLOATS:
            np.add.at(self._magnitude, _subscript(index), _finite_size(terms))
            _require_exact(terms, self._magnitude)

    def settle(self):
        sums, self._sums = self._sums, None
        if sums is not None:
            self.stored[...] = dtypes.encode(sums, self.dtype)


def output(shape, dtype):
    return Tensor(dtypes.encode(np.zeros(shape), dtype), dtype)


def load(tensor, index, where, other=0):
    """`index` is a span for each axis, and may point outside where the mask is false."""
    positions = np.meshgrid(*(each.index.data for each in index), indexing="ij")
    chosen = np.broadcast_to(where.data, positions[0].shape)
    result = np.full(chosen.shape, _data(other, tensor.dtype))
    result[chosen] = tensor[tuple(along[chosen] for along in positions)].data
    return Tile(result, tensor.dtype)


def store(tensor, index, value, where):
    tensor[index] = np.where(where.data, _data(value, tensor.dtype), tensor[index].data)


def accumulate(tensor, index, value, where=None):
    tensor.add(index, value, where)


atomic_add = accumulate
