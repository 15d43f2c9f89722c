"""The state of a trace, and of one inlined call within it."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from tilewright._frontend.captures import Captures
from tilewright._frontend.errors import fail
from tilewright._frontend.heap import Heap
from tilewright._frontend.source import Source
from tilewright._frontend.values import MOST_STEPS, Proxy, Unavailable


@dataclass
class Trace:
    """What all the frames of one kernel share."""

    captures: Captures
    # `calls.call`, which cannot be imported here because it imports this module.
    dispatch: Callable[[Trace, Any, list[Any], dict[str, Any]], Any]
    # The traced value or the constant for each of the kernel's arguments.
    parameters: list[Any]
    heap: Heap = field(default_factory=Heap)
    calls: list[ast.AST] = field(default_factory=list)  # the functions that are being inlined
    steps: int = 0
    # Whether inner loops get only one pass, and how many were cut short; see loop_statements.py.
    estimating: bool = False
    estimates: int = 0
    # The cost of the early returns that the present statement is nested in; see statements.py.
    return_nesting: int = 0
    # The dicts, keyed by `id`, whose keys are known to need no guard.
    simple_dicts: dict[int, object] = field(default_factory=dict)
    # The results of `~` on Python-like conditions, keyed by `id`; see operators.py.
    inverted: dict[int, object] = field(default_factory=dict)

    def call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return self.dispatch(self, function, list(arguments), keywords)

    def count_steps(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MOST_STEPS:
            fail(
                f"this kernel is too large: unrolled and inlined, it has more than {MOST_STEPS:,} "
                "expressions; use a run-time loop, or compute constants outside the kernel"
            )

    def position_of(self, value: object) -> int | None:
        """The position of the kernel's argument that `value` represents, if any."""
        return next((i for i, given in enumerate(self.parameters) if given is value), None)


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
        if self.outer:
            return self.outer.lookup(name)
        return self.trace.captures.name(self.function, name)

    def arguments_of_super(self) -> list[Any]:
        """The class and the `self` that Python passes to a `super()` without arguments."""
        code = self.function.__code__
        if self.outer or not code.co_argcount or "__class__" not in code.co_freevars:
            fail("super() without arguments works only directly in a method")
        return [self.lookup("__class__"), self.lookup(code.co_varnames[0])]


@dataclass(frozen=True, eq=False)
class Closure(Proxy):
    """A function that is defined inside a kernel."""

    noun = "a function that is defined in a kernel"

    frame: Frame
    tree: ast.FunctionDef | ast.Lambda
    defaults: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Partial(Proxy):
    """A `functools.partial` that is made inside a kernel."""

    noun = "a partial function"

    func: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]
