"""Which names a statement binds, and which are still needed after it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

Names = frozenset[str]


def walk_statements(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node of `statements`, except inside functions and the targets of comprehensions."""
    for node in statements:
        yield node
        if isinstance(node, ast.comprehension):
            yield from walk_statements([node.iter, *node.ifs])
        elif not isinstance(node, ast.FunctionDef | ast.Lambda):
            yield from walk_statements(ast.iter_child_nodes(node))


def rebound(statements: Iterable[ast.AST]) -> Names:
    nodes = walk_statements(statements)
    return frozenset(
        n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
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


def _read(node: ast.AST) -> Names:
    """The names that `node` takes from the scope around it."""
    if isinstance(node, ast.Name):
        return frozenset([node.id] if isinstance(node.ctx, ast.Load) else [])
    names: Names = frozenset().union(*map(_read, ast.iter_child_nodes(node)))
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        own = {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
        own |= rebound(node.body) if isinstance(node, ast.FunctionDef) else set()
        return (names - own) | _read(node.args)
    if isinstance(node, ast.ListComp | ast.GeneratorExp):
        targets = rebound(clause.target for clause in node.generators)
        return (names - targets) | _read(node.generators[0].iter)
    return names


class Liveness:
    """For each statement, the names that may be read after it; for a loop, at its head."""

    def __init__(self, body: list[ast.stmt]) -> None:
        self._live: dict[ast.stmt, Names] = {}
        # An inner function may be called at any time.
        inner = (n for n in walk_statements(body) if isinstance(n, ast.FunctionDef | ast.Lambda))
        self._always: Names = frozenset().union(*map(_read, inner))
        self._before(body, frozenset(), frozenset())

    def at(self, statement: ast.stmt) -> Names:
        return self._live[statement] | self._always

    def _before(self, block: list[ast.stmt], live: Names, loop_head: Names) -> Names:
        for node in reversed(block):
            self._live[node] = live
            if isinstance(node, ast.If):
                sides = (self._before(side, live, loop_head) for side in (node.body, node.orelse))
                live = _read(node.test).union(*sides)
            elif isinstance(node, ast.For | ast.While):
                live |= _read(node.test) if isinstance(node, ast.While) else frozenset()
                target = rebound([node.target]) if isinstance(node, ast.For) else frozenset()
                while not (needed := self._before(node.body, live, live) - target) <= live:
                    live |= needed
                self._live[node] = live
                live |= _read(node.iter) if isinstance(node, ast.For) else frozenset()
            elif isinstance(node, ast.Break | ast.Continue):
                live = loop_head
            elif isinstance(node, ast.AugAssign):
                live |= _read(node) | rebound([node.target])
            else:
                live = (
                    live - rebound(node.targets) if isinstance(node, ast.Assign) else live
                ) | _read(node)
        return live
