"""The custom ops. Their inputs have been checked, and a query includes its norm's gain."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import _core
from tilewright._operator import operator
from tilewright._operator.dispatch import tensors_among
from tilewright._torch import Tensor, torch
from tilewright.ops._attn_res.arguments import result_type
from tilewright.ops._structs import flat_arguments

_MOST_TOKEN_AXES = 6  # a kernel's tensor has at most eight axes, and the weights need two more


class _MixInputs(NamedTuple):
    sources: list[Tensor]
    stacked: bool  # whether the list holds one tensor of all the sources, as its gradient then does
    queries: Tensor
    gain: Tensor | None
    eps: float


class _Softmax(NamedTuple):
    weights: Tensor
    scores: Tensor
    scales: Tensor


class _MixUpstream(NamedTuple):
    grad_mixes: list[Tensor]
    grad_log_sums: Tensor
    grad_weights: Tensor


class _MergeInputs(NamedTuple):
    mix: Tensor
    log_sum: Tensor
    source: Tensor


class _Query(NamedTuple):
    query: Tensor
    gain: Tensor | None
    eps: float


class _MergeUpstream(NamedTuple):
    grad_merged: Tensor
    grad_total: Tensor | None


def _by_token(axes: int, *values: Tensor | list[Tensor] | None) -> Sequence[Any]:
    """Flattens the first `axes` axes of tensors, or of lists of them, unless that takes a copy.

    One compiled kernel then serves every rank.
    """
    if axes == 1:
        return values
    tensors = tensors_among(values)
    if axes <= _MOST_TOKEN_AXES and not all(_merges(tensor, axes) for tensor in tensors):
        return values
    tokens = math.prod(tensors[0].shape[:axes])

    def flat(value: Any) -> Any:
        if isinstance(value, list):
            return [flat(member) for member in value]
        return None if value is None else value.reshape(tokens, *value.shape[axes:])

    return [flat(value) for value in values]


def _merges(tensor: Tensor, axes: int) -> bool:
    """Whether the first `axes` axes can be seen as one."""
    if tensor.is_contiguous():
        return True
    size, stride = tensor.shape, tensor.stride()
    return all(stride[i - 1] == size[i] * stride[i] for i in range(1, axes))


def _lists(sources: list[Tensor], stacked: bool) -> tuple[list[Tensor], list[Tensor] | None]:
    """Splits the sources, which are sorted by type, into one list for each of at most two types."""
    if stacked:
        return list(sources[0].unbind()), None
    count = sum(source.dtype == sources[0].dtype for source in sources)
    return list(sources[:count]), list(sources[count:]) or None


def _dense_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _zeros_like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.new_zeros(tensor.shape)


@flat_arguments
def _launch_mix(
    inputs: _MixInputs, mixes: list[Tensor], log_sums: Tensor, softmax: _Softmax
) -> None:
    sources, stacked, *query = inputs
    tensors = (*_lists(sources, stacked), list(mixes), log_sums, *softmax)
    _core.attn_res.mix(*query, *_by_token(log_sums.ndim - 1, *tensors))


@operator(_launch_mix)
@flat_arguments
def attn_res(inputs: _MixInputs) -> tuple[list[Tensor], Tensor, Tensor, Tensor, Tensor]:
    sources, stacked, queries, *_ = inputs
    count, *tokens, width = sources[0].shape if stacked else (len(sources), *sources[0].shape)
    dtype, mixes = result_type(sources), queries.shape[0]
    return (
        [queries.new_empty((*tokens, width), dtype=dtype) for _ in range(mixes)],
        queries.new_empty((*tokens, mixes)),
        queries.new_empty((*tokens, mixes, count)),
        queries.new_empty((*tokens, mixes, count)),
        queries.new_empty((*tokens, count)),
    )


@flat_arguments
def _launch_mix_backward(
    inputs: _MixInputs,
    softmax: _Softmax,
    upstream: _MixUpstream,
    dsources: list[Tensor],
    dqueries: Tensor,
    dgain: Tensor | None,
) -> None:
    sources, stacked, *query = inputs
    dmixes, dlog_sums, dweights = upstream
    # The last two are small, and other strides would compile another kernel.
    dense = (list(dmixes), dlog_sums.contiguous(), dweights.contiguous())
    tensors = (*_lists(sources, stacked), *softmax, *dense, *_lists(dsources, stacked))
    _core.attn_res.mix_backward(*query, *_by_token(dlog_sums.ndim - 1, *tensors), dqueries, dgain)


@operator(_launch_mix_backward)
@flat_arguments
def attn_res_backward(
    inputs: _MixInputs, softmax: _Softmax, upstream: _MixUpstream
) -> tuple[list[Tensor], Tensor, Tensor | None]:
    dqueries = inputs.queries.new_zeros(inputs.queries.shape)
    return [_dense_like(source) for source in inputs.sources], dqueries, _zeros_like(inputs.gain)


@attn_res.backward
@flat_arguments
def _(inputs: _MixInputs, softmax: _Softmax, upstream: _MixUpstream) -> dict[str, Any]:
    dsources, dqueries, dgain = attn_res_backward(*inputs, *softmax, *upstream)
    return {"sources": dsources, "queries": dqueries, "gain": dgain}


@flat_arguments
def _launch_merge(
    inputs: _MergeInputs, addend: Tensor | None, query: _Query, merged: Tensor, total: Tensor | None
) -> None:
    _core.attn_res.merge(*query, *_by_token(inputs.log_sum.ndim, *inputs, addend, merged, total))


@operator(_launch_merge)
@flat_arguments
def attn_res_merge(
    inputs: _MergeInputs, addend: Tensor | None, query: _Query
) -> tuple[Tensor, Tensor | None]:
    mix, _, source = inputs
    total = None if addend is None else _dense_like(source, result_type([source, addend]))
    return _dense_like(mix, result_type([mix, source if total is None else total])), total


@flat_arguments
def _launch_merge_backward(
    inputs: _MergeInputs,
    query: _Query,
    upstream: _MergeUpstream,
    dmix: Tensor,
    dlog_sum: Tensor,
    dsource: Tensor,
    dquery: Tensor,
    dgain: Tensor | None,
) -> None:
    tensors = _by_token(dlog_sum.ndim, *inputs, *upstream, dmix, dlog_sum, dsource)
    _core.attn_res.merge_backward(*query, *tensors, dquery, dgain)


@operator(_launch_merge_backward)
@flat_arguments
def attn_res_merge_backward(
    inputs: _MergeInputs, query: _Query, upstream: _MergeUpstream
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    dmix, dlog_sum, dsource = map(_dense_like, inputs)
    dquery = query.query.new_zeros(query.query.shape)
    return dmix, dlog_sum, dsource, dquery, _zeros_like(query.gain)


@attn_res_merge.backward
@flat_arguments
def _(
    inputs: _MergeInputs, query: _Query, total: Tensor | None, upstream: _MergeUpstream
) -> dict[str, Any]:
    merged = inputs if total is None else inputs._replace(source=total)
    dmix, dlog_sum, dsource, dquery, dgain = attn_res_merge_backward(*merged, *query, *upstream)
    gradients = {"mix": dmix, "log_sum": dlog_sum, "query": dquery, "gain": dgain}
    return {**gradients, "source": dsource, "addend": dsource}
