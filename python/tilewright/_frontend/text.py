"""Values as they are printed: strings, with tiles between them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tilewright._core import Span, Tensor, Tile
from tilewright._frontend.errors import fail
from tilewright._frontend.frame import Trace
from tilewright._frontend.objects import in_python
from tilewright._frontend.values import Proxy, describe, is_traced, refuse_mixed


@dataclass(frozen=True, eq=False)
class TracedString(Proxy):
    """An f-string that holds run-time values."""

    noun = "text with run-time values in it"

    pieces: list[object]


def text_of(pieces: list[object]) -> str | TracedString:
    return TracedString(pieces) if is_traced(pieces) else "".join(map(str, pieces))


def pieces_of(trace: Trace, value: Any, convert: Callable[[Any], str] = str) -> list[object]:
    refuse_mixed(value)
    trace.heap.check(value)
    if not is_traced(value):
        return [in_python(trace, convert, value)]
    if isinstance(value, TracedString):
        return value.pieces if convert is str else ["'", *value.pieces, "'"]
    if isinstance(value, Tile | Tensor):
        return [value if isinstance(value, Tile) else value[...]]
    if isinstance(value, Span):
        return ["span(", value.start, ", ", value.stop, ")"]
    if type(value) is list:
        return ["[", *joined(trace, value, ", ", repr), "]"]
    if type(value) is tuple:
        return ["(", *joined(trace, value, ", ", repr), ",)" if len(value) == 1 else ")"]
    if type(value) is dict:
        labels = [f"{in_python(trace, repr, key)}: " for key in value]
        return ["{", *_labelled(trace, labels, value.values()), "}"]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        labels = [f"{name}=" for name in value._fields]
        return [f"{type(value).__name__}(", *_labelled(trace, labels, value), ")"]
    fail(f"a kernel cannot turn {describe(value)} into text")


def joined(
    trace: Trace, values: Iterable[object], separator: str, convert: Callable[[Any], str] = str
) -> list[object]:
    return [piece for each in values for piece in (separator, *pieces_of(trace, each, convert))][1:]


def _labelled(trace: Trace, labels: list[str], values: Iterable[object]) -> list[object]:
    pairs = zip(labels, values, strict=True)
    return joined(
        trace, (TracedString([label, *pieces_of(trace, v, repr)]) for label, v in pairs), ", "
    )
