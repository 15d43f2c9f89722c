"""driver.h declares by hand what it needs of CUDA. These tests compare it with NVIDIA's headers."""

import re
import subprocess

import pytest

from emulation import nvrtc
from emulation.libraries import COMPILER, ROOT, SOURCES

HEADERS = [nvrtc.find(f"include/{name}.h") for name in ("cuda", "nvrtc")]
pytestmark = pytest.mark.skipif(None in HEADERS, reason="needs cuda.h and nvrtc.h")

OURS = ROOT / "src/runtime/cuda/driver.h"

# Newer headers rename it to a version that older drivers lack.
OLDER_ON_PURPOSE = {"cuEventElapsedTime"}

CHECKS = """
#include <cstddef>
#include <type_traits>
#include "{double}"
#include "{headers[0]}"
#include "{headers[1]}"
using namespace tilewright::cuda;
using namespace emulation;

// An enum is passed as an int.
template <class T> struct Plain {{ using type = std::conditional_t<std::is_enum_v<T>, int, T>; }};
template <class T> struct Plain<T*> {{ using type = typename Plain<T>::type*; }};
template <> struct Plain<const CUmemPoolProps> {{ using type = const PoolProperties; }};
template <class R, class... P> struct Plain<R(P...)> {{
  using type = typename Plain<R>::type(typename Plain<P>::type...);
}};
#define TEXT(x) #x
#define EXPANDED(x) TEXT(x)

static_assert(sizeof(CUresult) == sizeof(Status) && sizeof(nvrtcResult) == sizeof(Status));
#if CUDA_VERSION >= 12080
static_assert(
    std::is_same_v<decltype(Nvrtc::set_flow_callback), Plain<decltype(&nvrtcSetFlowCallback)>::type>
);
#endif
static_assert(sizeof(PoolProperties) == sizeof(CUmemPoolProps));
static_assert(offsetof(PoolProperties, allocation) == offsetof(CUmemPoolProps, allocType));
static_assert(offsetof(PoolProperties, handles) == offsetof(CUmemPoolProps, handleTypes));
static_assert(offsetof(PoolProperties, location) == offsetof(CUmemPoolProps, location.type));
static_assert(offsetof(PoolProperties, device) == offsetof(CUmemPoolProps, location.id));
"""


def calls_in(text):
    return re.findall(r'(\w+)\{\s*this,\s*"(\w+)"\}', text)


def compile_errors(folder, text):
    """The compiler's errors for a driver.h with this text."""
    (folder / "runtime/cuda").mkdir(parents=True)
    (folder / "runtime/cuda/driver.h").write_text(text)
    double = SOURCES / "driver/state.h"
    checks = [CHECKS.format(double=double, headers=HEADERS)]
    calls = calls_in(text)
    assert len(calls) == len(re.findall(r"^  Symbol<", text, re.MULTILINE))
    for member, symbol in calls:
        owner = "Nvrtc" if symbol.startswith("nvrtc") else "Driver"
        ours, theirs = f"decltype({owner}::{member}.unchecked)", f"decltype(&{symbol})"
        checks.append(
            f'static_assert(std::is_same_v<{ours}, Plain<{theirs}>::type const>, "{symbol}");'
        )
        if symbol not in OLDER_ON_PURPOSE:
            latest = f"EXPANDED({re.sub(r'_v[0-9]$', '', symbol)})"
            checks.append(f'static_assert(std::string_view({latest}) == "{symbol}", "{symbol}");')
    constants = re.findall(
        r"constexpr \w+ (k\w+) =\s+\d+;\s*(?:// (\w+))?", text + double.read_text()
    )
    for ours, theirs in constants:
        if ours != "kOldestVersion":
            checks.append(f'static_assert({ours} == int({theirs}), "{ours}");')
    command = [*COMPILER, "-std=c++20", "-fsyntax-only", "-w", f"-I{folder}", f"-I{SOURCES}"]
    return subprocess.run(
        [*command, "-xc++", "-"], input="\n".join(checks), text=True, capture_output=True
    ).stderr


def test_signatures_symbols_and_constants_are_nvidias(tmp_path):
    assert compile_errors(tmp_path, OURS.read_text()) == ""


def test_mistakes_would_be_found(tmp_path):
    text = OURS.read_text()
    for right, wrong in [
        ("Symbol<void**, size_t, unsigned>", "Symbol<void**, int, unsigned>"),
        ("cuStreamDestroy_v2", "cuStreamDestroy"),
        ("kNotReady = 600", "kNotReady = 601"),
    ]:
        text = text.replace(right, wrong)
    failed = re.findall(
        r"error: static.assert.*failed.*?(\w+)\"?$", compile_errors(tmp_path, text), re.M
    )
    assert sorted(failed) == ["cuMemHostAlloc", "cuStreamDestroy", "kNotReady"]


def test_nvidias_libraries_export_each_symbol():
    stub = nvrtc.find("lib*/stubs/libcuda.so")
    if stub is None:
        pytest.skip("needs a toolkit's stub of the driver")
    exported = stub.read_bytes()
    for _, symbol in calls_in(OURS.read_text()):
        assert b"\0%s\0" % symbol.encode() in exported or hasattr(nvrtc.library(), symbol), symbol
