"""The whole stack: examples/whole_stack.py at its full size."""

import whole_stack
from benchmarks.harness import print_header, print_row
from tilewright._timing import format_time


def transducer() -> None:
    print_header("A transducer's training step", "peak growth", "step")
    plain = None
    for label, result in whole_stack.runs(whole_stack.FULL, steps=3):
        plain = plain or result
        assert result.distance_from(plain) <= whole_stack.LOSS_TOLERANCE, "the losses differ"
        print_row(
            label,
            f"{result.growth / 2**20:.0f} MiB (1/{plain.growth / result.growth:.1f})",
            f"{format_time(result.seconds)} ({plain.seconds / result.seconds:.2f}x)",
        )
