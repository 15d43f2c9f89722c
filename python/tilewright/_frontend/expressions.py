"""Expressions. What Python can compute now, it does; tiles go to the builder by their operators."""

from __future__ import annotations

import ast
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from tilewright import _core
from tilewright._core import Span, Tensor, TensorList, Tile, Variable
from tilewright._errors import Error, InternalError, KernelError, MismatchError, NeedsConstantError
from tilewright._frontend.branches import choose, decided
from tilewright._frontend.captures import refuse_outer_tensor
from tilewright._frontend.frame import Closure, Frame
from tilewright._frontend.library import counterpart
from tilewright._frontend.values import NEEDS_F_STRING, Text, fail, is_scalar, is_traced, pieces_of

Call = Callable[[Frame, Any, list[Any], dict[str, Any]], Any]

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}

_READING_METHODS = ("get", "items", "keys", "values", "index", "count", "copy")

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


def refuse(node: ast.AST) -> NoReturn:
    kind = type(node).__name__
    syntax = _UNSUPPORTED.get(kind, f"this syntax ({kind}); use tuples, lists and tiles")
    fail(f"a kernel cannot contain {syntax}")


def negate(condition: bool | Tile) -> bool | Tile:
    return not condition if isinstance(condition, bool) else ~condition


def apply_operator(op: ast.AST, *operands: Any) -> Any:
    """Tensors and spans have few operators, and Python's own complaint would not say what to do."""
    function = OPERATORS[type(op)]
    if isinstance(operands[0], str | Text) and is_traced(operands) and isinstance(op, ast.operator):
        fail(NEEDS_F_STRING)
    if not isinstance(op, ast.Is | ast.IsNot):
        for position, operand in enumerate(operands):
            shifts = isinstance(op, ast.Add) or (isinstance(op, ast.Sub) and position == 0)
            if isinstance(operand, Span) and shifts and len(operands) == 2:
                return function(operand, operands[1 - position])
            if isinstance(operand, Span | Tensor | TensorList):
                _core.abs(operand)  # type: ignore[arg-type]
    return function(*operands)


class Evaluator:
    def __init__(self, frame: Frame, call: Call) -> None:
        self.frame = frame
        self.trace = frame.trace
        self._call = call

    @contextmanager
    def at(
        self, node: ast.expr | ast.stmt, blame: type[KernelError] = KernelError
    ) -> Iterator[None]:
        """Places operations at `node`, and turns Python's complaints about them into ours."""
        self.frame.source.locate(node)
        try:
            yield
        except (Error, InternalError):
            raise
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
            RuntimeError,
        ) as error:
            self.frame.source.locate(node)
            fail(f"{type(error).__name__}: {error}", blame)

    def value(self, node: ast.expr) -> Any:
        visit = getattr(self, f"_{type(node).__name__}", refuse)
        with self.at(node):
            return visit(node)

    def values(self, nodes: list[ast.expr]) -> list[Any]:
        results: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                results.extend(self.value(node.value))
            else:
                results.append(self.value(node))
        return results

    def test(self, node: ast.expr) -> bool | Tile:
        """The truth of `node`."""
        if isinstance(node, ast.BoolOp):
            return decided(self._short_circuit(node, node.values, self.test))
        value = self.value(node)
        with self.at(node):
            return decided(value)

    def container(self, node: ast.expr) -> Any:
        """The `x` of `x[...]`. A variable is indexed where it lies, rather than copied first."""
        if not isinstance(node, ast.Name):
            return self.value(node)
        with self.at(node):
            return self.frame.lookup(node.id)

    def item(self, node: ast.Subscript, owner: Any, key: Any) -> Any:
        is_shape = isinstance(node.value, ast.Attribute) and node.value.attr == "shape"
        with self.at(node, MismatchError if is_shape or owner is None else KernelError):
            if is_shape and isinstance(key, int) and not -len(owner) <= key < len(owner):
                fail(
                    f"{ast.unparse(node.value)} has {len(owner)} axes, so there is no axis {key}",
                    MismatchError,
                )
            return self.trace.captures.item(owner, key)

    def new_list(self, items: Any) -> Any:
        """Notes that the kernel made this list or dict here."""
        self.trace.lists[id(items)] = self.trace.region, items
        return items

    def check_changeable(self, owner: object) -> None:
        if id(owner) not in self.trace.lists:
            fail(
                f"a kernel cannot change {_core.describe(owner)} that it did not make; use a tensor"
            )
        if self.trace.lists[id(owner)][0] is not self.trace.region:
            fail(
                "a list cannot be changed like this inside a run-time loop or branch; keep the "
                "values in a tile, or give the loop a constant range",
                NeedsConstantError,
            )

    def closure(self, tree: ast.FunctionDef | ast.Lambda) -> Closure:
        spec = tree.args
        positional = [*spec.posonlyargs, *spec.args]
        given = [
            *zip(positional[::-1], spec.defaults[::-1], strict=False),
            *zip(spec.kwonlyargs, spec.kw_defaults, strict=True),
        ]
        return Closure(
            self.frame, tree, {arg.arg: self.value(default) for arg, default in given if default}
        )

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        value = self.frame.lookup(node.id)
        refuse_outer_tensor(value)
        return value.get() if isinstance(value, Variable) else value

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.values(node.elts))

    def _List(self, node: ast.List) -> Any:
        return self.new_list(self.values(node.elts))

    def _Dict(self, node: ast.Dict) -> Any:
        pairs = zip(node.keys, node.values, strict=True)
        return self.new_list({self.value(k or refuse(node)): self.value(v) for k, v in pairs})

    def _Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self.value(part) for part in (node.lower, node.upper, node.step)))

    def _Lambda(self, node: ast.Lambda) -> Any:
        return self.closure(node)

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner = self.value(node.value)
        with self.at(node, MismatchError if owner is None else KernelError):
            _check_attribute(owner, node.attr)
            return self.trace.captures.attribute(owner, node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.container(node.value), self.value(node.slice)
        item = self.item(node, owner, key)
        return self.new_list(item) if isinstance(owner, list) and isinstance(key, slice) else item

    def _BinOp(self, node: ast.BinOp) -> Any:
        left, right = self.value(node.left), self.value(node.right)
        with self.at(node):
            result = apply_operator(node.op, left, right)
        return self.new_list(result) if isinstance(result, list) else result

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return negate(self.test(node.operand))
        operand = self.value(node.operand)
        with self.at(node):
            return apply_operator(node.op, operand)

    def _IfExp(self, node: ast.IfExp) -> Any:
        return choose(
            self.trace,
            self.test(node.test),
            lambda: self.value(node.body),
            lambda: self.value(node.orelse),
        )

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node, node.values, self.value)

    def _short_circuit(
        self, node: ast.BoolOp, operands: list[ast.expr], evaluate: Callable[[ast.expr], Any]
    ) -> Any:
        first = evaluate(operands[0])
        if len(operands) == 1:
            return first
        sides = [lambda: self._short_circuit(node, operands[1:], evaluate), lambda: first]
        with self.at(node):
            return choose(
                self.trace,
                decided(first),
                *(sides if isinstance(node.op, ast.And) else sides[::-1]),
            )

    def _Compare(self, node: ast.Compare) -> Any:
        def from_link(link: int, left: Any) -> Any:
            right = self.value(node.comparators[link])
            with self.at(node):
                holds = _compare(node.ops[link], left, right)
                if link + 1 == len(node.ops):
                    return holds
                if any(isinstance(side, Tile) and side.ndim > 0 for side in (left, right)):
                    return holds & from_link(link + 1, right)
                return choose(
                    self.trace, decided(holds), lambda: from_link(link + 1, right), lambda: False
                )

        return from_link(0, self.value(node.left))

    def _Call(self, node: ast.Call) -> Any:
        function, arguments = self.value(node.func), self.values(node.args)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.value(keyword.value)
            keywords.update({keyword.arg: value} if keyword.arg else value)
        with self.at(node):
            owner = getattr(function, "__self__", None)
            if isinstance(owner, list | dict | set) and function.__name__ not in _READING_METHODS:
                self.check_changeable(owner)
            result = self._call(self.frame, function, arguments, keywords)
        return self.new_list(result) if function in (list, dict, sorted) else result

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        pieces = [piece for part in node.values for piece in pieces_of(self.value(part))]
        return Text(pieces) if is_traced(pieces) else "".join(map(str, pieces))

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.value(node.value)
        if not is_traced(value):
            conversion = f"!{chr(node.conversion)}" if node.conversion > 0 else ""
            return f"{{0{conversion}:{{1}}}}".format(
                value, self.value(node.format_spec) if node.format_spec else ""
            )
        if node.format_spec:
            fail("a run-time value is always printed in full; leave out the format")
        return value

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        inner = Evaluator(
            replace(self.frame, names={}, outer=self.frame, locals=frozenset()), self._call
        )
        return self.new_list([inner.value(node.elt) for _ in inner._generate(node.generators)])

    _GeneratorExp = _ListComp

    def _generate(self, clauses: list[ast.comprehension]) -> Iterator[None]:
        if not clauses:
            yield
            return
        for item in self.value(clauses[0].iter):
            self.assign(clauses[0].target, item)
            if all(self.test(condition) for condition in clauses[0].ifs):
                yield from self._generate(clauses[1:])

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.frame.names[target.id] = value
        elif isinstance(target, ast.Subscript):
            self.assign_item(*self.place(target), value)
        elif isinstance(target, ast.Tuple | ast.List):
            for part, item in zip(target.elts, self._unpack(target, value), strict=True):
                self.assign(part.value if isinstance(part, ast.Starred) else part, item)
        else:
            with self.at(target):
                fail("a kernel cannot assign to an attribute; write results to a tensor argument")

    def place(self, target: ast.Subscript) -> tuple[ast.Subscript, Any, Any]:
        """The subscript, owner and key that `target` assigns to. `y[i][j]` is `y[i, j]`."""
        if not isinstance(target.value, ast.Subscript):
            return target, self.container(target.value), self.value(target.slice)
        inner, owner, first = self.place(target.value)
        key = self.value(target.slice)
        if not isinstance(owner, Tensor):
            return target, self.item(inner, owner, first), key
        leading, rest = (part if isinstance(part, tuple) else (part,) for part in (first, key))
        gathers = any(isinstance(index, Tile) and index.ndim > 0 for index in rest)
        if gathers or not all(map(is_scalar, leading)):
            with self.at(target):
                fail("this would assign to a loaded copy; use one subscript, as in y[rows, j]")
        return target, owner, leading + rest

    def assign_item(self, target: ast.Subscript, owner: Any, key: Any, value: Any) -> None:
        with self.at(target, MismatchError):
            if isinstance(owner, Tile) and isinstance(target.value, ast.Name | ast.Subscript):
                # Tiles are values: the name gets a changed copy.
                copy = Variable(owner)
                copy[key] = value
                return self.assign(target.value, copy.get())
            if owner is not None and not isinstance(owner, Tensor | Tile):
                self.check_changeable(owner)
            owner[key] = value

    def _unpack(self, target: ast.Tuple | ast.List, value: Any) -> list[Any]:
        with self.at(target):
            items = list(value)
            for star, part in enumerate(target.elts):
                if isinstance(part, ast.Starred) and len(items) >= len(target.elts) - 1:
                    rest = slice(star, star + len(items) - len(target.elts) + 1)
                    items[rest] = [items[rest]]
            if len(items) != len(target.elts):
                fail(
                    f"cannot unpack {len(items)} values into {len(target.elts)} names",
                    MismatchError,
                )
            return items


def _check_attribute(owner: object, name: str) -> None:
    is_package = owner is sys.modules["tilewright"]
    if not (is_package or isinstance(owner, Tile | Tensor | Span | TensorList)):
        return
    if hasattr(owner, name):
        return
    advice = counterpart(name)
    if isinstance(owner, Tensor) and hasattr(Tile, name):
        advice = "index it to load a tile first"
    problem = f"{'tilewright' if is_package else _core.describe(owner)} has no attribute '{name}'"
    blame = MismatchError if isinstance(owner, TensorList) else KernelError
    fail(f"{problem}; {advice}" if advice else problem, blame)


def _compare(op: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(op, ast.In | ast.NotIn):
        if is_traced(left) or is_traced(right) or isinstance(left, _core.DType):
            matches = (_compare(ast.Eq(), left, item) for item in right)
            found = functools.reduce(operator.or_, matches, False)
        else:
            found = left in right
        return negate(found) if isinstance(op, ast.NotIn) else found
    alike = any(isinstance(left, kind) and isinstance(right, kind) for kind in (tuple, list))
    if isinstance(op, ast.Eq | ast.NotEq) and alike:
        pairs = (_compare(ast.Eq(), a, b) for a, b in zip(left, right, strict=True))
        same = len(left) == len(right) and functools.reduce(operator.and_, pairs, True)
        return negate(same) if isinstance(op, ast.NotEq) else same
    if _is_foreign_type(left, right) or _is_foreign_type(right, left):
        fail("compare an element type with one of Tilewright's, such as tw.float32")
    is_identity = isinstance(op, ast.Is | ast.IsNot)
    if is_identity and is_traced([left, right]) and bool in (type(left), type(right)):
        fail("a run-time value is never the object True or False; test it directly, or use ==")
    return apply_operator(op, left, right)


def _is_foreign_type(ours: object, other: object) -> bool:
    """PyTorch's float32 is not ours, and the comparison would be false without a word."""
    return isinstance(ours, _core.DType) and not isinstance(other, _core.DType | None)
