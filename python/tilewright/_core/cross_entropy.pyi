"""The fused head's driver and kernels. The headers in src/ops/cross_entropy describe them."""

from collections.abc import Callable

from torch import Tensor

from tilewright.ops._cross_entropy import Head, Options
from tilewright.ops._executor import Executor

def check_options(options: Options, /) -> None: ...
def run(
    executor: Executor,
    head: Head,
    classes: int,
    options: Options,
    workspace: int | None,
    loss: Tensor,
    gradients: tuple[Tensor | None, ...],
    /,
) -> None: ...

select_rows: Callable[..., None]
clear: Callable[..., None]
gather_rows: Callable[..., None]
score: Callable[..., None]
differentiate: Callable[..., None]
scatter_rows: Callable[..., None]
total: Callable[..., None]
