"""The syntax tree of a function, checked against the code that Python has loaded."""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import linecache
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

from tilewright import _core
from tilewright._errors import KernelError

Definition = ast.FunctionDef | ast.Lambda

# In a notebook, one cell's `from __future__ import annotations` holds for the later ones.
_INHERITED_FLAGS = __future__.annotations.compiler_flag


@dataclass(frozen=True)
class Source:
    file: str
    lines: list[str]
    tree: Definition

    def locate(self, node: ast.expr | ast.stmt) -> None:
        """Makes `node` the place of the operations and errors that follow."""
        line = self.lines[node.lineno - 1].rstrip()
        encoded = line.encode()  # the tree counts bytes
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        column, end_column = (len(encoded[:at].decode()) for at in (node.col_offset, end))
        _core.locate(self.file, node.lineno, column, end_column, line)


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
    for _ in range(2):  # the lines that Python has cached may be older or newer than the function
        lines = linecache.getlines(code.co_filename, function.__globals__)
        definitions = _definitions("".join(lines), code.co_flags & _INHERITED_FLAGS)
        for tree, compiled in definitions.get((code.co_name, code.co_firstlineno), []):
            if _same_code(code, compiled):
                return Source(code.co_filename.encode(errors="replace").decode(), lines, tree)
        linecache.checkcache(code.co_filename)
    if not lines:
        raise KernelError(
            f"cannot find the source of '{function.__name__}' in {code.co_filename}. A kernel and "
            "the functions that it calls are compiled from their text, so define them in a file "
            "or a notebook cell, not with python -c, exec, %%time or the plain interactive prompt"
        )
    raise KernelError(
        f"{code.co_filename} has changed since '{function.__name__}' was defined, so its source "
        "is lost; reload the module or restart Python"
    )


@functools.lru_cache(maxsize=16)
def _definitions(text: str, flags: int) -> dict[tuple[str, int], list[tuple[Definition, CodeType]]]:
    """Each function of a file with its code, by name and first line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(text)
            code = compile(
                module, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True
            )
    except (SyntaxError, ValueError):
        return {}
    trees: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            first = (node.decorator_list[0] if node.decorator_list else node).lineno
            trees.setdefault((node.name, first), []).append(node)
        elif isinstance(node, ast.Lambda):
            trees.setdefault(("<lambda>", node.lineno), []).append(node)
    codes: dict[tuple[str, int], list[CodeType]] = {}
    for inner in _codes_within(code):
        codes.setdefault((inner.co_name, inner.co_firstlineno), []).append(inner)
    return {
        key: [(tree, codes[key][0] if len(found) == 1 else _compile_alone(tree)) for tree in found]
        for key, found in trees.items()
        if key in codes
    }


def _compile_alone(tree: Definition) -> CodeType:
    """Lambdas that share a line can be told apart only by what they do."""
    assert isinstance(tree, ast.Lambda)
    return next(_codes_within(compile(ast.Expression(tree), "", "eval", dont_inherit=True)))


def _codes_within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_within(constant)


def _same_code(loaded: CodeType, compiled: CodeType) -> bool:
    rewritten_by_pytest = any("@pytest_ar" in c.co_names for c in (loaded, *_codes_within(loaded)))
    return rewritten_by_pytest or _essence(loaded) == _essence(compiled)


def _essence(code: CodeType) -> list[object]:
    """What the code does, less the instructions that depend on how its file was compiled."""
    essence: list[object] = [code.co_varnames[: code.co_argcount]]
    for op in dis.get_instructions(code):
        if isinstance(op.argval, CodeType):
            essence.append(_essence(op.argval))
        elif op.opname.startswith(("LOAD_", "STORE_")) and op.opname != "LOAD_CLOSURE":
            essence.append(op.argval if isinstance(op.argval, frozenset) else repr(op.argval))
        elif op.opname.startswith(("BINARY_", "INPLACE_", "UNARY_", "COMPARE_")):
            essence.append((op.opname, op.argrepr))
    return essence
