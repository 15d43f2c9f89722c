"""Keeps torch.compile's disk cache from serving a backward that has since been edited.

That cache is keyed on the forward graph, where an operator is only a name. So the graph also gets a
call that does nothing, whose argument is a digest of the operator's source. Tracing removes it.
"""

import contextlib
import hashlib
import inspect
import linecache
from collections.abc import Callable
from typing import Any

from tilewright._torch import torch
from tilewright._torch_private import dynamo

torch.library.define(
    "tilewright::fingerprint", "(str digest) -> ()", tags=torch.Tag.pt2_compliant_tag
)
torch.library.impl("tilewright::fingerprint", "CompositeImplicitAutograd", lambda digest: None)


def digest_of(*functions: Callable[..., Any]) -> str:
    """Covers each function's whole file or notebook cell, and the numbers that it closes over."""
    parts: list[object] = []
    for function in map(inspect.unwrap, functions):
        if inspect.isfunction(function):
            code = function.__code__
            linecache.checkcache(code.co_filename)
            parts += [linecache.getlines(code.co_filename), code.co_code, code.co_names]
            values = list(code.co_consts)
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # not assigned yet
                    values.append(cell.cell_contents)
            parts += [value for value in values if isinstance(value, (int, float, str))]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def mark_graph(digest: str) -> None:
    if torch.compiler.is_dynamo_compiling() and not dynamo.is_exporting():
        torch.ops.tilewright.fingerprint.default(digest)
