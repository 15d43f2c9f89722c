"""Turns a RecursionError into a KernelError that says what the user has nested too deeply."""

import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType

from tilewright import _core
from tilewright._errors import KernelError
from tilewright._frontend.branches import Conditional
from tilewright._frontend.calls import inline, run_function
from tilewright._frontend.expressions import Evaluator
from tilewright._frontend.iterators import TracedIter
from tilewright._frontend.liveness import Liveness
from tilewright._frontend.loop_statements import LoopExecutor
from tilewright._frontend.source import source_of

# Each pair is the subject of the message, and the cure.
_EXPRESSION = "this expression is", "assign its parts to names"
_BLOCKS = (
    "loops and branches (each elif and conditional expression is one) are",
    "write a long chain as early returns, or index a tensor instead",
)
_CALLS = "calls, which are all inlined, are", "use a loop"
_ITERATORS = "iterators over iterators are", "make some of them lists"
_SOURCE = "an expression in this function's file is", "assign its parts to names"
_DATA = "a value that is used here, or a recursion in its methods, is", "flatten it"
_CALLER = "the calls that lead to the kernel are", "launch the kernel outside that recursion"

# The functions through which the tracer passes once for each level of nesting.
_LEVELS: dict[CodeType, tuple[str, str]] = {
    Evaluator.value.__code__: _EXPRESSION,
    Conditional.__init__.__code__: _BLOCKS,
    LoopExecutor.run.__code__: _BLOCKS,
    Liveness.live_before.__code__: _BLOCKS,
    inline.__code__: _CALLS,
    TracedIter.__next__.__code__: _ITERATORS,
    TracedIter.with_inputs.__code__: _ITERATORS,
    source_of.__code__: _SOURCE,
}


@contextmanager
def explaining_depth(function: FunctionType) -> Iterator[None]:
    """On a RecursionError, reports the kind of nesting that took the most stack frames."""
    try:
        yield
    except RecursionError as error:
        limit = sys.getrecursionlimit()
        frames = Counter({_CALLER: len(traceback.extract_stack())})
        kind, since_level, is_located = _DATA, 0, False
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code in _LEVELS:
                frames[kind] += since_level
                kind, since_level = _LEVELS[frame.f_code], 0
            since_level += 1
            is_located |= frame.f_code is run_function.__code__
        # The rest of the limit went on a recursion inside the last level, perhaps one in C.
        frames[kind if kind is _SOURCE else _DATA] += limit - frames.total()
        (((subject, cure), _),) = frames.most_common(1)
        message = (
            f"{subject} nested too deeply for Python's recursion limit, which is {limit}; {cure}, "
            "or raise the limit with sys.setrecursionlimit"
        )
        code = function.__code__
        heading = f"{code.co_filename}:{code.co_firstlineno}: {message}"
        raise KernelError(_core.annotate(message) if is_located else heading) from None
