"""The syntax tree of a function, checked against the code that Python has loaded."""

from __future__ import annotations
import __future__

import ast
import functools
import importlib.machinery
import linecache
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from tilewright import _core
from tilewright._errors import KernelError
from tilewright._frontend.bytecode import codes_within, only_adds_to, same_code

Definition = ast.FunctionDef | ast.Lambda
_Key = tuple[str, int]  # a function's name and first line

# In a notebook, one cell's `from __future__ import annotations` holds for the later ones.
_INHERITED_FLAGS = __future__.annotations.compiler_flag
_WIDEST_LINE = 240

received: list[tuple[str, list[str]]] = []
"""The names and lines of the files and notebook cells that came with pickled kernels."""


@dataclass(frozen=True)
class Source:
    file: str
    lines: list[str]
    tree: Definition

    def locate(self, node: ast.expr | ast.stmt) -> None:
        """Makes `node` the source location of the operations and errors that follow."""
        line, start = self.lines[node.lineno - 1], node.col_offset
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        if not line.isascii():  # the tree counts bytes
            start, end = (len(line.encode()[:at].decode()) for at in (start, end))
        # Every IR node stores its line's text, so a very long (generated) line is cut down.
        first = max(0, start - _WIDEST_LINE // 2) if len(line) > _WIDEST_LINE else 0
        shown = line[first : first + _WIDEST_LINE].rstrip()
        last = len(shown) if end is None else min(end - first, len(shown))
        _core.locate(self.file, node.lineno, start - first, last, shown)


def without_type_checks(function: Any) -> Any:
    """The function inside a run-time type checker's wrapper. A kernel checks its own arguments."""
    if not isinstance(function, FunctionType) or not hasattr(function, "__wrapped__"):
        return function
    code = function.__code__
    is_checker = (
        code.co_filename.startswith("<@beartype")
        or function.__globals__.get("__name__", "").partition(".")[0] == "jaxtyping"
    )
    return without_type_checks(function.__wrapped__) if is_checker else function


_known: weakref.WeakKeyDictionary[FunctionType, tuple[CodeType, Source]] = (
    weakref.WeakKeyDictionary()
)


def source_of(function: FunctionType) -> Source:
    code = function.__code__
    if function not in _known or _known[function][0] is not code:
        _known[function] = code, _find(function)
    return _known[function][1]


def _find(function: FunctionType) -> Source:
    code = function.__code__
    lines: list[str] = []
    for name, lines in _versions_of_file(function):
        file = name.encode(errors="replace").decode()
        for tree, compiled in _candidates(code, lines):
            if same_code(code, compiled):
                return Source(file, lines, tree)
    for tree, compiled in _candidates(code, lines):
        if _is_instrumented(function, compiled):
            return Source(file, lines, tree)
    if not lines:
        raise KernelError(
            f"cannot find the source of '{function.__name__}' in {code.co_filename}. A kernel and "
            "the functions that it calls are compiled from their text, so define them in a file "
            "or a notebook cell, not with python -c, exec, %%time or the plain interactive prompt, "
            "and ship that file with a frozen program"
        )
    raise KernelError(
        f"{code.co_filename} has changed since '{function.__name__}' was defined, or an import "
        "hook has rewritten it, so its source is lost; reload the module or restart Python"
    )


def _versions_of_file(function: FunctionType) -> Iterator[tuple[str, list[str]]]:
    # cloudpickle erases the name of a function's file.
    name = function.__code__.co_filename
    if not linecache.getlines(name, function.__globals__):
        name = function.__globals__.get("__file__") or name
    # The lines that Python has cached may be older or newer than the function.
    yield name, linecache.getlines(name, function.__globals__)
    yield from received
    linecache.checkcache(name)
    yield name, linecache.getlines(name, function.__globals__)


def _candidates(code: CodeType, lines: list[str]) -> list[tuple[Definition, CodeType]]:
    """The definitions that `code` may have come from, each with its own code."""
    trees, codes = _definitions("".join(lines), code.co_flags & _INHERITED_FLAGS)
    found = trees.get((code.co_name, code.co_firstlineno), [])
    if len(found) > 1:
        return [(tree, _compile_alone(tree, code.co_freevars)) for tree in found]
    keys = [(tree, (code.co_name, _first_line(tree))) for tree in found]
    return [(tree, codes[key]) for tree, key in keys if key in codes]


def _compile_alone(tree: Definition, free: tuple[str, ...]) -> CodeType:
    """Lambdas that share a line can be told apart only by what they do."""
    module: Any = ast.parse(f"lambda {', '.join(free)}: None")
    module.body[0].value.body = tree
    return list(codes_within(compile(module, "", "exec", dont_inherit=True)))[1]


def _is_instrumented(function: FunctionType, plain: CodeType) -> bool:
    """Whether the function is `plain`, with checks that an import hook or typeguard has added."""
    code, namespace = function.__code__, function.__globals__
    if any("@pytest_ar" in each.co_names for each in (code, *codes_within(code))):
        return True
    if not only_adds_to(code, plain):
        return False
    loader: Any = namespace.get("__loader__")
    if type(loader) in (importlib.machinery.SourceFileLoader, type(None)):
        return "typeguard" in code.co_names
    # Lines that have since been deleted from the file look just like added checks. So the hook
    # compiles the file again, and must give the same code.
    if not {"get_code", "source_to_code"} & vars(type(loader)).keys():
        return True
    today = codes_within(loader.get_code(namespace["__name__"]))
    return any(same_code(each, code) for each in today if each.co_name == code.co_name)


@functools.lru_cache(maxsize=16)
def _definitions(
    text: str, flags: int
) -> tuple[dict[_Key, list[Definition]], dict[_Key, CodeType]]:
    """The functions of a file, as trees and as code."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(text)
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            compiled = compile(text, "", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}, {}
    trees = defaultdict(list)
    for node in ast.walk(module):
        if isinstance(node, Definition):
            # An import hook that adds a decorator may move the first line within the heading.
            for line in range(_first_line(node), node.lineno + 1):
                trees[getattr(node, "name", "<lambda>"), line].append(node)
    _mangle_private_names(module)
    return trees, {(code.co_name, code.co_firstlineno): code for code in codes_within(compiled)}


def _first_line(tree: Definition) -> int:
    return min(node.lineno for node in (tree, *getattr(tree, "decorator_list", ())))


def _mangle_private_names(module: ast.Module) -> None:
    """Inside `class C`, Python reads `__name` as `_C__name`."""
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg", ast.FunctionDef: "name"}
    pending: list[tuple[ast.AST, str]] = [(module, "")]
    while pending:
        node, owner = pending.pop()
        name = getattr(node, fields.get(type(node), ""), "")
        if owner and name.startswith("__") and not name.endswith("__"):
            setattr(node, fields[type(node)], f"_{owner}{name}")
        for child in ast.iter_child_nodes(node):
            is_member = isinstance(node, ast.ClassDef) and isinstance(child, ast.stmt)
            pending.append((child, node.name.lstrip("_") if is_member else owner))  # type: ignore[attr-defined]
