"""The real NVRTC, which needs no GPU."""

import ctypes
import functools
import importlib.util
import os
import pathlib
from dataclasses import dataclass

# The product's options, apart from the architecture. A test checks that the two lists agree.
OPTIONS = ["--std=c++17", "--device-as-default-execution-space"]


def find(pattern):
    """A file of PyTorch's nvidia-* packages or of a toolkit, such as "include/cuda.h"; or None."""
    packages = importlib.util.find_spec("nvidia")
    roots = packages.submodule_search_locations if packages else []
    folders = [folder for root in roots for folder in sorted(pathlib.Path(root).iterdir())]
    folders.append(pathlib.Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    return next((path for folder in folders for path in sorted(folder.glob(pattern))), None)


@functools.cache
def library():
    """The real NVRTC library, or None if it is not installed."""
    path = find("lib*/libnvrtc.so.*")
    if path is None:
        return None
    for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)
    return ctypes.CDLL(path)


def version():
    major, minor = ctypes.c_int(), ctypes.c_int()
    library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@dataclass
class Output:
    ptx: str
    log: str  # with ptxas's counts of registers and spills


def compile(source, architecture=90):
    """Raises AssertionError, with the log, unless it compiles."""
    nvrtc, program = library(), ctypes.c_void_p()

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    words = [f"--gpu-architecture=sm_{architecture}", *OPTIONS, "--ptxas-options=-v"]
    if version() >= (12, 9):
        words.append("--no-cache")  # a result from the driver's cache would have no log
    options = (ctypes.c_char_p * len(words))(*map(str.encode, words))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(words), options)
        assert status == 0, fetch("ProgramLog")
        return Output(fetch("PTX"), fetch("ProgramLog"))
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
