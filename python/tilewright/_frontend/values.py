"""The kinds of value that the tracer tells apart.

- A *traced* value is known only at run time, or holds one that is. It is never passed to a
  function that Python itself runs.
- A *plain* value is a number, a string or the like, or a builtin container of those. Python may
  compute with it, since the result depends on nothing else.
- An *object* is anything else. Its behaviour may change, so each use of it is guarded.
"""

import numbers
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinMethodType, MethodType, MethodWrapperType, ModuleType
from typing import Any, TypeGuard

from tilewright import _core
from tilewright._core import DType, Queue, Span, Tensor, TensorList, Tile, View
from tilewright._frontend.errors import fail

MOST_STEPS = 1_000_000
"""How many expressions one trace may evaluate, and so how many items it may put in a list."""

MISSING: Any = type("Missing", (), {})
"""The absence of a value, where None is a value. It is a class, so one guard can compare it."""


class Proxy:
    """The tracer's own version of a Python object, such as a range or a function."""

    noun: str  # what error messages call the value


class Instance(Proxy):
    """An instance of the Python class `kind` that a kernel has made. Its methods are inlined."""

    def __init__(self, kind: type) -> None:
        self.kind, self.noun = kind, f"an instance of {kind.__name__}"
        self.fields: dict[str, Any] = {}


@dataclass(frozen=True, eq=False)
class Super(Proxy):
    """`super(after, owner)`."""

    noun = "super()"

    after: type
    owner: Any


class MixedSequence(tuple[Any, ...]):
    """A tuple on one path and a list, or another kind of tuple, on another."""


@dataclass(frozen=True)
class Unavailable:
    """Marks a name that has no value after a loop or a branch. Reading it raises `reason`."""

    reason: str


BUILDER_VALUES = (Tile, Span, Tensor, TensorList, Queue, View)
RUN_TIME = (*BUILDER_VALUES, Proxy)
DICT_VIEWS: dict[type, str] = {
    type(getattr({}, name)()): name for name in ("keys", "values", "items")
}
CONTAINERS = frozenset([tuple, list, dict, slice, *DICT_VIEWS])
ATOMS = frozenset(
    [bool, int, float, complex, str, bytes, range, DType, *map(type, [None, ..., NotImplemented])]
)
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def describe(value: object) -> str:
    return value.noun if isinstance(value, Proxy) else _core.describe(value)


def class_of(value: object) -> type:
    return value.kind if isinstance(value, Instance) else type(value)


def _is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance`, without importing `module`."""
    loaded = sys.modules.get(module)
    return bool(loaded) and isinstance(value, tuple(getattr(loaded, name) for name in names))


def is_numpy_scalar(value: object) -> bool:
    return _is_instance(value, "numpy", "number", "bool_")


def is_foreign_dtype(value: object) -> bool:
    return _is_instance(value, "torch", "dtype") or _is_instance(value, "numpy", "dtype")


def own_dtype(value: object) -> object:
    """Tilewright's type for one of PyTorch or NumPy, or None if it has none. Other values stay."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, type) and value in numpy.sctypeDict.values():
        value = numpy.dtype(value)
    if is_foreign_dtype(value):
        return DType.__members__.get(str(value).removeprefix("torch."))
    return value


def is_number(value: object) -> bool:
    return isinstance(value, int | float) or is_numpy_scalar(value)


def is_scalar(value: object) -> bool:
    return value.ndim == 0 if isinstance(value, Tile) else is_number(value)


def is_float(value: object) -> bool:
    if isinstance(value, Tile):
        return value.dtype.is_floating_point
    return not isinstance(value, numbers.Integral)


def is_integer(value: object) -> bool:
    if isinstance(value, Tile):
        return value.ndim == 0 and not value.dtype.is_floating_point
    return type(value) is int


def as_int(value: Any) -> Any:
    """Widens an integer scalar to int64, so that it counts like Python's int and does not wrap."""
    if isinstance(value, Tile) and is_integer(value):
        return _core.as_number(value, DType.int64)
    return value


def is_sequence(value: object) -> TypeGuard[tuple[Any, ...] | list[Any]]:
    """Whether `value` is a list, or a tuple whose class overrides neither iter nor len."""
    kind = type(value)
    if not issubclass(kind, tuple):
        return kind is list
    return kind.__iter__ is tuple.__iter__ and kind.__len__ is tuple.__len__


def only_stores_items(kind: type) -> bool:
    """Whether a subclass of tuple has no custom `__new__` or `__init__`."""
    maker = next(base for base in kind.__mro__ if "__new__" in vars(base))
    has_init = any("__init__" in vars(base) for base in kind.__mro__[:-1])
    return not has_init and (maker is tuple or "_fields" in vars(maker))


def is_numeric(value: object) -> bool:
    """Whether `value` is a number, a tile, or tuples and lists of those."""
    if is_sequence(value):
        return all(map(is_numeric, value))
    return isinstance(value, Tile) or is_number(value)


def is_atom(value: object) -> bool:
    if isinstance(value, type):
        return bool(value.__flags__ & _IMMUTABLE_TYPE)
    return type(value) in ATOMS or is_numpy_scalar(value) or is_foreign_dtype(value)


def is_object(value: object) -> bool:
    return not (type(value) in CONTAINERS or isinstance(value, RUN_TIME) or is_atom(value))


def owner_of(function: object) -> Any:
    """The `self` of a bound method, and None for any other function."""
    if not isinstance(function, MethodType | BuiltinMethodType | MethodWrapperType):
        return None
    return None if isinstance(function.__self__, ModuleType) else function.__self__


def parts_of(value: Any) -> Iterable[Any]:
    """What `value` holds, if it is a container that the tracer sees into."""
    if isinstance(value, tuple):
        return tuple.__iter__(value)
    if type(value) is dict:
        return (*value, *value.values())
    if type(value) is slice:
        return value.start, value.stop, value.step
    if type(value) in CONTAINERS:
        return (*value,)
    return () if (owner := owner_of(value)) is None else (owner,)


def walk(value: object, parts: Callable[[Any], Iterable[Any]] = parts_of) -> Iterator[Any]:
    """Yields `value` and everything that is reachable through `parts`, once each."""
    seen = {id(value): value}
    yield value
    pending = [iter(parts(value))]
    while pending:
        for part in pending[-1]:
            if id(part) not in seen:
                seen[id(part)] = part
                yield part
                if type(part) not in ATOMS:
                    pending.append(iter(parts(part)))
                    break
        else:
            pending.pop()


def is_traced(value: object) -> bool:
    return any(isinstance(part, RUN_TIME) for part in walk(value))


def is_plain(value: object) -> bool:
    return all(type(part) in CONTAINERS or is_atom(part) for part in walk(value))


def rebuilt(kind: Any, *items: Any) -> Any:
    """The inverse of `parts_of`: a container of type `kind` that holds `items`."""
    if kind is dict:
        half = len(items) // 2
        return dict(zip(items[:half], items[half:], strict=True))
    return slice(*items) if kind is slice else getattr(kind, "_make", kind)(items)


def refuse_mixed(value: object) -> None:
    if isinstance(value, MixedSequence):
        fail(
            "this is one kind of sequence or another, depending on the path taken at run time, so "
            "it can only be indexed or unpacked; use one kind throughout"
        )
