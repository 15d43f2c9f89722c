"""The transducer's drivers and kernels. The headers in src/ops/transducer describe them."""

from collections.abc import Callable, Sequence

from torch import Tensor, dtype

from tilewright.ops._executor import Executor
from tilewright.ops._transducer.lattice import LossOptions

_Pair = tuple[Tensor, Tensor]
_Interval = tuple[int, int]

def checked_blank(options: LossOptions, classes: int, /) -> int: ...
def allocate_lattice(
    executor: Executor, cells: Sequence[int], real: dtype, options: LossOptions, /
) -> list[Tensor]: ...
def rows_per_block(executor: Executor, row_bytes: int, workspace: int | None, /) -> int: ...
def rectangular_blocks(
    logit_lengths: list[int], target_lengths: list[int], frames: int, columns: int, rows: int, /
) -> list[tuple[int, _Interval, _Interval]]: ...
def allocate_simple(executor: Executor, shape: Sequence[int], real: dtype, /) -> list[Tensor]: ...
def window_size(asked: int, frames: list[int], labels: list[int], columns: int, /) -> int: ...
def write_windows(
    executor: Executor, px: Tensor, py: Tensor, boundary: Tensor, ranges: Tensor, /
) -> None: ...
def write_window_rows(
    executor: Executor, ranges: Tensor, columns: int, rows: Tensor, /
) -> None: ...

class BlockPosition:
    def __init__(
        self, firsts: Tensor, offsets: Tensor, row: int, first: int, stop: int, /
    ) -> None: ...

class LatticeDriver:
    classes: int
    def __init__(
        self, executor: Executor, options: LossOptions, classes: int, saved: Sequence[Tensor], /
    ) -> None: ...
    def forward(
        self, logits: Tensor, transcripts: list[Tensor], scores: Tensor, frames: Tensor | None, /
    ) -> None: ...
    def backward(self, logits: Tensor, grad_costs: Tensor, gradient: Tensor, /) -> None: ...
    def begin_blocks(self, transcripts: list[Tensor], /) -> _Pair: ...
    def forward_block(self, position: BlockPosition, logits: Tensor, bias: Tensor, /) -> None: ...
    def finish(self, scores: Tensor, frames: Tensor | None, /) -> None: ...
    def begin_backward(self, grad_costs: Tensor, /) -> _Pair: ...
    def backward_block(
        self, position: BlockPosition, logits: Tensor, bias: Tensor, backward: _Pair, /
    ) -> None: ...

class JointDriver:
    def __init__(
        self,
        lattice: LatticeDriver,
        network: Sequence[Tensor],
        activation: int,
        dropout: float,
        seed: int,
        workspace: int | None,
        /,
    ) -> None: ...
    def forward(
        self, transcripts: list[Tensor], scores: Tensor, frames: Tensor | None, /
    ) -> None: ...
    def backward(
        self, grad_costs: Tensor, skip_below: float, /, *gradients: Tensor | None
    ) -> None: ...

class SimpleDriver:
    def __init__(
        self,
        executor: Executor,
        options: LossOptions,
        logits: _Pair,
        lm_only_scale: float,
        am_only_scale: float,
        occupancies: _Pair,
        saved: Sequence[Tensor],
        /,
    ) -> None: ...
    def forward(
        self, caller: str, transcripts: list[Tensor], boundary: Tensor, costs: Tensor, /
    ) -> None: ...
    def backward(self, grad_costs: Tensor, grad_am: Tensor, grad_lm: Tensor, /) -> None: ...

load_samples: Callable[..., None]
refuse_bad_samples: Callable[..., None]
score: Callable[..., None]
sweep_forward: Callable[..., None]
sweep_backward: Callable[..., None]
gradient: Callable[..., None]
align: Callable[..., None]
choose_runs: Callable[..., None]
activate: Callable[..., None]
score_block: Callable[..., None]
gradient_block: Callable[..., None]
activate_backward: Callable[..., None]
forbid_arcs: Callable[..., None]
greedy_step: Callable[..., None]
normalise_rows: Callable[..., None]
sum_unigram: Callable[..., None]
score_simple: Callable[..., None]
copy_occupancies: Callable[..., None]
gradient_simple: Callable[..., None]
gradient_unigram: Callable[..., None]
choose_windows: Callable[..., None]
index_windows: Callable[..., None]
