"""Calls. Plain Python functions are inlined; a few libraries are run as the kernel is traced."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from tilewright import _core
from tilewright._errors import KernelError, NeedsConstantError
from tilewright._frontend import library
from tilewright._frontend.expressions import Evaluator
from tilewright._frontend.frame import Closure, Frame, Trace
from tilewright._frontend.liveness import rebound
from tilewright._frontend.source import Definition, Source, source_of
from tilewright._frontend.statements import Executor
from tilewright._frontend.values import NEEDS_F_STRING, fail, is_opaque, is_traced

# Their functions depend on their arguments alone, so the results need no guard.
_PURE_FOR_ANY_VALUES = ("tilewright", "_operator", "itertools")
_PURE_FOR_CONSTANTS = ("math", "numpy")
_PURE_BUILTINS = (
    *(abs, all, any, bool, callable, dict, divmod, float, hasattr, int, isinstance, len, list, max),
    *(getattr, min, pow, range, round, slice, sorted, str, sum, tuple, type),
)
_MOST_ITEMS = 65536
# What these say of an object can change while the object stays the same.
_INSPECTORS = (bool, float, getattr, hasattr, int, len, str)


def call(frame: Frame, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    captures = frame.trace.captures
    if (replacement := library.replacement(function, arguments)) is not None:
        return replacement(*arguments, **keywords)
    if isinstance(function, Closure):
        outer = function.frame
        names = _bind(function.tree, function.defaults, arguments, keywords)
        return _inline(
            Frame(outer.trace, outer.function, outer.source, names, outer), function.tree
        )
    if isinstance(function, functools.partial):
        fixed, named = captures.watch(function.args), captures.watch(function.keywords)
        return call(frame, function.func, [*fixed, *arguments], named | keywords)
    if isinstance(function, _core.Launcher):
        if not hasattr(function, "__wrapped__"):
            fail("a kernel that is written in C++ cannot be inlined; launch it separately")
        return call(frame, function.__wrapped__, arguments, keywords)
    if function is functools.reduce:
        return functools.reduce(
            lambda *pair: call(frame, arguments[0], [*pair], {}), *arguments[1:]
        )
    if function is map:
        return [call(frame, arguments[0], [*row], {}) for row in zip(*arguments[1:], strict=False)]
    if arguments and is_opaque(arguments[0]) and any(function is f for f in _INSPECTORS):
        return captures.watch(captures.read(function, *arguments))
    if _is_pure(function, is_traced([*arguments, *keywords.values()])):
        result = _call_directly(function, arguments, keywords)
        if type(result).__module__ == "itertools":
            return _exhausted(result)
        return captures.watch(result) if type(result).__module__ == "numpy" else result
    if isinstance(function, MethodType):
        return call(frame, function.__func__, [function.__self__, *arguments], keywords)
    if isinstance(function, FunctionType) and _package_of(function) not in (
        "torch",
        "numpy",
        "random",
    ):
        return _call_python(frame.trace, function, arguments, keywords)
    if callable(function) and isinstance(type(function).__call__, FunctionType):
        method = captures.attribute(type(function), "__call__")
        return call(frame, method, [function, *arguments], keywords)
    name = getattr(function, "__name__", _core.describe(function))
    advice = library.counterpart(name) or "compute it outside, and pass the result as an argument"
    fail(f"a kernel cannot call {name}; {advice}")


def _exhausted(items: Iterator[Any]) -> list[Any]:
    """A loop's body may be traced more than once, and an iterator would serve only the first."""
    taken = list(itertools.islice(items, _MOST_ITEMS + 1))
    if len(taken) > _MOST_ITEMS:
        fail(f"this iterator has more than {_MOST_ITEMS} items; loop over a range")
    return taken


def _call_directly(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("finfo", "iinfo") and arguments and isinstance(arguments[0], _core.DType):
        arguments = [getattr(sys.modules[_package_of(function)], arguments[0].name)]
    if isinstance(getattr(function, "__self__", None), str) and is_traced([arguments, keywords]):
        fail(NEEDS_F_STRING)
    try:
        return function(*arguments, **keywords)
    except TypeError as error:
        if "incompatible function arguments" not in str(error):
            raise
    # The bindings would list their C++ signature.
    names = re.findall(r"(\w+): ", function.__doc__.partition("\n")[0])
    prefix = "." if hasattr(function, "__self__") else "tw."
    fail(f"these arguments do not match: {prefix}{name} takes ({', '.join(names)})")


def _package_of(function: Any) -> str:
    module = (
        getattr(function, "__module__", None)
        or type(getattr(function, "__self__", function)).__module__
    )
    return str(module).partition(".")[0]


def _is_pure(function: Any, traced: bool) -> bool:
    owner = getattr(function, "__self__", None)
    if (
        any(function is builtin for builtin in _PURE_BUILTINS)
        or is_traced(owner)
        or type(owner) in (tuple, list, dict, str)
    ):
        return True
    if isinstance(function, type) and issubclass(function, tuple):
        return True
    package = _package_of(function)
    if package in _PURE_FOR_ANY_VALUES or type(function).__module__ == "nanobind":
        return True
    is_random = "random" in str(getattr(function, "__module__", None) or type(owner).__module__)
    is_limits = package == "torch" and getattr(function, "__name__", "") in ("finfo", "iinfo")
    return not traced and ((package in _PURE_FOR_CONSTANTS and not is_random) or is_limits)


def _call_python(
    trace: Trace, function: FunctionType, arguments: list[Any], keywords: dict[str, Any]
) -> Any:
    try:
        source = source_of(function)
    except KernelError as error:
        fail(str(error))
    # Notebooks reload a module by changing its functions in place.
    trace.captures.read(getattr, function, "__code__")
    spec = source.tree.args
    given = trace.captures.attribute(function, "__defaults__") or ()
    positional = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
    defaults = dict(zip(positional[::-1], given[::-1], strict=False))
    if spec.kwonlyargs:
        defaults |= trace.captures.attribute(function, "__kwdefaults__") or {}
    return _inline(
        Frame(trace, function, source, _bind(source.tree, defaults, arguments, keywords)),
        source.tree,
    )


def _bind(
    tree: Definition, defaults: dict[str, Any], arguments: list[Any], keywords: dict[str, Any]
) -> dict[str, Any]:
    spec, kind = tree.args, inspect.Parameter
    groups: list[tuple[Any, list[ast.arg | None] | list[ast.arg]]] = [
        (kind.POSITIONAL_ONLY, spec.posonlyargs),
        (kind.POSITIONAL_OR_KEYWORD, spec.args),
        (kind.VAR_POSITIONAL, [spec.vararg]),
        (kind.KEYWORD_ONLY, spec.kwonlyargs),
        (kind.VAR_KEYWORD, [spec.kwarg]),
    ]
    parameters = [
        inspect.Parameter(arg.arg, how, default=defaults.get(arg.arg, kind.empty))
        for how, args in groups
        for arg in args
        if arg
    ]
    bound = inspect.Signature(parameters).bind(*arguments, **keywords)
    bound.apply_defaults()
    return dict(bound.arguments)


def _inline(frame: Frame, tree: Definition) -> Any:
    name = getattr(tree, "name", "lambda")
    if (frame.function, tree) in frame.trace.calls:
        fail(f"'{name}' calls itself, but calls are inlined, so there is no recursion; use a loop")
    call_site = _core.annotate(f"which is in '{name}', called here")
    try:
        return run_function(frame, tree)
    except KernelError as error:
        raise type(error)(f"{error}\n{call_site}") from None


def run_function(frame: Frame, tree: Definition) -> Any:
    """Traces the body of `tree`, whose parameters `frame` holds."""
    evaluator = Evaluator(frame, call)
    frame.trace.calls.append((frame.function, tree))
    try:
        if isinstance(tree, ast.Lambda):
            return evaluator.value(tree.body)
        frame.locals = rebound(tree.body)
        return Executor(evaluator, tree.body).run_to_end(tree.body)
    finally:
        frame.trace.calls.pop()


def trace_kernel(
    trace: Trace, function: FunctionType, source: Source, names: dict[str, Any]
) -> None:
    try:
        result = run_function(Frame(trace, function, source, names), source.tree)
    except KernelError as error:
        # A new exception leaves the tracer's own frames out of the user's traceback.
        kind = KernelError if isinstance(error, NeedsConstantError) else type(error)
        raise kind(*error.args) from None
    if result is not None:
        fail("a kernel returns nothing; pass an output tensor, and store the result to it")
