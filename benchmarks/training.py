"""The whole stack: examples/whole_stack.py at its full size."""

from functools import partial

from torch import Tensor
from torch._inductor.cpu_vec_isa import pick_vec_isa

import whole_stack
from benchmarks.harness import (
    memory_beside,
    print_header,
    print_row,
    sized,
    small_pages,
    time_beside,
)
from benchmarks.transducer_peers import padded_joint, stock_rnnt_loss
from tilewright import ops

SIZE = sized(whole_stack.FULL, whole_stack.Size(1, 64, [(20, 5), (13, 3)], "0"))


def _stacked(sources: list[Tensor], query: Tensor, norm: Tensor, output_weight: Tensor) -> Tensor:
    return ops.attn_res_reference(sources, query, norm, output_weight=output_weight)


@small_pages()
def _train_stock() -> whole_stack.Result:
    joint = partial(padded_joint, stock_rnnt_loss)
    return whole_stack.train(
        SIZE, whole_stack.Run("", mix=_stacked, joint=joint, stock_heap=True), 2
    )


def transducer() -> None:
    if not pick_vec_isa():
        raise SystemExit("torch.compile finds no vector instructions here, so it is no fair peer")
    results = dict(whole_stack.runs(SIZE, steps=3, compiled=True))
    results["stock PyTorch"] = whole_stack.in_new_processes(1, _train_stock)[0]
    first, ours = results[whole_stack.FASTEST.label], results[whole_stack.OFFLOADED.label]
    print_header("A transducer's training step", "peak growth", "step")
    for label, result in results.items():
        memory = memory_beside(result.growth, ours.growth)
        print_row(label, memory, time_beside(result.seconds, ours.seconds))
    for label, result in results.items():
        distance = result.distance_from(first)
        assert distance <= whole_stack.LOSS_TOLERANCE, f"{label}: the losses differ by {distance}"
