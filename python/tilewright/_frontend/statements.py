"""Statements, and how names pass through loops and branches."""

from __future__ import annotations

import ast
import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tilewright import _core
from tilewright._core import Span, Tile, Variable
from tilewright._errors import ArgumentError, KernelError, NeedsConstantError
from tilewright._frontend.branches import NOTHING, Fork, decided, region
from tilewright._frontend.carried import Carried, Retrace
from tilewright._frontend.expressions import Evaluator, apply_operator, refuse
from tilewright._frontend.liveness import Liveness, rebound, root_of, walk_statements
from tilewright._frontend.loops import Body, Counted, Loop
from tilewright._frontend.values import Unavailable, fail, is_traced, pieces_of

_MOST_UNROLLED = 1024
_MOST_IN_SHORT_LOOP = 64


class Jump(enum.Enum):
    BREAK = enum.auto()
    CONTINUE = enum.auto()
    RECORDED = enum.auto()  # one that happens at run time


@dataclass(frozen=True)
class Return:
    value: Any


Outcome = Jump | Return | None
Block = list[ast.stmt]


@dataclass(frozen=True)
class _Unrolled:
    region: object


class Executor:
    """Runs the body of one function."""

    def __init__(self, evaluator: Evaluator, body: Block) -> None:
        self._eval = evaluator
        self._frame = evaluator.frame
        self._trace = evaluator.trace
        self._liveness = Liveness(body)
        self._loops: list[Carried | _Unrolled] = []

    def run_to_end(self, block: Block) -> Any:
        outcome = self._run(block, [])
        return outcome.value if isinstance(outcome, Return) else None

    def _run(self, block: Block, rest: Block | None = None) -> Outcome:
        """`rest` is what follows `block` up to the end of the function; None inside a loop."""
        for position, node in enumerate(block):
            with self._eval.at(node):
                if isinstance(node, ast.If):
                    outcome = self._if(node, None if rest is None else block[position + 1 :] + rest)
                else:
                    outcome = getattr(self, f"_{type(node).__name__}", refuse)(node)
            if outcome is not None:
                return outcome
        return None

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        if isinstance(self._eval.value(node.value), Tile) and not isinstance(node.value, ast.Call):
            fail("this value is not used; assign it to a name, or store it to a tensor")

    def _Assign(self, node: ast.Assign) -> None:
        value = self._eval.value(node.value)
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                self._check_used(node, target)
            self._eval.assign(target, value)

    def _check_used(self, node: ast.stmt, target: ast.expr) -> None:
        """In NumPy the change would show through a view, or in the caller's array."""
        root = root_of(target)
        if not isinstance(root, ast.Name) or root.id in self._liveness.at(node):
            return
        tile = self._eval.container(root)
        if isinstance(tile, Tile | Variable) and tile.ndim > 0:
            self._frame.source.locate(target)
            fail(
                f"'{root.id}' is changed but never read again. A tile is a value, not a view, so "
                "nothing else changes; store it to a tensor, or return it"
            )

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._eval.assign(node.target, self._eval.value(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        def updated(old: Any) -> Any:
            operand = self._eval.value(node.value)
            with self._eval.at(node):
                if not isinstance(old, list) or not isinstance(node.op, ast.Add):
                    return apply_operator(node.op, old, operand)
                self._eval.check_changeable(old)
                old.extend(operand)
                return old

        target = node.target
        self._check_used(node, target)
        if isinstance(target, ast.Subscript):
            place = self._eval.place(target)
            self._eval.assign_item(*place, updated(self._eval.item(*place)))
        else:
            self._eval.assign(target, updated(self._eval.value(target)))

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            fail("a function inside a kernel cannot have decorators; define it outside")
        self._frame.names[node.name] = self._eval.closure(node)

    def _Assert(self, node: ast.Assert) -> None:
        is_logical = isinstance(node.test, ast.BoolOp)
        condition = self._eval.test(node.test) if is_logical else self._eval.value(node.test)
        self._frame.source.locate(node)
        if not isinstance(condition, Tile) and decided(condition):
            return
        message = pieces_of(self._eval.value(node.msg)) if node.msg else [ast.unparse(node.test)]
        with self._eval.at(node):
            if (
                not isinstance(condition, Tile)
                and self._trace.region is None
                and not is_traced(message)
            ):
                # What follows may not even compile.
                fail("assertion failed: " + "".join(map(str, message)), ArgumentError)
            _core.require(
                condition if isinstance(condition, Tile) else False,
                ["assertion failed: ", *message],
            )

    def _Return(self, node: ast.Return) -> Return:
        if any(
            isinstance(loop, Carried) or loop.region is not self._trace.region
            for loop in self._loops
        ):
            fail(
                "cannot return from inside a run-time loop; use break or continue",
                NeedsConstantError,
            )
        return Return(node.value and self._eval.value(node.value))

    def _Break(self, node: ast.Break) -> Jump:
        return self._jump(Jump.BREAK, _core.break_loop)

    def _Continue(self, node: ast.Continue) -> Jump:
        return self._jump(Jump.CONTINUE, _core.continue_loop)

    def _jump(self, jump: Jump, record: Callable[[], None]) -> Jump:
        loop = self._loops[-1]
        if isinstance(loop, Carried):
            loop.save()
            record()
            return Jump.RECORDED
        if loop.region is not self._trace.region:
            fail(
                "this loop is unrolled, so it cannot be left on a run-time condition; put the "
                "rest of its body under an if"
            )
        return jump

    def _if(self, node: ast.If, rest: Block | None) -> Outcome:
        condition = self._eval.test(node.test)
        if isinstance(condition, bool):
            return self._run(node.body if condition else node.orelse, rest)

        # To return early is to take the rest of the function into the other side.
        returns = rest is not None and any(
            isinstance(n, ast.Return) for n in walk_statements([node])
        )
        before = self._frame.names

        def side(block: Block) -> Callable[[], Any]:
            def run() -> Any:
                self._frame.names = dict(before)
                if returns:
                    return self.run_to_end(block + (rest or []))
                return NOTHING if self._run(block) is Jump.RECORDED else self._frame.names

            return run

        self._frame.source.locate(node.test)
        fork = Fork(self._trace, condition, side(node.body), side(node.orelse))
        if returns:
            return Return(fork.merge("the result", *fork.results))
        self._frame.names = dict(before)
        if all(names is NOTHING for names in fork.results):
            return Jump.RECORDED
        self._merge_names(node, fork)
        return None

    def _merge_names(self, node: ast.If, fork: Fork) -> None:
        names = self._frame.names
        reached = [side for side in fork.results if side is not NOTHING]
        for name in sorted(self._liveness.at(node)):
            if all(side.get(name, NOTHING) is names.get(name, NOTHING) for side in reached):
                continue
            one_sided = Unavailable(
                f"'{name}' is assigned on only one side of the if on line {node.lineno}; give it a "
                "value before"
            )
            values = [
                side if side is NOTHING else side.get(name, one_sided) for side in fork.results
            ]
            lost = [value for value in values if isinstance(value, Unavailable)]
            names[name] = lost[0] if lost else fork.merge(name, *values)

    def _For(self, node: ast.For) -> Outcome:
        items = self._eval.value(node.iter)
        self._check_no_else(node)
        if isinstance(items, Span):
            items = Counted(items.start, items.stop)
        counted = Counted.of(items)
        if counted is None and not isinstance(items, Loop):
            return self._unroll(node, items)
        is_short = counted and counted.is_constant and counted.length <= _MOST_IN_SHORT_LOOP
        if is_short and self._introduces_names(node):
            return self._unroll(node, items)
        try:
            self._frame.source.locate(node.iter)
            self._record_loop(node, (counted or items).record, counted is None and items.parallel)
            return None
        except NeedsConstantError:
            if counted is None or not counted.is_constant or counted.length > _MOST_UNROLLED:
                raise
        return self._unroll(node, counted)

    def _introduces_names(self, node: ast.For) -> bool:
        """Whether a name that has no value before the loop outlives an iteration."""
        outliving = rebound([node]) & self._liveness.at(node)
        values = (self._frame.names.get(name, NOTHING) for name in outliving)
        return any(value is NOTHING or isinstance(value, Unavailable) for value in values)

    def _While(self, node: ast.While) -> Outcome:
        self._check_no_else(node)

        def condition() -> bool | Tile:
            loop = self._loops[-1]
            assert isinstance(loop, Carried)
            loop.load()
            return self._eval.test(node.test)

        def record(body: Body) -> None:
            _core.repeat_while(condition, lambda: body(None))

        try:
            self._record_loop(node, record, parallel=False)
            return None
        except NeedsConstantError as error:
            if isinstance(node.test, ast.Constant):
                raise
            return self._unroll(node, self._while_known(node.test, error))

    def _while_known(self, test: ast.expr, otherwise: KernelError) -> Iterator[None]:
        while (holds := self._eval.test(test)) is True:
            yield
        if holds is not False:
            raise otherwise

    def _check_no_else(self, node: ast.For | ast.While) -> None:
        if node.orelse:
            self._frame.source.locate(node)
            fail("a loop in a kernel cannot have an else; set a flag before the break")

    def _unroll(self, node: ast.For | ast.While, items: Iterable[Any]) -> Outcome:
        self._loops.append(_Unrolled(self._trace.region))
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
                outcome = self._run(node.body)
                if outcome is Jump.BREAK:
                    break
                if isinstance(outcome, Return):
                    return outcome
        finally:
            self._loops.pop()
        return None

    def _record_loop(
        self, node: ast.For | ast.While, record: Callable[[Body], None], parallel: bool
    ) -> None:
        carried = Carried(self._frame, node, self._liveness.at(node), parallel)

        def body(item: Any) -> None:
            if isinstance(node, ast.For):
                carried.load()
                self._eval.assign(node.target, item)
            if self._run(node.body) is None:
                self._frame.source.locate(node)
                carried.save()

        self._loops.append(carried)
        try:
            while True:
                self._frame.source.locate(node.iter if isinstance(node, ast.For) else node.test)
                carried.declare()
                try:
                    with region(self._trace):
                        record(body)
                    return carried.finish()
                except Retrace:
                    pass
        except KernelError:
            carried.abandon()
            raise
        finally:
            self._loops.pop()
