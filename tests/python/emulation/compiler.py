"""What the double of NVRTC does: builds generated CUDA for the host."""

import contextlib
import ctypes
import functools
import pathlib
import re
import struct
import subprocess
import tempfile

from emulation.libraries import COMPILER, DRIVER, NVRTC, SOURCES, load, path_of

_UNDEFINED = (
    "signed-integer-overflow,integer-divide-by-zero,shift-exponent,bounds,alignment,"
    "float-cast-overflow"
)
_FLAGS = (
    "-std=c++17 -O0 -w -pipe -fPIC -shared -nostdlib -fvisibility=hidden -ffp-contract=off "
    f"-fno-math-errno -fno-exceptions -fno-asynchronous-unwind-tables -fsanitize={_UNDEFINED}"
)
_STAGE = re.compile(r"^STAGE\((\d+).*?\)\s+(\w+)\(", re.MULTILINE)

_Build = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
_Substitute = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)

options_seen = []


def build(source):
    """An Image of tests/cuda/module.h, or b"", and the compiler's messages."""
    entries = "".join(f"\nEMULATE({name}, {threads})" for threads, name in _STAGE.findall(source))
    with tempfile.TemporaryDirectory() as folder:
        output = pathlib.Path(folder, "kernel.so")
        command = [*COMPILER, *_FLAGS.split(), "-include", SOURCES / "device.h", "-xc++", "-"]
        command += ["-xnone", path_of(NVRTC), "-lm", "-lc", "-lgcc", "-Wl,-z,defs", "-o", output]
        result = subprocess.run(command, input=(source + entries).encode(), capture_output=True)
        if result.returncode != 0:
            return b"", result.stderr
        text, library = source.encode(), output.read_bytes()
    return struct.pack("8sQQ", b"emulated", len(text), len(library)) + text + library, b""


@_Build
def _on_compile(program, source, options):
    options_seen.append(options.decode().split())
    image, log = build(source.decode())
    load(NVRTC).double_answer(ctypes.c_void_p(program), image, ctypes.c_size_t(len(image)), log)


def install():
    load(NVRTC).double_build_with(_on_compile)


@contextlib.contextmanager
def _at_each_launch(replace):
    """`replace(source)` gives an image to run instead, or None."""
    errors = []

    @_Substitute
    def substitute(source):
        try:
            return ctypes.cast(replace(source.decode()), ctypes.c_void_p).value
        except BaseException as error:  # it cannot pass through the product
            errors.append(error)

    load(DRIVER).double_substitute(substitute)
    try:
        yield
    finally:
        load(DRIVER).double_substitute(None)
        if errors:
            raise errors[0]


def edited(edit):
    """Within this, each launch runs `edit(source)`. No cache keeps the result."""

    @functools.cache
    def replace(source):
        image, log = build(edit(source))
        assert image, log.decode()
        return image

    return _at_each_launch(replace)


@contextlib.contextmanager
def recorded():
    """Gives a list of the sources that are launched within it, each once."""
    sources = []
    with _at_each_launch(lambda source: None if source in sources else sources.append(source)):
        yield sources
