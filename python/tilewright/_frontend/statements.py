"""Statements, and how names pass through branches and early returns."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from typing import Any

from tilewright import _core
from tilewright._core import Tile, Variable
from tilewright._errors import ArgumentError
from tilewright._frontend.branches import Conditional
from tilewright._frontend.containers import apply_in_place
from tilewright._frontend.errors import fail
from tilewright._frontend.expressions import Evaluator, refuse
from tilewright._frontend.liveness import Liveness, root_of
from tilewright._frontend.loop_statements import Block, Jump, LoopExecutor, Outcome, Return
from tilewright._frontend.objects import truth
from tilewright._frontend.operators import OPERATORS
from tilewright._frontend.text import pieces_of
from tilewright._frontend.values import MISSING, Unavailable, is_traced

# There are two ways to return on a run-time condition. The first traces the rest of the function
# inside each side that goes on. Any value stays usable there, but Python's stack grows, and the
# code doubles if both sides go on. So past a budget, which inlined calls share, a function sets
# these two hidden names instead, and runs each later statement only while the first is false.
_RETURNED, _RESULT = "<returned>", "the result"
_NESTING_BUDGET = 32
_COST_OF_DOUBLING = 8


class Executor:
    """Runs the body of one function."""

    def __init__(self, evaluator: Evaluator, liveness: Liveness) -> None:
        self._eval = evaluator
        self._frame = evaluator.frame
        self._trace = evaluator.trace
        self._liveness = liveness
        self._loops = LoopExecutor(evaluator, liveness, self._run)
        self._has_run_time_return = False

    def run_function(self, body: Block) -> Any:
        cost = sum(_nesting_cost(n) for n in self._liveness.returning if isinstance(n, ast.If))
        nests = self._trace.return_nesting + cost <= _NESTING_BUDGET
        result = self._run_to_end(body, [] if nests else None)
        if self._has_run_time_return:
            lost = Unavailable(
                "this function's names depend on which of its returns it took at run time, so a "
                "function that it returns cannot use them; pass them as default arguments"
            )
            self._frame.names |= dict.fromkeys(self._liveness.locals, lost)
        return result

    def _run_to_end(self, block: Block, rest: Block | None) -> Any:
        outcome = self._run(block, rest)
        if self._returned() is not False:
            outcome = self._unless_returned(None, lambda: Return(None))
        return outcome.value if isinstance(outcome, Return) else None

    def _run(self, block: Block, rest: Block | None = None) -> Outcome:
        """`rest` is the code after `block`, or None if early returns set the hidden names."""
        outcome: Outcome = None
        for part in self._cut_after_returns(block) if rest is None else [block]:
            if self._returned() is False:
                outcome = self._run_straight(part, rest)
            else:
                outcome = self._unless_returned(part[-1], lambda: self._run_straight(part, rest))  # noqa: B023
            if outcome is not None:
                break
        return outcome

    def _cut_after_returns(self, block: Block) -> Iterator[Block]:
        start = 0
        for end, node in enumerate(block, 1):
            if node in self._liveness.returning or end == len(block):
                yield block[start:end]
                start = end

    def _run_straight(self, block: Block, rest: Block | None) -> Outcome:
        for position, node in enumerate(block, 1):
            with self._eval.at(node):
                if isinstance(node, ast.If):
                    takes_rest = rest is not None and node in self._liveness.returning
                    outcome = self._if(
                        node, block[position:] + (rest or []) if takes_rest else None
                    )
                elif isinstance(node, ast.For | ast.While | ast.Break | ast.Continue):
                    outcome = self._loops.run(node)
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
        """Refuses an unread change to a tile: its author probably expected NumPy's views."""
        root = root_of(target)
        if not isinstance(root, ast.Name) or self._liveness.is_live(root.id, node):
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
                return apply_in_place(self._trace, OPERATORS[type(node.op)], old, operand)

        target = node.target
        self._check_used(node, target)
        if isinstance(target, ast.Subscript):
            place = self._eval.place(target)
            self._eval.assign_item(place, updated(self._eval.item(target, place.owner, place.key)))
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
        if not isinstance(condition, Tile) and (condition := truth(self._trace, condition)) is True:
            return
        message: list[object] = [] if node.msg else [ast.unparse(node.test)]
        if node.msg:
            with self._trace.heap.speculating():
                message = pieces_of(self._trace, self._eval.value(node.msg))
        with self._eval.at(node):
            if condition is False and not self._trace.heap.region.parent and not is_traced(message):
                # What follows may not even compile.
                fail("assertion failed: " + "".join(map(str, message)), ArgumentError)
            _core.require(condition, ["assertion failed: ", *message])

    def _Return(self, node: ast.Return) -> Return:
        self._loops.check_return()
        return Return(node.value and self._eval.value(node.value))

    def _if(self, node: ast.If, rest: Block | None) -> Outcome:
        condition = self._eval.test(node.test)
        # A long chain of elifs on constants needs no recursion.
        while condition is False and [type(each) for each in node.orelse] == [ast.If]:
            (node,) = node.orelse  # type: ignore[assignment]
            condition = self._eval.test(node.test)
        if isinstance(condition, bool):
            return self._run(node.body if condition else node.orelse, rest)
        self._frame.source.locate(node.test)
        if rest is None:
            sides = (lambda: self._run(node.body)), (lambda: self._run(node.orelse))
            return self._branch(node, condition, *sides)
        self._trace.return_nesting += _nesting_cost(node)
        try:
            branch = self._trace_sides(
                condition,
                lambda: self._run_to_end(node.body + rest, []),
                lambda: self._run_to_end(node.orelse + rest, []),
            )
        finally:
            self._trace.return_nesting -= _nesting_cost(node)
        self._has_run_time_return = True
        return Return(branch.merge(_RESULT, *(result for result, _ in branch.results)))

    def _returned(self) -> bool | Tile:
        return truth(self._trace, self._frame.names.get(_RETURNED, False))

    def _unless_returned(self, last: ast.stmt | None, run: Callable[[], Outcome]) -> Outcome:
        """Runs statements, of which `last` is the last, on the paths that have not returned."""
        returned, result = self._returned(), self._frame.names[_RESULT]
        if isinstance(returned, bool):
            return Return(result)

        def go_on() -> Outcome:
            del self._frame.names[_RETURNED], self._frame.names[_RESULT]
            return run()

        return self._branch(last, returned, lambda: Return(result), go_on)

    def _trace_sides(self, condition: Tile, *sides: Callable[[], Any]) -> Conditional:
        """Traces both sides. Each result is a pair: the side's value, and its final names."""
        before = self._frame.names

        def run(side: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
            self._frame.names = dict(before)
            return side(), self._frame.names

        branch = Conditional(self._trace, condition, lambda: run(sides[0]), lambda: run(sides[1]))
        self._frame.names = dict(before)
        return branch

    def _branch(self, node: ast.stmt | None, condition: Tile, *sides: Callable[[], Any]) -> Outcome:
        branch = self._trace_sides(condition, *sides)
        outcomes, names = zip(*branch.results, strict=True)
        if all(outcome is Jump.RECORDED for outcome in outcomes):
            return Jump.RECORDED
        flags, results = zip(*map(_return_state, outcomes, names), strict=True)
        self._frame.names.pop(_RETURNED, None)
        if any(flag is not False for flag in flags):
            self._has_run_time_return = True
            result = branch.merge(_RESULT, *results)
            if all(isinstance(outcome, Return) for outcome in outcomes):
                return Return(result)
            self._frame.names |= {_RETURNED: branch.merge(_RETURNED, *flags), _RESULT: result}
        assert node
        sides_going_on = [MISSING if outcome else each for outcome, each in branch.results]
        self._merge_names(node, branch, sides_going_on)
        return None

    def _merge_names(self, node: ast.stmt, branch: Conditional, sides: list[Any]) -> None:
        names, live = self._frame.names, self._liveness.at(node)
        changed = {
            name
            for side in sides
            if side is not MISSING
            for name, value in side.items()
            if value is not names.get(name, MISSING) and name not in (_RETURNED, _RESULT)
        }
        for name in sorted(changed):
            lost = Unavailable(
                f"'{name}' is assigned on only one side of the if on line {node.lineno}; give it a "
                "value before"
                if name in live
                else f"the if on line {node.lineno} changes '{name}', which an earlier iterator "
                "still reads; make that a list"
            )
            values = [side if side is MISSING else side.get(name, lost) for side in sides]
            unavailable = [value for value in values if isinstance(value, Unavailable)]
            if unavailable or name not in live:
                names[name] = (*unavailable, lost)[0]
            else:
                names[name] = branch.merge(name, *values)


def _nesting_cost(node: ast.If) -> int:
    ends = (*node.body[-1:], *node.orelse[-1:])
    return 1 if any(isinstance(end, ast.Return) for end in ends) else _COST_OF_DOUBLING


def _return_state(outcome: Outcome, names: dict[str, Any]) -> tuple[Any, Any]:
    """Whether one side of a branch has returned, and the value that it returned."""
    if isinstance(outcome, Return):
        return True, outcome.value
    return names.get(_RETURNED, False), names.get(_RESULT, MISSING)
