"""Presents tensors as if on a GPU, or moves them to a real one, and runs kernels on them."""

import ctypes
import functools

import tilewright as tw
from emulation.driver import double
from support import dlpack

_CUDA = 2


_View = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(dlpack.DLTensor))
_CurrentStream = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p)
)


class _Exchange(ctypes.Structure):
    """DLPackExchangeAPI."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("view", _View),
        ("current_stream", _CurrentStream),
    )


_EXCHANGE = b"dlpack_exchange_api"


def _mark_as_cuda(description, card):
    description.device, description.number = _CUDA, card
    if (span := description.span())[0]:
        double().declare(*span)


class Foreign:
    """A tensor of a library that has only __dlpack__. `move` edits its DLTensor."""

    def __init__(self, tensor, card, move=_mark_as_cuda):
        self._tensor, self._card, self._move = tensor, card, move
        self.streams = []  # the `stream` argument of each call of __dlpack__

    def __dlpack_device__(self):
        return _CUDA, self._card

    def __dlpack__(self, stream=None, max_version=None):
        self.streams.append(stream)
        capsule, description = dlpack.export(self._tensor, max_version)
        self._move(description, self._card)
        return capsule


@functools.cache
def _torch_type(card):
    """A subclass of torch.Tensor that takes the launcher's path for PyTorch, but to a GPU."""
    import torch

    real = _Exchange.from_address(
        dlpack.pointer_in(torch.Tensor.__dlpack_c_exchange_api__, _EXCHANGE)
    )

    def view(tensor, out):
        real.view(tensor, out)
        _mark_as_cuda(out.contents, card)
        return 0

    def current_stream(device, number, out):
        out[0] = double().current_stream
        return 0

    class OnGpu(torch.Tensor):
        exchange = _Exchange(1, view=_View(view), current_stream=_CurrentStream(current_stream))
        __dlpack_c_exchange_api__ = dlpack.new_capsule(ctypes.addressof(exchange), _EXCHANGE, None)
        __torch_function__ = torch._C._disabled_torch_function_impl

    return OnGpu


def on_gpu(value, card=0):
    """The same memory as a tensor, or a list of them, on the emulated "cuda:`card`"."""

    def present(tensor):
        double().kept.append(tensor)
        if dlpack.is_torch(tensor):
            return tensor.detach().as_subclass(_torch_type(card))
        return Foreign(tensor, card)

    return dlpack.each_tensor(value, present)


def _launch(kernel, args, kwargs, change):
    args = [dlpack.each_tensor(each, change) for each in args]
    try:
        kernel(*args, **{name: dlpack.each_tensor(each, change) for name, each in kwargs.items()})
    finally:
        tw.synchronize()


def run(kernel, /, *args, **kwargs):
    """Calls a kernel with its tensors on the emulated GPU, and waits for it."""
    try:
        _launch(kernel, args, kwargs, on_gpu)
    finally:
        double().forget_tensors()
        double().check()


def run_on_real_gpu(kernel, /, *args, **kwargs):
    """Like `run`, but on cuda:0, with copies that have the tensors' overlaps and alignment."""
    import torch

    copies = {}
    for begin, end in dlpack.regions_of(*args, *kwargs.values()):
        memory = (ctypes.c_char * (end - begin)).from_address(begin)
        host = torch.frombuffer(memory, dtype=torch.uint8)
        room = torch.empty(begin % 256 + len(host), dtype=torch.uint8, device="cuda:0")
        copies[begin, end] = host, room[begin % 256 :].copy_(host)

    def move(description, card):
        description.device, description.number = _CUDA, card
        for (begin, end), (_, copy) in copies.items():
            if begin <= description.data + description.offset < end:
                description.data += copy.data_ptr() - begin
                break

    try:
        _launch(
            kernel,
            args,
            kwargs,
            lambda t: Foreign(t.detach() if dlpack.is_torch(t) else t, 0, move),
        )
    finally:
        for host, copy in copies.values():
            if not torch.equal(result := copy.cpu(), host):  # an input may be read-only
                host.copy_(result)
