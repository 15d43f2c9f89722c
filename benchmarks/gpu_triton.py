"""The pairs of `machine-code` timed on a GPU, with cuBLAS, FlashAttention and Liger beside them."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_kernels import queued_times
from benchmarks.harness import TOLERANCES, assert_near, print_header, print_row, sized, time_beside
from benchmarks.machine_code.pairs import Pair, product_pairs, results_of, streaming_pairs
from tilewright._timing import format_time

Peers = dict[str, tuple[str, Callable[..., object]]]  # by the start of a pair's label


def _flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)


def _liger() -> Peers:
    if not importlib.util.find_spec("liger_kernel"):
        return {}
    from liger_kernel.transformers import functional as liger

    return {
        "SwiGLU": ("Liger", lambda a, b, _: liger.liger_swiglu(a.view(-1, 4096), b.view(-1, 4096))),
        "softmax": ("Liger", lambda x, _: liger.liger_softmax(x)),
        "RMS norm": ("Liger", lambda x, w, _, eps: liger.liger_rms_norm(x, w, eps)),
        "layer norm": ("Liger", lambda x, w, b, _, eps: liger.liger_layer_norm(x, w, b, eps)),
    }


def _row(pair: Pair, libraries: Peers) -> None:
    assert_near(*results_of(pair), TOLERANCES[torch.bfloat16])
    others = [each for start, each in libraries.items() if pair.label.startswith(start)]
    calls = [pair.launch_ours, pair.peer, *(call for _, call in others)]
    ours, triton, *rest = queued_times([partial(call, *pair.arguments) for call in calls], 20)
    beside = [
        f"{name}: {time_beside(time, ours)}" for (name, _), time in zip(others, rest, strict=True)
    ]
    print_row(pair.label, format_time(ours), time_beside(triton, ours), "".join(beside))


def main() -> None:
    libraries = _liger() | {
        "product": ("cuBLAS", lambda a, b, c: torch.mm(a, b, out=c)),
        "causal attention": ("FlashAttention-2", _flash),
    }
    sizes = sized(4096, 128), torch.bfloat16, "cuda"
    print_header("bfloat16", "Tilewright", "Triton", "library")
    for pair in [*streaming_pairs(*sizes), *product_pairs(*sizes)]:
        _row(pair, libraries)
