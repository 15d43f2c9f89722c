"""Finding the driver and NVRTC, and the errors without them. A process searches only once."""

import subprocess

import pytest

import emulation
from emulation import nvrtc
from emulation.libraries import COMPILER
from support.paths import TESTS
from support.processes import run_script

pytestmark = pytest.mark.skipif(not emulation.is_available(), reason="there is a real driver")

# `attempt()` launches on the first GPU, and prints the error, if any.
ATTEMPT = f"""
import sys
sys.path.insert(0, {str(TESTS)!r})
import emulation
from emulation import nvrtc, tensors
from tilewright import _core

def attempt():
    x, y = np.ones(8, np.float32), np.zeros(8, np.float32)
    relabel = lambda description, card: setattr(description, "device", 2)
    try:
        triple(*(tensors.Foreign(each, 0, relabel) for each in (x, y)))
        tw.synchronize()
        print("launched")
    except tw.Error as error:
        print(error)
    assert not y.any()
"""


def lines(folder, source, **settings):
    return run_script(folder, ATTEMPT + source, **settings).splitlines()


@pytest.fixture
def real_major(double):
    if nvrtc.library() is None:
        pytest.skip("needs NVRTC")
    return nvrtc.version()[0]


def test_without_a_driver(tmp_path):
    source = """
attempt()
print(_core.gpus())
tw.synchronize()
print("__launch_bounds__" in triple.source(np.ones(1), np.ones(1), target="cuda"))
print("nvrtc" in open("/proc/self/maps").read())
"""
    error, info, generated, loaded = lines(tmp_path, source)
    assert error.startswith("there is no NVIDIA driver") and "nvidia-smi" in error
    assert (info, generated, loaded) == ("none: " + error, "True", "False")


def test_an_unusable_driver_is_tried_again(tmp_path, double):
    source = """
double = emulation.double()
for name, value in [("cuInit", 100), ("cuInit", 34), ("cuInit", 3), ("version", 11080)]:
    double.set(name, value)
    attempt()
    double.reset()
print(_core.gpus())
"""
    no_card, stub, forked, old, info = lines(tmp_path, source)
    assert "CUDA_VISIBLE_DEVICES" in no_card
    assert "'stubs' folder" in stub
    assert "'spawn'" in forked
    assert "runs CUDA 11.8, but Tilewright needs 12.0 or later; update the driver" in old
    assert info.endswith("cuda:1 (Emulated GPU, sm_90); driver for CUDA 99.0; NVRTC 99.0")


# Whatever NVRTC this machine has, dlopen finds only one with the given name.
ONLY = """
#include <dlfcn.h>
#include <cstdlib>
#include <cstring>
extern "C" void* dlopen(const char* name, int flags) {
  if (name && strstr(name, "libnvrtc.so.1"))
    name = strstr(name, getenv("ONLY")) ? "libm.so.6" : "/";
  return reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"))(name, flags);
}
"""


@pytest.mark.parametrize(
    ("only", "message"),
    [
        ("none", "there is no NVRTC, which compiles kernels for the GPU: pip install"),
        ("libnvrtc.so.13", "NVRTC 13 is newer than the NVIDIA driver, which runs CUDA 12.4"),
        ("libnvrtc.so.12", "undefined symbol: nvrtcVersion. Tilewright needs"),
    ],
)
def test_without_a_fitting_nvrtc(tmp_path, double, only, message):
    filter_ = tmp_path / "only.so"
    command = [*COMPILER, "-shared", "-fPIC", "-xc++", "-", "-o", filter_, "-ldl"]
    subprocess.run(command, input=ONLY, text=True, check=True)
    source = 'emulation.double().set("version", 12040)\nattempt()\n'
    (error,) = lines(tmp_path, source, LD_PRELOAD=filter_, ONLY=only)
    assert message in error
    assert only.endswith("12") or "pip install 'nvidia-cuda-nvrtc-cu12'" in error


# The double checks that a cubin is for its very card. No NVRTC knows sm_995, so that gets PTX.
@pytest.mark.parametrize("architecture", [86, 995])
def test_the_real_nvrtc_serves_the_oldest_driver_of_its_kind(tmp_path, real_major, architecture):
    source = f"""
nvrtc.library()
double = emulation.double()
double.set("version", {real_major * 1000})
double.set("architecture", {architecture})
attempt()
double.check()
print(double.count("cuLaunchKernel"))
"""
    cache = tmp_path / "cache"
    assert lines(tmp_path, source, TILEWRIGHT_CACHE_DIR=cache) == ["launched", "1"]
    (entry,) = cache.glob("*.kernel")
    assert (b"\x7fELF" in entry.read_bytes()) == (architecture == 86)


def test_a_program_that_never_synchronises_reports_a_fault_at_exit(tmp_path, double):
    source = """
@tw.kernel
def positive(x):
    for i in tw.grid(1):
        print("checking")
        assert x[i] > 0, "x must be positive"

sys.stderr = sys.stdout
x = np.zeros(1, np.float32)
positive(emulation.on_gpu(x))
print("the end")
"""
    output = lines(tmp_path, source)
    assert output[:2] == ["the end", "checking"]
    assert any("x must be positive" in line for line in output)
