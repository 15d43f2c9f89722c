"""The arguments that all transducer losses share, and the C++ driver that runs them."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._torch import Tensor
from tilewright.ops._executor import Executor
from tilewright.ops._transducer.arguments import beside


class Transcripts(NamedTuple):
    targets: Tensor
    logit_lengths: Tensor
    target_lengths: Tensor

    def beside(self, other: Tensor) -> list[Tensor]:
        return [beside(other, x) for x in self]


class LossOptions(NamedTuple):
    """C++'s TransducerOptions, and what else a call gives the driver."""

    caller: str  # the public function, which a sample's error names
    blank: int
    durations: list[int]
    big_blanks: list[int]
    sigma: float
    fastemit_lambda: float = 0.0
    clamp: float = -1.0
    fused_log_softmax: bool = True
    delay_penalty: float = 0.0
    as_rnnt: Tensor | None = None  # omega's draw: whether TDT ignores its durations in this call
    ranges: Tensor | None = None
    boundary: Tensor | None = None  # if the lengths come from one, so that errors name it

    def checked(self, classes: int) -> "LossOptions":
        """The options as plain Python numbers, if they make sense with this many classes."""
        options = LossOptions(
            self.caller,
            whole_number("blank", self.blank),
            [whole_number("a duration", frames) for frames in self.durations],
            [whole_number("a duration", frames) for frames in self.big_blanks],
            _real_number("sigma", self.sigma),
            _real_number("fastemit_lambda", self.fastemit_lambda),
            _real_number("clamp", self.clamp),
            bool(self.fused_log_softmax),
            _real_number("delay_penalty", self.delay_penalty),
            self.as_rnnt,
            self.ranges,
            self.boundary,
        )
        _core.transducer.checked_blank(options, classes)
        return options


def whole_number(name: str, value: Any) -> int:
    with suppress(TypeError):
        if -(2**63) <= (number := operator.index(value)) < 2**63:
            return number
    raise ArgumentError(f"{name} is {value!r}, but must be a whole number that fits 64 bits")


def _real_number(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise ArgumentError(f"{name} is {value!r}, but must be a number")
    return float(value)


def allocate_lattice(like: Tensor, cells: Sequence[int], options: LossOptions) -> list[Tensor]:
    """What forward saves for (B, T, U + 1) `cells`, in the type and device of `like`."""
    widest = cells[2] if options.ranges is None else options.ranges.shape[2]
    return _core.transducer.allocate_lattice(Executor(like), (*cells, widest), like.dtype, options)


def lattice_driver(
    lattice: Sequence[Tensor], classes: int, options: LossOptions, executor: Executor | None = None
) -> "_core.transducer.LatticeDriver":
    """`lattice` is from `allocate_lattice`."""
    options = options.checked(classes)
    if options.as_rnnt is not None and options.as_rnnt.item():
        classes -= len(options.durations)
        options = options._replace(durations=[], sigma=0.0)
    ranges, boundary = (
        x if x is None else beside(lattice[0], x) for x in (options.ranges, options.boundary)
    )
    options = options._replace(ranges=ranges, boundary=boundary)
    executor = executor or Executor(lattice[0])
    return _core.transducer.LatticeDriver(executor, options, classes, lattice)
