"""Runs the benchmarks that are named, or all of them."""

import argparse
import platform
import subprocess
import sys

import torch
from torch._inductor.cpu_vec_isa import pick_vec_isa

from benchmarks import (
    accuracy,
    attn_res,
    checker,
    latency,
    offload,
    pipeline_runner,
    pipeline_search,
    throughput,
    training,
    transducer,
)
from tilewright import _core

BENCHMARKS = {
    "gelu": throughput.gelu,
    "rows": throughput.rows,
    "matmul": throughput.matmul,
    "staged": throughput.staged,
    "attn-res": attn_res.operator,
    "attn-res-stack": attn_res.stack,
    "attn-res-training": attn_res.training,
    "transducer": transducer.loss,
    "joint": transducer.joint,
    "transducer-memory": transducer.memory,
    "launch": latency.launch,
    "first-call": latency.first_call,
    "accuracy": accuracy.transcendentals,
    "checker": checker.softmax,
    "offload": offload.transformer_curve,
    "offload-gpt2": offload.pretrained,
    "pipeline-published": pipeline_search.published,
    "pipeline-uneven": pipeline_search.uneven,
    "pipeline-simulation": pipeline_search.simulation,
    "pipeline-overhead": pipeline_runner.overhead,
    "pipeline-prediction": pipeline_runner.prediction,
    "whole-stack": training.transducer,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join([*BENCHMARKS, "timeline"]))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--timeline", help="the path of the timeline's benchmark program")
    options = parser.parse_args()
    benchmarks = dict(BENCHMARKS)
    if options.timeline:
        benchmarks["timeline"] = lambda: subprocess.run([options.timeline], check=True)
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(benchmarks)}")
    # When its probe fails, torch.compile falls back to scalar code without a word.
    if not pick_vec_isa():
        parser.error("torch.compile finds no vector instructions here, so it would be no fair peer")

    if len(options.names) != 1:
        # One process each: the heap that a benchmark leaves changes the next one's page faults.
        settings = [f"--threads={options.threads}", f"--timeline={options.timeline or ''}"]
        for name in options.names or benchmarks:
            subprocess.run([sys.executable, "-m", "benchmarks", *settings, name], check=True)
        return

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    (name,) = options.names
    print(
        f"\n## {name}\n\n{platform.machine()}, {options.threads} threads; "
        f"Tilewright on {_core.cpu_target()}; "
        f"PyTorch {torch.__version__}, compiling for {str(pick_vec_isa()).split()[0]}\n",
        flush=True,
    )
    benchmarks[name]()


main()
