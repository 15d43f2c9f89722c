"""Watches a loss run, to see what it takes means over.

The whole batch's mean is the microbatches' means, each weighted by what it was divided by. That is
not always the rows: a loss may skip padding, weigh classes, or select with a mask.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tilewright._torch_private import trees

Count = Tensor | int


def _parameters(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(function).parameters.items()}


# The mean of ctc_loss is over rows, although its first axis is time.
_STOCK = {
    function: _parameters(function)
    for name, function in vars(functional).items()
    if inspect.isfunction(function) and "reduction" in _parameters(function)
    if name != "ctc_loss" and not name.startswith("_")
}
_CLASS_LOSSES = {"cross_entropy", "linear_cross_entropy", "nll_loss"}
_DIVIDED_BY_WEIGHTS = {"l1_loss", "mse_loss"}

_CASTS = {"to", "float", "double", "cpu", "cuda", "clone", "type_as", "squeeze", "reshape", "view"}
_SUMS = {"sum", "count_nonzero"}
_CLAMPS = {"clamp", "clamp_min", "clip"}
_GUARDS = _CLAMPS | {"add", "max", "maximum"}  # against dividing by zero
_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
_PRODUCTS = {"mul", "mul_", "multiply"}
_CUTS = {"__iter__", "unbind", "split", "chunk", "tensor_split", "split_with_sizes"}


class Mean(NamedTuple):
    name: str
    divisor: Count
    of_target: bool  # whether the divisor comes from the target alone
    # If so, `measure(*operands)` is the divisor.
    measure: Callable[..., Count] | None = None
    operands: tuple[Tensor, ...] = ()


class _Origin(NamedTuple):
    """What is known of a tensor."""

    of_target: bool = False  # it was computed from the target's rows alone
    is_part: bool = False  # it has only some of the rows, so the loss weighs it by its own rule
    means: frozenset[int] = frozenset()  # those that it depends on
    mean: int | None = None  # the one that it is
    is_sum: bool = False  # it is the sum of a tensor, but for a guard against zero
    unguarded: Tensor | None = None  # the sum itself, if the guard changes only a zero


_UNKNOWN = _Origin()


class Watcher(TorchFunctionMode):
    """Changes no result. `targets` are the target's tensors that have the microbatch's rows."""

    def __init__(self, targets: Sequence[Tensor]) -> None:
        super().__init__()
        self._targets, self._is_watching = targets, True
        self._origins: Any = WeakIdKeyDictionary()
        self._origins.update((each, _Origin(of_target=True)) for each in targets)
        self._tape: list[tuple[Callable[..., Any], Any, Any]] = []  # what the target went through
        self._means: list[Mean] = []
        self._compiled: list[Mean] = []
        self._stock_sums: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self._is_watching:
            return result
        if not torch.compiler.is_compiling():
            self._note(func, args, kwargs, result)
        elif func in _STOCK and (call := _stock_call(func, args, kwargs))["reduction"] == "mean":
            # Compiled code cannot follow tensors, but it can return a count.
            measure, operands = _stock_measure(func.__name__, call)
            self._compiled.append(Mean(func.__name__, measure(*operands), False))
        return result

    def forget(self) -> None:
        """A node that recomputes under the modes of its forward pass may keep this one alive."""
        self._is_watching = False
        for held in (self._origins, self._tape, self._means, self._compiled, self._stock_sums):
            held.clear()

    def means_in(self, loss: Tensor) -> list[Mean]:
        return [self._means[index] for index in sorted(self._of(loss).means)] + self._compiled

    def mean_that_is(self, loss: Tensor) -> Mean | None:
        index = self._of(loss).mean
        return None if index is None else self._means[index]

    def is_stock_sum(self, loss: Tensor) -> bool:
        return any(each is loss for each in self._stock_sums)

    def recount(self, mean: Mean, targets: Sequence[Tensor]) -> Count:
        """What `mean` will be over for another microbatch, without running the loss."""
        assert mean.measure is not None
        copies = [each.detach().clone() for each in targets] if self._tape else targets
        twins = {id(old): new for old, new in zip(self._targets, copies, strict=True)}
        for function, arguments, result in self._tape:
            leaves, build = trees.flatten(arguments)
            args, kwargs = build(twins.get(id(each), each) for _, each in leaves)
            pairs = zip(_tensors(result), _tensors(function(*args, **kwargs)), strict=False)
            twins |= {id(old): new for old, new in pairs}
        return mean.measure(*(twins[id(each)] for each in mean.operands))

    def _of(self, value: object) -> _Origin:
        found: _Origin = (
            self._origins.get(value, _UNKNOWN) if isinstance(value, Tensor) else _UNKNOWN
        )
        return found

    def _note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(function, "__name__", "")
        results = list(_tensors(args[0] if name == "__setitem__" else result))
        operands = [self._of(each) for each in _tensors((args, kwargs))] if results else []
        if not operands:
            return
        origin = _Origin(
            all(each.of_target for each in operands),
            any(each.is_part for each in operands) or _takes_some_rows(name, args, kwargs),
            frozenset().union(*(each.means for each in operands)),
        )
        if origin.of_target:
            self._tape.append((function, (args, kwargs), results))
        if name in _DIVISIONS and len(args) == 2 and self._of(args[1]).is_sum:
            origin = self._classify_division(args[0], args[1], origin)
        elif isinstance(result, Tensor) and not result.ndim and not origin.is_part:
            origin = self._classify_scalar(function, args, kwargs, result, origin)
        for each in results:
            self._origins[each] = origin

    def _classify_division(self, dividend: object, divisor: Tensor, origin: _Origin) -> _Origin:
        known = self._of(divisor)
        count = divisor if known.unguarded is None else known.unguarded
        mean = Mean("a division by a sum", count.detach(), known.of_target)
        if known.of_target and known.unguarded is not None:
            mean = mean._replace(measure=Tensor.detach, operands=(count,))
        return self._with_mean(origin, mean, is_it=self._of(dividend).unguarded is not None)

    def _classify_scalar(
        self, function: Any, args: Any, kwargs: dict[str, Any], result: Tensor, origin: _Origin
    ) -> _Origin:
        name, tensors = getattr(function, "__name__", ""), list(_tensors((args, kwargs)))
        operands = [self._of(each) for each in tensors]
        first = operands[0]
        if function in _STOCK:
            return self._classify_stock(name, _stock_call(function, args, kwargs), result, origin)
        if name in _CASTS or (name in ("mean", "sum") and first.mean is not None):
            return first._replace(of_target=origin.of_target)
        if name == "mean":
            return self._with_mean(origin, Mean("mean", tensors[0].numel(), False), is_it=False)
        if name in _SUMS:
            return origin._replace(is_sum=True, unguarded=result)
        if name in _GUARDS and first.is_sum:
            bounds = [*args[1:], *kwargs.values()] if len(tensors) == 1 else []
            is_floor = name in _CLAMPS and "max" not in kwargs
            is_mild = is_floor and bounds == [1] and not result.is_floating_point()
            return origin._replace(is_sum=True, unguarded=first.unguarded if is_mild else None)
        if name in _PRODUCTS and any(each.is_sum and not each.means for each in operands):
            return origin._replace(means=frozenset())  # the loss undoes the division itself
        return origin

    def _classify_stock(
        self, name: str, call: dict[str, Any], result: Tensor, origin: _Origin
    ) -> _Origin:
        if call["reduction"] == "sum":
            self._stock_sums.append(result)
            return origin._replace(is_sum=True, unguarded=result)
        if call["reduction"] == "none":
            return origin
        measure, operands = _stock_measure(name, call)
        mean = Mean(name, measure(*operands), all(self._of(each).of_target for each in operands))
        if mean.of_target:
            mean = mean._replace(measure=measure, operands=operands)
        return self._with_mean(origin, mean, is_it=True)

    def _with_mean(self, origin: _Origin, mean: Mean, *, is_it: bool) -> _Origin:
        index = len(self._means)
        self._means.append(mean)
        is_it = is_it and not origin.means
        return origin._replace(means=origin.means | {index}, mean=index if is_it else None)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


def _takes_some_rows(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name == "__getitem__":
        index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        return isinstance(index, int) or (isinstance(index, slice) and index != slice(None))
    if name in _CUTS:
        position = 1 if name == "unbind" else 2
        return bool(kwargs.get("dim", args[position] if len(args) > position else 0) == 0)
    return False


def _stock_call(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    call = {**_STOCK[function], **dict(zip(_STOCK[function], args, strict=False)), **kwargs}
    if call.get("size_average") is False:
        call["reduction"] = "sum"
    return call


def _stock_measure(name: str, call: dict[str, Any]) -> tuple[Callable[..., Count], tuple[Any, ...]]:
    """A function and its operands, which give what a stock loss divides by, up to a constant."""
    first, weight = next(iter(call.values())), call.get("weight")
    target = call.get("target", first)
    if name in _CLASS_LOSSES and not target.is_floating_point():
        ignored = -100 if call["ignore_index"] is None else call["ignore_index"]
        return functools.partial(_count_labels, weight, ignored), (target,)
    if name in _DIVIDED_BY_WEIGHTS and weight is not None:
        return _total, (weight,)
    if call["reduction"] == "batchmean":
        return len, (first if target.shape[:1] != first.shape[:1] else target,)
    is_broadcast = target.ndim == 0 or (target.ndim == first.ndim and len(target) != len(first))
    return torch.numel, (first if is_broadcast else target,)


def _total(weights: Tensor) -> Tensor:
    return weights.detach().sum(dtype=torch.float64)


def _count_labels(weight: Tensor | None, ignored: int, labels: Tensor) -> Tensor:
    kept = labels != ignored
    return kept.sum() if weight is None else _total(weight[labels.long() * kept] * kept)
