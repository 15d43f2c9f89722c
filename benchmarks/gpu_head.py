"""A language model's head with its loss on a GPU, beside Liger if that is installed."""

from importlib.util import find_spec

import torch

from benchmarks.gpu_offload import peak_growth
from benchmarks.harness import (
    TOLERANCES,
    assert_near,
    fast_times,
    memory_beside,
    print_header,
    print_row,
    sized,
    time_beside,
)
from benchmarks.language_models import head_inputs, step, unfused
from tilewright import ops

SHAPES = sized([(4096, 4096, 128256), (16384, 4096, 128256), (8192, 768, 50257)], [(64, 16, 500)])


def main() -> None:
    torch.manual_seed(0)
    losses = {"`ops.linear_cross_entropy`": ops.linear_cross_entropy, "unfused": unfused}
    if find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        losses["Liger"] = lambda input, weight, target: liger(weight, input, target)
    for shape in SHAPES:
        inputs = head_inputs(*shape, device="cuda", dtype=torch.bfloat16)
        steps = [step(each, *inputs) for each in losses.values()]
        assert_near(steps[0](), steps[1](), TOLERANCES[torch.bfloat16])
        times = fast_times([lambda each=each: (each(), torch.cuda.synchronize()) for each in steps])
        peaks = [peak_growth(each) for each in steps]
        print_header(f"bfloat16, (tokens, H, V) = {shape}", "time", "peak growth")
        for name, time, peak in zip(losses, times, peaks, strict=True):
            print_row(name, time_beside(time, times[0]), memory_beside(peak, peaks[0]))
        print()


if __name__ == "__main__":
    main()
