"""Activation offload: peak memory and time of a training step, beside checkpointing.

Each contender has a process of its own, since one that has trained keeps the memory that it used.
They take turns step by step. `python -m benchmarks.offload --help` lists the settings.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import time
import zlib
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from benchmarks.harness import memory_beside, print_header, print_row, repeats, sized, time_beside
from tilewright.offload import Offloader
from whole_stack import peak_memory, reset_peak_memory, set_heap

LENGTH = sized(512, 32)
PLAIN, CHECKPOINTING = "plain", "checkpointing"
TUNED, STOCK = "tuned", "stock"  # heaps: the first gives freed blocks back
MIB = 1 << 20

# HuggingFaceTB/SmolLM2-135M's. Weights change neither time nor memory, so they are random.
SMOLLM2 = {
    "vocab_size": sized(49152, 1024),
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}

Workload = tuple[torch.nn.Module, Callable[..., torch.Tensor]]


def transformer(checkpointed: bool, layers: int = 12, device: str = "cpu") -> Workload:
    settings = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    model = torch.nn.ModuleList(
        torch.nn.TransformerEncoderLayer(768, 12, 3072, **settings) for _ in range(layers)
    ).to(device)
    inputs = torch.randn(4, LENGTH, 768, device=device)

    def loss(checkpointed: bool = checkpointed) -> torch.Tensor:
        x = inputs
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x)
        return x.square().mean()

    return model, loss


def gpt2(checkpointed: bool, layers: int = 12) -> Workload:
    """Without its head, and with dropout."""
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(n_layer=layers, vocab_size=1024, bos_token_id=0, eos_token_id=0)
    model, tokens = GPT2Model(config).train(), torch.randint(config.vocab_size, (2, LENGTH))
    if checkpointed:
        model.activation_checkpointing_enable()
    return model, lambda: model(tokens, use_cache=False).last_hidden_state.square().mean()


def smollm2_lora(checkpointed: bool, layers: int = 30) -> Workload:
    """With its head and its own loss, and adapters of rank 8 on every other linear layer."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    base = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **SMOLLM2))
    if checkpointed:
        base.activation_checkpointing_enable()
    # Adapters that start at zero would leave half of the gradients zero, and so unchecked.
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tokens = torch.randint(base.config.vocab_size, (2, LENGTH))
    return model.train(), lambda: model(tokens, labels=tokens, use_cache=False).loss


MODELS = {"transformer": transformer, "gpt2": gpt2, "lora": smollm2_lora}


class Contender(NamedTuple):
    method: str  # a budget, PLAIN or CHECKPOINTING
    heap: str


class Step(NamedTuple):
    seconds: float
    in_kernel: float  # processor seconds: page faults and I/O
    peak_growth: int  # over all steps so far
    digest: int  # of the gradients
    written: int
    waits: float


def _serve(pipe: Connection, name: str, layers: int | None, who: Contender, threads: int) -> None:
    """Runs a step whenever it is asked, and answers with a `Step`."""
    if who.heap == TUNED:
        set_heap(gives_back=True)
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model, loss_of = MODELS[name](who.method == CHECKPOINTING, *[layers] * bool(layers))
    offloads = who.method not in (PLAIN, CHECKPOINTING)
    block = Offloader(who.method) if offloads else contextlib.nullcontext()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)
    checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=False)  # it imports much
    before = reset_peak_memory()
    pipe.send(None)
    while pipe.recv():
        start, in_kernel = time.perf_counter(), os.times().system
        with block:
            loss = loss_of()
        loss.backward()
        seconds, in_kernel = time.perf_counter() - start, os.times().system - in_kernel
        digest = 0
        for parameter in trained:
            digest = zlib.crc32(parameter.grad.numpy(), digest)
        written, waits = 0, 0.0
        if offloads:
            report = block.report()
            written, waits = report.bytes_written, report.forward_wait + report.backward_wait
        pipe.send(Step(seconds, in_kernel, peak_memory() - before, digest, written, waits))


def _print_table(name: str, results: dict[Contender, list[Step]]) -> None:
    print_header(name, "heap", "peak growth", "step", "first step", "in kernel", "written", "waits")
    medians = {
        who: Step(*map(statistics.median, zip(*steps[1:], strict=True)))
        for who, steps in results.items()
    }
    first = next(iter(results))
    for who, steps in results.items():
        print_row(
            who.method if who.method in (PLAIN, CHECKPOINTING) else f"budget {who.method}",
            who.heap,
            memory_beside(steps[-1].peak_growth, results[first][-1].peak_growth),
            time_beside(medians[who].seconds, medians[first].seconds),
            f"{steps[0].seconds:.1f} s",
            f"{medians[who].in_kernel:.1f} s",
            f"{medians[who].written / MIB:.0f} MiB",
            f"{medians[who].waits:.2f} s",
        )
    for who, steps in results.items():
        assert steps[-1].digest == results[first][-1].digest, f"{who} gives other gradients"


def compare(name: str, ours: Sequence[Contender], layers: int | None, steps: int = 2) -> None:
    """The first step is shown apart, since it has no plan and touches new memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peft", "transformers.models.llama.modeling_llama"])
    peers = [Contender(each, heap) for each in (CHECKPOINTING, PLAIN) for heap in (TUNED, STOCK)]
    pipes = {}
    for who in [*ours, *peers]:
        pipes[who], other_end = context.Pipe()
        arguments = other_end, name, layers, who, torch.get_num_threads()
        context.Process(target=_serve, args=arguments, daemon=True).start()
        other_end.close()
    for pipe in pipes.values():
        pipe.recv()
    results = {who: [] for who in pipes}
    for _ in range(1 + repeats(steps)):
        for who, pipe in pipes.items():
            pipe.send(True)
            results[who].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    _print_table(name, results)


def gpt2_curve() -> None:
    budgets = sized(["64MiB", "0", "256MiB"], ["0"])
    compare("gpt2", [Contender(budget, STOCK) for budget in budgets], sized(None, 1))


def lora() -> None:
    compare("lora", [Contender(sized("64MiB", "0"), STOCK)], sized(None, 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("budgets", nargs="+")
    parser.add_argument("--heap", choices=(STOCK, TUNED), default=STOCK, help="the offloader's")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--steps", type=int, default=2, help="after the first")
    options = parser.parse_args()
    ours = [Contender(budget, options.heap) for budget in options.budgets]
    compare(options.model, ours, options.layers, options.steps)
