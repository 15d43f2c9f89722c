"""Staged GELU: a kernel that moves its data itself.

On an accelerator, a core computes only on its small local memory, and separate engines copy data
in and out. With two buffers in each direction, the next tile arrives and the last one leaves while
this one is computed. `check` runs the kernel on a model of such a device, and draws that overlap.
"""

import argparse
import math
from pathlib import Path

import numpy as np

import tilewright as tw

LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = LINEAR * 0.044715


@tw.kernel
def gelu_staged(
    x: tw.Tensor, y: tw.Tensor, tile: tw.Const[int], cores: int, depth: tw.Const[int] = 2
) -> None:
    """y = gelu(x), in the tanh form, for vectors."""
    assert x.shape == y.shape, f"x has shape {x.shape}, but y has {y.shape}"
    for share in tw.split(x.shape[0], align=tile, cores=cores):
        inbound, outbound = tw.queue(tile, x.dtype, depth), tw.queue(tile, y.dtype, depth)
        work = tw.scratch(tile, tw.float64 if x.dtype == tw.float64 else tw.float32)
        for part in tw.steps(share, tile):
            slot = inbound.acquire()
            # The last part may be short. A buffer knows its valid extent, so nothing is padded.
            tw.copy_async(slot, x.view(part))
            inbound.push(slot)

            source, result = inbound.pop(), outbound.acquire()  # pop waits for the copy
            v = source[:]
            work[:] = v * v
            work[:] = CUBIC * work[:] + LINEAR
            work[:] = v * work[:]
            work[:] = tw.sigmoid(work[:])  # 0.5 (1 + tanh(u)) = sigmoid(2 u)
            result[:] = v * work[:]
            inbound.release(source)
            outbound.push(result)

            slot = outbound.pop()
            tw.copy_async(y.view(part), slot)
            outbound.release(slot)  # its next acquire waits for the copy


def plan(length: int, itemsize: int, device: tw.Device) -> tuple[int, int]:
    """The tile size and the core count for a vector of `length` elements."""
    smallest = math.lcm(device.copy_alignment, itemsize) // itemsize
    largest = device.local_bytes // (4 * itemsize + max(itemsize, 4))  # two queues and the scratch
    if largest < smallest:
        raise tw.ArgumentError(f"{device.local_bytes} local bytes cannot hold five aligned buffers")
    preferred = max(device.preferred_copy_bytes // itemsize, smallest)
    # A core is not worth starting for less than one preferred copy.
    cores = min(max(length // preferred, 1), device.cores)
    share = -(-length // cores)
    # Larger copies spread their latency thinner, but a core needs several for any to overlap.
    hides_latency = device.copy_latency * device.copy_bandwidth / itemsize
    wanted = min(max(min(hides_latency, share / 4), preferred), share)
    tile = smallest
    while tile < wanted and 2 * tile <= largest:  # few sizes, since each is a compilation
        tile *= 2
    return tile, cores


def main(pictures: Path | None = None) -> None:
    device = tw.Device(cores=8)
    x = np.linspace(-2, 2, 16384, dtype=np.float32)
    exact = x.astype(np.float64)
    golden = 0.5 * exact * (1 + np.tanh(math.sqrt(2 / math.pi) * (exact + 0.044715 * exact**3)))
    tile, cores = plan(x.size, x.itemsize, device)

    y = np.empty_like(x)
    gelu_staged(x, y, tile, cores)
    np.testing.assert_allclose(y, golden, rtol=1e-6, atol=1e-7)

    for depth in (1, 2):
        report = gelu_staged.check(x, y, tile, cores, depth, device=device, expect={"y": golden})
        print(f"depth {depth}, tiles of {tile} on {cores} cores\n{report}\n")
        if pictures:
            (pictures / f"gelu_staged_depth_{depth}.svg").write_text(report.svg(), encoding="utf-8")
    print(report.timeline())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=Path, help="a folder for the modelled timelines, as SVG")
    main(parser.parse_args().pictures)
