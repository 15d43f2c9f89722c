"""Traces the operations of a loss, to find what its means divide by.

The whole batch's mean is the average of the microbatches' means, each weighted by its divisor. The
divisor is not always the number of rows: a loss may skip padding, weigh classes, or apply a mask.
"""

import contextlib
import numbers
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tilewright._torch_private import trees
from tilewright.pipeline._runner import builtin_losses
from tilewright.pipeline._runner.builtin_losses import Measure, Number

_DIVISION = "a division"
_DIVISION_FUNCTIONS = (torch.div, torch.true_divide, Tensor.div, Tensor.div_, Tensor.__truediv__)

# The names of functions, without leading and trailing underscores.
_CASTS = {"to", "float", "double", "cpu", "cuda", "clone", "type_as", "squeeze", "reshape", "view"}
_READS = {"item", "int", "float", "tolist"}
_SUMS = {"sum", "nansum", "count_nonzero"}
_ADDITIONS = {"add", "radd", "iadd", "sub", "isub"}
_GUARDS = {"add", "radd", "clamp", "clamp_min", "clip", "max", "maximum"}  # against a zero divisor
_DIVISIONS = {"div", "divide", "true_divide", "truediv", "itruediv"}
_PRODUCTS = {"mul", "rmul", "imul", "multiply"}
_SPLITS = {"iter", "unbind", "split", "chunk", "tensor_split", "split_with_sizes"}
_WHOLE_SLICES = (slice(None), slice(1, None), slice(None, -1))  # the last two shift a time axis

_EPSILON = 1e-6  # the most that a loss may add to a count, so as not to divide by zero


class Count(NamedTuple):
    """A number that comes from the target alone, and that adds up over microbatches."""

    value: Number  # measure(*operands)
    measure: Measure
    operands: tuple[Tensor, ...]


class Mean(NamedTuple):
    name: str
    divisor: Number  # with all the factors that were applied to the mean afterwards
    over: Count | None = None  # the count that the divisor should be proportional to
    is_certain: bool = True  # false for a division by a Python number, which may be no mean
    is_scalable: bool = True  # false for an element-wise mean, which later factors do not scale
    is_plain: bool = False  # a built-in loss, or a sum divided by a sum, with no other factor


class _Provenance(NamedTuple):
    """How a tensor was computed, as far as the trace shows."""

    of_target: bool = False  # computed from the target's rows alone
    is_part: bool = False  # has only some of the rows, which the loss weighs by its own rule
    is_traced: bool = False  # false for scalars made outside the trace, and functions of them
    has_reduction: bool = False  # depends on a sum or a mean of a whole tensor
    of_row_sums: bool = False  # computed from the target, summed over its rows
    means: frozenset[int] = frozenset()  # the indices of the means that the tensor depends on
    mean: int | None = None  # the index of the mean that the tensor equals, up to a factor
    is_sum: bool = False  # the sum of a tensor, perhaps guarded against zero
    is_plain_sum: bool = False  # a sum that is not divided by anything from the microbatch
    unguarded: Tensor | None = None  # the sum before its guard, if it has one

    @property
    def is_reduced(self) -> bool:
        return not self.is_part and self.has_reduction


_UNKNOWN = _Provenance()


class MeanTracer:
    """Traces one microbatch's loss. `targets` are the target's tensors that have its rows."""

    def __init__(self, targets: Sequence[Tensor]) -> None:
        self._targets = targets
        self._origins: MutableMapping[Tensor, _Provenance] = WeakIdKeyDictionary()
        self._origins.update((each, _Provenance(of_target=True)) for each in targets)
        self._tape: list[tuple[Callable[..., Any], Any, Any]] = []  # operations on the target alone
        self._means: list[Mean] = []
        self._numbers: list[tuple[Any, Count]] = []  # counts that were read into Python

    def within(self, loss: Tensor) -> list[Mean]:
        return [self._means[index] for index in sorted(self._of(loss).means)]

    def mean_that_is(self, loss: Tensor) -> Mean | None:
        index = self._of(loss).mean
        return None if index is None else self._means[index]

    def is_opaque(self, loss: Tensor) -> bool:
        """Whether the rows were reduced to one number outside the trace, as in TorchScript."""
        return not self._of(loss).is_traced

    def is_plain_sum(self, loss: Tensor) -> bool:
        return self._of(loss).is_plain_sum

    def recount(self, count: Count, targets: Sequence[Tensor]) -> Number:
        """The value of `count` for another microbatch, from a replay on that one's target."""
        copies = [each.detach().clone() for each in targets] if self._tape else targets
        replayed = {id(old): new for old, new in zip(self._targets, copies, strict=True)}
        for function, arguments, result in self._tape:
            leaves, build = trees.flatten(arguments)
            args, kwargs = build(replayed.get(id(each), each) for _, each in leaves)
            pairs = zip(_tensors(result), _tensors(function(*args, **kwargs)), strict=False)
            replayed |= {id(old): new for old, new in pairs}
        return count.measure(*(replayed[id(each)] for each in count.operands))

    def record(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Records one call of a PyTorch function, after it has run."""
        name = getattr(function, "__name__", "").strip("_")
        results = list(_tensors(args[0] if name == "setitem" else result))
        if not results and args and self._of(args[0]).of_target:
            self._record_read(name, args[0], result)
        tensors = list(_tensors((args, kwargs))) if results else []
        if not (operands := [self._of(each) for each in tensors]):
            self._origins.update((each, _Provenance(is_traced=True)) for each in results)
            return
        of_target = all(each.of_target for each in operands)
        sums_rows = of_target and self._sums_rows(name, args, kwargs)
        origin = _Provenance(
            of_target=of_target,
            is_part=any(each.is_part for each in operands) or _takes_some_rows(name, args, kwargs),
            is_traced=any(each.is_traced for each in operands)
            or any(t.numel() > 1 for t in tensors),
            has_reduction=any(each.has_reduction for each in operands),
            of_row_sums=sums_rows or (of_target and any(each.of_row_sums for each in operands)),
            means=frozenset().union(*(each.means for each in operands)),
        )
        if origin.of_target:
            self._tape.append((function, (args, kwargs), results))
        if name in _DIVISIONS and len(args) == 2 and _is_one_number(args[1]):
            # Dividing by transformers' num_items_in_batch, for one, leaves a sum.
            stays = self.is_plain_sum(args[0]) and self._is_untraced_scalar(args[1])
            origin = self._after_division(args[0], args[1], origin)._replace(is_plain_sum=stays)
        elif function in builtin_losses.LOSSES and not result.ndim:
            call = builtin_losses.named_arguments(function, args, kwargs)
            origin = self._after_builtin_loss(name, call, origin)
        elif isinstance(result, Tensor) and not result.ndim and not origin.is_part:
            origin = self._after_scalar(name, args, tensors, result, origin)
        elif not origin.is_part and (mean := self._elementwise_mean(name, args, results[0])):
            origin = self._with_mean(origin, mean, is_result=False)
        for each in results:
            self._origins[each] = origin

    def _of(self, value: object) -> _Provenance:
        return self._origins.get(value, _UNKNOWN) if isinstance(value, Tensor) else _UNKNOWN

    def _is_untraced_scalar(self, value: Number) -> bool:
        known = self._of(value)
        return isinstance(value, Tensor) and not (known.is_traced or known.of_target)

    def _sums_rows(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        if name != "sum" or not args or args[0].shape[:1] != self._targets[0].shape[:1]:
            return False
        axes = kwargs.get("dim", args[1] if len(args) > 1 else None)
        is_first_axis = 0 in (axes if isinstance(axes, tuple | list) else [axes])
        return is_first_axis and args[0].is_contiguous()  # or else it may have been transposed

    def _record_read(self, name: str, tensor: Tensor, result: Any) -> None:
        if name in _READS and (count := self._count_in(tensor)):
            self._numbers.append((result, count))
        elif self._of(tensor).is_part or not tensor.ndim:
            return
        elif name in ("len", "size", "numel", "nelement") or isinstance(result, torch.Size):
            measure: Measure = torch.numel if name in ("numel", "nelement") else len
            if measure(tensor) != len(self._targets[0]):  # the rows are the default count
                self._numbers.append((measure(tensor), Count(measure(tensor), measure, (tensor,))))

    def _count_in(self, value: Number) -> Count | None:
        """The count that `value` is. A Python number is taken for the latest count it equals."""
        if isinstance(value, Tensor):
            known = self._of(value)
            total = value if known.unguarded is None else known.unguarded
            is_count = known.of_target and known.is_sum and not value.ndim
            return Count(_constant(total), Tensor.detach, (total,)) if is_count else None
        for number, count in self._numbers[::-1]:
            if abs(value - number) <= _EPSILON or (value == 1 and number == 0):
                return count
        return None

    def _elementwise_mean(self, name: str, args: Any, result: Tensor) -> Mean | None:
        """The possible mean in a call whose result has several elements."""
        if name == "mean" and args:
            size = args[0].numel() // max(result.numel(), 1)
            return Mean(name, size, is_certain=False, is_scalable=False)
        if name in _PRODUCTS and len(args) == 2 and isinstance(args[1], float) and args[1]:
            return self._division_by(1 / args[1])._replace(is_scalable=False)
        if name in _DIVISIONS and len(args) == 2 and self._of(args[1]).of_row_sums:
            # One weighted sum stands for all counts. Unequal weights stop differences cancelling.
            counts = _constant(args[1]).flatten()
            weights = torch.ones_like(counts).cumsum(0).sqrt()
            return Mean(_DIVISION, counts @ weights, is_certain=False, is_scalable=False)
        return None

    def _after_scalar(
        self, name: str, args: Any, tensors: list[Tensor], result: Tensor, origin: _Provenance
    ) -> _Provenance:
        operands = [self._of(each) for each in tensors]
        first, sums = operands[0], [each for each in tensors if self._of(each).is_sum]
        adds_zero = name in _ADDITIONS and len(tensors) == 1 and args[1:] == (0,)
        is_mean = first.mean is not None and self._means[first.mean].is_certain
        if name in _CASTS or name == "neg" or adds_zero or (is_mean and name in ("mean", "sum")):
            return first._replace(of_target=origin.of_target)
        if name in ("mean", "nanmean"):
            size = tensors[0].numel() if name == "mean" else (~tensors[0].isnan()).sum()
            origin = origin._replace(has_reduction=True)
            return self._with_mean(origin, Mean(name, size), is_result=False)
        if name in _SUMS:
            is_plain = tensors[0].numel() > 1 and not origin.means
            return origin._replace(has_reduction=True, is_sum=True, is_plain_sum=is_plain)
        if name in _PRODUCTS and len(args) == 2 and all(map(_is_one_number, args)):
            return self._after_product(args[0], args[1], origin)
        if name in _ADDITIONS and len(operands) == 2 and all(e.is_reduced for e in operands):
            is_sum = bool(sums) and all(each.unguarded is None for each in operands)
            are_counted = all(e.mean is not None and self._means[e.mean].over for e in operands)
            return origin._replace(is_sum=is_sum, mean=first.mean if are_counted else None)
        if name in _GUARDS and len(sums) == 1 and sums[0] is not result:
            unguarded = self._of(sums[0]).unguarded
            unguarded = sums[0] if unguarded is None else unguarded
            return origin._replace(is_sum=True, unguarded=unguarded)
        return origin

    def _after_builtin_loss(
        self, name: str, call: dict[str, Any], origin: _Provenance
    ) -> _Provenance:
        measure, operands = builtin_losses.divisor_of(name, call)
        has_all_labels = all(e.of_target and not e.is_part for e in map(self._of, operands))
        if call["reduction"] == "none" or (origin.is_part and not has_all_labels):
            return origin
        origin = origin._replace(is_part=False, has_reduction=True)
        if call["reduction"] == "sum":
            return origin._replace(is_sum=True, is_plain_sum=True)
        divisor = measure(*operands)
        count = Count(divisor, measure, operands) if has_all_labels else None
        return self._with_mean(origin, Mean(name, divisor, count, is_plain=True), is_result=True)

    def _after_product(self, left: Number, right: Number, origin: _Provenance) -> _Provenance:
        """Treats a factor as the reciprocal of a divisor, as in `total * (1 / count)`."""

        def rank(value: Number) -> tuple[bool, bool, bool]:
            known = self._of(value)
            return _has_gradient(value), known.is_reduced and not known.of_target, known.is_reduced

        factor, value = sorted((left, right), key=rank)
        if _has_gradient(factor) or rank(factor) == rank(value) or not self._of(value).is_reduced:
            return origin
        inverse = _constant(factor).reciprocal()
        divisor = inverse if isinstance(factor, Tensor) else float(inverse)
        return self._scaled(value, divisor, origin, keeps_counts=not self._count_in(factor))

    def _after_division(
        self, dividend: Number, divisor: Number, origin: _Provenance
    ) -> _Provenance:
        top = self._of(dividend)
        if top.is_reduced and _is_one_number(dividend):
            return self._scaled(dividend, divisor, origin, keeps_counts=True)
        # The sum may come after the division, or may have been taken outside the trace.
        mean = self._division_by(divisor)._replace(is_scalable=isinstance(divisor, Tensor))
        may_be_count = self._of(divisor).is_sum if isinstance(divisor, Tensor) else not top.is_part
        if may_be_count or mean.over:
            return self._with_mean(origin, mean, is_result=False)
        return origin

    def _division_by(self, divisor: Number) -> Mean:
        count, is_tensor = self._count_in(divisor), isinstance(divisor, Tensor)
        # A guard against zero does not count.
        amount = _constant(divisor) * (count is None or count.value != 0)
        return Mean(_DIVISION, amount, count, is_certain=is_tensor, is_plain=is_tensor)

    def _scaled(
        self, total: Number, divisor: Number, origin: _Provenance, *, keeps_counts: bool
    ) -> _Provenance:
        """Divides `total`: its means' divisors are multiplied, and a sum becomes a new mean."""
        top, new = self._of(total), self._division_by(divisor)
        new = new._replace(is_certain=new.is_certain or new.over is not None)
        if top.of_target and not new.is_certain:
            return top  # a count times a constant
        inner = frozenset(index for index in top.means if not self._means[index].is_scalable)
        origin = origin._replace(means=inner, is_part=False)
        for index in sorted(top.means - inner):
            old, is_result = self._means[index], index == top.mean
            count = new.over or (old.over if keeps_counts else None)
            is_certain = old.is_certain or (is_result and new.is_certain)
            scaled = Mean(old.name, old.divisor * new.divisor, count, is_certain)
            origin = self._with_mean(origin, scaled, is_result=is_result)
        if top.is_sum:
            return self._with_mean(origin, new, is_result=top.unguarded is None)
        return origin

    def _with_mean(self, origin: _Provenance, mean: Mean, *, is_result: bool) -> _Provenance:
        index = len(self._means)
        self._means.append(mean)
        return origin._replace(
            means=origin.means | {index}, mean=index if is_result else origin.mean
        )


def _constant(value: Number) -> Tensor:
    """A detached float64 copy. Unlike a Python number, it can be divided by zero."""
    if isinstance(value, Tensor):
        return value.detach().to(torch.float64, copy=True)
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def _is_one_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value.ndim and not value.is_complex()
    return isinstance(value, numbers.Real)


def _has_gradient(value: Number) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


def _takes_some_rows(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name == "getitem":
        index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        return isinstance(index, int) or (isinstance(index, slice) and index not in _WHOLE_SLICES)
    if name in _SPLITS:
        position = 1 if name == "unbind" else 2
        return bool(kwargs.get("dim", args[position] if len(args) > position else 0) == 0)
    return False


_is_tracing = ContextVar("is_tracing", default=True)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For code that is known to take no part in the loss's means, since tracing it takes time."""
    token = _is_tracing.set(False)
    try:
        yield
    finally:
        _is_tracing.reset(token)


class TracingMode(TorchFunctionMode):
    """Passes each PyTorch function that a loss calls to a `MeanTracer`, and changes no result."""

    def __init__(self, means: MeanTracer) -> None:
        super().__init__()
        self._means: MeanTracer | None = means
        # Under torch.compile tensors cannot be traced, but the divisors can still be recorded.
        self._compiled: list[tuple[str, Number]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            self._record_compiled(func, args, kwargs, result)
        elif self._means is not None and _is_tracing.get():
            self._means.record(func, args, kwargs, result)
        return result

    def finish(self) -> list[Mean]:
        """Returns the means found in compiled code, and drops all references to tensors.

        An autograd node that recomputes under the modes of its forward pass may keep this mode
        alive.
        """
        found, self._compiled, self._means = self._compiled, [], None
        return [Mean(name, divisor, is_certain=name != _DIVISION) for name, divisor in found]

    def _record_compiled(
        self, function: Any, args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        if not isinstance(result, Tensor) or result.ndim:
            return
        is_trained = result.requires_grad or not torch.is_grad_enabled()  # otherwise it is a metric
        if function in builtin_losses.LOSSES:
            call = builtin_losses.named_arguments(function, args, kwargs)
            if call["reduction"] in ("mean", "batchmean"):
                measure, operands = builtin_losses.divisor_of(function.__name__, call)
                self._compiled.append((function.__name__, measure(*operands)))
        elif function in (torch.mean, Tensor.mean) and is_trained:
            self._compiled.append(("mean", args[0].numel()))
        elif function in _DIVISION_FUNCTIONS and is_trained:
            if isinstance(args[-1], Tensor):
                self._compiled.append((_DIVISION, args[-1].detach()))
            elif isinstance(args[-1], int | float):
                self._compiled.append((_DIVISION, args[-1]))
