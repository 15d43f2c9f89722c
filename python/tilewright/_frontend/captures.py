"""What a kernel takes from the Python around it, and the guards that notice when that changes.

A trace reads everything outside the kernel through `Captures.read`. Each read becomes a guard: a
call, and the result that it must give. bindings/tracing.cpp repeats them in order before every
launch. A guard's operands are the results of earlier guards, not the objects that the trace saw, so
a new object that behaves alike, such as an equal lambda, passes the same guards.
"""

import builtins
import enum
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

from tilewright._core import Match
from tilewright._frontend.errors import fail
from tilewright._frontend.values import (
    DICT_VIEWS,
    MISSING,
    is_atom,
    owner_of,
    parts_of,
    rebuilt,
    walk,
)

# The tracer uses these parts of an object without a `read`, so they are guarded in advance.
_CONTENTS: dict[type, Callable[[Any], object]] = {
    list: tuple,
    dict: lambda mapping: tuple(mapping.items()),
    slice: operator.attrgetter("start", "stop", "step"),
    range: repr,
    complex: repr,
    MethodType: operator.attrgetter("__func__", "__self__"),
    BuiltinMethodType: operator.attrgetter("__name__", "__self__"),
    MethodWrapperType: operator.attrgetter("__name__", "__self__"),
    functools.partial: operator.attrgetter("func", "args", "keywords"),
}
_BASE_VALUES: dict[type, Callable[[Any], object]] = {
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
}


class Guards(NamedTuple):
    """Each step is (a `Match`, the expected value or type, function, *arguments).

    The function and its arguments are numbers: 0 for the tuple of the call's arguments, n for the
    result of the n-th step, and ~n for `constants[n]`. `subjects` names what each step reads,
    for the warning about a kernel that keeps being compiled again.
    """

    constants: tuple[object, ...]
    steps: tuple[tuple[object, ...], ...]
    subjects: tuple[str, ...]


def _is_comparable(value: object) -> bool:
    """Whether `value` is immutable, so that comparing it in one step guards it completely."""
    return all(
        type(part) is tuple
        or (is_atom(part) and type(part) not in _CONTENTS)
        or isinstance(part, type | ModuleType | CodeType | enum.Enum | WrapperDescriptorType)
        or (isinstance(part, BuiltinMethodType) and owner_of(part) is None)
        for part in walk(value)
    )


class Captures:
    def __init__(self, arguments: tuple[object, ...]) -> None:
        self.arguments = arguments
        self._constants: list[object] = []
        self._steps: list[tuple[object, ...]] = []
        self._subjects: list[str] = []
        self._results: dict[tuple[int, ...], Any] = {}
        # The next three are keyed by `id`. Their objects stay alive in `_constants` and `_results`.
        self._operands: dict[int, int] = {id(arguments): 0}  # the numbers that `Guards` describes
        self._read_by: dict[int, list[int]] = defaultdict(list)  # the steps that gave each object
        self._guarded: set[int] = set()

    def guards(self) -> Guards:
        return Guards(tuple(self._constants), tuple(self._steps), tuple(self._subjects))

    def read(self, function: Callable[..., Any], *arguments: Any, subject: str = "") -> Any:
        """Calls `function`, now and before every launch."""
        value = self._call(function, arguments, subject)
        self._guard_contents(value)
        return value

    def pin(self, value: object) -> None:
        """Makes the guards that gave `value` accept only that very object."""
        for number in self._read_by.get(id(value), ()):
            self._steps[number] = (Match.identical, value, *self._steps[number][2:])

    def argument(self, position: int, subject: str) -> Any:
        return self.read(operator.getitem, self.arguments, position, subject=subject)

    def name(self, function: FunctionType, name: str) -> Any:
        """A closure variable, a global or a builtin of `function`."""
        free = function.__code__.co_freevars
        if name in free:
            cells = self._field(function, "__closure__")
            cell = self.read(tuple.__getitem__, cells, free.index(name))
            try:
                subject = f"the closure variable '{name}'"
                return self.read(getattr, cell, "cell_contents", subject=subject)
            except ValueError:
                fail(f"'{name}' has no value yet in the enclosing function")
        subject = f"the global '{name}'"
        namespace = self._field(function, "__globals__")
        value = self.read(dict.get, namespace, name, MISSING, subject=subject)
        if value is MISSING:
            value = getattr(builtins, name, MISSING)
            if getattr(value, "__module__", None) != "builtins":
                value = self.read(getattr, builtins, name, MISSING, subject=subject)
        if value is MISSING:
            fail(f"'{name}' is not defined")
        return value

    def _field(self, function: FunctionType, name: str) -> Any:
        """A function's cells or globals. Their contents are not guarded: a trace needs few."""
        value = getattr(function, name)
        if self._operand(function) > 0:
            self._call(getattr, (function, name), "")
        elif id(value) in self._operands:
            self.pin(value)
        else:
            self._constant(value)
        return value

    def _call(self, function: Callable[..., Any], arguments: tuple[Any, ...], subject: str) -> Any:
        """Adds a step, unless the same call has one already."""
        operands = tuple(map(self._operand, (function, *arguments)))
        if operands in self._results:
            return self._results[operands]
        value = self._results[operands] = function(*arguments)
        if _is_comparable(value):
            result = self._step(Match.equal, value, operands, subject)
        else:
            result = self._step(Match.type, type(value), operands, subject)
            earlier = self._operands.setdefault(id(value), result)
            if earlier != result:
                # Two reads gave one object, and later steps use only the first, so both must agree.
                is_same = self._operand(operator.is_), result, earlier
                self._step(Match.identical, True, is_same, subject)
        self._read_by[id(value)].append(result - 1)
        return value

    def _step(self, how: Match, expected: object, operands: tuple[int, ...], subject: str) -> int:
        inherited = (self._subjects[operand - 1] for operand in operands if operand > 0)
        self._subjects.append(subject or next(inherited, "a value that it reads"))
        self._steps.append((how, expected, *operands))
        return len(self._steps)

    def _guard_contents(self, value: Any) -> None:
        """Guards the parts of `value` that the tracer uses without a `read`."""
        if id(value) in self._guarded:
            return
        self._guarded.add(id(value))
        if _is_comparable(value):
            return
        if isinstance(value, tuple):
            for position in range(self.read(tuple.__len__, value)):
                self.read(tuple.__getitem__, value, position)
        elif type(value) in _CONTENTS:
            self.read(_CONTENTS[type(value)], value)
        elif type(value) in DICT_VIEWS:
            self.read(tuple, value)
        for base, base_value in _BASE_VALUES.items():
            if isinstance(value, base):
                self.read(base_value, value)

    def _operand(self, value: Any) -> int:
        """The number by which a step refers to `value`."""
        if isinstance(value, Iterator):
            fail("a kernel would use up this iterator; make it a tuple outside the kernel")
        if id(value) in self._operands:
            return self._operands[id(value)]
        operands: tuple[int, ...]
        if type(value) in DICT_VIEWS:
            view = operator.methodcaller(DICT_VIEWS[type(value)])
            operands = self._operand(view), self._operand(dict(value.mapping))
        elif isinstance(value, tuple | list | dict | slice) and not _is_comparable(value):
            # The kernel made this container, so the guards make it again from their own results.
            operands = tuple(map(self._operand, (rebuilt, type(value), *parts_of(value))))
        else:
            return self._constant(value)
        return self._step(Match.type, type(value), operands, "")

    def _constant(self, value: object) -> int:
        self._operands[id(value)] = ~len(self._constants)
        self._constants.append(value)
        return self._operands[id(value)]
