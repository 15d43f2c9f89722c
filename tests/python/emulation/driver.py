"""The double of the driver, as tests see it."""

import contextlib
import ctypes
import functools
import os
import sys

from emulation import compiler
from emulation.libraries import DRIVER, load


class EmulationError(AssertionError):
    """A misuse of the driver, or a fault in an emulated kernel."""


@functools.cache
def is_available():
    """The double cannot take the place of a driver that the process has loaded, or could load."""
    if sys.platform != "linux":
        return False
    try:
        return hasattr(ctypes.CDLL(DRIVER, os.RTLD_LAZY), "double_set")
    except OSError:
        return True


class Double:
    """See tests/cuda/double.h. Streams are integers, and 0 is the default one."""

    def __init__(self):
        self._library = load(DRIVER)
        for name in ("double_set", "double_count"):
            getattr(self._library, name).restype = ctypes.c_long
        self._library.double_complaint.restype = ctypes.c_char_p
        self._changed = {}
        self.current_stream = 0  # the stream that the tensors of `on_gpu` report as current
        self.kept = []  # keeps tensors alive, as a stream-ordered allocator would
        compiler.install()

    def set(self, name, value):
        earlier = self._library.double_set(name.encode(), ctypes.c_long(value))
        self._changed.setdefault(name, earlier)

    def count(self, name):
        return self._library.double_count(name.encode())

    def declare(self, begin, end):
        self._library.double_declare(ctypes.c_void_p(begin), ctypes.c_void_p(end))

    def check(self):
        """Raises the error that the double has recorded, if any."""
        if complaint := self._library.double_complaint():
            raise EmulationError(complaint.decode())

    def reset(self):
        while self._changed:
            name, value = self._changed.popitem()
            self._library.double_set(name.encode(), ctypes.c_long(value))
        self.current_stream = 0
        self.forget_tensors()

    def forget_tensors(self):
        self.declare(None, None)
        self.kept.clear()

    def call(self, symbol, *arguments, card=0):
        """Calls the driver in a card's context. Integers are passed as 64 bits."""
        context = ctypes.c_void_p()
        self._library.cuInit(0)
        self._library.cuDevicePrimaryCtxRetain(ctypes.byref(context), card)
        self._library.cuCtxPushCurrent_v2(context)
        wide = (ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments)
        status = getattr(self._library, symbol)(*wide)
        self._library.cuCtxPopCurrent_v2(ctypes.byref(context))
        self.check()
        assert status == 0, f"{symbol} gave {status}"

    def stream(self, card=0):
        """A new stream. Like PyTorch's streams, it does not wait for the default stream."""
        handle = ctypes.c_void_p()
        self.call("cuStreamCreate", ctypes.byref(handle), 1, card=card)
        return handle.value

    def fill(self, address, byte, count, stream=0):
        self.call("cuMemsetD8Async", address, byte, count, stream)

    def synchronize(self, stream=0):
        self.call("cuStreamSynchronize", stream)

    @contextlib.contextmanager
    def capture(self):
        """Captures a graph on a new current stream, and gives a function that replays it."""
        graph = ctypes.c_void_p()
        earlier, self.current_stream = self.current_stream, self.stream()
        self.call("cuStreamBeginCapture_v2", self.current_stream, 0)
        try:
            yield lambda: self.call("cuGraphLaunch", graph, 0)
        finally:
            self.call("cuStreamEndCapture", self.current_stream, ctypes.byref(graph))
            self.current_stream = earlier


@functools.cache
def double():
    """Loads the doubles, for the rest of the process."""
    assert is_available(), "a real NVIDIA driver is in the way"
    if torch := sys.modules.get("torch"):
        torch.cuda.is_available()  # PyTorch caches the answer, so it never loads the double
    return Double()
