"""The operators that choose and index the windows of `ops.pruned`."""

import warnings

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._operator import operator
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dynamo
from tilewright.ops._executor import Executor
from tilewright.ops._transducer.arguments import beside
from tilewright.ops._transducer.lattice import whole_number


def _size_for(s_range: int, boundary: Tensor, columns: int) -> int:
    if (asked := whole_number("s_range", s_range)) < 1:
        raise ArgumentError(f"s_range is {asked}, but must be at least 1")
    labels, frames = ([], []) if boundary.is_meta else boundary[:, 2:].T.tolist()
    size = _core.transducer.window_size(asked, frames, labels, columns)
    if size > asked:
        warnings.warn(
            f"s_range is {asked}, which leaves a sample no path, so windows have {size} columns",
            stacklevel=2,
        )
    return size


size_for = dynamo.untraced(
    _size_for,
    "the size of the windows depends on the lengths in boundary, which cannot be traced; call "
    "get_rnnt_prune_ranges outside the compiled function, or compile without fullgraph=True",
)


def _run_choose(px: Tensor, py: Tensor, boundary: Tensor, ranges: Tensor) -> None:
    _core.transducer.write_windows(Executor(py), px, py, beside(py, boundary), ranges)


@operator(_run_choose)
def choose_windows(px: Tensor, py: Tensor, boundary: Tensor, size: int) -> Tensor:
    return py.new_empty(py.shape[0], py.shape[2], size, dtype=torch.int64)


def _run_rows(ranges: Tensor, columns: int, rows: Tensor) -> None:
    _core.transducer.write_window_rows(Executor(ranges), ranges, columns, rows)


@operator(_run_rows)
def window_rows(ranges: Tensor, columns: int) -> Tensor:
    """Where each cell's column lies in a batch whose samples have `columns` rows each."""
    return ranges.new_empty(ranges.shape, dtype=torch.int64)
