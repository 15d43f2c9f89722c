"""Builds and loads the two doubles."""

import ctypes
import fcntl
import functools
import hashlib
import os
import pathlib
import subprocess

from tilewright import _core

ROOT = pathlib.Path(__file__).parents[3]
SOURCES = ROOT / "tests/cuda"
DRIVER, NVRTC = "libcuda.so.1", "libnvrtc.so.99"

# Read once, as tests change CXX.
COMPILER = _core.compiler().split()

_PARTS = {DRIVER: ("driver", "-O0"), NVRTC: ("machine", "-O2")}


@functools.cache
def _folder():
    """Named after all that shapes an emulated module. The path is in the product's cache key."""
    files = [*SOURCES.rglob("*.*"), ROOT / "src/runtime/cuda/driver.h"]
    files += [pathlib.Path(__file__).with_name(name) for name in ("libraries.py", "compiler.py")]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files)))
    digest.update(" ".join(COMPILER).encode())
    cache = os.environ.setdefault(
        "TILEWRIGHT_TEST_DOUBLES", _core.cache_folder()
    )  # for child processes
    folder = pathlib.Path(cache, f"doubles-{digest.hexdigest()[:16]}")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def path_of(name):
    library = _folder() / name
    part, level = _PARTS[name]
    with open(f"{library}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            # As one file, the standard headers are read once.
            text = "".join(f'#include "{path}"\n' for path in sorted(SOURCES.glob(f"{part}/*.cpp")))
            flags = f"-std=c++20 {level} -w -fPIC -shared -fvisibility=hidden -U_FORTIFY_SOURCE"
            command = [*COMPILER, *flags.split(), f"-I{SOURCES}", f"-I{ROOT}/src", "-xc++", "-"]
            command += ["-o", f"{library}.new", f"-Wl,-soname,{name}", "-Wl,-Bsymbolic", "-ldl"]
            subprocess.run(command, input=text, text=True, check=True)
            os.rename(f"{library}.new", library)
    return library


@functools.cache
def load(name):
    """From now on, dlopen finds the double by this name."""
    return ctypes.CDLL(path_of(name))
