"""Which names a statement binds, and which are still needed after it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

Names = frozenset[str]


def walk_statements(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node of `statements`, except inside functions that they define."""
    for node in statements:
        yield node
        if not isinstance(node, ast.FunctionDef | ast.Lambda):
            yield from walk_statements(ast.iter_child_nodes(node))


def rebound(statements: Iterable[ast.AST]) -> Names:
    nodes = walk_statements(statements)
    return frozenset(
        n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    )


def assigned_in_part(statements: Iterable[ast.AST]) -> Names:
    """The names `x` of each `x[...] = ...`."""
    return frozenset(
        node.value.id
        for node in walk_statements(statements)
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Store)
        and isinstance(node.value, ast.Name)
    )


def _read(node: ast.AST) -> Names:
    return frozenset(
        n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)
    )


class Liveness:
    """For each `if`, the names that may be read after it; for each loop, at its head."""

    def __init__(self, body: list[ast.stmt]) -> None:
        self._live: dict[ast.stmt, Names] = {}
        # An inner function may be called at any time.
        inner = (n for n in walk_statements(body) if isinstance(n, ast.FunctionDef | ast.Lambda))
        self._always = frozenset().union(*map(_read, inner))
        self._before(body, frozenset(), frozenset())

    def at(self, statement: ast.stmt) -> Names:
        return self._live[statement] | self._always

    def _before(self, block: list[ast.stmt], live: Names, loop_head: Names) -> Names:
        for node in reversed(block):
            if isinstance(node, ast.If):
                self._live[node] = live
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
