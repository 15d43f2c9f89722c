"""What the recorder must know of an operation: whether it can be replayed, and what it takes."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright._torch import Tensor
from tilewright._torch_private.operations import Arguments, Operation, schema_of


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


_PRODUCTS = _aten("mm addmm bmm baddbmm")
_COSTLY = _PRODUCTS | _aten(
    """convolution _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"""
)
#: These write all of their first argument, and read none of it.
_FILLS = _aten("bernoulli_ copy_ fill_ zero_ normal_ uniform_")
_FACTORIES = _aten("zeros ones full rand randn")
#: These update running statistics, though their schemas do not say so.
_BATCH_NORMS = _aten("native_batch_norm cudnn_batch_norm miopen_batch_norm")

# With the element-wise operations, these are known to give the same bits each time, and to define
# every byte of their results. Others, such as those that add atomically, are never replayed.
_REPLAYABLE = (_COSTLY | _FILLS | _FACTORIES | _BATCH_NORMS).union(
    _aten(
        """native_layer_norm native_group_norm _fused_rms_norm _weight_norm_interface
        _softmax _safe_softmax _log_softmax sum mean amax amin var var_mean linalg_vector_norm
        gelu glu silu silu_ mish hardswish hardswish_ hardsigmoid hardtanh_ leaky_relu leaky_relu_
        elu elu_ softplus _prelu_kernel native_dropout bernoulli masked_fill masked_fill_ where
        clone _to_copy cat stack repeat flip roll tril triu constant_pad_nd reflection_pad1d
        reflection_pad2d pixel_shuffle embedding index index_select gather
        avg_pool2d max_pool2d_with_indices _adaptive_avg_pool2d upsample_nearest1d
        upsample_nearest2d upsample_bilinear2d arange scalar_tensor
        zeros_like ones_like full_like rand_like randn_like new_zeros new_ones"""
    )
)
#: The same for Tilewright's own operators, by the start of their names.
_OURS = tuple(f"tilewright::{name}" for name in ("gelu", "rms_norm", "gated", "attn_res"))


class Facts(NamedTuple):
    name: str
    parameters: tuple[str, ...]
    written: tuple[int, ...]
    moves_no_data: bool
    is_replayable: bool
    is_ours: bool
    is_costly: bool
    is_random: bool
    is_fill: bool
    is_batch_norm: bool
    is_pointwise: bool

    def argument(self, index: int, args: Arguments, kwargs: dict[str, Any]) -> Any:
        return args[index] if index < len(args) else kwargs.get(self.parameters[index])


@functools.cache
def facts_of(operation: Operation) -> Facts:
    name, tags, parameters, written, is_view = schema_of(operation)
    is_ours = name.startswith(_OURS)
    is_pointwise = name.startswith("aten::") and "pointwise" in tags
    is_known = is_ours or is_pointwise or name in _REPLAYABLE
    return Facts(
        name,
        parameters,
        written,
        moves_no_data=is_view or name in ("aten::_unsafe_view", "aten::record_stream"),
        is_replayable=is_known and written in ((), (0,)) and not (is_ours and written),
        is_ours=is_ours,
        is_costly=name in _COSTLY,
        is_random="nondeterministic_seeded" in tags,
        is_fill=name in _FILLS,
        is_batch_norm=name in _BATCH_NORMS,
        is_pointwise=is_pointwise,
    )


def tensors_in(values: Any) -> list[Tensor]:
    """Of an operation's arguments or results."""
    if isinstance(values, Tensor):
        return [values]
    found = []
    for value in values if isinstance(values, tuple | list) else ():
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def replaced(argument: Any, kind: type, by: Callable[[Any], Any]) -> Any:
    """An operation's argument, with `by` applied to each `kind` that it is or holds."""
    if isinstance(argument, kind):
        return by(argument)
    if isinstance(argument, tuple | list):
        return [by(each) if isinstance(each, kind) else each for each in argument]
    return argument


def result_bytes(facts: Facts, args: Arguments, inputs: list[Tensor]) -> int:
    """A guess from the plain `inputs`, for the operations whose results can be much larger.

    PyTorch's meta kernels would be exact, but they import the compiler.
    """
    if facts.name in _FACTORIES or facts.name == "aten::empty":
        return 4 * math.prod(args[0])
    if not inputs or facts.written:
        return 0
    count = inputs[0].numel()
    if facts.is_pointwise:
        shapes = (reversed(each.shape) for each in inputs)
        count = math.prod(map(max, itertools.zip_longest(*shapes, fillvalue=1)))
    elif facts.name in _PRODUCTS:
        count = math.prod(inputs[-2].shape[:-1]) * math.prod(inputs[-1].shape[-1:])
    elif facts.name == "aten::embedding":
        count = inputs[1].numel() * math.prod(inputs[0].shape[1:])
    elif facts.name == "aten::convolution" and inputs[0].ndim > 1 and inputs[1].ndim > 1:
        (x, weight, _, strides), is_transposed = args[:4], args[6]
        channels = weight.shape[1] * args[8] * math.prod(strides) if is_transposed else len(weight)
        count = count // max(x.shape[1], 1) * channels
    return count * inputs[0].element_size()
