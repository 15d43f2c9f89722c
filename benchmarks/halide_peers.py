"""Hand-scheduled Halide pipelines on contiguous float32 tensors.

Each function compiles for the shapes that it is given, and returns a call that allocates a result
and fills it. Halide lists axes innermost first, so `f[x, y]` is PyTorch's `f[y, x]`.
"""

import os
from collections.abc import Callable, Sequence

import halide as hl
import torch
from torch import Tensor

Call = Callable[[], Tensor]

TARGET = hl.Target("host-no_asserts-no_bounds_query")
LANES = TARGET.natural_vector_size(hl.Float(32))

x, y, xi, yi, xo, yo, part = map(hl.Var, ("x", "y", "xi", "yi", "xo", "yo", "part"))


def _specialise(image: hl.OutputImageParam, shape: Sequence[int]) -> None:
    stride = 1
    for axis, extent in enumerate(reversed(shape)):
        image.dim(axis).set_bounds(0, extent).set_stride(stride)
        stride *= extent
    image.set_host_alignment(64)  # as PyTorch allocates


def _image(tensor: Tensor) -> hl.ImageParam:
    image = hl.ImageParam(hl.Float(32), tensor.ndim)
    _specialise(image, tensor.shape)
    return image


def _compile(out: hl.Func, shape: Sequence[int], *inputs: tuple[hl.ImageParam, Tensor]) -> Call:
    os.environ["HL_NUM_THREADS"] = str(torch.get_num_threads())  # read at the first parallel loop
    _specialise(out.output_buffer(), shape)
    pipeline = out.compile_to_callable([image for image, _ in inputs], TARGET)
    buffers = [hl.Buffer(tensor.numpy()) for _, tensor in inputs]

    def call() -> Tensor:
        result = torch.empty(shape)
        pipeline(*buffers, result.numpy())
        return result

    return call


def transpose(a: Tensor) -> Call:
    image, out = _image(a), hl.Func()
    out[x, y] = image[y, x]

    # Blocks of 8 x 8 are loaded by rows, shuffled in registers, and stored by rows.
    out.tile(x, y, xo, yo, x, y, 256, 256).parallel(yo)
    out.tile(x, y, xi, yi, 8, 8).vectorize(xi).unroll(yi)
    loaded = image.in_(out)
    shuffled = loaded.in_(out).reorder_storage(hl._1, hl._0)
    for block in (loaded, shuffled):
        block.compute_at(out, x).vectorize(hl._0).unroll(hl._1)
    return _compile(out, a.shape[::-1], (image, a))


def softmax(a: Tensor) -> Call:
    image, k = _image(a), hl.RDom([(0, a.shape[1])])
    highest, e, total, scale, out = (hl.Func() for _ in range(5))
    highest[y] = hl.Float(32).min()
    highest[y] = hl.max(highest[y], image[k.x, y])
    e[x, y] = hl.exp(image[x, y] - highest[y])
    total[y] = 0.0
    total[y] += e[k.x, y]
    scale[y] = 1 / total[y]
    out[x, y] = e[x, y] * scale[y]

    # A row at a time, and each reduction in four vectors of accumulators.
    width = 4 * LANES
    out.split(y, yo, y, 32).parallel(yo).vectorize(x, width)
    e.compute_at(out, y).store_in(hl.MemoryType.Stack).vectorize(x, width)
    scale.compute_at(out, y)
    for reduction in (highest, total):
        step, lane = hl.RVar(), hl.RVar()
        partial = reduction.update().split(k.x, step, lane, width).rfactor(lane, part)
        partial.compute_at(out, y).vectorize(part).update().vectorize(part)
        reduction.compute_at(out, y).update().atomic().vectorize(lane)
    return _compile(out, a.shape, (image, a))


def column_sums(a: Tensor) -> Call:
    image, k, out = _image(a), hl.RDom([(0, a.shape[0])]), hl.Func()
    out[x] = 0.0
    out[x] += image[x, k.x]

    # Each task sums a band of whole rows, eight at a time, so it reads memory in order.
    band, rows, step, row = (hl.RVar() for _ in range(4))
    partial = out.update().split(k.x, band, rows, a.shape[0] // 8).rfactor(band, part)
    partial.compute_root().vectorize(x, LANES)
    sums = partial.update().split(x, x, xi, LANES).split(rows, step, row, 8)
    sums.reorder(xi, row, x, step, part).vectorize(xi).unroll(row).parallel(part)
    out.vectorize(x, LANES).update().vectorize(x, LANES)
    return _compile(out, a.shape[1:], (image, a))


def box_blur(a: Tensor) -> Call:
    image, across, out = _image(a), hl.Func(), hl.Func()
    across[x, y] = image[x, y] + image[x + 1, y] + image[x + 2, y]
    out[x, y] = (across[x, y] + across[x, y + 1] + across[x, y + 2]) / 9

    # Unrolled rows share their sums in registers, which beats a sliding window in memory.
    out.split(y, yo, y, 64).parallel(yo).tile(x, y, xi, yi, LANES, 8).vectorize(xi).unroll(yi)
    return _compile(out, [extent - 2 for extent in a.shape], (image, a))


def matmul(a: Tensor, b: Tensor) -> Call:
    left, right, k = _image(a), _image(b), hl.RDom([(0, a.shape[1])])
    width, height = 2 * LANES, 12 if LANES == 16 else 6  # sums in three quarters of the registers
    panel, total, out = (hl.Func() for _ in range(3))
    panel[xi, y, xo] = right[xo * width + xi, y]
    total[x, y] = 0.0
    total[x, y] += left[k.x, y] * panel[x % width, k.x, x // width]
    out[x, y] = total[x, y]

    # Each task packs one panel of `b`, and multiplies all of `a` by it.
    out.tile(x, y, xo, yo, xi, yi, width, height).reorder(yo, xo).parallel(xo)
    out.vectorize(xi, LANES).unroll(xi).unroll(yi)
    panel.compute_at(out, xo).vectorize(xi)
    for stage in (total.compute_at(out, yo), total.update().reorder(x, y, k.x)):
        stage.vectorize(x, LANES).unroll(x).unroll(y)
    return _compile(out, (a.shape[0], b.shape[1]), (left, a), (right, b))
