"""What a case is, and how cases are checked and timed."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.harness import TOLERANCES, assert_near, fast_times, print_header, print_times, sized

Results = Tensor | tuple[Tensor, ...]


@dataclass
class Case:
    """`ours` and each of `peers` take the inputs. The quickest peer counts."""

    label: str
    inputs: Callable[[], Sequence[object]]
    ours: Callable[..., Results]
    peers: Sequence[Callable[..., Results]]


def size(full: int) -> int:
    return sized(full, min(full, 20))


def randn(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn([size(n) for n in shape]).to(dtype)


def filling(
    kernel: Callable[..., None], allocate: Callable[..., Tensor] = lambda x, *_: torch.empty_like(x)
) -> Callable[..., Tensor]:
    """A function that passes the kernel a new tensor as its last argument, and returns that."""

    def call(*inputs: object) -> Tensor:
        result = allocate(*inputs)
        kernel(*inputs, result)
        return result

    return call


def _gain(case: Case) -> float:
    inputs = case.inputs()
    calls = [lambda f=f: f(*inputs) for f in (case.ours, *case.peers)]
    found, *expected = ((r,) if isinstance(r, Tensor) else r for r in [call() for call in calls])
    for results in expected:
        assert_near(found, results, TOLERANCES.get(found[0].dtype, 1e-6))
    ours, *peers = fast_times(calls, seconds=0.15 * len(calls))
    print_times(case.label, [ours, min(peers)])
    return min(peers) / ours


def compare(cases: Iterable[Case]) -> list[float]:
    print_header("Kernel", "Tilewright", "PyTorch")
    words = os.environ.get("EVERYDAY", "").split(",")
    return [_gain(case) for case in cases if any(word in case.label for word in words)]
