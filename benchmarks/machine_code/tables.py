"""Static counts of our CUDA beside Triton's, for bfloat16 on sm_80. They are not speeds."""

from collections.abc import Callable, Sequence

import torch

from benchmarks.harness import print_header, print_row, sized
from benchmarks.machine_code.counts import MachineCode, ours, theirs
from benchmarks.machine_code.pairs import Pair, product_pairs, streaming_pairs


def _table(pairs: Sequence[Pair], title: str, count: Callable[[MachineCode], float]) -> None:
    print_header("Ours; Triton's", "registers", title, "shared bytes", "occupancy", "spilled bytes")
    for pair in sized(pairs, pairs[-1:]):
        a, b = ours(pair), theirs(pair)
        print_row(
            pair.label,
            f"{a.registers}; {b.registers} ({a.registers / b.registers:.2f}x)",
            f"{count(a):.4g}; {count(b):.4g} ({count(a) / count(b):.2f}x)",
            f"{a.shared_bytes}; {b.shared_bytes}",
            f"{a.occupancy:.0%}; {b.occupancy:.0%}",
            f"{a.stack_bytes}; {b.stack_bytes}",
        )


def static_counts() -> None:
    sizes = 4096, torch.bfloat16, "cpu"
    _table(streaming_pairs(*sizes), "instructions", lambda code: len(code.instructions))
    print()
    _table(
        product_pairs(*sizes),
        "instructions for each `mma`",
        lambda code: round(code.instructions_per_mma(), 2),
    )
