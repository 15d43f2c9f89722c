"""Runs the benchmarks that are named, or all of them, and prints Markdown."""

import argparse
import os
import subprocess
import sys
import time

from benchmarks import MODE

# Each one's function, and the seconds that it takes on two slow cores.
BENCHMARKS = {
    "whole-stack": ("training.transducer", 290),
    "transducer": ("transducer.loss", 105),
    "joint": ("transducer.joint", 135),
    "parakeet": ("transducer.parakeet", 180),
    "pruned": ("pruned.training_step", 60),
    "head": ("language_models.head", 145),
    "patch": ("language_models.patched_lora", 95),
    "attn-res": ("attn_res.operator", 120),
    "attn-res-stack": ("attn_res.stack", 30),
    "attn-res-training": ("attn_res.training", 45),
    "offload-gpt2": ("offload.gpt2_curve", 320),
    "offload-lora": ("offload.lora", 275),
    "fit-smollm2": ("fit.language_model", 600),
    "fit-small": ("fit.small_models", 480),
    "fit-planning": ("fit.planning", 20),
    "everyday": ("everyday.kernels", 90),
    "products": ("everyday.products.transposes", 180),
    "ordering": ("ordering.kernels", 30),
    "gradients": ("gradients.row_kernels", 90),
    "gradient-loops": ("gradients.loops", 40),
    "gradient-latency": ("gradients.latency", 20),
    "gelu": ("throughput.gelu", 50),
    "rows": ("throughput.rows", 65),
    "matmul": ("throughput.matmul", 10),
    "halide": ("beside_halide.pipelines", 20),
    "staged": ("throughput.staged", 20),
    "machine-code": ("machine_code.tables.static_counts", 90),
    "launch": ("latency.launch", 5),
    "first-call": ("latency.first_call", 80),
    "checker": ("checker.softmax", 20),
    "pipeline-overhead": ("pipeline_runner.overhead", 50),
    "pipeline-prediction": ("pipeline_runner.prediction", 100),
    "pipeline-auto": ("pipeline_auto.smollm", 150),
    "pipeline-partition": ("pipeline_search.partition", 10),
    "pipeline-published": ("pipeline_search.published", 25),
    "pipeline-uneven": ("pipeline_search.uneven", 20),
    "pipeline-simulation": ("pipeline_search.simulation", 35),
    "accuracy": ("accuracy.transcendentals", 60),
}


def _call(function: str, threads: int) -> list[str]:
    """One process each: the heap that a benchmark leaves changes the next one's page faults."""
    program = f"from benchmarks.harness import run; run({function!r}, {threads})"
    return [sys.executable, "-u", "-c", program]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    listed = ", ".join(f"{name} ({seconds} s)" for name, (_, seconds) in BENCHMARKS.items())
    parser.add_argument("names", nargs="*", help=f"{listed}, timeline")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--timeline", help="the path of the timeline's benchmark program")
    modes = parser.add_mutually_exclusive_group()
    for mode, summary in (
        ("quick", "tiny sizes and one round, to see that they work"),
        ("once", "full sizes and one round, which also fills the compilers' caches"),
    ):
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=summary)
    options = parser.parse_args()
    if options.threads < 1:
        parser.error("--threads must be positive")
    commands = {name: _call(each, options.threads) for name, (each, _) in BENCHMARKS.items()}
    if options.timeline:
        commands["timeline"] = [options.timeline, *["10000"] * (options.mode == "quick")]
    if unknown := set(options.names) - set(commands):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(commands)}")
    if options.mode:
        os.environ[MODE] = options.mode
        print(f"With --{options.mode} the results are checked, but the times mean nothing.\n")

    if subprocess.call(_call("harness.describe_machine", options.threads)):
        return 1
    failed = []
    for name in options.names or commands:
        print(f"\n## {name}\n", flush=True)
        start = time.monotonic()
        # Triton reads this when it is imported, which PyTorch may do first.
        interprets = {"TRITON_INTERPRET": str(int(name == "checker"))}
        if status := subprocess.call(commands[name], env=os.environ | interprets):
            failed.append(name)
        ending = "FAILED after" if status else "took"
        print(f"\n<!-- {name} {ending} {time.monotonic() - start:.0f} s -->", flush=True)
    if failed:
        print(f"\nFailed: {' '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
