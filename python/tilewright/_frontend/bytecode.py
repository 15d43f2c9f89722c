"""Compares the code that Python has loaded with the code that a file's text compiles to."""

import bisect
import dis
import itertools
from collections.abc import Iterator
from types import CodeType

# These depend on where a function's lines lie, or on what else was compiled with it.
_IGNORED = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "RESUME", "NOT_TAKEN")
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "CALL_METHOD": "CALL_FUNCTION"}
_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])
_PARAMETER_FLAGS = 0x04 | 0x08  # *args and **kwargs


def codes_within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from codes_within(constant)


def may_return_a_value(code: CodeType) -> bool:
    instructions = list(dis.get_instructions(code))
    return any(
        op.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None)
        for before, op in itertools.pairwise(instructions)
    )


def same_code(a: CodeType, b: CodeType) -> bool:
    return _normalised(a) == _normalised(b)


def only_adds_to(instrumented: CodeType, plain: CodeType) -> bool:
    """Whether `instrumented` has all of the operands and operators of `plain`, in order."""
    available = _operations(instrumented)
    return all(operation in available for operation in _operations(plain))


def _normalised(code: CodeType) -> list[object]:
    """The parameters and instructions of `code`, without line numbers and byte offsets."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    normalised: list[object] = [parameters, code.co_argcount, code.co_flags & _PARAMETER_FLAGS]
    instructions = [op for op in dis.get_instructions(code) if op.opname not in _IGNORED]
    offsets = [op.offset for op in instructions]
    for op in instructions:
        if isinstance(op.argval, CodeType):
            operand: object = _normalised(op.argval)
        elif op.opcode in _JUMPS:
            operand = bisect.bisect_left(offsets, op.argval)
        else:
            operand = _operand(code, op)
        normalised.append((_SYNONYMS.get(op.opname, op.opname), operand))
    return normalised


def _operand(code: CodeType, op: dis.Instruction) -> object:
    value = code.co_consts[op.arg] if op.opname == "KW_NAMES" and op.arg is not None else op.argval
    return value if isinstance(value, frozenset) else repr(value)


def _operations(code: CodeType) -> Iterator[object]:
    for op in dis.get_instructions(code):
        if isinstance(op.argval, CodeType):
            yield from _operations(op.argval)
        elif op.opname.startswith(("BINARY_", "INPLACE_", "UNARY_", "COMPARE_")):
            yield op.opname, op.argrepr
        elif op.opname.startswith(("LOAD_", "STORE_")) and op.argval is not None:
            names = op.argval if op.opname.count("_FAST") == 2 else [op.argval]
            yield from map(repr, names)
