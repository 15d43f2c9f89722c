"""Lets an operator's functions take NamedTuples, so that a list of arguments is written once."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, get_type_hints

Result = TypeVar("Result")


def flat_arguments(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, with a positional parameter for each field of each NamedTuple that it takes.

    A custom op's schema has no structs, so `operator` must see the fields.
    """
    hints = get_type_hints(function)
    flat_hints: dict[str, Any] = {}
    structs: list[tuple[Any, int, int]] = []
    for name in inspect.signature(function).parameters:
        if hasattr(hints[name], "_fields"):
            start = len(flat_hints)
            flat_hints |= get_type_hints(hints[name])
            structs.insert(0, (hints[name], start, len(flat_hints)))
        else:
            flat_hints[name] = hints[name]

    @functools.wraps(function)
    def flat(*values: Any) -> Result:
        for struct, start, stop in structs:  # from last to first, so that positions stay valid
            values = (*values[:start], struct(*values[start:stop]), *values[stop:])
        return function(*values)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in flat_hints])
    flat.__signature__ = signature  # type: ignore[attr-defined]
    flat.__annotations__ = {**flat_hints, "return": hints["return"]}
    return flat
