"""The custom ops. Their inputs have been checked, and a query includes its norm's gain."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright import _core
from tilewright._operator import operator
from tilewright._operator.dispatch import tensors_among
from tilewright._torch import Tensor, torch
from tilewright.ops._attn_res.arguments import result_type

_MOST_TOKEN_AXES = 6  # a kernel's tensor has eight, and the weights need two


def _by_token(axes: int, *values: Tensor | list[Tensor] | None) -> Sequence[Any]:
    """Tensors, or lists of them, that start with `axes` axes of tokens.

    Those become one axis where that takes no copy, so that one compiled kernel serves every rank.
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
    """The sources of the first one's type, which all come first, and any others."""
    if stacked:
        return list(sources[0].unbind()), None
    count = sum(source.dtype == sources[0].dtype for source in sources)
    return list(sources[:count]), list(sources[count:]) or None


def _dense_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _zeros_like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.new_zeros(tensor.shape)


def _launch_mix(
    sources: list[Tensor],
    stacked: bool,
    queries: Tensor,
    gain: Tensor | None,
    eps: float,
    mixes: list[Tensor],
    log_sums: Tensor,
    weights: Tensor,
    scores: Tensor,
    scales: Tensor,
) -> None:
    tensors = (*_lists(sources, stacked), list(mixes), log_sums, weights, scores, scales)
    _core.attn_res.mix(queries, gain, eps, *_by_token(scales.ndim - 1, *tensors))


@operator(_launch_mix)
def attn_res(
    sources: list[Tensor], stacked: bool, queries: Tensor, gain: Tensor | None, eps: float
) -> tuple[list[Tensor], Tensor, Tensor, Tensor, Tensor]:
    """If `stacked`, the list holds one tensor of all the sources, and so does its gradient."""
    count, *tokens, width = sources[0].shape if stacked else (len(sources), *sources[0].shape)
    dtype, many = result_type(sources), queries.shape[0]
    return (
        [queries.new_empty((*tokens, width), dtype=dtype) for _ in range(many)],
        queries.new_empty((*tokens, many)),
        queries.new_empty((*tokens, many, count)),
        queries.new_empty((*tokens, many, count)),
        queries.new_empty((*tokens, count)),
    )


def _launch_mix_backward(
    sources: list[Tensor],
    stacked: bool,
    queries: Tensor,
    gain: Tensor | None,
    eps: float,
    weights: Tensor,
    scores: Tensor,
    scales: Tensor,
    dmixes: list[Tensor],
    dlog_sums: Tensor,
    dweights: Tensor,
    dsources: list[Tensor],
    dqueries: Tensor,
    dgain: Tensor | None,
) -> None:
    saved = (*_lists(sources, stacked), weights, scores, scales)
    # The last two are small, and other strides would compile again.
    upstream = (list(dmixes), dlog_sums.contiguous(), dweights.contiguous())
    tensors = _by_token(scales.ndim - 1, *saved, *upstream, *_lists(dsources, stacked))
    _core.attn_res.mix_backward(queries, gain, eps, *tensors, dqueries, dgain)


@operator(_launch_mix_backward)
def attn_res_backward(
    sources: list[Tensor],
    stacked: bool,
    queries: Tensor,
    gain: Tensor | None,
    eps: float,
    weights: Tensor,
    scores: Tensor,
    scales: Tensor,
    dmixes: list[Tensor],
    dlog_sums: Tensor,
    dweights: Tensor,
) -> tuple[list[Tensor], Tensor, Tensor | None]:
    dqueries = queries.new_zeros(queries.shape)
    return [_dense_like(source) for source in sources], dqueries, _zeros_like(gain)


@attn_res.backward
def _(
    sources: list[Tensor],
    stacked: bool,
    queries: Tensor,
    gain: Tensor | None,
    eps: float,
    weights: Tensor,
    scores: Tensor,
    scales: Tensor,
    grad_mixes: list[Tensor],
    grad_log_sums: Tensor,
    grad_weights: Tensor,
) -> dict[str, Any]:
    inputs = (sources, stacked, queries, gain, eps)
    dsources, dqueries, dgain = attn_res_backward(
        *inputs, weights, scores, scales, grad_mixes, grad_log_sums, grad_weights
    )
    return {"sources": dsources, "queries": dqueries, "gain": dgain}


def _launch_merge(
    mix: Tensor,
    log_sum: Tensor,
    source: Tensor,
    addend: Tensor | None,
    query: Tensor,
    gain: Tensor | None,
    eps: float,
    merged: Tensor,
    total: Tensor | None,
) -> None:
    tensors = _by_token(log_sum.ndim, mix, log_sum, source, addend, merged, total)
    _core.attn_res.merge(query, gain, eps, *tensors)


@operator(_launch_merge)
def attn_res_merge(
    mix: Tensor,
    log_sum: Tensor,
    source: Tensor,
    addend: Tensor | None,
    query: Tensor,
    gain: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor | None]:
    total = None if addend is None else _dense_like(source, result_type([source, addend]))
    return _dense_like(mix, result_type([mix, source if total is None else total])), total


def _launch_merge_backward(
    mix: Tensor,
    log_sum: Tensor,
    source: Tensor,
    query: Tensor,
    gain: Tensor | None,
    eps: float,
    dmerged: Tensor,
    dtotal: Tensor | None,
    dmix: Tensor,
    dlog_sum: Tensor,
    dsource: Tensor,
    dquery: Tensor,
    dgain: Tensor | None,
) -> None:
    tensors = (mix, log_sum, source, dmerged, dtotal, dmix, dlog_sum, dsource)
    _core.attn_res.merge_backward(
        query, gain, eps, *_by_token(log_sum.ndim, *tensors), dquery, dgain
    )


@operator(_launch_merge_backward)
def attn_res_merge_backward(
    mix: Tensor,
    log_sum: Tensor,
    source: Tensor,
    query: Tensor,
    gain: Tensor | None,
    eps: float,
    dmerged: Tensor,
    dtotal: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    dquery = query.new_zeros(query.shape)
    return _dense_like(mix), _dense_like(log_sum), _dense_like(source), dquery, _zeros_like(gain)


@attn_res_merge.backward
def _(
    mix: Tensor,
    log_sum: Tensor,
    source: Tensor,
    query: Tensor,
    gain: Tensor | None,
    eps: float,
    total: Tensor | None,
    grad_merged: Tensor,
    grad_total: Tensor | None,
) -> dict[str, Any]:
    dmix, dlog_sum, dsource, dquery, dgain = attn_res_merge_backward(
        mix, log_sum, source if total is None else total, query, gain, eps, grad_merged, grad_total
    )
    gradients = {"mix": dmix, "log_sum": dlog_sum, "query": dquery, "gain": dgain}
    return {**gradients, "source": dsource, "addend": dsource}
