"""Activation offload on a GPU: peak memory and time of a training step, beside the alternatives."""

import contextlib

import torch
from torch.testing import assert_close

from benchmarks.harness import Call, fast_times, print_header, print_row, sized
from benchmarks.offload import CHECKPOINTING, LENGTH, MIB, transformer
from tilewright._timing import format_time
from tilewright.offload import Offloader

PEER = "save_on_cpu"
LAYERS = sized(12, 1)
BUDGETS = sized(["0", "16MiB", "32MiB", "64MiB", "128MiB", "256MiB", "512MiB"], ["0"])


def peak_growth(step: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def main() -> None:
    model, loss_of = transformer(False, LAYERS, "cuda")

    def step_in(block: contextlib.AbstractContextManager, checkpointed: bool = False) -> Call:
        def step() -> None:
            model.zero_grad(set_to_none=False)
            with block:
                loss = loss_of(checkpointed)
            loss.backward()
            torch.cuda.synchronize()

        return step

    ours = {f"budget {budget}": step_in(Offloader(budget)) for budget in BUDGETS}
    peer = step_in(torch.autograd.graph.save_on_cpu(pin_memory=True))
    plain, checkpointing = (step_in(contextlib.nullcontext(), each) for each in (False, True))
    steps = {"plain": plain, CHECKPOINTING: checkpointing, PEER: peer} | ours
    steps["plain"]()
    expected = [parameter.grad.clone() for parameter in model.parameters()]
    peaks = {}
    for name, step in steps.items():
        step()  # the first pins memory, and has no plan
        peaks[name] = peak_growth(step)
        # Attention's backward adds in no fixed order, so even plain steps differ.
        assert_close([parameter.grad for parameter in model.parameters()], expected)
    times = dict(zip(steps, fast_times(list(steps.values()), 10), strict=True))

    print_header(f"{LAYERS} layers, width 768, 4 x {LENGTH}", "peak growth", "step")
    for name in steps:
        print_row(
            name,
            f"{peaks[name] / MIB:.0f} MiB ({peaks[name] / peaks['plain']:.0%})",
            f"{format_time(times[name])} ({times[name] / times['plain']:.2f}x)",
        )
    for other in (CHECKPOINTING, PEER):
        is_met = any(peaks[name] <= peaks[other] and times[name] < times[other] for name in ours)
        verdict = "met" if is_met else "missed"
        print(f"\nThe target, faster than {other} in no more memory: {verdict}")
