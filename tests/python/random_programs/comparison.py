"""Runs a program on the model and on a back end, and compares all of their memory."""

import ctypes
import dataclasses

import numpy as np

import emulation
import tilewright as tw
from random_programs import dtypes, model
from support import aarch64

# Each is called as `run(kernel, *arguments)`, with a kernel that has not been compiled yet.
BACK_ENDS = {
    "compiled": lambda kernel, *arguments: kernel(*arguments),
    "checked": lambda kernel, *arguments: kernel.check(*arguments),
    "emulated": emulation.run,
    "aarch64": aarch64.run,
    "cuda": emulation.run_on_real_gpu,
}


class MismatchError(AssertionError):
    pass


class _BFloat16:
    """Presents uint16 as bfloat16, by changing the type code in NumPy's DLPack description."""

    _CODE_OFFSET, _BFLOAT = 20, 4
    _pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def __init__(self, bits):
        self._bits = bits

    def __dlpack__(self):
        capsule = self._bits.__dlpack__()
        code = self._pointer_in(capsule, b"dltensor") + self._CODE_OFFSET
        ctypes.c_uint8.from_address(code).value = self._BFLOAT
        return capsule


def expected_of(program):
    """The memory that the model leaves."""

    def kernel(*arguments):
        program.function(model)(*arguments)
        for argument in arguments:
            if isinstance(argument, model.Tensor):
                argument.settle()

    with np.errstate(all="ignore"):
        return program.call(kernel, model.Tensor)


def outcome(program, run, large=False):
    """The memory that `run(kernel, *arguments)` leaves.

    With `large`, the call also has an unused tensor that makes a GPU specialise the kernel.
    """
    unused = [np.zeros(4096)] * large
    text = program.text.replace("def kernel(", "def kernel(unused, ") if large else program.text
    try:
        kernel = tw.kernel(dataclasses.replace(program, text=text).function(tw))
        return program.call(
            lambda *arguments: run(kernel, *unused, *arguments),
            lambda view, dtype: _BFloat16(view) if dtype == "bfloat16" else view,
        )
    except Exception as error:
        raise MismatchError(f"{program}\n{type(error).__name__}: {error}") from error


def _differences(array, expected, actual):
    """Which elements differ in any bit. All NaNs count as one."""
    bits = [memory.view(f"i{memory.itemsize}") for memory in (expected, actual)]
    different = bits[0] != bits[1]
    if array.dtype not in dtypes.FLOATS:
        return different
    nan = [np.isnan(dtypes.decode(memory, array.dtype)) for memory in (expected, actual)]
    if array.ulps:
        # Floats of one sign are in the order of their bits.
        different = (np.abs(bits[0].astype(np.int64) - bits[1]) > array.ulps) | nan[0] | nan[1]
    return different & ~(nan[0] & nan[1])


def compare(program, expected, actual):
    """Raises MismatchError unless all memory agrees, inputs and the gaps in views included."""
    for array, name in program.arrays().items():
        different = _differences(array, expected[array], actual[array])
        if not different.any():
            continue
        first = different.argmax()
        index = np.argwhere(array.view(np.arange(different.size)) == first)
        place = f"{name}{index[0].tolist()}" if len(index) else f"memory beside {name}"
        wanted, got = (
            dtypes.decode(memory[array][first], array.dtype) for memory in (expected, actual)
        )
        raise MismatchError(
            f"{program}\n{place} is {got}, but should be {wanted}; {different.sum()} differ"
        )
