"""The emulated GPU must be strict, or the tests that rely on it prove nothing."""

import ctypes

import numpy as np
import pytest
import torch

from emulation import EmulationError, compiler, nvrtc
from emulation.libraries import SOURCES

DEVICE = (SOURCES.parents[1] / "src/backends/cuda/prelude/device.h").read_text()

BODIES = {
    "reverse": "shared[t] = x[t]; if (flag) barrier(); y[t] = shared[255 - t];",
    "butterfly": "y[t] = shuffle_xor(x[t], flag);",
    "vote": "y[t] = barrier_or(t == flag);",
    "last_block": "if (t == 0) y[0] = block();",
    "late_copy": """copy_async<4>(shared + t, x + t); commit_copies(); commit_copies();
                    if (flag) wait_for_copies<1>(); else wait_for_copies<2>();
                    y[t] = shared[t];""",
    "wide_load": "unsigned r[4]; load<16, true>(r, x + flag); y[t] = r[3];",
    "not_constant": "unsigned r; load<4, true>(&r, y + t); y[t] = r + 1;",
    "early_exit": "if (t == 200) return; barrier();",
    "two_barriers": "if (t < 32) barrier();\n else barrier();",
    "lone_shuffle": "if (t != 3) shuffle_xor(1, 1);",
    "past_shared": "shared[t + 1] = 0;",
    "overflow": "y[t] = 2147483647 + flag;",
    "narrow": """for (int i = t; i < flag; i += 256) {
                   float f; memcpy(&f, x + i, 4);
                   y[i] = float_to_half(f) | unsigned(float_to_bfloat(f)) << 16;
                 }""",
    "widen": """for (int i = t; i < 65536; i += 256) {
                  const float f = half_to_float(i); memcpy(y + i, &f, 4);
                }""",
    "zero_fill": """copy_async<4>(shared + t, x + t * flag, t == 0); commit_copies();
                    wait_for_copies<0>(); y[t] = shared[t];""",
    # Lane i gives row 31 - i.
    "matrices": """shared[t] = x[t]; barrier();
                   unsigned r[4];
                   const unsigned* row = flag == 2 ? x : shared + 4 * (31 - t % 32) + flag / 2;
                   if (flag) load_matrices<true>(r, row); else load_matrices<false>(r, row);
                   memcpy(y + 4 * (t % 32), r, 16);""",
    "of_pairs": """float f[2]; memcpy(f, x + t / 4 * 2, 8);
                   const float found[] = {device::min(f[0], f[1]), device::max(f[0], f[1]),
                                          reciprocal(f[0])};
                   if (t % 4 == 3) y[t] = to_pair<true>(f[0], f[1]);
                   else memcpy(y + t, found + t % 4, 4);""",
    # x holds A by rows and then B by columns, in pairs.
    "product": """const int g = t % 32 / 4, q = t % 4;
                  const unsigned a[] = {x[8 * g + q], x[8 * g + 64 + q], x[8 * g + q + 4],
                                        x[8 * g + 68 + q]};
                  const unsigned b[] = {x[128 + 8 * g + q], x[132 + 8 * g + q]};
                  float c[] = {1, 1, 1, 1};
                  if (flag) mma<true>(c, a, b); else mma<false>(c, a, b);
                  memcpy(y + 8 * g + 2 * q, c, 8); memcpy(y + 8 * g + 64 + 2 * q, c + 2, 8);""",
}

SOURCE = DEVICE + "using namespace device;\nstruct Words { unsigned *x, *y; long long flag; };\n"
for _name, _body in BODIES.items():
    SOURCE += f"""STAGE(256) {_name}(const Words p) {{
      const int t = thread(), flag = p.flag;
      unsigned *x = p.x, *y = p.y, *shared = reinterpret_cast<unsigned*>(shared_memory());
      {_body}\n}}\n"""

X = np.arange(1000, 1256, dtype=np.uint32)


@pytest.fixture
def launch(double, _modules={}):  # noqa: B006
    if not _modules:
        image, log = compiler.build(SOURCE)
        assert image, log.decode()
        double.call(
            "cuModuleLoadData", ctypes.byref(_modules.setdefault(0, ctypes.c_void_p())), image
        )

    def launch(name, flag=0, x=X, size=256, grid=(1, 1, 1), threads=256, shared=1024):
        y, function = np.zeros(size, np.uint32), ctypes.c_void_p()
        for array in (x, y):
            double.declare(array.ctypes.data, array.ctypes.data + array.nbytes)
        words = (ctypes.c_int64 * 3)(x.ctypes.data, y.ctypes.data, flag)
        parameters = ctypes.byref(ctypes.c_void_p(ctypes.addressof(words)))
        double.call("cuModuleGetFunction", ctypes.byref(function), _modules[0], name.encode())
        double.call("cuLaunchKernel", function, *grid, threads, 1, 1, shared, 0, parameters, 0)
        assert not y.any(), "work runs only when somebody waits for it"
        double.synchronize()
        return y

    return launch


@pytest.mark.skipif(nvrtc.library() is None, reason="needs NVRTC")
def test_these_kernels_are_real_cuda():
    output = nvrtc.compile(SOURCE, 80)
    assert all(
        word in output.ptx for word in ("cp.async", "ldmatrix", "mma.sync", "shfl.sync", "sm_80")
    )
    assert "0 bytes spill stores" in output.log


def test_only_a_barrier_orders_threads(launch):
    assert np.array_equal(launch("reverse", True), X[::-1])
    assert not np.array_equal(launch("reverse", False), X[::-1])


def test_shuffles_and_votes(launch):
    assert np.array_equal(launch("butterfly", 5), X[np.arange(256) ^ 5])
    assert launch("vote", 77).all()
    assert not launch("vote", 256).any()


def test_blocks_run_in_varied_order(launch):
    assert len({launch("last_block", grid=(9, 1, 1))[0] for _ in range(20)}) > 3


def test_a_copy_lands_only_when_it_is_waited_for(launch):
    assert np.array_equal(launch("late_copy", True), X)
    assert not (launch("late_copy", False) == X).any()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("wide_load", {"flag": 1}, "misaligned access of 16 bytes"),
        ("wide_load", {"flag": 252, "x": X[:255]}, "outside every tensor"),
        ("matrices", {"flag": 2}, "outside shared memory"),
        ("matrices", {"flag": 3}, "misaligned access of 16 bytes"),
        ("not_constant", {}, "loaded as constant, and then written"),
        ("early_exit", {}, "threads diverge"),
        ("two_barriers", {}, "threads diverge"),
        ("lone_shuffle", {}, "threads diverge"),
        ("past_shared", {}, "thread 255.*Segmentation fault"),
        ("overflow", {"flag": 1}, "a signed sum overflows"),
        ("vote", {"grid": (0, 1, 1)}, "a dimension is 0"),
        ("vote", {"grid": (1, 65536, 1)}, "the grid is too large"),
        ("vote", {"threads": 512}, "__launch_bounds__"),
        ("vote", {"shared": 49153}, "more shared memory"),
    ],
)
def test_a_fault_is_loud(launch, name, options, message):
    with pytest.raises(EmulationError, match=message):
        launch(name, **options)
    assert (launch("wide_load", 252) == X[255]).all()


def test_conversions_are_pytorchs(launch):
    halves = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.float16).float()
    widened = torch.from_numpy(launch("widen", size=1 << 16).view(np.float32))
    torch.testing.assert_close(widened, halves, rtol=0, atol=0, equal_nan=True)

    ordered = halves[~halves.isnan()].sort().values
    x = torch.cat([ordered, (ordered[1:] + ordered[:-1]) / 2, torch.tensor([65519.0, 65520.0])])
    x = torch.cat([x, x.nextafter(x * 2)])
    bits = launch("narrow", len(x), x.numpy(), len(x)).view(np.int16).reshape(-1, 2)
    for column, dtype in enumerate((torch.float16, torch.bfloat16)):
        assert np.array_equal(bits[:, column], x.to(dtype).view(torch.int16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tensor_cores_multiply(launch, dtype):
    a, b = torch.randint(-9, 9, (16, 16)).to(dtype), torch.randint(-9, 9, (16, 8)).to(dtype)
    x = torch.cat([a, b.T]).view(torch.int16).numpy()
    c = launch("product", dtype == torch.bfloat16, x, 128).view(np.float32).reshape(16, 8)
    assert np.array_equal(c, a.float() @ b.float() + 1)


def test_a_copy_that_does_not_read_writes_zeros(launch):
    assert launch("zero_fill", 1 << 20).tolist() == [X[0]] + [0] * 255


@pytest.mark.parametrize("transposed", [False, True])
def test_four_lanes_get_a_row_of_each_matrix(launch, transposed):
    x = np.arange(512, dtype=np.uint16)
    matrices = x[:256].reshape(32, 8)[::-1].reshape(4, 8, 8)
    by_lane = launch("matrices", transposed, x, 128).view(np.uint16).reshape(8, 4, 4, 2)
    found = by_lane.transpose(2, 0, 1, 3).reshape(4, 8, 8)
    assert np.array_equal(found, matrices.transpose(0, 2, 1) if transposed else matrices)


def test_extremes_reciprocals_and_pairs(launch):
    pairs = torch.randn(64, 2)
    pairs[:4] = torch.tensor([[1, torch.nan], [torch.nan, 1], [0.0, -0.0], [-0.0, 0.0]])
    found = torch.from_numpy(launch("of_pairs", x=pairs.numpy()).view(np.float32)).view(64, 4)
    extremes = torch.stack([pairs.amin(1), pairs.amax(1)], 1)
    torch.testing.assert_close(found[:, :2], extremes, rtol=0, atol=0, equal_nan=True)
    assert found[2:4, :2].signbit().tolist() == [[True, False]] * 2
    # The manual allows one unit of error, so a kernel must not count on the nearest value.
    units = found[4:, 2].view(torch.int32) - (1 / pairs[4:, 0]).view(torch.int32)
    assert (units.abs() == 1).all()
    assert torch.equal(found[4:, 3:].contiguous().view(torch.bfloat16), pairs[4:].bfloat16())
