"""`tw.fit`: peak memory and time of whole training steps, beside checkpointing and offload alone.

Each contender has a process of its own, and they take turns step by step.
"""

import ctypes
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tilewright as tw
import whole_stack
from benchmarks.harness import print_header, print_row, repeats, sized, timed
from benchmarks.offload import MIB, SMOLLM2
from tilewright import _core, offload
from whole_stack import peak_memory, reset_peak_memory, set_heap

SLOW_DISK = 50e6  # bytes a second

#: A model that returns its loss, and a function that makes a batch: a tiny one if given True.
Workload = tuple[nn.Module, Callable[[bool], tuple]]


class Layers(nn.Sequential):
    checkpointed = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        return x.square().mean()


class LanguageModel(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.train()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss


class Transducer(nn.ModuleList):
    def forward(self, features, labels, frames, counts):
        encoder, predictor, loss = self
        return loss(predictor(encoder(features, frames), labels), (labels, frames, counts))


def convolutions(checkpointed: bool) -> Workload:
    def block() -> nn.Module:
        return nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.SiLU())

    model = Layers(*(block() for _ in range(sized(24, 2))))
    model.checkpointed = checkpointed
    return model, lambda tiny: (torch.randn(8, 64, *[8 if tiny else sized(64, 32)] * 2),)


def transformer(checkpointed: bool) -> Workload:
    settings = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, **settings) for _ in range(sized(12, 1)))
    model = Layers(*layers)
    model.checkpointed = checkpointed
    return model, lambda tiny: (torch.randn(16, 4 if tiny else sized(256, 16), 256),)


def transducer(checkpointed: bool) -> Workload:
    size = replace(whole_stack.FULL, width=256, layers=sized(8, 1))
    run = replace(whole_stack.FASTEST, joint=tw.ops.joint_rnnt_loss, checkpointed=checkpointed)
    lengths = sized(size.lengths * 2, [(60, 9)] * 2)
    model = Transducer(whole_stack.modules(size, run))
    return model, lambda tiny: whole_stack.random_batch([(9, 3)] * 2 if tiny else lengths)


def smollm2(checkpointed: bool) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=sized(30, 1), **SMOLLM2))
    if checkpointed:
        model.activation_checkpointing_enable()
    classes, length = model.config.vocab_size, sized(1024, 32)
    return LanguageModel(model), lambda tiny: (torch.randint(classes, (2, 4 if tiny else length)),)


class Contender(NamedTuple):
    label: str
    growth: int | None = None  # the cap, above the memory before the first step; None is no fit
    recompute: bool = True
    disk: float = 0  # its bandwidth, if it is slowed
    checkpointed: bool = False
    tuned_heap: bool = False
    patched: bool = False


PLAIN = Contender("plain")
CHECKPOINTING = Contender("checkpointing, tuned heap", checkpointed=True, tuned_heap=True)
STOCK_CHECKPOINTING = Contender("checkpointing, stock heap", checkpointed=True)


class Step(NamedTuple):
    seconds: float
    growth: int  # over all steps so far
    digest: int  # of the weights
    predicted: float = 0
    moved: int = 0
    recomputed: int = 0
    report: str = ""


def _serve(pipe: Connection, workload: Callable[[bool], Workload], who: Contender, threads: int):
    """Runs a step whenever it is asked, and answers with a `Step`."""
    if who.tuned_heap:
        set_heap(gives_back=True)
    if who.disk:
        ctypes.CDLL(None).slow_disk_to(ctypes.c_double(who.disk))
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model, make_batch = workload(who.checkpointed)
    if who.patched:
        tw.patch(model.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    model(*make_batch(True)).backward()  # loads the libraries, and compiles the kernels
    optimizer.zero_grad()
    batch = make_batch(False)
    before = reset_peak_memory()
    fitted = None
    if who.growth is not None:
        fitted = tw.fit(model, before + who.growth, optimizer, recompute=who.recompute)
    while pipe.recv():
        start = time.perf_counter()
        model(*batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds, digest = time.perf_counter() - start, 0
        for parameter in model.parameters():
            digest = zlib.crc32(parameter.detach().numpy(), digest)
        step = Step(seconds, peak_memory() - before, digest)
        if fitted:
            report = fitted.report()
            step = step._replace(
                predicted=report.predicted_seconds or 0,
                moved=report.activations.bytes_moved + report.optimizer_state_moved,
                recomputed=report.activations.bytes_recomputed,
                report=repr(report),
            )
        pipe.send(step)


class Race:
    """The contenders for one workload."""

    def __init__(self, workload: Callable[[bool], Workload], untimed: int = 2) -> None:
        self.workload, self.untimed, self.pipes, self.steps = workload, untimed, {}, {}
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["torch._dynamo"])  # it is slow to import
        with tempfile.TemporaryDirectory() as folder:
            library, source = (
                Path(folder, "slow_disk.so"),
                Path(__file__).with_name("slow_disk.cpp"),
            )
            flags = "-std=c++20", "-shared", "-fPIC", "-o", library, source
            subprocess.run([*_core.compiler().split(), *flags], check=True)
            os.environ["LD_PRELOAD"] = str(library)
            first = self.context.Process()  # the others are forked from the server that this starts
            first.start()
            first.join()
            del os.environ["LD_PRELOAD"]

    def enter(self, who: Contender) -> int:
        """Runs the steps that are not timed, and returns their growth."""
        self.pipes[who], other_end = self.context.Pipe()
        arguments = other_end, self.workload, who, torch.get_num_threads()
        self.context.Process(target=_serve, args=arguments, daemon=True).start()
        other_end.close()
        self.steps[who] = []
        for _ in range(self.untimed):
            self.step(who)
        return self.steps[who][-1].growth

    def step(self, who: Contender) -> None:
        self.pipes[who].send(True)
        self.steps[who].append(self.pipes[who].recv())

    def finish(self, rounds: int) -> None:
        for _ in range(repeats(rounds)):
            for who in self.pipes:
                self.step(who)
        for pipe in self.pipes.values():
            pipe.send(False)
        self.print_table()

    def print_table(self) -> None:
        titles = "cap", "peak growth", "step", "prediction", "moved", "recomputed"
        print_header(self.workload.__name__, *titles)
        plain = statistics.median(step.seconds for step in self.steps[PLAIN][self.untimed :])
        digests = {}
        for who, steps in self.steps.items():
            seconds = statistics.median(step.seconds for step in steps[self.untimed :])
            last, is_fitted = steps[-1], who.growth is not None
            print_row(
                who.label,
                f"{who.growth / MIB:.0f} MiB" if is_fitted else "",
                f"{last.growth / MIB:.0f} MiB",
                f"{seconds:.2f} s ({seconds / plain:.2f}x)",
                f"{last.predicted / last.seconds - 1:+.0%}" if last.predicted else "",
                *(f"{size / MIB:.0f} MiB" * is_fitted for size in (last.moved, last.recomputed)),
            )
            # Checkpointing may add a shared tensor's gradients in another order.
            expected = digests.setdefault((who.patched, who.checkpointed), last.digest)
            assert last.digest == expected, f"{who.label} gives other weights"


def beside_checkpointing(
    workload: Callable[[bool], Workload], shares: Sequence[float] = ()
) -> None:
    """At checkpointing's own peak, and at these shares of plain training's."""
    race = Race(workload)
    plain, growth = race.enter(PLAIN), race.enter(CHECKPOINTING)
    race.enter(STOCK_CHECKPOINTING)
    race.enter(Contender("fit", growth))
    race.enter(Contender("fit, offload alone", growth, recompute=False))
    race.enter(Contender("fit, 50 MB/s", growth, disk=SLOW_DISK))
    for share in shares:
        race.enter(Contender(f"fit in {share:.0%} of plain", int(share * plain)))
    race.finish(4)


def small_models() -> None:
    beside_checkpointing(convolutions, [0.25, 4])
    beside_checkpointing(transformer)
    beside_checkpointing(transducer)


def language_model() -> None:
    race = Race(smollm2, untimed=1)
    race.enter(PLAIN)
    race.enter(CHECKPOINTING)
    race.enter(CHECKPOINTING._replace(label="patch and checkpointing", patched=True))
    race.enter(Contender("patch and fit", 800 * MIB, patched=True))
    race.finish(2)


def planning() -> None:
    """Layers of 16 activations each, most of which can be recomputed from the one before."""
    print_header("activations", "planning", "for each")
    for count in sized([1000, 10_000, 100_000], [100]):
        activations = [
            offload.Activation(
                (1 + i % 3) * MIB,
                i * 1e-3,
                (3 * count - 2 * i) * 1e-3,
                recompute=(1 + i % 5) * 2e-4 if i % 16 else None,
                sources=[i - 1] if i % 16 else [],
            )
            for i in range(count)
        ]
        limits = {"budget": count * MIB // 4, "bandwidth": "200MB/s"}
        seconds, _ = timed(lambda: offload.plan(activations, **limits))  # noqa: B023
        print_row(count, f"{seconds * 1e3:.0f} ms", f"{seconds / count * 1e6:.0f} µs")
