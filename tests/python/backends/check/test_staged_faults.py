"""Mistakes in staged kernels: the checker points at them, and compiled code never strays."""

import contextlib
import re

import numpy as np
import pytest

import tilewright as tw
from backends.check.planted_faults import caught, ramp, zeros

LENGTH = 43
MISTAKES = []


def mistake(*found, compiled=None):
    """A kernel, what the checker says of it, and the compiled call's error unless it survives."""
    return lambda function: MISTAKES.append(
        pytest.param(tw.kernel(function), found, compiled, id=function.__name__)
    )


@mistake("element [0] of the scratch buffer of line N is read while a copy into it is in flight")
def read_before_the_copy_has_arrived(x, y):
    for share in tw.split(x.shape[0], 8, 2):
        buffer = tw.scratch(24, x.dtype)
        tw.copy_async(buffer, x.view(share))  # other
        y[share] = buffer[:]  # fault


@mistake("is read while a copy into it is in flight", "iteration 0:24 (line N), 0:8 (line N)")
def read_of_an_acquired_buffer_without_a_pop(x, y):
    for share in tw.split(x.shape[0], 8, 2):
        queue = tw.queue(8, x.dtype)
        for part in tw.steps(share, 8):
            slot = queue.acquire()
            tw.copy_async(slot, x.view(part))  # other
            y[part] = slot[:]  # fault
            queue.release(slot)


@mistake("is written while a copy out of it is in flight", "0:24 (line N), 8:16 (line N)")
def refilled_before_the_copy_has_left(x, y):
    for share in tw.split(x.shape[0], 8, 2):
        buffer = tw.scratch(8, x.dtype)
        for part in tw.steps(share, 8):
            buffer[:] = x[part]  # fault
            tw.copy_async(y.view(part), buffer)  # other


@mistake("is read while a copy into it is in flight")
def copied_out_before_it_has_arrived(x, y):
    for part in tw.tiles(x.shape[0], 8):
        buffer = tw.scratch(8, x.dtype)
        tw.copy_async(buffer, x.view(part))  # other
        tw.copy_async(y.view(part), buffer)  # fault


@mistake("y[3] is read while a copy into it is in flight")
def output_read_before_the_copy_has_arrived(x, y):
    buffer = tw.scratch(8, x.dtype)
    buffer[:] = x[:8]
    tw.copy_async(y.view(slice(0, 8)), buffer)  # other
    y[9] = y[3]  # fault


@mistake("y[3] is written while a copy out of it is in flight")
def source_changed_before_the_copy_has_left(x, y):
    buffer = tw.scratch(8, x.dtype)
    tw.copy_async(buffer, y.view(slice(0, 8)))  # other
    y[3] = x[3]  # fault


@mistake("buffer 0 of the queue of line N is used after push")
def used_after_push(x, y):
    for part in tw.tiles(x.shape[0], 8):
        queue = tw.queue(8, x.dtype)
        slot = queue.acquire()
        tw.copy_async(slot, x.view(part))
        queue.push(slot)  # other
        arrived = queue.pop()
        y[part] = slot[:]  # fault
        queue.release(arrived)


@mistake("buffer 0 of the queue of line N is used after release")
def used_after_release_and_the_next_acquire(x, y):
    for part in tw.tiles(x.shape[0], 8):
        queue = tw.queue(8, x.dtype, depth=1)
        old = queue.acquire()
        queue.release(old)  # other
        new = queue.acquire()
        old[:] = x[part]  # fault
        y[part] = new[: part.size]
        queue.release(new)


@mistake("is used after release", compiled="only a buffer that is held can be released")
def released_twice(x, y):
    queue = tw.queue(8, x.dtype)
    slot = queue.acquire()
    queue.release(slot)  # other
    queue.release(slot)  # fault


@mistake("is used after push", compiled="only a buffer that is held can be released")
def released_while_it_is_queued(x, y):
    queue = tw.queue(8, x.dtype)
    slot = queue.acquire()
    queue.push(slot)  # other
    queue.release(slot)  # fault


@mistake("is pushed a second time", compiled="only a buffer that is held from acquire")
def pushed_after_pop(x, y):
    queue = tw.queue(8, x.dtype)
    queue.push(queue.acquire())
    slot = queue.pop()  # other
    queue.push(slot)  # fault


@mistake(
    "deadlock: pop waits for a push to the queue of line N, which is empty",
    "buffer 0 was acquired on line N and not pushed or released; buffer 1 is free",
    compiled="deadlock: pop",
)
def pop_without_a_push(x, y):
    for part in tw.tiles(x.shape[0], 8):
        queue = tw.queue(8, x.dtype)
        tw.copy_async(queue.acquire(), x.view(part))
        y[part] = queue.pop()[:]  # fault


@mistake(
    "deadlock: acquire waits for buffer 0 of the queue of line N (depth 2) to be released",
    "in iteration 0:24 (line N), 16:24 (line N)",
    "buffer 0 was popped on line N and not released",
    compiled="deadlock: acquire",
)
def acquire_without_a_release(x, y):
    for share in tw.split(x.shape[0], 8, 2):
        queue = tw.queue(8, x.dtype)
        for part in tw.steps(share, 8):
            slot = queue.acquire()  # fault
            tw.copy_async(slot, x.view(part))
            queue.push(slot)
            y[part] = queue.pop()[:]  # other


@mistake("is never released: buffer 0 was popped on line N", "in iteration 40:43")
def never_released_in_the_tail(x, y):
    for part in tw.tiles(x.shape[0], 8):
        queue = tw.queue(8, x.dtype)
        queue.push(queue.acquire())
        slot = queue.pop()  # fault
        if part.size < 8:
            continue
        queue.release(slot)


@mistake("is never released: buffer 0 was pushed on line N and not popped")
def never_popped(x, y):
    queue = tw.queue(8, x.dtype)
    queue.push(queue.acquire())  # fault


@mistake("element [4] of the scratch buffer of line N is read before it is written")
def half_written(x, y):
    buffer = tw.scratch(8, x.dtype)
    buffer[:4] = x[:4]
    y[:8] = buffer[:]  # fault


@mistake("element [3] of the scratch buffer of line N is read before", "0:43 (line N), 40:43")
def padding_left_by_an_earlier_tile(x, y):
    for share in tw.split(x.shape[0], cores=1):
        buffer = tw.scratch(8, x.dtype)
        for part in tw.steps(share, 8):
            buffer[:] = x[part]
            y[part] = tw.sum(buffer[:8])  # fault


@mistake("element [0] of buffer 0 of the queue of line N is read before it is written")
def contents_do_not_outlive_a_release(x, y):
    queue = tw.queue(8, x.dtype, depth=1)
    slot = queue.acquire()
    slot[:] = x[:8]
    queue.release(slot)
    slot = queue.acquire()
    tw.copy_async(y.view(slice(0, 8)), slot)  # fault
    queue.release(slot)


@mistake("element [2] of the scratch buffer of line N is added to before it is written")
def added_to_before_it_is_cleared(x, y):
    counts = tw.scratch(8, x.dtype)
    tw.accumulate(counts, 2, x[0])  # fault
    y[0] = counts[2]


@mistake("a core has 262144 bytes, but needs 262148 (262144 for the queue of line N, 4 for the")
def over_capacity(x, y):
    for part in tw.tiles(x.shape[0], 8):
        tw.queue(32768, x.dtype, depth=2)
        buffer = tw.scratch(1, x.dtype)  # fault
        buffer[0] = 1
        y[part] = buffer[0]


@mistake("local memory is over capacity", compiled="memory")
def larger_than_any_memory(x, y):
    buffer = tw.scratch(2**46, x.dtype)  # fault
    buffer[x[0].to(tw.int64)] = 1
    y[0] = buffer[0]


@mistake("starts at x[10], which is 40 bytes in", "multiples of 32 bytes, in iteration 10:20")
def misaligned_in_the_tensor(x, y):
    for part in tw.tiles(x.shape[0], 10):
        buffer = tw.scratch(10, x.dtype)
        tw.copy_async(buffer, x.view(part))  # fault
        tw.barrier()
        y[part] = buffer[:]


@mistake("starts at element [1] of the scratch buffer of line N, which is 4 bytes in")
def misaligned_in_the_buffer(x, y):
    buffer = tw.scratch(9, x.dtype)
    buffer[:] = x[:9]
    tw.copy_async(y.view(slice(0, 8)), buffer.view(slice(1, 9)))  # fault


@mistake("24 elements along axis 0 do not fit in the scratch buffer", compiled="do not fit")
def a_copy_longer_than_its_buffer(x, y):
    for share in tw.split(x.shape[0], 8, 2):
        buffer = tw.scratch(8, x.dtype)
        tw.copy_async(buffer, x.view(share))  # fault
        tw.barrier()
        y[share] = buffer[:]


@mistake("a store at index [43] is out of range for y", compiled="out of range .* of y")
def a_whole_tile_copied_to_the_tail(x, y):
    for part in tw.tiles(x.shape[0], 8):
        buffer = tw.scratch(8, x.dtype)
        buffer[:] = 1
        tw.copy_async(y.view(tw.span(part.start, part.start + 8)), buffer)  # fault


@mistake("cannot copy shape", "valid extent = 8 but tile size = 3", compiled="cannot copy shape")
def a_full_buffer_copied_to_the_tail(x, y):
    for part in tw.tiles(x.shape[0], 8):
        queue = tw.queue(8, x.dtype)
        slot = queue.acquire()
        slot[:] = 1
        queue.push(slot)
        slot = queue.pop()
        tw.copy_async(y.view(part), slot)  # fault
        queue.release(slot)


@mistake("index [8] is out of range for buffer 0 of", compiled="index 8 is out of range for axis 0")
def an_index_that_reaches_the_next_buffer(x, y):
    queue = tw.queue(8, x.dtype)
    slot = queue.acquire()
    slot[x[8].to(tw.int64)] = 1  # fault
    y[0] = slot[0]
    queue.release(slot)


@mistake("split needs a positive align and cores, not 8 and 0", compiled="positive align and cores")
def no_cores(x, y):
    for share in tw.split(x.shape[0], 8, x.shape[0] // 64):  # fault
        y[share] = x[share]


@pytest.mark.parametrize(("kernel", "found", "compiled"), MISTAKES)
def test_the_checker_points_at_the_line(kernel, found, compiled):
    message = caught(kernel, ramp(LENGTH), zeros(LENGTH))
    for part in found:
        assert part in message


@pytest.mark.parametrize(("kernel", "found", "compiled"), MISTAKES)
def test_compiled_code_refuses_or_survives(kernel, found, compiled):
    memory = np.full((5, LENGTH), -7, np.float32)
    memory[1] = ramp(LENGTH)
    before = memory.copy()
    with pytest.raises(tw.Error, match=compiled) if compiled else contextlib.nullcontext():
        kernel(memory[1], memory[3])
    assert (np.delete(memory, 3, axis=0) == np.delete(before, 3, axis=0)).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: tw.queue(8, x.dtype, depth=0), "the depth of a queue is 1 to 64, not 0"),
        (lambda x: tw.queue(8, x.dtype, depth=x.shape[0]), "the depth of a queue"),
        (lambda x: tw.copy_async(x, x), "between a tensor and a scratch or queue buffer"),
        (lambda x: tw.copy_async(tw.scratch(8, x.dtype), x[:]), "write x.view(part) for x[part]"),
        (lambda x: tw.copy_async(tw.scratch(8, tw.int8), x), "a copy does not convert"),
        (lambda x: tw.copy_async(tw.scratch((8, 8), x.dtype), x), "cannot copy shape"),
        (lambda x: tw.copy_async(tw.scratch(8, x.dtype), x.view(tw.arange(8))), "no index tiles"),
        (lambda x: tw.exp(tw.scratch(8, x.dtype)), "not the scratch buffer of line"),
        (lambda x: tw.queue(8, x.dtype).push(x), "the queue that it came from"),
        (
            lambda x: tw.queue(8, x.dtype).release(tw.queue(8, x.dtype).acquire()),
            "the queue that it came from",
        ),
    ],
)
def test_mistakes_that_tracing_finds(body, message):
    @tw.kernel
    def staged(x):
        body(x)

    with pytest.raises(tw.KernelError, match=re.escape(message)):
        staged.check(ramp(8))


@pytest.mark.parametrize(
    "use",
    [
        lambda buffer, queue, x: buffer[0],
        lambda buffer, queue, x: tw.store(buffer, 0, 1),
        lambda buffer, queue, x: tw.copy_async(x, buffer),
        lambda buffer, queue, x: queue.acquire(),
    ],
)
def test_cores_cannot_share_local_memory(use):
    @tw.kernel
    def shared(x):
        buffer, queue = tw.scratch(8, x.dtype), tw.queue(8, x.dtype)
        tw.copy_async(buffer, x)
        for i in tw.grid(2):
            if i == 1:
                use(buffer, queue, x)

    with pytest.raises(tw.KernelError, match="scratch and queues belong to one core"):
        shared.check(ramp(8))
