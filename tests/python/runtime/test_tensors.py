"""What a kernel takes as a tensor, what it refuses, and what it tells autograd."""

import gc
import mmap
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch

import tilewright as tw
from support import dlpack
from support.processes import run_script

TYPES = ["float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"]


@tw.kernel
def copy(x, y):
    for i in tw.tiles(x.shape[0]):
        y[i, ...] = x[i, ...]


@tw.kernel
def gather(x, index, y):
    for i in tw.tiles(index.shape[0]):
        y[i] = x[index[i]]


@tw.kernel
def copy_each(xs, ys):
    for n in tw.grid(len(xs)):
        ys[n][:] = xs[n][:]


class Foreign:
    """Some other library's tensor, known only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Legacy(Foreign):
    """From before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Described(Foreign):
    """A producer whose description differs from NumPy's in the given fields."""

    def __init__(self, array, **fields):
        super().__init__(array)
        self.fields = fields

    def __dlpack__(self):
        capsule, tensor = dlpack.export(self.array, max_version=None)
        for name, value in self.fields.items():
            setattr(tensor, name, value)
        return capsule


class OnRocm:
    def __dlpack__(self, **options):
        raise AssertionError("its memory must not be asked for")

    def __dlpack_device__(self):
        return 10, 0


class Withheld(Foreign):
    def __dlpack__(self, **options):
        raise BufferError("this one is not for sharing")


class WithoutExchange(torch.Tensor):
    """As in versions of PyTorch that have only __dlpack__."""

    __dlpack_c_exchange_api__ = None


LIBRARIES = {
    "numpy": lambda array: array,
    "torch": torch.from_numpy,
    "older torch": lambda array: torch.from_numpy(array).as_subclass(WithoutExchange),
    "dlpack": Foreign,
    "legacy dlpack": Legacy,
}


@pytest.mark.parametrize("source", LIBRARIES)
@pytest.mark.parametrize("target", LIBRARIES)
def test_any_two_libraries_can_share_a_call(run, source, target):
    x = np.arange(60, dtype=np.float32).reshape(6, 10)[1::2, 2:9]
    buffer = np.zeros((9, 5), np.float32)
    expected = buffer.copy()
    expected[1:8, 1:4] = x.T
    run(copy, LIBRARIES[source](x), LIBRARIES[target](buffer[1:8, 1:4].T))
    np.testing.assert_array_equal(buffer, expected)


@pytest.mark.parametrize("library", LIBRARIES)
def test_inputs_are_not_copied(library):
    # Four tebibytes, if anything made it dense.
    huge = np.lib.stride_tricks.as_strided(np.float32([7]), (2**40,), (0,))
    y = np.zeros(2, np.float32)
    gather(LIBRARIES[library](huge), np.array([0, 2**40 - 1]), y)
    assert y.tolist() == [7, 7]


@pytest.mark.parametrize("name", TYPES)
def test_each_type_means_the_same_in_every_library(run, name):
    x = np.array([0, 1, -3, 100, -128]).astype(name)
    for wrap in LIBRARIES.values():
        y = np.zeros(5)
        run(copy, wrap(x), y)
        np.testing.assert_array_equal(y, x.astype(np.float64))


def test_dlpack_may_leave_out_strides_and_give_an_offset(run):
    memory = np.arange(14, dtype=np.float32)
    y = np.zeros((3, 4), np.float32)
    run(copy, Described(memory[:12].reshape(3, 4), strides=None, offset=8), y)
    np.testing.assert_array_equal(y.ravel(), memory[2:])


def test_tensors_without_axes(run):
    @tw.kernel
    def negate(x, y):
        y[...] = -x[...]

    for wrap in LIBRARIES.values():
        y = np.zeros(())
        run(negate, wrap(np.array(2.5)), wrap(y))
        assert y == -2.5


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_negative_strides(run, wrap):
    x = np.arange(35 * 19, dtype=np.float32).reshape(35, 19)
    for source, target in [(np.s_[::-1], np.s_[:]), (np.s_[:, ::-1], np.s_[::-1, ::-1])]:
        y = np.zeros_like(x)
        run(copy, wrap(x[source]), wrap(y[target]))
        np.testing.assert_array_equal(y[target], x[source])


def test_swapped_axes_and_expanded_gradients_mean_what_their_copies_do(run):
    @tw.kernel
    def weighted_logsumexp(logits, weights, y):
        for i in tw.tiles(logits.shape[0]):
            y[i, :] = tw.logsumexp(logits[i, :, :], axis=-1) * weights[i, :]

    logits = torch.randn(2, 4, 8).transpose(0, 1)
    from_sum, from_cat = torch.tensor(2.0).expand(4, 2), torch.randn(4, 5)[:, 1:3]
    for weights in [from_sum, from_cat]:
        y = torch.empty(4, 2)
        run(weighted_logsumexp, logits, weights, y)
        torch.testing.assert_close(y, (logits.double().logsumexp(-1) * weights).float())


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_offsets_do_not_wrap_at_32_bits(run, library):
    memory = np.frombuffer(mmap.mmap(-1, 2**31 + 8, flags=mmap.MAP_PRIVATE), np.int8)
    far = np.lib.stride_tricks.as_strided(memory, (3, 8), (2**30, 1))
    values, y = np.arange(24, dtype=np.int8).reshape(3, 8), np.zeros((3, 8), np.int8)
    run(copy, values, LIBRARIES[library](far))
    np.testing.assert_array_equal(memory[2**31 :], values[2])
    run(gather, LIBRARIES[library](far), np.int32([2, 1, 0]), y)
    np.testing.assert_array_equal(y, values[::-1])


def test_read_only_inputs_and_empty_tensors_are_accepted(run):
    y = np.zeros(3, np.float32)
    run(copy, np.frombuffer(np.float32([1, 2, 3]).tobytes(), np.float32), y)
    assert y.tolist() == [1, 2, 3]
    run(copy, torch.empty(0, 4), torch.empty(0, 1).expand(0, 4))


def test_a_call_keeps_no_reference():
    for wrap in LIBRARIES.values():
        x = np.ones(3, np.float32)
        alive = weakref.ref(x)
        copy(wrap(x), np.empty(3, np.float32))
        with pytest.raises(tw.ArgumentError):
            copy(wrap(x), np.empty(2, np.float32))
        del x
        gc.collect(0)
        assert alive() is None


def test_numpy_alone_is_enough(tmp_path):
    assert (
        run_script(tmp_path, "import sys; check_triple(); print('torch' in sys.modules)")
        == "False\n"
    )


def with_storage_of(size):
    x = torch.ones(12)[4:]
    x.untyped_storage().resize_(size)
    return x


def quietly(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return make()


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(8)


ONES = np.ones(8, np.float32)
REFUSED = {
    "lazy negation": (lambda: torch.ones(8, dtype=torch.cfloat).conj().imag, "lazily negated"),
    "freed storage": (lambda: with_storage_of(0), "needs 48 bytes, .* freed or shrunk to 0"),
    "shrunk storage": (lambda: with_storage_of(47), "needs 48 bytes, .* freed or shrunk to 47"),
    "misaligned torch": (
        lambda: torch.frombuffer(bytearray(33), dtype=torch.float32, offset=1),
        "not aligned for float32",
    ),
    "misaligned numpy": (lambda: np.frombuffer(bytearray(33), "f4", offset=1), "not aligned"),
    "packed record": (lambda: np.zeros(8, "f4, i1")["f0"], "not whole elements"),
    "sparse": (lambda: torch.ones(8).to_sparse(), "layout torch.sparse_coo.*to_dense"),
    "sparse rows": (lambda: torch.ones(8, 8).to_sparse_csr(), "layout torch.sparse_csr"),
    "meta": (lambda: torch.ones(8, device="meta"), "on the device meta"),
    "fake": (fake, "FakeTensor"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "nested"),
    "jagged": (
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        "NestedTensor",
    ),
    "quantized": (
        lambda: torch.quantize_per_tensor(torch.ones(8), 0.1, 0, torch.qint8),
        "quantized.*dequantize",
    ),
    "complex torch": (lambda: torch.ones(8, dtype=torch.cfloat), "complex64, but kernels take"),
    "complex numpy": (lambda: np.ones(8, complex), "complex128, but kernels take"),
    "float8": (lambda: torch.zeros(8, dtype=torch.float8_e4m3fn), "float8, but kernels take"),
    "uint32": (lambda: np.ones(8, np.uint32), "uint32, but kernels take"),
    "objects": (lambda: np.ones(8, object), "object, but kernels take"),
    "byte order": (lambda: np.ones(8, np.dtype("f4").newbyteorder()), "byte order"),
    "vector elements": (lambda: Described(ONES, bits=16, lanes=2), "packs 2 numbers"),
    "no memory": (lambda: Described(ONES, data=0), "has elements but no memory"),
    "nine axes": (lambda: torch.ones([1] * 9), "9 axes, but at most 8"),
    "long axis": (lambda: torch.ones(1).expand(2**49), r"not between 0 and 2\*\*48"),
    "wild strides": (
        lambda: np.lib.stride_tricks.as_strided(ONES, (8,), (2**61,)),
        "strides that reach beyond any memory",
    ),
    "rocm": (OnRocm, "on a device of DLPack type 10"),
    "metal": (lambda: Described(ONES, device=8), "on a device of DLPack type 8"),
    "withheld": (lambda: Withheld(ONES), "not for sharing"),
    "text": (lambda: "x", "must be a tensor, a list of tensors, an int"),
    "huge int": (lambda: 2**63, "does not fit in int64"),
    "empty list": (list, "empty list"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_argument_and_nothing_is_written(case):
    make, reason = REFUSED[case]
    y = torch.zeros(8)
    with pytest.raises(tw.ArgumentError, match=f"^x .*{reason}"):
        copy(quietly(make), y)
    with pytest.raises(ValueError, match=f"^y .*{reason}"):
        copy(y, quietly(make))
    assert not y.any()
    assert y._version == 0


def test_a_tensor_inside_vmap_is_refused():
    with pytest.raises(tw.ArgumentError, match=r"^x cannot be read in place"):
        torch.vmap(lambda x: copy(x, torch.empty(3)))(torch.ones(2, 3))


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_a_read_only_output_is_refused(wrap):
    y = np.zeros(8, np.float32)
    y.flags.writeable = False
    with pytest.raises(tw.ArgumentError, match=r"^y .*read-?only"):
        copy(ONES, wrap(y))
    assert not y.any()


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ((9000,), (8999,), "index 8999 is out of range for axis 0 of y, which has size 8999"),
        ((4, 5), (4, 6), r"copy\(x: float32 \(4, 5\), y: float32 \(4, 6\)\)"),
        ((4, 1), (4, 6), r"copy\(x: float32 \(4, 1\), y: float32 \(4, 6\)\)"),
        ((4, 5), (4,), "shape"),
    ],
)
def test_mismatched_shapes_are_refused_before_the_launch(x, y, message):
    out = torch.zeros(y)
    with pytest.raises(tw.ArgumentError, match=message):
        copy(torch.ones(x), out)
    assert not out.any()
    assert out._version == 0


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (1.5, r"xs\[1\] is .*float.*only tensors"),
        (np.ones(8), r"xs\[1\] is float64 \(8,\), but xs\[0\] is float32 \(8,\)"),
        (torch.ones(8, device="meta"), r"xs\[1\] is on the device meta"),
    ],
)
def test_a_refusal_names_the_member_of_a_list(member, message):
    with pytest.raises(tw.ArgumentError, match=message):
        copy_each([ONES, member], [np.empty_like(ONES), np.empty_like(ONES)])


@pytest.mark.parametrize("bad", [-1, 4, 2**32, -(2**63)])
def test_an_index_from_data_cannot_leave_the_tensor(bad):
    memory, y = np.arange(10, 20, dtype=np.float32), np.ones(3, np.float32)
    with pytest.raises(tw.ArgumentError, match=f"index {bad} is out of range for axis 0 of x"):
        gather(memory[3:7], np.array([0, bad, 3]), y)
    assert y.tolist() == [13, 0, 16]


@pytest.mark.parametrize("kind", [torch.Tensor, WithoutExchange])
def test_only_written_tensors_change_version(kind):
    x = torch.nn.Parameter(torch.ones(8)).as_subclass(kind)
    y = torch.zeros(8, requires_grad=True).as_subclass(kind)
    copy(x, y)
    assert (x._version, y._version) == (0, 1)
    assert y.tolist() == [1] * 8


def test_each_member_of_a_written_list_changes_version():
    xs, ys = [torch.ones(2), torch.ones(3)], (torch.zeros(2), torch.zeros(3))
    copy_each(xs, ys)
    assert [t._version for t in (*xs, *ys)] == [0, 0, 1, 1]


@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[2:5], torch.Tensor.detach])
def test_autograd_notices_a_saved_tensor_being_overwritten(part):
    y = torch.ones(8, requires_grad=True).exp()
    copy(torch.zeros_like(part(y)), part(y))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_launch_that_fails_half_way_changes_the_version():
    y = torch.zeros(2)
    with pytest.raises(tw.ArgumentError, match="index 99"):
        gather(torch.ones(4), torch.tensor([0, 99]), y)
    assert (y.tolist(), y._version) == ([1, 0], 1)


def test_inference_mode():
    ordinary = torch.zeros(8)
    with torch.inference_mode():
        x, y = torch.ones(8), torch.zeros(8)
        copy(x, y)
        copy(y, ordinary)
    assert (ordinary.tolist(), ordinary._version) == ([1] * 8, 1)


def test_writing_a_lazy_clone_leaves_its_original_alone():
    original = torch.zeros(8)
    clone = original._lazy_clone()
    copy(ONES, clone)
    assert (original.tolist(), clone.tolist()) == ([0] * 8, [1] * 8)


def test_memory_outlives_a_tensor_that_is_repointed_during_the_launch(monkeypatch):
    @tw.kernel
    def announce(y):
        print("running")
        y[:] = 1

    y = torch.zeros(8)
    storage, seen = weakref.ref(y.untyped_storage()), []

    class Repointing:
        def write(self, text):
            y.data = torch.zeros(1)
            seen.append(storage() is not None)

    monkeypatch.setattr(sys, "stdout", Repointing())
    announce(y)
    assert seen == [True]
    assert storage() is None
