"""Calls. Python functions are inlined, a few libraries run on constants, the rest is refused."""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import operator
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import Any

from tilewright import _core
from tilewright._errors import KernelError, NeedsConstantError
from tilewright._frontend import classes, containers, library, loops
from tilewright._frontend.errors import NEEDS_F_STRING, USE_STATIC, counterpart, fail
from tilewright._frontend.expressions import Evaluator, refuse
from tilewright._frontend.frame import Closure, Frame, Partial, Trace
from tilewright._frontend.iterators import TracedIter, to_list
from tilewright._frontend.liveness import liveness_of
from tilewright._frontend.objects import constant, in_python, python_method
from tilewright._frontend.source import Definition, source_of, without_type_checks
from tilewright._frontend.statements import Executor
from tilewright._frontend.values import (
    Proxy,
    describe,
    is_atom,
    is_numpy_scalar,
    is_object,
    is_plain,
    is_traced,
    only_stores_items,
    owner_of,
)

_DEEPEST_RECURSION = 20
_LOOPS = (loops.tiles, loops.grid, loops.split, loops.steps)
_WITH_EFFECTS = (
    *("store", "accumulate", "atomic_add", "copy_async", "barrier", "probe"),
    *("acquire", "push", "pop", "release", "__setitem__"),
)
# The results of these functions depend on their arguments alone.
_PURE_PACKAGES = ("math", "numpy")
_PURE_FUNCTIONS = (
    *(bin, chr, divmod, float, format, hex, int, issubclass, ord, pow, range, repr, round),
    *(operator.attrgetter, operator.index, operator.itemgetter, _core.DType),
)
# These packages have functions that are written in Python, but that a kernel cannot inline.
_NOT_INLINED = ("torch", "numpy", "random", "tilewright")
_READING_METHODS = ("get", "items", "keys", "values", "index", "count")


def call(trace: Trace, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    trace.heap.check(*arguments)
    owner = owner_of(function)
    if isinstance(function, Closure):
        outer = function.frame
        names = _bind(trace, function.tree, function.defaults, arguments, keywords)
        return inline(Frame(trace, outer.function, outer.source, names, outer), function.tree)
    if _is_builder_function(function):
        return _call_builder(trace, function, arguments, keywords)
    if isinstance(function, BuiltinMethodType | MethodWrapperType) and (
        type(owner) in (list, dict) or isinstance(owner, tuple)
    ):
        return containers.call_method(trace, function, *arguments, **keywords)
    if (replacement := library.replacement(trace, function, arguments)) is not None:
        return replacement(trace, *arguments, **keywords)
    if type(function) in (functools.partial, Partial):
        return call(
            trace, function.func, [*function.args, *arguments], function.keywords | keywords
        )
    if isinstance(function, _core.Launcher):
        if not hasattr(function, "__wrapped__"):
            fail("a kernel that is written in C++ cannot be inlined; launch it separately")
        if trace.captures.read(getattr, function, "_has_own_backward"):
            fail("inlining this kernel would lose its own backward; launch it separately")
        return call(
            trace, trace.captures.read(getattr, function, "__wrapped__"), arguments, keywords
        )
    if isinstance(function, type) and issubclass(function, tuple):
        return _make_tuple(trace, function, arguments, keywords)
    if _is_pure(function):
        return _call_in_python(trace, function, arguments, keywords)
    if isinstance(function, MethodType):
        return call(trace, function.__func__, [owner, *arguments], keywords)
    if isinstance(function, FunctionType) and _package_of(function) not in _NOT_INLINED:
        if classes.is_dataclass_init(function):
            return classes.init_dataclass(trace, function, *arguments, **keywords)
        if _package_of(function).startswith("namedtuple_"):  # `__new__`, which only stores items
            return function(*arguments, **keywords)
        frame = _frame_for(trace, function, arguments, keywords)
        return inline(frame, frame.source.tree)
    if isinstance(function, operator.itemgetter | operator.attrgetter) and len(arguments) == 1:
        return _call_getter(trace, function, arguments[0])
    if method := python_method(trace, function, "__call__"):
        return call(trace, method, [function, *arguments], keywords)
    if isinstance(function, type) and _is_inlined_class(function):
        return classes.construct(trace, function, *arguments, **keywords)
    fail(_cannot_call(function, "compute it outside, and pass the result as an argument"))


def _cannot_call(function: Any, advice: str) -> str:
    name = getattr(function, "__name__", None) or describe(function)
    return f"a kernel cannot call {name}; {counterpart(name) or advice}"


def _package_of(function: Any) -> str:
    if isinstance(function, FunctionType):  # `functools.wraps` copies `__module__`
        module = function.__globals__.get("__name__")
    else:
        module = getattr(function, "__module__", None) or type(function).__module__
    return str(module).partition(".")[0]


def _make_tuple(trace: Trace, kind: type, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Calls a subclass of tuple."""
    if only_stores_items(kind):
        if hasattr(kind, "_fields"):
            return kind(*arguments, **keywords)
        return kind(to_list(trace, *arguments, **keywords))
    if is_traced((arguments, keywords)):
        return classes.construct(trace, kind, *arguments, **keywords)
    return _call_in_python(trace, kind, arguments, keywords)


def _is_inlined_class(kind: Any) -> bool:
    is_in_python = kind.__new__ is object.__new__ or isinstance(kind.__new__, FunctionType)
    return is_in_python and not is_atom(kind) and _package_of(kind) not in _NOT_INLINED


def _is_builder_function(function: Any) -> bool:
    if type(function).__module__ != "nanobind":
        return any(function is loop for loop in _LOOPS)
    return getattr(function, "__module__", None) == _core.__name__


@dataclass(frozen=True)
class _Combine:
    """The function of a scan, for the builder to call. It is traced as the body of a loop is."""

    trace: Trace
    function: Any

    def __call__(self, earlier: Any, later: Any) -> Any:
        with self.trace.heap.enter("loop") as region:
            result = self.trace.call(self.function, earlier, later)
            self.trace.heap.check(result)
        self.trace.heap.commit(region)
        return result


def _call_builder(
    trace: Trace, function: Any, arguments: list[Any], keywords: dict[str, Any]
) -> Any:
    def prepared(value: Any) -> Any:
        trace.heap.check(value)
        if isinstance(value, _Combine):
            return value
        if is_object(value) and not isinstance(value, tuple | int | float | str):
            if isinstance(value, Sequence):
                return to_list(trace, value)  # which guards its items
            trace.captures.pin(value)
        if is_numpy_scalar(value):
            return value.item()
        return to_list(trace, value) if isinstance(value, TracedIter) else value

    trace.captures.pin(function)
    if function is _core.scan and arguments:
        arguments = [_Combine(trace, arguments[0]), *arguments[1:]]
    elif function is _core.scan and "combine" in keywords:
        keywords = keywords | {"combine": _Combine(trace, keywords["combine"])}
    if function.__name__ in _WITH_EFFECTS:
        trace.heap.check_effect()
    try:
        return function(*map(prepared, arguments), **{k: prepared(v) for k, v in keywords.items()})
    except TypeError as error:
        if "incompatible function arguments" not in str(error):
            raise
    # nanobind's own message would list the C++ signature.
    names = re.findall(r"(\w+): ", function.__doc__.partition("\n")[0])
    prefix = "." if hasattr(function, "__self__") else "tw."
    fail(f"these arguments do not match: {prefix}{function.__name__} takes ({', '.join(names)})")


def _is_pure(function: Any) -> bool:
    owner, name = owner_of(function), getattr(function, "__name__", "")
    if isinstance(function, Proxy):
        return False
    if isinstance(function, BuiltinMethodType) and owner is not None:
        is_value = is_atom(owner) and not isinstance(owner, type)
        return (
            is_value
            or isinstance(owner, str)
            or (isinstance(owner, Collection) and name in _READING_METHODS)
        )
    if any(function is pure for pure in _PURE_FUNCTIONS) or hasattr(function, "cache_info"):
        return True
    if isinstance(function, type) and issubclass(function, enum.Enum):
        return True
    package = _package_of(function)
    if package == "torch":
        return name in ("finfo", "iinfo")
    module = getattr(function, "__module__", None) or type(owner).__module__
    return package in _PURE_PACKAGES and "random" not in module


def _call_in_python(
    trace: Trace, function: Any, arguments: list[Any], keywords: dict[str, Any]
) -> Any:
    """Calls `function` while tracing. Its arguments must be constants."""
    owner, package = owner_of(function), _package_of(function)
    name = getattr(function, "__name__", "")
    if name in ("finfo", "iinfo") and arguments and isinstance(arguments[0], _core.DType):
        arguments = [getattr(sys.modules[package], arguments[0].name)]
    advice = f"it takes only values that are known at compile time, so {USE_STATIC}"
    problem = NEEDS_F_STRING if isinstance(owner, str) else _cannot_call(function, advice)
    given, named = constant((tuple(arguments), keywords), problem)
    # A call needs no guard if its result follows from plain arguments. One that has no arguments,
    # such as np.geterr(), must be reading some state.
    if owner is None:
        is_stateless = bool(given) and _is_in_library(function, name, package)
    else:
        is_stateless = is_atom(owner)
    if not (is_stateless and is_plain((given, named))):
        trace.heap.check(*given)
        return trace.captures.read(_call_with, function, given, tuple(named.items()))
    trace.captures.pin(function)
    result = function(*given, **named)
    if isinstance(result, Iterator):
        return TracedIter(trace, lambda: function(*given, **named))
    is_new = type(result) is list and not any(result is value for value in given)
    return trace.heap.new(result) if is_new else result


def _is_in_library(function: Any, name: str, package: str) -> bool:
    if package in (*_PURE_PACKAGES, "torch"):
        return getattr(sys.modules[package], name, None) is function
    return any(function is pure for pure in _PURE_FUNCTIONS)


def _call_with(function: Any, arguments: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
    return function(*arguments, **dict(keywords))


def _call_getter(trace: Trace, getter: Any, value: Any) -> Any:
    keys = in_python(trace, _keys_of, getter)
    if isinstance(getter, operator.itemgetter):
        parts = [trace.call(operator.getitem, value, key) for key in keys]
    else:
        get = functools.partial(trace.call, getattr)
        parts = [functools.reduce(get, key.split("."), value) for key in keys]
    return parts[0] if len(parts) == 1 else tuple(parts)


def _keys_of(getter: Any) -> Any:
    return getter.__reduce__()[1]


def _frame_for(
    trace: Trace, function: FunctionType, arguments: list[Any], keywords: dict[str, Any]
) -> Frame:
    read = trace.captures.read
    # Notebooks reload a module by changing its functions in place.
    read(getattr, function, "__code__")
    if without_type_checks(function) is not function:
        return _frame_for(trace, read(getattr, function, "__wrapped__"), arguments, keywords)
    try:
        source = source_of(function)
    except KernelError as error:
        if not trace.calls:
            raise
        fail(str(error))
    spec = source.tree.args
    defaults: dict[str, Any] = {}
    positional = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
    if len(arguments) < len(positional):
        given = read(getattr, function, "__defaults__") or ()
        defaults |= zip(positional[::-1], given[::-1], strict=False)
    if any(arg.arg not in keywords for arg in spec.kwonlyargs):
        defaults |= read(getattr, function, "__kwdefaults__") or {}
    return Frame(trace, function, source, _bind(trace, source.tree, defaults, arguments, keywords))


def _bind(
    trace: Trace,
    tree: Definition,
    defaults: dict[str, Any],
    arguments: list[Any],
    keywords: dict[str, Any],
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
    if spec.kwarg:
        trace.heap.new(bound.arguments[spec.kwarg.arg])
    return dict(bound.arguments)


def inline(frame: Frame, tree: Definition) -> Any:
    name = getattr(tree, "name", "lambda")
    if frame.trace.calls.count(tree) == _DEEPEST_RECURSION:
        fail(
            f"'{name}' calls itself, but calls are inlined, so constants must end that within "
            f"{_DEEPEST_RECURSION} levels; use a loop"
        )
    call_site = _core.annotate(f"which is in '{name}', called here")
    try:
        return run_function(frame, tree)
    except KernelError as error:
        if not str(error).endswith(call_site):
            error.args = (f"{error}\n{call_site}",)
        raise


def run_function(frame: Frame, tree: Definition) -> Any:
    """Traces the body of `tree`, whose parameters `frame` holds."""
    evaluator = Evaluator(frame)
    frame.trace.calls.append(tree)
    try:
        if isinstance(tree, ast.Lambda):
            return evaluator.value(tree.body)
        liveness = liveness_of(tree)
        if liveness.first_yield:
            frame.source.locate(liveness.first_yield)
            refuse(liveness.first_yield)
        frame.locals = (liveness.locals | frame.names.keys()) - liveness.nonlocals
        return Executor(evaluator, liveness).run_function(tree.body)
    finally:
        frame.trace.calls.pop()


def trace_kernel(
    trace: Trace, function: FunctionType, arguments: list[Any], keywords: dict[str, Any]
) -> None:
    try:
        frame = _frame_for(trace, function, arguments, keywords)
        frame.source.locate(frame.source.tree)
        result = run_function(frame, frame.source.tree)
        if result is not None:
            trace.heap.check(result)
            _name_results(frame, result)
            _core.return_outputs(result)
    except KernelError as error:
        # A new exception leaves the tracer's own frames out of the user's traceback.
        kind = KernelError if isinstance(error, NeedsConstantError) else type(error)
        raise kind(*error.args) from None


def _name_results(frame: Frame, result: Any) -> None:
    """A result that a helper has named goes by the name under which the kernel returns it."""
    results = result if isinstance(result, tuple | list) else [result]
    for node in ast.walk(frame.source.tree):
        if not isinstance(node, ast.Return) or node.value is None:
            continue
        for each in getattr(node.value, "elts", [node.value]):
            value = frame.names.get(each.id) if isinstance(each, ast.Name) else None
            if isinstance(value, _core.Tensor) and any(value is other for other in results):
                _core.name_output(value, each.id, True)
