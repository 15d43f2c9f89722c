"""The state of one inlined call."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from tilewright._frontend.captures import Captures
from tilewright._frontend.source import Source
from tilewright._frontend.values import Unavailable, fail


@dataclass
class Trace:
    """What all the frames of one kernel share."""

    captures: Captures
    calls: list[tuple[FunctionType, ast.AST]] = field(default_factory=list)
    # Stands for the innermost run-time loop or branch; None outside any.
    region: object = None
    # The region in which each list or dict was made. Only there can changing it be traced.
    lists: dict[int, tuple[object, Any]] = field(default_factory=dict)


@dataclass
class Frame:
    trace: Trace
    function: FunctionType
    source: Source
    names: dict[str, Any]
    # For a comprehension, or a function that is defined inside a kernel, the frame around it.
    outer: Frame | None = None
    locals: frozenset[str] = frozenset()

    def lookup(self, name: str) -> Any:
        if name in self.names:
            value = self.names[name]
            if isinstance(value, Unavailable):
                fail(value.reason)
            return value
        if name in self.locals:
            fail(f"'{name}' is used before it is assigned")
        return (
            self.outer.lookup(name) if self.outer else self.trace.captures.name(self.function, name)
        )


@dataclass(frozen=True)
class Closure:
    """A function that is defined inside a kernel."""

    frame: Frame
    tree: ast.FunctionDef | ast.Lambda
    defaults: dict[str, Any]
