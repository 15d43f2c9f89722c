"""What NVIDIA's own compiler makes of the examples' and the operators' kernels."""

import functools
import importlib
import re

import pytest
import torch

import tilewright as tw
from emulation import nvrtc
from tilewright import _core, nn, ops

pytestmark = pytest.mark.skipif(nvrtc.find("lib*/libnvrtc.so.*") is None, reason="needs NVRTC")

WIDE_LOAD = r"ld\.global(\.nc)?\.(v4\.[ubf]32|v2\.[ubf]64)"
WIDE_STORE = r"st(\.global)?\.v4\.[ubf]32"
SHUFFLE = r"shfl\.sync\.bfly"
WIDE = [WIDE_LOAD, WIDE_STORE]
ARCHITECTURES = [80, pytest.param(90, marks=pytest.mark.slow)]


def spills_in(output):
    """Bytes, for each function."""
    found = re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", output.log)
    assert found, output.log
    return [int(stores) + int(loads) for stores, loads in found]


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def single(*shape):
    return torch.empty(shape)


def labels(*shape):
    return torch.zeros(shape, dtype=torch.int64)


EXAMPLES = {
    "attention.attention": ([half(1, 8, 64) for _ in range(3)], [r"mma\.sync.*\.bf16"]),
    "cross_entropy.cross_entropy": ([half(2, 9), labels(2)], [WIDE_LOAD]),
    "gelu.gelu": ([half(9)], WIDE),
    "gelu_staged.gelu_staged": (
        [single(9), single(9), 1024, 4],
        [
            r"cp\.async\.cg\.shared\.global.*, 16,",
            r"cp\.async\.commit_group",
            r"cp\.async\.wait_group",
        ],
    ),
    "layer_norm.layer_norm": ([half(2, 768), half(768), half(768)], [*WIDE, SHUFFLE]),
    "matmul.matmul": (
        [half(8, 8).half() for _ in range(2)],
        [r"mma\.sync\.aligned\.m16n8k16.*\.f16"],
    ),
    "experts.route": ([single(2, 8), 2], []),
    "experts.group": ([single(2, 2).long(), 8], []),
    "experts.apply_experts": (
        [half(2, 8), half(3, 8, 8), single(2, 2), single(4).long(), single(4).long()],
        [r"mma\.sync"],
    ),
    "packed_attention.packed_attention": (
        [half(2, 2, 64), half(2, 2, 64), half(2, 2, 64), single(2).long()],
        [r"mma\.sync"],
    ),
    "selective_scan.selective_scan": ([*single(2, 1, 2, 8), single(2, 2), *single(2, 1, 2, 8)], []),
    "rms_norm.rms_norm": ([half(2, 768), half(768)], [*WIDE, SHUFFLE]),
    "rope.rope": ([half(2, 4, 128), half(2, 2, 128), single(2, 64), single(2, 64)], WIDE),
    "softmax.softmax": ([single(2, 9)], [*WIDE, SHUFFLE]),
    "square.square": ([half(4, 8, 512)], WIDE),
}
BACKWARDS = {
    "cross_entropy.cross_entropy": ({"grad_losses": single(2)}, WIDE),
    "gelu.gelu": ({"grad_y": half(9)}, WIDE),
    "layer_norm.layer_norm": ({"grad_y": half(2, 768)}, WIDE),
    "matmul.matmul": ({"grad_c": half(8, 8).half()}, [r"mma\.sync"]),
}


def checked_ptx(name, arguments, patterns, architecture, **gradients):
    module, function = name.split(".")
    kernel = getattr(importlib.import_module(module), function)
    kernel = kernel.vjp() if gradients else kernel
    output = nvrtc.compile(kernel.source(*arguments, target="cuda", **gradients), architecture)
    assert [each for each in patterns if not re.search(each, output.ptx)] == []
    assert not any(spills_in(output))
    return output.ptx


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_has_the_instructions_that_it_should(name, architecture):
    checked_ptx(name, *EXAMPLES[name], architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", BACKWARDS)
def test_a_generated_backward_has_them_too(name, architecture):
    gradients, patterns = BACKWARDS[name]
    checked_ptx(name, EXAMPLES[name][0], patterns, architecture, **gradients)


MATRIX, VECTOR = half(2048, 2048), half(2048)
PIPELINED = [r"cp\.async\.cg", r"ldmatrix.*\.trans", r"mma\.sync"]
LARGE_CALLS = {
    "attention.attention": ([*half(3, 2, 1024, 128), False], PIPELINED),
    "gelu.gelu": ([MATRIX.view(-1)], [*WIDE, r"cvt\.rn\.bf16x2"]),
    "layer_norm.layer_norm": ([MATRIX, VECTOR, VECTOR], [*WIDE, SHUFFLE]),
    "matmul.matmul": ([MATRIX, MATRIX], PIPELINED),
    "softmax.softmax": ([MATRIX], [*WIDE, r"max\.NaN"]),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", LARGE_CALLS)
def test_an_aligned_call_has_no_narrow_load_and_no_spill(name, architecture):
    ptx = checked_ptx(name, *LARGE_CALLS[name], architecture)
    assert not re.search(r"ld\.(global|shared)(\.nc)?\.[ub]16", ptx)


def test_a_copy_of_bfloat16_converts_nothing():
    @tw.kernel
    def copy(x, y):
        for i in tw.tiles(x.shape[0]):
            y[i, :] = x[i, :]

    assert "f32" not in nvrtc.compile(copy.source(MATRIX, half(2048, 2048), target="cuda")).ptx


def test_no_examples_kernel_is_left_out(pytestconfig):
    texts = {
        path.stem: path.read_text() for path in (pytestconfig.rootpath / "examples").glob("*.py")
    }
    pattern = re.compile(r"^@tw\.kernel\ndef (\w+)", re.MULTILINE)
    found = {f"{stem}.{name}" for stem, text in texts.items() for name in pattern.findall(text)}
    assert found == set(EXAMPLES)


def test_float32_products_stay_off_the_tensor_cores():
    from benchmarks.given_outputs import matmul

    source = matmul.source(*(single(8, 8) for _ in range(3)), target="cuda")
    assert "mma" not in nvrtc.compile(source).ptx


def test_a_spill_would_be_seen():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) hoard(volatile float* x) {
      float kept[64];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) kept[i] = x[i + threadIdx.x];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = kept[63 - i];
    }"""
    assert any(spills_in(nvrtc.compile(source)))


def use_every_operator(dtype, width):
    def leaf(*shape):
        return torch.randn(shape, dtype=dtype, requires_grad=True)

    x, query, gain = leaf(3, width), leaf(width), leaf(width)
    results = [ops.gelu(x), ops.gelu(x, "tanh")]
    results += torch.autograd.grad(ops.gelu(x).sum(), x, create_graph=True)
    results.append(ops.attn_res([x, leaf(3, width)], query, output_weight=gain))
    mixes, log_sums = ops.attn_res_batched([x, leaf(3, width)], leaf(4, width))
    results += ops.attn_res_merge(mixes[1], log_sums[1], x, query, output_weight=gain, addend=x)

    batch = labels(2, 3), torch.tensor([4, 2]), torch.tensor([3, 1])
    results.append(ops.rnnt_loss(leaf(2, 4, 4, 9), *batch))
    results.append(ops.tdt_loss(leaf(2, 4, 4, 9), *batch, [0, 1, 2]))
    ops.rnnt_align(leaf(2, 4, 4, 9), *batch)
    joint = leaf(2, 4, width), leaf(2, 4, width), leaf(9, width), leaf(9)
    results.append(ops.joint_rnnt_loss(*joint, *batch, dropout=0.1))

    sides = leaf(2, 4, width), leaf(2, 4, width)
    loss, occupancies = ops.pruned.rnnt_loss_smoothed(*sides, batch[0], -1, return_grad=True)
    ranges = ops.pruned.get_rnnt_prune_ranges(*occupancies, None, 2)
    logits = torch.add(*ops.pruned.do_rnnt_pruning(*sides, ranges))
    results += [loss, ops.pruned.rnnt_loss_pruned(logits, batch[0], ranges, -1)]
    results.append(ops.joint_rnnt_loss(*joint, *batch, ranges=ranges, activation="gelu"))
    decoder = nn.TransducerJoint(width, 9, dtype=dtype)
    decoder.decode(joint[0], batch[1], lambda *_: (joint[1][:, 0], None))
    sum(result.sum() for result in results).backward()


@functools.cache
def operator_sources(dtype, width):
    """For each kernel's name, its variants."""
    sources = {}

    def record(variants, kernel, *arguments):
        variants.add(tw.Kernel.source(kernel, *arguments, target="cuda"))
        kernel(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        for module in (_core, _core.attn_res, _core.transducer):
            for name, kernel in list(vars(module).items()):
                if isinstance(kernel, _core.Launcher):
                    variants = sources[name] = set()
                    patch.setattr(module, name, functools.partial(record, variants, kernel))
        use_every_operator(dtype, width)
    return sources


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        (torch.bfloat16, 7168),
        pytest.param(torch.float32, 1000, marks=pytest.mark.slow),
        pytest.param(torch.float16, 640, marks=pytest.mark.slow),
        pytest.param(torch.float64, 4096, marks=pytest.mark.slow),
    ],
)
def test_no_operator_spills(dtype, width, architecture):
    streaming = {
        "gelu",
        "gelu_backward",
        "mix",
        "mix_backward",
        "merge",
        "merge_backward",
        "gradient",
        "activate",
    }
    sources = operator_sources(dtype, width)
    assert streaming < set(sources)
    assert [name for name, variants in sources.items() if not variants] == []
    for name, variants in sources.items():
        outputs = [nvrtc.compile(source, architecture) for source in variants]
        assert not any(any(spills_in(output)) for output in outputs), name
        for pattern in WIDE if name in streaming else []:
            assert any(re.search(pattern, output.ptx) for output in outputs), name
