"""Large inputs. Every contender allocates its result, except in matmul and staged."""

import functools
import itertools
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

import tilewright as tw
from benchmarks.given_outputs import attention, layer_norm, rms_norm, softmax
from benchmarks.given_outputs import gelu as gelu_plain
from benchmarks.given_outputs import matmul as matmul_kernel
from benchmarks.harness import (
    TOLERANCES,
    assert_near,
    compiled,
    fast_times,
    print_header,
    print_times,
    race,
    sized,
    slow_times,
    small_pages,
    type_name,
)
from gelu_staged import gelu_staged, plan
from tilewright import ops

DTYPES = sized((torch.float32, torch.bfloat16), (torch.bfloat16,))
EPS = 1e-5


def _count(n: int) -> str:
    return f"{n >> 20} Mi" if n >> 20 else f"{n >> 10} Ki"


def _gelu_case(dtype: torch.dtype, n: int) -> None:
    x = torch.randn(n).to(dtype)
    eager = functools.partial(F.gelu, approximate="tanh")
    peer = compiled(lambda x: F.gelu(x, approximate="tanh"), x)
    calls = [lambda: ops.gelu(x, "tanh"), lambda: peer(x), lambda: eager(x), x.clone]
    assert_close(calls[0](), eager(x))
    assert_near([peer(x)], [eager(x)], TOLERANCES[dtype])
    times = fast_times(calls)
    with small_pages():
        times += slow_times([lambda: eager(x)], rounds=5)
    print_times(f"{type_name(dtype)}, {_count(n)}", times)


def gelu() -> None:
    peers = "`torch.compile`", "eager", "floor: `clone`", "stock: small pages"
    print_header("tanh GELU", "`ops.gelu`", *peers)
    for dtype, power in itertools.product(DTYPES, sized((18, 22, 25), (12,))):
        _gelu_case(dtype, 1 << power)


def _rows_case(name: str, dtype: torch.dtype, shape: tuple[int, int]) -> float:
    x = torch.randn(shape).to(dtype)
    w, b = torch.randn(2, shape[1]).to(dtype)
    kernels: dict[str, tuple[Callable[[Tensor], None], Callable[..., Tensor]]] = {
        "softmax": (lambda y: softmax(x, y), lambda x, w, b: F.softmax(x, -1)),
        "layer norm": (
            lambda y: layer_norm(x, w, b, y, EPS),
            lambda x, w, b: F.layer_norm(x, shape[1:], w, b, EPS),
        ),
        "RMS norm": (
            lambda y: rms_norm(x, w, y, EPS),
            lambda x, w, b: F.rms_norm(x, shape[1:], w, EPS),
        ),
    }
    kernel, eager = kernels[name]
    peer = compiled(eager, x, w, b)

    def ours() -> Tensor:
        y = torch.empty_like(x)
        kernel(y)
        return y

    expected = eager(x.double(), w.double(), b.double()).to(dtype)
    assert_close(ours(), expected)
    assert_near([peer(x, w, b), eager(x, w, b)], [expected] * 2, TOLERANCES[dtype])
    label = f"{name}, {type_name(dtype)}, {shape[0]} x {shape[1]}"
    times = race(label, ours, lambda: peer(x, w, b), lambda: eager(x, w, b), x.clone)
    return min(times[1:3]) / times[0]


def rows() -> None:
    print_header("Row kernel", "Tilewright", "`torch.compile`", "eager", "floor: `clone`")
    shapes = sized([(4096, 768), (128, 32000)], [(8, 100)])
    cases = itertools.product(("softmax", "layer norm", "RMS norm"), DTYPES, shapes)
    gains = [_rows_case(*case) for case in cases]
    mean = statistics.geometric_mean(gains)
    print(
        f"\nAgainst the better peer: {mean:.2f}x in geometric mean, and {min(gains):.2f}x at worst."
    )


def _matmul_case(n: int) -> None:
    a, b, c = torch.randn(3, n, n)
    matmul_kernel(a, b, c)
    assert_close(c, (a.double() @ b.double()).float(), rtol=1e-5, atol=2e-4)
    race(f"matmul, {n} cubed", lambda: matmul_kernel(a, b, c), lambda: torch.matmul(a, b, out=c))


def matmul() -> None:
    print_header("float32", "Tilewright", "PyTorch")
    for n in sized((1024, 1000), (70,)):
        _matmul_case(n)
    tokens = sized(1024, 70)
    q, k, v, out = torch.randn(4, 8, tokens, 64)
    peer = functools.partial(
        F.scaled_dot_product_attention, q[None], k[None], v[None], is_causal=True
    )
    attention(q, k, v, out)
    assert_close(out, peer()[0])
    race(f"causal attention, 8 x {tokens} x 64", lambda: attention(q, k, v, out), peer)


def _staged_case(dtype: torch.dtype, n: int) -> None:
    x = torch.randn(n).to(dtype)
    y = torch.empty_like(x)
    tile, cores = plan(n, x.element_size(), tw.Device())
    calls = [lambda: gelu_plain(x, y), lambda: gelu_staged(x, y, tile, cores)]
    for call in calls:
        y.zero_()
        call()
        assert_close(y, F.gelu(x, approximate="tanh"))
    race(f"{type_name(dtype)}, {_count(n)}", *calls)


def staged() -> None:
    print_header("tanh GELU", "plain example", "staged example")
    for dtype, power in itertools.product(DTYPES, sized((22, 25), (14,))):
        _staged_case(dtype, 1 << power)
