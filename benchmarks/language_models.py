"""A language model's head with its loss, and a whole patched model, forward plus backward."""

import contextlib
import multiprocessing
import statistics
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from benchmarks.harness import (
    Call,
    assert_near,
    memory_beside,
    print_header,
    print_row,
    repeats,
    sized,
    slow_times,
    time_beside,
    timed,
)
from benchmarks.offload import smollm2_lora
from tilewright import ops
from tilewright.offload import Offloader
from whole_stack import peak_memory, reset_peak_memory, set_heap

TOKENS = sized(2048, 64)
HEADS = sized([(576, 49152), (768, 50257)], [(16, 500)])
CHUNKS = sized([256, 1024], [16])


def unfused(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(input, weight).float(), target)


def chunked(rows: int, input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows)
    return F.linear_cross_entropy(input, weight, target, options=options)


def head_inputs(tokens: int, width: int, classes: int, **kind: object) -> list[Tensor]:
    input, weight = (
        torch.randn(tokens, width, **kind),
        torch.randn(classes, width, **kind) / width**0.5,
    )
    target = torch.randint(classes, [tokens], device=input.device)
    return [input.requires_grad_(), weight.requires_grad_(), target]


def step(loss_of: Callable[..., Tensor], input: Tensor, weight: Tensor, target: Tensor) -> Call:
    def run() -> list[Tensor]:
        loss = loss_of(input, weight, target)
        return [loss.detach(), *torch.autograd.grad(loss, (input, weight))]

    return run


def bare_products(input: Tensor, weight: Tensor) -> Call:
    """Whole products, into memory that has been touched already."""
    x, w = input.detach(), weight.detach()
    z, dx, dw = x.new_zeros(len(x), len(w)), torch.zeros_like(x), torch.zeros_like(w)
    return lambda: (torch.mm(x, w.T, out=z), torch.mm(z, w, out=dx), torch.mm(z.T, x, out=dw))


def _peak_growth(call: Call) -> tuple[int, list[Tensor]]:
    set_heap(gives_back=True)
    before = reset_peak_memory()
    result = call()
    growth = peak_memory() - before
    set_heap(gives_back=False)
    return growth, result


def head() -> None:
    losses = {"`ops.linear_cross_entropy`": ops.linear_cross_entropy, "unfused": unfused}
    if hasattr(F, "linear_cross_entropy"):
        losses |= {f"`F.linear_cross_entropy`, {n} rows": partial(chunked, n) for n in CHUNKS}
    for each in losses.values():  # a first call compiles or imports
        step(each, *head_inputs(32, 8, 300))()
    for width, classes in HEADS:
        input, weight, target = head_inputs(TOKENS, width, classes)
        calls = {name: step(each, input, weight, target) for name, each in losses.items()}
        peaks, results = zip(*map(_peak_growth, calls.values()), strict=True)
        for result in results[1:]:
            assert_near(results[0], result, 1e-4)
        del results

        half = step(
            ops.linear_cross_entropy,
            input,
            weight,
            target.index_fill(0, torch.arange(0, TOKENS, 2), -100),
        )
        calls |= {
            "ours, half of the rows ignored": half,
            "floor: three products": bare_products(input, weight),
        }
        peaks += _peak_growth(half)[0], input.nbytes + weight.nbytes
        times = slow_times(list(calls.values()))
        print_header(f"H = {width}, V = {classes}", "time", "peak growth")
        for name, time, peak in zip(calls, times, peaks, strict=True):
            print_row(name, time_beside(time, times[0]), memory_beside(peak, peaks[0]))
        print()


def _serve(pipe: Connection, is_patched: bool, budget: str | None, threads: int) -> None:
    """Runs a step whenever it is asked. Without an offloader, the first has a tuned heap."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model, loss_of = smollm2_lora(False, sized(30, 1))
    if is_patched:
        tw.patch(model)
    block = Offloader(budget) if budget else contextlib.nullcontext()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)

    def run() -> None:
        with block:
            loss = loss_of()
        loss.backward()

    if not budget:
        set_heap(gives_back=True)
    before, peak = reset_peak_memory(), None
    pipe.send(None)
    while pipe.recv():
        seconds = timed(run)[0]
        if budget or peak is None:
            peak = peak_memory() - before
        if not budget:
            set_heap(gives_back=False)
        pipe.send((seconds, peak))
    pipe.send(torch.cat([parameter.grad.flatten() for parameter in trained]).numpy())


def patched_lora() -> None:
    """Each contender has a process of its own, and they take turns."""
    contenders = {
        "patched, budget 64MiB": (True, "64MiB"),
        "patched": (True, None),
        "stock model": (False, None),
    }
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peft", "transformers.models.llama.modeling_llama"])
    pipes = []
    for settings in contenders.values():
        ours, theirs = context.Pipe()
        arguments = theirs, *settings, torch.get_num_threads()
        context.Process(target=_serve, args=arguments, daemon=True).start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()

    def ask(more: bool) -> list:
        return [pipe.send(more) or pipe.recv() for pipe in pipes]

    rounds = [ask(True) for _ in range(1 + repeats(3))]
    *gradients, expected = map(torch.from_numpy, ask(False))
    assert_near(gradients, [expected] * len(gradients), 1e-4)
    times = [
        statistics.median(each[0] for each in steps[1:]) for steps in zip(*rounds, strict=True)
    ]
    print_header("SmolLM2 with LoRA", "peak growth", "step")
    for name, time, (_, peak) in zip(contenders, times, rounds[-1], strict=True):
        print_row(name, memory_beside(peak, rounds[-1][0][1]), time_beside(time, times[0]))
