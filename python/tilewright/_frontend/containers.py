"""The methods of lists, tuples and dicts, and sorting."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from tilewright._core import DType, Tensor, Tile
from tilewright._frontend.errors import fail
from tilewright._frontend.frame import Trace
from tilewright._frontend.iterators import iterate, to_list
from tilewright._frontend.objects import in_python, index_for, item, key_for, python_method, truth
from tilewright._frontend.operators import apply, contains, equal, refuse_inverted
from tilewright._frontend.values import (
    Instance,
    describe,
    is_object,
    is_plain,
    is_traced,
    owner_of,
    walk,
)

# These methods never examine an item, so Python may run them whatever the container holds.
_SAFE_METHODS = (
    *("append", "clear", "copy", "pop", "popitem", "reverse"),
    *("items", "keys", "values", "__len__"),
)
_READING = (
    *("copy", "count", "get", "index", "items", "keys", "values"),
    *("__contains__", "__getitem__", "__len__"),
)


def call_method(trace: Trace, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    owner, name = method.__self__, method.__name__
    if name in _READING:
        trace.heap.check(owner)
    else:
        trace.heap.change(owner)
    if name in _METHODS:
        return _METHODS[name](trace, owner, *arguments, **keywords)
    if type(owner) is dict and name in ("get", "pop", "setdefault") and arguments:
        arguments = (key_for(trace, owner, arguments[0]), *arguments[1:])
    elif name in ("insert", "pop") and arguments:
        arguments = (index_for(trace, arguments[0]), *arguments[1:])
    elif name not in _SAFE_METHODS:
        fail(f"a kernel cannot call {name} of {describe(owner)}; use the operator")
    result = method(*arguments, **keywords)
    return trace.heap.new(result) if name == "copy" else result


def set_item(trace: Trace, owner: Any, key: Any, value: Any) -> None:
    if owner is None or isinstance(owner, Tensor | Tile):
        trace.heap.check_effect()
        if owner is not None and owner.dtype != DType.bool:
            refuse_inverted(trace, value)
        owner[key] = value  # type: ignore[index]
        return
    if isinstance(key, slice) and type(owner) is list:
        value = to_list(trace, value)
    trace.heap.change(owner)
    owner[_subscript(trace, owner, key)] = value


def delete_item(trace: Trace, owner: Any, key: Any) -> None:
    trace.heap.change(owner)
    del owner[_subscript(trace, owner, key)]


def _subscript(trace: Trace, owner: Any, key: Any) -> Any:
    return key_for(trace, owner, key) if type(owner) is dict else index_for(trace, key)


def update(trace: Trace, owner: dict[Any, Any], other: Any = (), /, **named: Any) -> None:
    if is_object(other) and not isinstance(other, tuple):
        other = in_python(trace, dict, other)
    for pair in (*iterate(trace, other.items() if type(other) is dict else other), *named.items()):
        key, value = to_list(trace, pair)
        owner[key_for(trace, owner, key)] = value


def to_dict(trace: Trace, other: Any = (), /, **named: Any) -> dict[Any, Any]:
    result: dict[Any, Any] = trace.heap.new({})
    update(trace, result, other, **named)
    return result


def apply_in_place(trace: Trace, function: Callable[..., Any], old: Any, operand: Any) -> Any:
    """`old += operand` and the like, which change a list or a dict for all of its names."""
    name = f"__i{function.__name__.rstrip('_')}__"
    if isinstance(old, Instance) and (method := python_method(trace, old, name)):
        result = trace.call(method, old, operand)
        return apply(trace, function, old, operand) if result is NotImplemented else result
    if not hasattr(type(old), name):
        return apply(trace, function, old, operand)
    trace.heap.change(old)
    if function is operator.or_:
        update(trace, old, operand)
    elif function is operator.add:
        _extend(trace, old, operand)
    else:
        old[:] = apply(trace, function, old, operand)
    return old


def key_function(trace: Trace, key: Any) -> Callable[[Any], Any]:
    """Wraps a `key=` argument. On constants any function is allowed, since a guard repeats it."""

    def rank(value: Any) -> Any:
        if type(owner_of(key)) in (tuple, list, dict) or is_traced((key, value)):
            return trace.call(key, value)
        return trace.captures.read(key, value)

    return (lambda value: value) if key is None else rank


def sorted_(trace: Trace, values: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    """Python's `sorted`. The order must be known at compile time."""
    items = to_list(trace, values)
    ranks = list(map(key_function(trace, key), items))

    def compare(a: int, b: int) -> int:
        return -1 if truth(trace, apply(trace, operator.lt, ranks[a], ranks[b])) else 0

    trace.heap.check(*walk(ranks))
    rank: Any = ranks.__getitem__ if is_plain(ranks) else functools.cmp_to_key(compare)
    order = sorted(range(len(items)), key=rank, reverse=bool(truth(trace, reverse)))
    return trace.heap.new([items[position] for position in order])


def _sort(trace: Trace, owner: list[Any], **options: Any) -> None:
    owner[:] = sorted_(trace, owner, **options)


def _extend(trace: Trace, owner: list[Any], values: Any) -> None:
    # As in Python, `a.extend(a)` reads `a` first, while an iterator over `a` sees the new items.
    for value in to_list(trace, values) if values is owner else iterate(trace, values):
        trace.count_steps(1)
        owner.append(value)


def _index(trace: Trace, owner: Any, value: Any, start: Any = 0, stop: Any = None) -> int:
    for position in range(len(owner))[index_for(trace, slice(start, stop))]:
        if equal(trace, value, owner[position]):
            return int(position)
    raise ValueError(f"the value is not in {describe(owner)}")


def _count(trace: Trace, owner: Any, value: Any) -> Any:
    return sum(equal(trace, value, each) for each in owner)


def _remove(trace: Trace, owner: list[Any], value: Any) -> None:
    del owner[_index(trace, owner, value)]


_METHODS: dict[str, Callable[..., Any]] = {
    "count": _count,
    "extend": _extend,
    "index": _index,
    "remove": _remove,
    "sort": _sort,
    "update": update,
    "__contains__": contains,
    "__delitem__": delete_item,
    "__getitem__": item,
    "__setitem__": set_item,
}
