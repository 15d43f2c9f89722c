"""Runs kernels on AArch64: exported, cross-compiled, and under qemu-user.

The program maps one file. It holds the call's arguments as 64-bit words, then the tw_tensor
structs, and then the tensors' memory.
"""

import ctypes
import functools
import hashlib
import math
import os
import pathlib
import re
import struct
import subprocess
import tempfile

import pytest

import tilewright as tw
from support import dlpack
from tilewright import _core

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]

MAIN = """
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int, char** paths) {
  const int file = open(paths[1], O_RDWR);
  const off_t size = lseek(file, 0, SEEK_END);
  char* base = (char*)mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  const int64_t* word = (int64_t*)base + 2;
  tw_tensor* tensors = (tw_tensor*)(word + word[-2]);
  for (int i = 0; i < word[-1]; ++i) tensors[i].data = base + (int64_t)tensors[i].data;
  if (const char* error = exported(%s)) puts(error);
}
"""
READERS = {"const tw_tensor*": "tensors + word[{}]", "double": "tw::as<double>(word[{}])"}
PIECE = 1 << 20  # bytes copied at a time
TENSOR = struct.Struct("qii8q8q")
# DLPack's codes and bits, in the order of the header's types.
TYPES = [(6, 8), (1, 8), (0, 8), (0, 16), (0, 32), (0, 64), (2, 16), (4, 16), (2, 32), (2, 64)]

_folder = tempfile.TemporaryDirectory(prefix="tilewright-aarch64-")


@functools.cache
def build(header, source):
    """Gives the program, and each C parameter's type, argument number and "_count" suffix."""
    declared = re.search(r"const char\* exported\((.*)\) \{", source)[1]
    words = re.findall(r"(\w[^,]*) argument_(\d+)(_count)?", declared)
    call = ", ".join(READERS.get(kind, "word[{}]").format(i) for i, (kind, *_) in enumerate(words))
    # Each call is the one that the kernel was exported for, so the other variant need not be built.
    text = source.replace("tw::strided}", "tw::as_exported}") + MAIN % call
    digest = hashlib.sha256((header + text).encode()).hexdigest()
    program = pathlib.Path(_core.cache_folder(), "aarch64", digest)
    if not program.exists():
        flags = re.search(r"c\+\+ (.*) -c", header)[1].split()
        program.parent.mkdir(parents=True, exist_ok=True)
        own = f"{program}.{os.getpid()}"
        command = [COMPILER, *flags, "-xc++", "-", "-o", own]
        subprocess.run(command, input=text, text=True, cwd=_folder.name, check=True)
        os.rename(own, program)
    return program, words


def packed(tensor, relocate):
    _capsule, view = dlpack.describe(tensor)
    shape, padding = view.shape[: view.rank], [0] * (8 - view.rank)
    dense = [math.prod(shape[axis + 1 :]) for axis in range(view.rank)]
    strides = view.strides[: view.rank] if view.strides else dense
    dtype = TYPES.index((view.code, view.bits))
    address = relocate(view.data + view.offset)
    return TENSOR.pack(address, dtype, view.rank, *shape, *padding, *strides, *padding)


def run(kernel, /, *args, **kwargs):
    folder = pathlib.Path(_folder.name)
    try:
        tw.Kernel.export(kernel, folder / "exported", *args, target="baseline", **kwargs)
    except tw.KernelError as error:
        if "cannot be exported" in str(error):
            pytest.skip("it prints")
        raise
    program, declared = build(*((folder / f"exported.{end}").read_text() for end in ("h", "cpp")))
    values = kernel._bind(args, kwargs) if isinstance(kernel, tw.Kernel) else args

    words, tensors = [], []
    for kind, position, is_count in declared:
        value = values[int(position)]
        if "tensor" in kind:
            words.append(struct.pack("q", len(tensors)))
            dlpack.each_tensor(value, tensors.append)
        else:
            words.append(
                struct.pack("d" if kind == "double" else "q", len(value) if is_count else value)
            )

    size, places = 16 + 8 * len(words) + TENSOR.size * len(tensors), {}
    for begin, end in dlpack.regions_of(*tensors):
        places[begin, end] = size + (begin - size) % 64  # aligned as it is here
        size = places[begin, end] + end - begin

    def relocate(address):
        found = (place + address - a for (a, b), place in places.items() if a <= address < b)
        return next(found, 0)

    pieces = [
        (address, min(PIECE, end - address), place + address - begin)
        for (begin, end), place in places.items()
        for address in range(begin, end, PIECE)
    ]
    with open(folder / "memory", "w+b", buffering=0) as file:
        views = (packed(tensor, relocate) for tensor in tensors)
        file.write(b"".join([struct.pack("qq", len(words), len(tensors)), *words, *views]))
        file.truncate(size)
        for address, length, place in pieces:
            if (data := ctypes.string_at(address, length)) != bytes(length):  # zeros stay a hole
                os.pwrite(file.fileno(), data, place)
        message = subprocess.check_output([*EMULATOR, program, file.name], text=True)
        for address, length, place in pieces:
            result = os.pread(file.fileno(), length, place)
            if result != ctypes.string_at(address, length):  # an input may be read-only
                ctypes.memmove(address, result, length)
    if message:
        raise tw.ArgumentError(message.removesuffix("\n"))
