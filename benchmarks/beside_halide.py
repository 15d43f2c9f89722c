"""The obvious kernel beside a hand-scheduled Halide pipeline. Both allocate their result."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from benchmarks.given_outputs import matmul, softmax
from benchmarks.harness import (
    Call,
    assert_near,
    print_header,
    print_times,
    repeats,
    sized,
    slow_times,
)

SETTLING = sized(0.05, 0)  # seconds, after which an idle pool of threads has stopped spinning


@tw.kernel
def transpose(x: tw.Tensor, y: tw.Tensor) -> None:
    for i, j in tw.tiles(x.shape):
        y[j, i] = x[i, j].T


@tw.kernel
def column_sums(x: tw.Tensor, y: tw.Tensor) -> None:
    for j in tw.tiles(x.shape[1]):
        y[j] = tw.sum(x[:, j], axis=0)


@tw.kernel
def box_blur(x: tw.Tensor, y: tw.Tensor) -> None:
    for i, j in tw.tiles(y.shape):
        y[i, j] = sum(x[i + down, j + right] for down in range(3) for right in range(3)) / 9


def _times_apart(calls: Sequence[Call]) -> list[float]:
    """Medians. The contenders have a pool of threads each, which spins for a while after a call.

    So a turn waits for the other's pool to sleep, and wakes its own before the clock starts.
    """

    def turn(call: Call) -> float:
        time.sleep(SETTLING)
        call()
        return slow_times([call], rounds=9)[0]

    samples = [[turn(call) for call in calls] for _ in range(repeats(7))]
    return [statistics.median(each) for each in zip(*samples, strict=True)]


def _case(
    name: str,
    kernel: Callable[..., None],
    schedule: Callable[..., Call],
    definition: Callable[..., Tensor],
    *shapes: tuple[int, int],
) -> None:
    inputs = [torch.randn(shape) for shape in shapes]
    expected = definition(*(x.double() for x in inputs))

    def ours() -> Tensor:
        y = torch.empty(expected.shape)
        kernel(*inputs, y)
        return y

    peer = schedule(*inputs)
    assert_near([ours(), peer()], [expected] * 2, 1e-5)
    print_times(f"{name}, {shapes[0][0]} x {shapes[0][1]}", _times_apart([ours, peer]))


def pipelines() -> None:
    print_header("float32", "Tilewright", "Halide")
    if not importlib.util.find_spec("halide"):
        print("\nHalide is not installed: `pip install --group halide`")
        return
    from benchmarks import halide_peers as peers

    def blurred(x: Tensor) -> Tensor:
        return F.avg_pool2d(x[None], 3, stride=1)[0]

    small, medium, large = sized((1024, 2048, 4096), (128, 128, 256))
    _case("transpose", transpose, peers.transpose, torch.t, (large, large))
    _case("softmax", softmax, peers.softmax, lambda x: x.softmax(1), (large, small))
    _case("column sums", column_sums, peers.column_sums, lambda x: x.sum(0), (large, large))
    _case("3 x 3 box blur", box_blur, peers.box_blur, blurred, (medium, medium))
    _case("matmul", matmul, peers.matmul, torch.matmul, (small, small), (small, small))
