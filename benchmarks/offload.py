"""Activation offload: peak memory and time of a training step, beside the alternatives.

Each contender has a process of its own, since one that has trained keeps the memory that it used.
They take turns step by step. `python -m benchmarks.offload --help` lists the settings.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import statistics
import time
import zlib
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from benchmarks.harness import print_header, print_row, process_bytes
from tilewright.offload import Offloader

BATCH, LENGTH, WIDTH, HEADS = 4, 512, 768, 12
PLAIN, CHECKPOINTING = "plain", "checkpointing"
MIB = 1 << 20

Workload = tuple[torch.nn.Module, Callable[[], torch.Tensor]]


def transformer(layers: int, checkpointed: bool, device: str = "cpu") -> Workload:
    settings = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    model = torch.nn.ModuleList(
        torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, **settings) for _ in range(layers)
    ).to(device)
    inputs = torch.randn(BATCH, LENGTH, WIDTH, device=device)

    def loss() -> torch.Tensor:
        x = inputs
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x)
        return x.square().mean()

    return model, loss


def gpt2(layers: int, checkpointed: bool) -> Workload:
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = AutoModel.from_pretrained("openai-community/gpt2", n_layer=layers).train()
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH))
    return model, lambda: model(tokens, use_cache=False).last_hidden_state.square().mean()


MODELS = {"transformer": transformer, "gpt2": gpt2}


class Step(NamedTuple):
    seconds: float
    in_kernel: float  # processor seconds: page faults and I/O
    peak_growth: int  # over all steps so far
    digest: int  # of the gradients
    written: int
    waits: float


def _serve(pipe: Connection, name: str, layers: int, method: str, threads: int) -> None:
    """Runs a step whenever it is asked, and answers with a `Step`."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model, loss_of = MODELS[name](layers, method == CHECKPOINTING)
    block = contextlib.nullcontext() if method in (PLAIN, CHECKPOINTING) else Offloader(method)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # or it may still be an unread file
        parameter.grad = torch.zeros_like(parameter)
    checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=False)  # it imports much
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = process_bytes("VmRSS")
    pipe.send(None)
    while pipe.recv():
        start, in_kernel = time.perf_counter(), os.times().system
        with block:
            loss = loss_of()
        loss.backward()
        seconds, in_kernel = time.perf_counter() - start, os.times().system - in_kernel
        digest = 0
        for parameter in model.parameters():
            digest = zlib.crc32(parameter.grad.numpy(), digest)
        written, waits = 0, 0.0
        if isinstance(block, Offloader):
            report = block.report()
            written, waits = report.bytes_written, report.forward_wait + report.backward_wait
        pipe.send(Step(seconds, in_kernel, process_bytes("VmHWM") - before, digest, written, waits))


def _print_table(name: str, results: dict[str, list[Step]]) -> None:
    """Ratios are taken within each round, since a machine's speed drifts."""
    print_header(
        name, "peak growth", "step", "over plain", "first step", "in kernel", "written", "waits"
    )
    plain = results[PLAIN]
    for method, steps in results.items():
        first, *ratios = (a.seconds / b.seconds for a, b in zip(steps, plain, strict=True))
        median = Step(*map(statistics.median, zip(*steps[1:], strict=True)))
        growth = steps[-1].peak_growth
        assert steps[-1].digest == plain[-1].digest, f"{method} gives other gradients"
        print_row(
            method if method in (PLAIN, CHECKPOINTING) else f"budget {method}",
            f"{growth / MIB:.0f} MiB ({growth / plain[-1].peak_growth:.0%})",
            f"{median.seconds:.1f} s",
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{first:.2f}x",
            f"{median.in_kernel:.1f} s",
            f"{median.written / MIB:.0f} MiB",
            f"{median.waits:.2f} s",
        )


def compare(name: str, methods: Sequence[str], layers: int = 12, steps: int = 3) -> None:
    """The first step is shown apart, since it has no plan and touches new memory."""
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for method in [PLAIN, *methods]:
        pipes[method], other_end = context.Pipe()
        arguments = other_end, name, layers, method, torch.get_num_threads()
        context.Process(target=_serve, args=arguments, daemon=True).start()
        other_end.close()
    for pipe in pipes.values():
        pipe.recv()
    results = {method: [] for method in pipes}
    for _ in range(1 + steps):
        for method, pipe in pipes.items():
            pipe.send(True)
            results[method].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    _print_table(name, results)


def transformer_curve() -> None:
    compare("transformer", ["0", "32MiB", "128MiB", "512MiB", CHECKPOINTING])


def pretrained() -> None:
    compare("gpt2", ["256MiB", CHECKPOINTING])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("methods", nargs="+", help=f"budgets, or {CHECKPOINTING}")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=3, help="after the first")
    options = parser.parse_args()
    compare(options.model, options.methods, options.layers, options.steps)
