"""`map`, `filter`, `next` and `itertools`, which Python runs, since they only pass items on."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from tilewright._frontend.containers import key_function
from tilewright._frontend.errors import USE_STATIC, fail
from tilewright._frontend.frame import Trace
from tilewright._frontend.iterators import TracedIter, iter_, iterate, to_list
from tilewright._frontend.objects import constant, index_for, truth
from tilewright._frontend.operators import apply, equal
from tilewright._frontend.values import MISSING

_MOST_REPEATS = 65536


def _next(trace: Trace, items: Any, default: Any = MISSING) -> Any:
    if not isinstance(items, TracedIter):
        fail("next takes an iterator that the kernel has made, for example with iter")
    value = next(items, default)
    if value is MISSING:
        fail("this iterator has no more items")
    return value


def _map(trace: Trace, function: Any, *iterables: Any) -> TracedIter:
    inputs = [iter_(trace, iterable) for iterable in iterables]
    return TracedIter(trace, lambda: map(functools.partial(trace.call, function), *inputs))


def _starmap(trace: Trace, function: Any, iterable: Any) -> TracedIter:
    rows = iter_(trace, iterable)
    return TracedIter(trace, lambda: (trace.call(function, *to_list(trace, row)) for row in rows))


def _reduce(trace: Trace, function: Any, iterable: Any, *first: Any) -> Any:
    combine = functools.partial(trace.call, function)
    return functools.reduce(combine, iterate(trace, iterable), *first)


def _accumulate(
    trace: Trace, iterable: Any, func: Any = None, *, initial: Any = None
) -> TracedIter:
    items = iter_(trace, iterable)
    add = functools.partial(apply, trace, operator.add)
    combine = add if func is None else functools.partial(trace.call, func)
    return TracedIter(trace, lambda: itertools.accumulate(items, combine, initial=initial))


def _selecting(select: Callable[..., Iterator[Any]]) -> Callable[..., TracedIter]:
    """Wraps a function such as `filter`. Which items pass must be known at compile time."""

    def selected(trace: Trace, predicate: Any, iterable: Any) -> TracedIter:
        items, test = iter_(trace, iterable), key_function(trace, predicate)
        return TracedIter(
            trace, lambda: select(lambda value: bool(truth(trace, test(value))), items)
        )

    return selected


def _compress(trace: Trace, data: Any, selectors: Any) -> TracedIter:
    items, flags = iter_(trace, data), iter_(trace, selectors)
    return TracedIter(
        trace, lambda: itertools.compress(items, (truth(trace, flag) for flag in flags))
    )


def _groupby(trace: Trace, iterable: Any, key: Any = None) -> TracedIter:
    items, rank = iter_(trace, iterable), key_function(trace, key)
    compared = functools.cmp_to_key(lambda a, b: 0 if equal(trace, a, b) else 1)

    def groups() -> Iterator[tuple[Any, TracedIter]]:
        for label, group in itertools.groupby(items, lambda value: compared(rank(value))):
            yield label.obj, _started(trace, group)  # type: ignore[attr-defined]

    return TracedIter(trace, groups)


def _tee(trace: Trace, iterable: Any, n: Any = 2) -> tuple[TracedIter, ...]:
    copies = itertools.tee(iter_(trace, iterable), index_for(trace, n))
    return tuple(_started(trace, copy) for copy in copies)


def _started(trace: Trace, items: Iterator[Any]) -> TracedIter:
    """Wraps an iterator that cannot be rewound for the other side of a branch."""
    result = TracedIter(trace, lambda: items)
    result.start()
    return result


def _rearranging(
    function: Callable[..., Any], count: int | None, eager: bool
) -> Callable[..., TracedIter]:
    """Wraps a function whose first `count` arguments, or all, are iterables.

    The others are constants. An `eager` function reads its iterables as soon as it is called.
    """

    def rearranged(trace: Trace, *arguments: Any, **keywords: Any) -> TracedIter:
        if "iterable" in keywords:
            arguments = (keywords.pop("iterable"), *arguments)
        inputs = [(to_list if eager else iter_)(trace, each) for each in arguments[:count]]
        fill = {"fillvalue": keywords.pop("fillvalue")} if "fillvalue" in keywords else {}
        problem = f"the sizes given to {function.__name__} must be known now; {USE_STATIC}"
        sizes, named = constant((arguments[len(inputs) :], keywords), problem)
        sizes = [size if size is None else index_for(trace, size) for size in sizes]
        return TracedIter(trace, lambda: function(*inputs, *sizes, **named, **fill))

    return rearranged


def _from_iterable(trace: Trace, iterables: Any) -> TracedIter:
    outer = iter_(trace, iterables)
    return TracedIter(trace, lambda: (value for inner in outer for value in iterate(trace, inner)))


def _repeat(trace: Trace, value: Any, times: Any = None) -> TracedIter:
    if times is None or (count := index_for(trace, times)) > _MOST_REPEATS:
        _endless(trace)
    return TracedIter(trace, lambda: itertools.repeat(value, count))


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
