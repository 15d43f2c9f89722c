"""`tilewright demo`: kernels in the language, checked and timed, and then two models trained."""

import importlib.util
import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import tilewright as tw
from tilewright import _core
from tilewright._timing import format_time, median_times

GET_PYTORCH = "pip install 'tilewright[torch]'"

_KERNEL_TOLERANCE = 1e-5  # from float64, as a share of the largest result
_EPS = 1e-5
_STEPS = 3


@tw.kernel
def gelu(x: Any, y: Any) -> None:
    for i in tw.tiles(x.shape[0]):
        v = x[i]
        y[i] = v * tw.sigmoid(math.sqrt(8 / math.pi) * (v + 0.044715 * v * v * v))


@tw.kernel
def softmax(x: Any, y: Any) -> None:
    for rows in tw.tiles(x.shape[0]):
        v = x[rows, :]
        e = tw.exp(v - tw.max(v, axis=-1, keepdims=True))
        y[rows, :] = e / tw.sum(e, axis=-1, keepdims=True)


@tw.kernel
def layer_norm(x: Any, weight: Any, bias: Any, y: Any) -> None:
    for rows in tw.tiles(x.shape[0]):
        v = x[rows, :]
        centred = v - tw.mean(v, axis=-1, keepdims=True)
        scale = tw.rsqrt(tw.mean(centred * centred, axis=-1, keepdims=True) + _EPS)
        y[rows, :] = centred * scale * weight[:] + bias[:]


@tw.kernel
def matmul(a: Any, b: Any, c: Any) -> None:
    for i, j in tw.tiles(c.shape, (64, 64)):
        acc = tw.zeros((i, j), tw.float32)
        for k in tw.steps(a.shape[1], 128):
            acc += tw.dot(a[i, k], b[k, j])
        c[i, j] = acc


def _numpy_gelu(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _numpy_softmax(x: Any) -> Any:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _numpy_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + _EPS) * weight + bias


@dataclass(frozen=True)
class _Case:
    name: str
    kernel: tw.Kernel
    shapes: list[tuple[int, ...]]  # of the inputs; the output is like the first
    in_numpy: Callable[..., Any]
    in_torch: Callable[..., Any]  # given torch.nn.functional first
    bound_by_memory: bool = True  # if so, the time of a copy is a lower bound


_CASES = [
    _Case("tanh GELU", gelu, [(1 << 18,)], _numpy_gelu, lambda f, x: f.gelu(x, approximate="tanh")),
    _Case("softmax", softmax, [(1024, 1000)], _numpy_softmax, lambda f, x: f.softmax(x, -1)),
    _Case(
        "layer norm",
        layer_norm,
        [(1024, 768), (768,), (768,)],
        _numpy_layer_norm,
        lambda f, x, weight, bias: f.layer_norm(x, weight.shape, weight, bias, _EPS),
    ),
    _Case("matmul", matmul, [(512, 512), (512, 512)], np.matmul, lambda f, a, b: a @ b, False),
]


def _table(title: str, first: str, *others: str) -> Table:
    table = Table(first, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in others:
        table.add_column(heading, justify="right")
    return table


def _error_cell(error: float, right: bool) -> Text:
    return Text(f"{error:.0e}", "green") if right else Text(f"{error:.0e} WRONG", "bold red")


def _measure(case: _Case, torch: Any, table: Table) -> bool:
    """Adds a row to `table`, and says whether the kernel's result is right."""
    generator = np.random.default_rng(0)
    arrays = [generator.standard_normal(shape, np.float32) for shape in case.shapes]
    expected = case.in_numpy(*(array.astype(np.float64) for array in arrays))
    inputs: list[Any] = [torch.tensor(array) for array in arrays] if torch else arrays

    def ours() -> Any:
        output = (torch or np).empty_like(inputs[0])  # PyTorch allocates, so we do too
        case.kernel(*inputs, output)
        return output

    start = time.perf_counter()
    result = ours()
    first_call = time.perf_counter() - start
    error = np.abs(np.asarray(result) - expected).max() / np.abs(expected).max()
    right = bool(error <= _KERNEL_TOLERANCE)
    peers = [lambda: case.in_torch(torch.nn.functional, *inputs), inputs[0].clone] if torch else []
    our_time, *others = median_times([ours, *peers])
    cells = [format_time(first_call), format_time(our_time)]
    if torch:
        their_time, copy_time = others
        cells += [format_time(their_time), f"{their_time / our_time:.1f}x"]
        cells += [format_time(copy_time) if case.bound_by_memory else ""]
    table.add_row(case.name, "x".join(map(str, case.shapes[0])), _error_cell(error, right), *cells)
    return right


def _compare_kernels(console: Console, torch: Any) -> bool:
    # NumPy has no fused kernels and one thread, so it is not a fair comparison.
    peers = ("PyTorch", "gain", "a copy") if torch else ()
    table = _table(
        "Kernels in float32, with their error from float64",
        *("kernel", "shape", "error", "1st call", "ours", *peers),
    )
    with console.status("Compiling and timing"):
        are_right = [_measure(case, torch, table) for case in _CASES]
    console.print(table)
    return all(are_right)


def _compare_training(
    console: Console, title: str, runs: Iterable[tuple[str, Any]], count: int, tolerance: float
) -> bool:
    table = _table(title, "", "peak growth", "step", "first loss", "last loss", "difference")
    are_right, first = [], None
    with console.status("Training in PyTorch") as status:
        for label, result in runs:
            first = first or result
            distance = result.distance_from(first)
            are_right.append(distance <= tolerance)
            table.add_row(
                label,
                f"{result.growth / 2**20:.0f} MiB",
                format_time(result.seconds),
                *(f"{result.losses[step]:.2f}" for step in (0, -1)),
                _error_cell(distance, are_right[-1]),
            )
            status.update(f"Training: {len(are_right)} of {count} runs are done")
    console.print(table)
    return all(are_right)


def _train_models(console: Console) -> bool:
    """The build installs examples/whole_stack.py as `_whole_stack`."""
    example = importlib.import_module("tilewright._whole_stack")
    language = importlib.import_module("tilewright._demo_language_model")
    right, tolerance = True, example.LOSS_TOLERANCE
    if sys.platform == "linux":  # elsewhere `fit` cannot measure the process
        title = f"Training a language model; fit may add {language.GROWTH >> 20} MiB"
        right = _compare_training(
            console, title, language.runs(_STEPS), len(language.RUNS), tolerance
        )
    title = "Training a transducer: twice in tuned eager PyTorch, then with Tilewright"
    runs = example.runs(example.SMALL, _STEPS)
    return _compare_training(console, title, runs, len(example.RUNS), tolerance) and right


def run(console: Console) -> int:
    """Returns the exit status: 1 if a result is wrong."""
    # A launch asks for huge pages, so PyTorch's own kernels get them too. It reads this once.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    torch = None
    if importlib.util.find_spec("torch") is not None:
        torch = importlib.import_module("tilewright._torch").torch
    console.print(
        f"Tilewright {tw.__version__} on {_core.cpu_target()}, {_core.thread_count()} thread(s)\n"
    )
    right = _compare_kernels(console, torch)
    if torch:
        right &= _train_models(console)
    else:
        console.print(f"To compare with PyTorch and train a model: {GET_PYTORCH}", soft_wrap=True)
    if right:
        console.print("Every result is right.", style="green")
    else:
        console.print("A result is WRONG. Please report it, with `tilewright info`.", style="red")
    return 0 if right else 1
