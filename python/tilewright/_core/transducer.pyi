"""The steps of a transducer loss. src/ops/transducer/kernels.h describes them."""

from collections.abc import Callable, Sequence

def arc_count(durations: int, big_blanks: int, /) -> int: ...
def checked_blank(
    classes: int,
    blank: int,
    durations: Sequence[int],
    big_blanks: Sequence[int],
    sigma: float,
    fastemit_lambda: float,
    clamp: float,
    /,
) -> int: ...

screen: Callable[..., None]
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
