"""Which names a statement binds, and which are still needed after it."""

from __future__ import annotations

import ast
import weakref
from collections.abc import Iterable, Iterator

from tilewright._frontend.values import walk

Names = frozenset[str]

_Function = ast.FunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.GeneratorExp


def walk_statements(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node of `statements`, except inside functions and the targets of comprehensions."""

    def children(node: ast.AST) -> Iterable[ast.AST]:
        if isinstance(node, ast.comprehension):
            return [node.iter, *node.ifs]
        return () if isinstance(node, _Function) else ast.iter_child_nodes(node)

    return (node for statement in statements for node in walk(statement, children))


def rebound(statements: Iterable[ast.AST]) -> Names:
    return frozenset(
        node.id if isinstance(node, ast.Name) else node.name
        for node in walk_statements(statements)
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    )


def root_of(target: ast.expr) -> ast.expr:
    """The `x` of `x[...][...]`."""
    return root_of(target.value) if isinstance(target, ast.Subscript) else target


def assigned_in_part(statements: Iterable[ast.AST]) -> Names:
    """The names `x` of each `x[...] = ...`."""
    return frozenset(
        root.id
        for node in walk_statements(statements)
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Store)
        and isinstance(root := root_of(node), ast.Name)
    )


def _read(tree: ast.AST) -> Names:
    """The names that `tree` takes from the scope around it."""

    def children(node: ast.AST) -> Iterable[ast.AST]:
        return () if isinstance(node, _Function | _Comprehension) else ast.iter_child_nodes(node)

    names: set[str] = set()
    for node in walk(tree, children):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, _Function):
            names |= _read_later(node) | _read(node.args)
        elif isinstance(node, _Comprehension):
            names |= _read_later(node) | _read(node.generators[0].iter)
    return frozenset(names)


def _read_later(scope: _Function | _Comprehension) -> Names:
    """The names that an inner scope takes when it runs, which may be long after it is made."""
    parts: list[ast.AST]
    if isinstance(scope, _Comprehension):
        first, *others = scope.generators
        parts = [scope.elt, first.target, *first.ifs, *others]
        own = rebound(clause.target for clause in scope.generators)
    else:
        parts = [*scope.body] if isinstance(scope, ast.FunctionDef) else [scope.body]
        arguments = ast.iter_child_nodes(scope.args)
        own = rebound(parts) | {each.arg for each in arguments if isinstance(each, ast.arg)}
    return frozenset().union(*map(_read, parts)) - own


class Liveness:
    """For each statement, the names that may be read after it; for a loop, at its head."""

    def __init__(self, body: list[ast.stmt]) -> None:
        nodes = list(walk_statements(body))
        self.locals = rebound(body)
        # `global`, `nonlocal` and `yield` change the whole function, even if they never run.
        self.nonlocals = frozenset(
            name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names
        )
        self.first_yield = next(
            (n for n in nodes if isinstance(n, ast.Yield | ast.YieldFrom)), None
        )
        self.returning: set[ast.stmt] = set()  # the statements that are or contain a return
        self._live: dict[ast.stmt, Names] = {}
        self._read_by_loop: dict[ast.stmt, Names] = {}
        # An inner function, or a generator that is kept, may read its names at any time.
        passed = {argument for n in nodes if isinstance(n, ast.Call) for argument in n.args}
        self._always: Names = frozenset().union(
            *(
                _read_later(n)
                for n in nodes
                if isinstance(n, _Function) or (isinstance(n, ast.GeneratorExp) and n not in passed)
            )
        )
        self.live_before(body, frozenset(), frozenset())

    def at(self, statement: ast.stmt) -> Names:
        """The live names. `statement` is a branch, a loop, a return or the last of a block."""
        return self._live[statement] | self._always

    def is_live(self, name: str, statement: ast.stmt) -> bool:
        """Whether `name`, which `statement` must mention, may be read afterwards."""
        return name in self._live[statement] or name in self._always

    def live_before(self, block: list[ast.stmt], after: Names, loop_head: Names) -> Names:
        """The names that are live before `block`. It also records those of each statement."""
        live = set(after)
        for node in reversed(block):
            if isinstance(node, ast.If):
                self._live[node] = known = frozenset(live)
                sides = [
                    self.live_before(side, known, loop_head) for side in (node.body, node.orelse)
                ]
                live = set(_read(node.test)).union(*sides)
            elif isinstance(node, ast.For | ast.While):
                live |= self._read_by_iteration(node)
                self._live[node] = known = frozenset(live)
                self.live_before(node.body, known, known)
                live |= _read(node.iter) if isinstance(node, ast.For) else frozenset()
            else:
                # A whole set for every statement would make a long function quadratic.
                read, bound = _read(node), rebound([node])
                ends_part = node is block[-1] or isinstance(node, ast.Return)
                self._live[node] = frozenset(live) if ends_part else (read | bound) & live
                if isinstance(node, ast.Break | ast.Continue):
                    live = set(loop_head)
                elif isinstance(node, ast.Assign | ast.FunctionDef):
                    live -= bound
                live |= read | bound if isinstance(node, ast.AugAssign) else read
            inner = (*getattr(node, "body", ()), *getattr(node, "orelse", ()))
            if isinstance(node, ast.Return) or not self.returning.isdisjoint(inner):
                self.returning.add(node)
        return frozenset(live)

    def _read_by_iteration(self, loop: ast.For | ast.While) -> Names:
        """The names that an iteration may read before it assigns them."""
        if loop not in self._read_by_loop:
            body = self.live_before(loop.body, frozenset(), frozenset())
            self._read_by_loop[loop] = (
                body | _read(loop.test)
                if isinstance(loop, ast.While)
                else (body - rebound([loop.target])) | _read(loop.target)
            )
        return self._read_by_loop[loop]


_known: weakref.WeakKeyDictionary[ast.AST, Liveness] = weakref.WeakKeyDictionary()


def liveness_of(function: ast.FunctionDef) -> Liveness:
    """The result is cached, since a helper may be inlined thousands of times."""
    if function not in _known:
        _known[function] = Liveness(function.body)
    return _known[function]
