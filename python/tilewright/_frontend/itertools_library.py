"""`map`, `filter`, `next` and `itertools`, run by Python on items that it never looks at."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from tilewright._frontend.advice import USE_STATIC
from tilewright._frontend.containers import key_function
from tilewright._frontend.frame import Trace
from tilewright._frontend.iterators import Lazy, iterate, lazy, to_list
from tilewright._frontend.objects import constant, index_for, truth
from tilewright._frontend.operators import apply, equal
from tilewright._frontend.values import fail

_MOST_REPEATS = 65536
_NOTHING: Any = object()


def _next(trace: Trace, items: Any, default: Any = _NOTHING) -> Any:
    if not isinstance(items, Lazy):
        fail("next takes an iterator that the kernel has made, for example with iter")
    value = next(items, default)
    if value is _NOTHING:
        fail("this iterator has no more items")
    return value


def _map(trace: Trace, function: Any, *iterables: Any) -> Lazy:
    inputs = [lazy(trace, iterable) for iterable in iterables]
    return Lazy(trace, lambda: map(functools.partial(trace.call, function), *inputs))


def _starmap(trace: Trace, function: Any, iterable: Any) -> Lazy:
    rows = lazy(trace, iterable)
    return Lazy(trace, lambda: (trace.call(function, *to_list(trace, row)) for row in rows))


def _reduce(trace: Trace, function: Any, iterable: Any, *first: Any) -> Any:
    combine = functools.partial(trace.call, function)
    return functools.reduce(combine, iterate(trace, iterable), *first)


def _accumulate(trace: Trace, iterable: Any, func: Any = None, *, initial: Any = None) -> Lazy:
    items = lazy(trace, iterable)
    add = functools.partial(apply, trace, operator.add)
    combine = add if func is None else functools.partial(trace.call, func)
    return Lazy(trace, lambda: itertools.accumulate(items, combine, initial=initial))


def _selecting(select: Callable[..., Iterator[Any]]) -> Callable[..., Lazy]:
    """Wraps a function such as `filter`. Which items pass must be known at compile time."""

    def selected(trace: Trace, predicate: Any, iterable: Any) -> Lazy:
        items, test = lazy(trace, iterable), key_function(trace, predicate)
        return Lazy(trace, lambda: select(lambda value: bool(truth(trace, test(value))), items))

    return selected


def _compress(trace: Trace, data: Any, selectors: Any) -> Lazy:
    items, flags = lazy(trace, data), lazy(trace, selectors)
    return Lazy(trace, lambda: itertools.compress(items, (truth(trace, flag) for flag in flags)))


def _groupby(trace: Trace, iterable: Any, key: Any = None) -> Lazy:
    items, rank = lazy(trace, iterable), key_function(trace, key)
    compared = functools.cmp_to_key(lambda a, b: 0 if equal(trace, a, b) else 1)

    def groups() -> Iterator[tuple[Any, Lazy]]:
        for label, group in itertools.groupby(items, lambda value: compared(rank(value))):
            yield label.obj, _started(trace, group)  # type: ignore[attr-defined]

    return Lazy(trace, groups)


def _tee(trace: Trace, iterable: Any, n: Any = 2) -> tuple[Lazy, ...]:
    copies = itertools.tee(lazy(trace, iterable), index_for(trace, n))
    return tuple(_started(trace, copy) for copy in copies)


def _started(trace: Trace, items: Iterator[Any]) -> Lazy:
    """An iterator that cannot be made again for the other side of a branch."""
    result = Lazy(trace, lambda: items)
    result.start()
    return result


def _rearranging(
    function: Callable[..., Any], count: int | None, eager: bool
) -> Callable[..., Lazy]:
    """Wraps a function whose first `count` arguments, or all, are iterables.

    The others are constants. An `eager` function reads its iterables as soon as it is called.
    """

    def rearranged(trace: Trace, *arguments: Any, **keywords: Any) -> Lazy:
        if "iterable" in keywords:
            arguments = (keywords.pop("iterable"), *arguments)
        inputs = [(to_list if eager else lazy)(trace, each) for each in arguments[:count]]
        fill = {"fillvalue": keywords.pop("fillvalue")} if "fillvalue" in keywords else {}
        problem = f"the sizes given to {function.__name__} must be known now; {USE_STATIC}"
        sizes, named = constant((arguments[len(inputs) :], keywords), problem)
        sizes = [size if size is None else index_for(trace, size) for size in sizes]
        return Lazy(trace, lambda: function(*inputs, *sizes, **named, **fill))

    return rearranged


def _from_iterable(trace: Trace, iterables: Any) -> Lazy:
    outer = lazy(trace, iterables)
    return Lazy(trace, lambda: (value for inner in outer for value in iterate(trace, inner)))


def _repeat(trace: Trace, value: Any, times: Any = None) -> Lazy:
    if times is None or (count := index_for(trace, times)) > _MOST_REPEATS:
        _endless(trace)
    return Lazy(trace, lambda: itertools.repeat(value, count))


def _endless(trace: Trace, *arguments: Any, **keywords: Any) -> None:
    fail(f"this iterator has more than {_MOST_REPEATS} items; loop over a range")


_EAGER = {"product": None, "permutations": 1, "combinations": 1, "combinations_with_replacement": 1}
_LAZY = {"chain": None, "zip_longest": None, "islice": 1, "pairwise": 1, "batched": 1}

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    next: _next,
    map: _map,
    functools.reduce: _reduce,
    itertools.accumulate: _accumulate,
    itertools.chain.from_iterable: _from_iterable,
    itertools.compress: _compress,
    itertools.count: _endless,
    itertools.cycle: _endless,
    itertools.groupby: _groupby,
    itertools.repeat: _repeat,
    itertools.starmap: _starmap,
    itertools.tee: _tee,
    **{
        select: _selecting(select)
        for select in (filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile)
    },
    **{
        getattr(itertools, name): _rearranging(getattr(itertools, name), count, name in _EAGER)
        for name, count in (_EAGER | _LAZY).items()
        if hasattr(itertools, name)
    },
}
