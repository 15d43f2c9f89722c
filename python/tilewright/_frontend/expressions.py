"""Expressions, in Python's order of evaluation."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

from tilewright._core import Tensor, Tile, Variable, name_output
from tilewright._errors import Error, InternalError, KernelError, MismatchError
from tilewright._frontend import classes, containers, objects, operators
from tilewright._frontend.branches import choose, negate
from tilewright._frontend.errors import NEEDS_F_STRING, fail, need_constant
from tilewright._frontend.frame import Closure, Frame
from tilewright._frontend.iterators import TracedIter, iter_, iterate, to_list
from tilewright._frontend.liveness import rebound
from tilewright._frontend.objects import in_python, truth
from tilewright._frontend.operators import OPERATORS
from tilewright._frontend.source import Source
from tilewright._frontend.text import pieces_of, text_of
from tilewright._frontend.values import is_scalar, is_traced

_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}

_UNSUPPORTED = {
    "Try": "a try statement; check conditions with if or assert",
    "With": "a with statement; move it outside the kernel",
    "Raise": "raise; use assert, which raises ArgumentError",
    "Import": "import; move it outside the kernel",
    "ImportFrom": "import; move it outside the kernel",
    "Global": "global; write results to a tensor argument",
    "Nonlocal": "nonlocal; return the value instead",
    "Delete": "del; leave it out",
    "ClassDef": "a class definition; move it outside the kernel",
    "Match": "a match statement; use if and elif",
    "NamedExpr": "the := operator; assign on a line of its own",
    "Yield": "yield; write results to a tensor argument",
    "YieldFrom": "yield; write results to a tensor argument",
}

_PYTHON_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError)
_PASSED_ON = (Error, InternalError, RecursionError)


def refuse(node: ast.AST) -> NoReturn:
    kind = type(node).__name__
    syntax = _UNSUPPORTED.get(kind, f"this syntax ({kind}); use tuples, lists and tiles")
    fail(f"a kernel cannot contain {syntax}")


class _Location(NamedTuple):
    """Sets the source location to `node`, and turns Python's exceptions into `error_type`."""

    source: Source
    node: ast.expr | ast.stmt
    error_type: type[KernelError]

    def __enter__(self) -> None:
        self.source.locate(self.node)

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, _PYTHON_ERRORS) and not isinstance(error, _PASSED_ON):
            self.source.locate(self.node)
            fail(f"{type(error).__name__}: {error}", self.error_type)


class SubscriptTarget(NamedTuple):
    """The evaluated target of `owner[key] = ...`. If `owner` is a subscript too, see `outer`."""

    target: ast.Subscript
    owner: Any
    key: Any
    outer: SubscriptTarget | None = None


class Evaluator:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.trace = frame.trace

    def at(self, node: ast.expr | ast.stmt, error: type[KernelError] = KernelError) -> _Location:
        return _Location(self.frame.source, node, error)

    def value(self, node: ast.expr) -> Any:
        visit = getattr(self, f"_{type(node).__name__}", refuse)
        with self.at(node):
            self.trace.count_steps(1)
            return self._usable(visit(node))

    def _usable(self, value: Any) -> Any:
        if hasattr(type(value), "__dlpack__"):
            fail("this tensor comes from outside the kernel; pass it as an argument")
        self.trace.heap.check(value)
        return value

    def values(self, nodes: list[ast.expr]) -> list[Any]:
        results: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                results += to_list(self.trace, self.value(node.value))
            else:
                results.append(self.value(node))
        return results

    def test(self, node: ast.expr) -> bool | Tile:
        """The truth of `node`."""
        if isinstance(node, ast.BoolOp):
            return truth(self.trace, self._short_circuit(node, self.test))
        value = self.value(node)
        with self.at(node):
            return truth(self.trace, value)

    def container(self, node: ast.expr) -> Any:
        """The `x` of `x[...]`. A loop's variable is indexed in place, rather than loaded whole."""
        if not isinstance(node, ast.Name):
            return self.value(node)
        with self.at(node):
            return self._usable(self.frame.lookup(node.id))

    def item(self, node: ast.Subscript, owner: Any, key: Any) -> Any:
        is_shape = isinstance(node.value, ast.Attribute) and node.value.attr == "shape"
        with self.at(node, MismatchError if is_shape or owner is None else KernelError):
            is_axis = is_shape and type(owner) is tuple and isinstance(key, int)
            if is_axis and not -len(owner) <= key < len(owner):
                fail(
                    f"{ast.unparse(node.value)} has {len(owner)} axes, so there is no axis {key}",
                    MismatchError,
                )
            return self._usable(objects.item(self.trace, owner, key))

    def closure(self, tree: ast.FunctionDef | ast.Lambda) -> Closure:
        spec = tree.args
        positional = [*spec.posonlyargs, *spec.args]
        given = [
            *zip(positional[len(positional) - len(spec.defaults) :], spec.defaults, strict=True),
            *zip(spec.kwonlyargs, spec.kw_defaults, strict=True),
        ]
        return Closure(
            self.frame, tree, {arg.arg: self.value(default) for arg, default in given if default}
        )

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        value = self.frame.lookup(node.id)
        return self.trace.heap.copied(value.get()) if isinstance(value, Variable) else value

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.values(node.elts))

    def _List(self, node: ast.List) -> Any:
        return self.trace.heap.new(self.values(node.elts))

    def _Dict(self, node: ast.Dict) -> Any:
        pairs = zip(node.keys, node.values, strict=True)
        items = [(self.value(key or refuse(node)), self.value(value)) for key, value in pairs]
        with self.at(node):
            return containers.to_dict(self.trace, items)

    def _Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self.value(part) for part in (node.lower, node.upper, node.step)))

    def _Lambda(self, node: ast.Lambda) -> Any:
        return self.closure(node)

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner = self.value(node.value)
        with self.at(node, MismatchError if owner is None else KernelError):
            return objects.attribute(self.trace, owner, node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.item(node, self.container(node.value), self.value(node.slice))

    def _BinOp(self, node: ast.BinOp) -> Any:
        # A long sum is a deep tree, so its left side is walked without recursion.
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        result = self.value(chain[-1].left)
        for link in reversed(chain):
            right = self.value(link.right)
            with self.at(link):
                result = operators.apply(self.trace, OPERATORS[type(link.op)], result, right)
        return result

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return negate(self.test(node.operand))
        operand = self.value(node.operand)
        with self.at(node):
            return operators.apply(self.trace, OPERATORS[type(node.op)], operand)

    def _IfExp(self, node: ast.IfExp) -> Any:
        return choose(
            self.trace,
            self.test(node.test),
            lambda: self.value(node.body),
            lambda: self.value(node.orelse),
        )

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node, self.value)

    def _short_circuit(self, node: ast.BoolOp, evaluate: Callable[[ast.expr], Any]) -> Any:
        """Traces `and` or `or` as consecutive branches, not nested ones, so any length works."""
        stops_at = isinstance(node.op, ast.Or)
        result = latest = evaluate(node.values[0])

        def go_on(operand: ast.expr) -> Any:
            nonlocal latest
            return (latest := evaluate(operand))

        for operand in node.values[1:]:
            with self.at(node):
                # What follows an operand that is known to end the evaluation may not even compile.
                if not isinstance(latest, Tile) and truth(self.trace, latest) is stops_at:
                    break
                sides = [partial(go_on, operand), partial(lambda same: same, result)]
                condition = truth(self.trace, result)
                if condition is stops_at:
                    break
                result = choose(self.trace, condition, *(sides[::-1] if stops_at else sides))
        return result

    def _Compare(self, node: ast.Compare) -> Any:
        def from_link(link: int, left: Any) -> Any:
            right = self.value(node.comparators[link])
            with self.at(node):
                holds = self._compare(node.ops[link], left, right)
                if link + 1 == len(node.ops):
                    return holds
                if any(isinstance(side, Tile) and side.ndim > 0 for side in (left, right)):
                    return holds & from_link(link + 1, right)
                condition = truth(self.trace, holds)
                failed = holds if condition is False else False
                return choose(
                    self.trace, condition, lambda: from_link(link + 1, right), lambda: failed
                )

        return from_link(0, self.value(node.left))

    def _compare(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(op, ast.In | ast.NotIn):
            holds = operators.contains(self.trace, right, left)
        elif isinstance(op, ast.Is | ast.IsNot):
            holds = operators.identical(self.trace, left, right)
        else:
            return operators.apply(self.trace, OPERATORS[type(op)], left, right)
        return negate(holds) if isinstance(op, ast.NotIn | ast.IsNot) else holds

    def _Call(self, node: ast.Call) -> Any:
        function, arguments = self.value(node.func), self.values(node.args)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.value(keyword.value)
            given = {keyword.arg: value} if keyword.arg else containers.to_dict(self.trace, value)
            if repeated := keywords.keys() & given:
                fail(f"the keyword '{repeated.pop()}' is given twice")
            keywords |= given
        with self.at(node):
            if function is super and not arguments:
                arguments = self.frame.arguments_of_super()
            return self.trace.dispatch(self.trace, function, arguments, keywords)

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        parts = [self.value(part) for part in node.values]
        return text_of([piece for part in parts for piece in pieces_of(self.trace, part)])

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.value(node.value)
        if node.conversion in _CONVERSIONS:
            value = text_of(pieces_of(self.trace, value, _CONVERSIONS[node.conversion]))
        spec = self.value(node.format_spec) if node.format_spec else ""
        if not is_traced(value):
            return in_python(self.trace, format, value, objects.constant(spec, NEEDS_F_STRING))
        if spec:
            need_constant("a run-time value is always printed in full; leave out the format")
        return text_of(pieces_of(self.trace, value))

    def _ListComp(self, node: ast.ListComp) -> Any:
        return self.trace.heap.new(list(self._items(node, self.value(node.generators[0].iter))))

    def _GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        first = iter_(self.trace, self.value(node.generators[0].iter))
        return TracedIter(self.trace, lambda: self._items(node, first))

    def _items(self, node: ast.ListComp | ast.GeneratorExp, first: Any) -> Iterator[Any]:
        targets = rebound(clause.target for clause in node.generators)
        inner = Evaluator(replace(self.frame, names={}, outer=self.frame, locals=targets))
        return (inner.value(node.elt) for _ in inner._generate(node.generators, first))

    def _generate(self, clauses: list[ast.comprehension], items: Any) -> Iterator[None]:
        clause, *others = clauses
        for item in iterate(self.trace, items):
            self.assign(clause.target, item)
            if not all(self.test(condition) for condition in clause.ifs):
                continue
            if others:
                yield from self._generate(others, self.value(others[0].iter))
            else:
                yield

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            if target.id not in self.frame.locals:
                with self.at(target):
                    fail(
                        f"a kernel cannot change '{target.id}' from here; return the value instead"
                    )
            self.frame.names[target.id] = value
            if isinstance(value, Tensor):
                name_output(value, target.id, False)
        elif isinstance(target, ast.Subscript):
            self.assign_item(self.place(target), value)
        elif isinstance(target, ast.Tuple | ast.List):
            for part, item in zip(target.elts, self._unpack(target, value), strict=True):
                self.assign(part.value if isinstance(part, ast.Starred) else part, item)
        elif isinstance(target, ast.Attribute):
            # `a.b += c` has evaluated `a` already, and a second time is harmless only for a name.
            owner = self.container(target.value) if isinstance(target.value, ast.Name) else None
            with self.at(target):
                classes.set_attribute(self.trace, owner, target.attr, value)

    def place(self, target: ast.Subscript) -> SubscriptTarget:
        """What `target` assigns to. `y[i][j]` is `y[i, j]`."""
        if not isinstance(target.value, ast.Subscript):
            return SubscriptTarget(target, self.container(target.value), self.value(target.slice))
        outer = self.place(target.value)
        if not isinstance(outer.owner, Tensor):
            owner = self.item(outer.target, outer.owner, outer.key)
            return SubscriptTarget(target, owner, self.value(target.slice), outer)
        parts = outer.key, self.value(target.slice)
        leading, rest = (part if isinstance(part, tuple) else (part,) for part in parts)
        gathers = any(isinstance(index, Tile) and index.ndim > 0 for index in rest)
        if gathers or not all(map(is_scalar, leading)):
            with self.at(target):
                fail("this would assign to a loaded copy; use one subscript, as in y[rows, j]")
        return SubscriptTarget(target, outer.owner, leading + rest)

    def assign_item(self, place: SubscriptTarget, value: Any) -> None:
        target, owner, key, outer = place
        with self.at(target, MismatchError):
            if isinstance(owner, Tile) and (outer or isinstance(target.value, ast.Name)):
                # Tiles are values, so the name or the list that held this one gets a changed copy.
                copy = Variable(owner)
                copy[key] = value
                changed = self.trace.heap.copied(copy.get())
                if outer:
                    return self.assign_item(outer, changed)
                return self.assign(target.value, changed)
            containers.set_item(self.trace, owner, key, value)

    def _unpack(self, target: ast.Tuple | ast.List, value: Any) -> list[Any]:
        with self.at(target):
            items = to_list(self.trace, value)
            for star, part in enumerate(target.elts):
                if isinstance(part, ast.Starred) and len(items) >= len(target.elts) - 1:
                    rest = slice(star, star + len(items) - len(target.elts) + 1)
                    items[rest] = [self.trace.heap.new(items[rest])]
            if len(items) != len(target.elts):
                fail(
                    f"cannot unpack {len(items)} values into {len(target.elts)} names",
                    MismatchError,
                )
            return items
