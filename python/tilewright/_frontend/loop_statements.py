"""`for` and `while`: which are recorded as run-time loops, and which are unrolled."""

from __future__ import annotations

import ast
import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tilewright import _core
from tilewright._core import Span, Tile
from tilewright._errors import KernelError, NeedsConstantError
from tilewright._frontend.carried import CarriedValues, Retrace
from tilewright._frontend.errors import fail, need_constant
from tilewright._frontend.expressions import Evaluator
from tilewright._frontend.heap import Region
from tilewright._frontend.iterators import TracedIter, iterate
from tilewright._frontend.liveness import Liveness, rebound
from tilewright._frontend.loops import Body, Loop, TracedRange
from tilewright._frontend.objects import truth
from tilewright._frontend.values import Unavailable

_MOST_UNROLLED = 1024
_MOST_IN_SHORT_LOOP = 64


class Jump(enum.Enum):
    BREAK = enum.auto()
    CONTINUE = enum.auto()
    RECORDED = enum.auto()  # a break or continue that is in the IR, and happens at run time


@dataclass(frozen=True)
class Return:
    value: Any


Outcome = Jump | Return | None
Block = list[ast.stmt]


class LoopExecutor:
    """Runs the loops of one function. `run_block` runs their bodies."""

    def __init__(
        self, evaluator: Evaluator, liveness: Liveness, run_block: Callable[[Block], Outcome]
    ) -> None:
        self._eval = evaluator
        self._frame = evaluator.frame
        self._trace = evaluator.trace
        self._liveness = liveness
        self._run_block = run_block
        # For each open loop, its carried values, or if it is unrolled, the region around it.
        self._open: list[CarriedValues | Region] = []

    def run(self, node: ast.For | ast.While | ast.Break | ast.Continue) -> Outcome:
        if isinstance(node, ast.Break):
            return self._jump(Jump.BREAK, _core.break_loop)
        if isinstance(node, ast.Continue):
            return self._jump(Jump.CONTINUE, _core.continue_loop)
        if node.orelse:
            fail("a loop in a kernel cannot have an else; set a flag before the break")
        return self._for(node) if isinstance(node, ast.For) else self._while(node)

    def check_return(self) -> None:
        if any(loop is not self._trace.heap.region for loop in self._open):
            need_constant("cannot return from inside a run-time loop; use break or continue")

    def _jump(self, jump: Jump, record: Callable[[], None]) -> Jump:
        loop = self._open[-1]
        if isinstance(loop, CarriedValues):
            loop.save()
            record()
            return Jump.RECORDED
        if loop is not self._trace.heap.region:
            fail(
                "this loop is unrolled, so it cannot be left on a run-time condition; put the "
                "rest of its body under an if"
            )
        return jump

    def _for(self, node: ast.For) -> Outcome:
        items = self._eval.value(node.iter)
        self._frame.source.locate(node.iter)
        if isinstance(items, Loop):
            self._record(node, items.record, items.parallel)
            return None
        if isinstance(items, Span):
            items = TracedRange(items.start, items.stop)
        indices = items.as_range() if isinstance(items, TracedIter) else TracedRange.of(items)
        is_short = indices and indices.is_constant and indices.length <= _MOST_IN_SHORT_LOOP
        if indices and not (is_short and self._introduces_names(node)):
            try:
                self._record_range(node, items, indices)
                return None
            except NeedsConstantError as error:
                is_long = not indices.is_constant or indices.length > _MOST_UNROLLED
                if is_long or _comes_from_outside(error):
                    raise
        return self._unroll(node, iterate(self._trace, items))

    def _record_range(self, node: ast.For, items: Any, indices: TracedRange) -> None:
        repeats = truth(self._trace, indices.length <= 1) is not True
        if not isinstance(items, TracedIter):
            return self._record(node, indices.record, repeats=repeats)
        items.mark_exhausted(True)
        try:
            self._record(node, indices.record, repeats=repeats)
        except NeedsConstantError:
            items.mark_exhausted(False)
            raise

    def _introduces_names(self, node: ast.For) -> bool:
        """Whether a name that has no value before the loop outlives an iteration."""
        names = self._frame.names
        outliving = rebound([node]) & self._liveness.at(node)
        return any(name not in names or isinstance(names[name], Unavailable) for name in outliving)

    def _while(self, node: ast.While) -> Outcome:
        def condition() -> bool | Tile:
            loop = self._open[-1]
            assert isinstance(loop, CarriedValues)
            loop.load()
            holds = self._eval.test(node.test)
            loop.save_lists()
            return holds

        try:
            self._record(node, lambda body: _core.repeat_while(condition, lambda: body(None)))
            return None
        except NeedsConstantError as error:
            if isinstance(node.test, ast.Constant) or _comes_from_outside(error):
                raise
            return self._unroll(node, self._while_known(node.test, error))

    def _while_known(self, test: ast.expr, otherwise: KernelError) -> Iterator[None]:
        while (holds := self._eval.test(test)) is True:
            yield
        if holds is not False:
            raise otherwise

    def _unroll(self, node: ast.For | ast.While, items: Iterable[Any]) -> Outcome:
        self._open.append(self._trace.heap.region)
        try:
            for count, item in enumerate(items):
                if count == _MOST_UNROLLED:
                    self._frame.source.locate(node)
                    fail(
                        f"this loop is unrolled, and has more than {_MOST_UNROLLED} iterations; "
                        "loop over a range"
                    )
                if isinstance(node, ast.For):
                    self._eval.assign(node.target, item)
                outcome = self._run_block(node.body)
                if outcome is Jump.BREAK:
                    break
                if isinstance(outcome, Return):
                    return outcome
        finally:
            self._open.pop()
        return None

    def _record(
        self,
        node: ast.For | ast.While,
        record: Callable[[Body], None],
        parallel: bool = False,
        repeats: bool = True,
    ) -> None:
        """Traces the body repeatedly, until the types of the carried values stop changing.

        If every loop of a nest did that in each pass of the loop around it, the cost would double
        with each level. So until the outer loop's types are final, an inner loop gets one pass,
        which only estimates its types.
        """
        trace, estimates = self._trace, self._trace.estimates
        try:
            return self._record_to_fixed_point(node, record, parallel, repeats, may_estimate=True)
        except KernelError:
            if trace.estimating or trace.estimates == estimates:
                raise
        # An estimate that was too narrow may have caused the error.
        self._record_to_fixed_point(node, record, parallel, repeats, may_estimate=False)

    def _record_to_fixed_point(
        self,
        node: ast.For | ast.While,
        record: Callable[[Body], None],
        parallel: bool,
        repeats: bool,
        may_estimate: bool,
    ) -> None:
        trace = self._trace
        carried = CarriedValues(self._frame, node, self._liveness.at(node), parallel)
        is_estimate = trace.estimating
        exact = not is_estimate and not (may_estimate and carried.leaves)

        def body(item: Any) -> None:
            nonlocal exact
            if isinstance(node, ast.For):
                carried.load()
                self._eval.assign(node.target, item)
            if self._run_block(node.body) is None:
                self._frame.source.locate(node)
                carried.save()
            if trace.estimates > estimates and not exact and not is_estimate:
                exact = True
                raise Retrace

        self._open.append(carried)
        try:
            while True:
                self._frame.source.locate(node.iter if isinstance(node, ast.For) else node.test)
                carried.declare()
                trace.estimating, estimates = not exact, trace.estimates
                try:
                    with trace.heap.enter("loop" if repeats else "branch") as region:
                        record(body)
                    trace.heap.commit(region)
                    break
                except Retrace:
                    if is_estimate:
                        trace.estimates += 1
                        carried.declare(has_loop=False)
                        break
            carried.finish()
        except KernelError:
            carried.abandon()
            raise
        finally:
            trace.estimating = is_estimate
            self._open.pop()


def _comes_from_outside(error: NeedsConstantError) -> bool:
    """Whether the value that had to be constant predates this loop, so unrolling cannot help."""
    return isinstance(error.value, Tile) and _core.is_in_scope(error.value)
