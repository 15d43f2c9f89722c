"""The public functions. They check arguments, and prepare the parameters in plain PyTorch."""

from collections.abc import Sequence
from typing import Literal, overload

from tilewright._errors import ArgumentError
from tilewright._torch import Tensor
from tilewright.ops._attn_res import operators
from tilewright.ops._attn_res.arguments import (
    check_eps,
    check_fits,
    check_float,
    check_rows,
    checked_sources,
    result_type,
)
from tilewright.ops._types import real_type


class _Parameters:
    """Checks parameters against the activations, and brings them to the type of the arithmetic."""

    def __init__(self, owner: str, activations: list[Tensor]) -> None:
        self.owner, self.model = owner, activations[0]
        self.real = real_type(*activations)

    def read(self, name: str, value: Tensor, *rows: int) -> Tensor:
        check_fits(name, value, (*rows, self.model.shape[-1]), self.owner, self.model)
        return value.to(self.real).contiguous()

    def query(self, query: Tensor, norm_weight: Tensor | None) -> Tensor:
        query = self.read("query", query)
        return query if norm_weight is None else query * self.read("norm_weight", norm_weight)

    def gain(self, output_weight: Tensor | None) -> Tensor | None:
        return None if output_weight is None else self.read("output_weight", output_weight)


def _by_type(sources: list[Tensor]) -> tuple[list[Tensor], list[int]]:
    """Sorts the sources into at most two groups by type. Also returns each one's new index."""
    if len({source.dtype for source in sources}) > 2:
        # Widening is exact. It costs a copy, but autocast never makes three types.
        widest = result_type(sources)
        kept = next(source.dtype for source in sources if source.dtype != widest)
        sources = [source if source.dtype == kept else source.to(widest) for source in sources]
    order = [i for i, source in enumerate(sources) if source.dtype == sources[0].dtype]
    order += [i for i, source in enumerate(sources) if source.dtype != sources[0].dtype]
    return [sources[i] for i in order], [order.index(i) for i in range(len(order))]


@overload
def attn_res(
    sources: Sequence[Tensor] | Tensor,
    query: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    output_weight: Tensor | None = None,
    return_weights: Literal[False] = False,
) -> Tensor: ...
@overload
def attn_res(
    sources: Sequence[Tensor] | Tensor,
    query: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    output_weight: Tensor | None = None,
    return_weights: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
def attn_res(
    sources: Sequence[Tensor] | Tensor,
    query: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    output_weight: Tensor | None = None,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """For each token, the mix of `sources` under a softmax over their scores.

    `sources` is a list of (..., d) tensors, or one of (n, ..., d). A source's score is `query` (d)
    times its RMS norm, whose weight is `norm_weight` (d). With `output_weight` (d), the mix goes
    through an RMS norm with that weight. With `return_weights`, the result is the mix and the
    softmax, as (n, ...).

    The mix has the type that the sum of the sources would have, under autocast too.
    """
    members = checked_sources(sources)
    check_eps(eps)
    parameters = _Parameters("sources", members)
    queries = parameters.query(query, norm_weight).unsqueeze(0)
    members, places = _by_type(members)
    (mix,), _, weights, _, _ = operators.attn_res(
        members, isinstance(sources, Tensor), queries, parameters.gain(output_weight), float(eps)
    )
    if not return_weights:
        return mix
    weights = weights.squeeze(-2).movedim(-1, 0)
    return mix, weights.contiguous() if places == sorted(places) else weights[places]


def attn_res_batched(
    sources: Sequence[Tensor] | Tensor,
    queries: Tensor,
    norm_weights: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[list[Tensor], list[Tensor]]:
    """`attn_res` for each row of `queries` and `norm_weights` (s, d), in one pass over `sources`.

    Returns the s mixes (..., d), and for each the log of the sum of its exponentiated scores (...),
    with which `attn_res_merge` can add a source to it.
    """
    members = checked_sources(sources)
    check_eps(eps)
    check_float("queries", queries)
    if queries.ndim != 2 or queries.shape[0] == 0:
        raise ArgumentError(
            f"queries has shape {tuple(queries.shape)}, but must be (s, d) with at least one query"
        )
    parameters = _Parameters("sources", members)
    queries = parameters.read("queries", queries, queries.shape[0])
    if norm_weights is not None:
        queries = queries * parameters.read("norm_weights", norm_weights, queries.shape[0])
    mixes, log_sums, _, _, _ = operators.attn_res(
        _by_type(members)[0], isinstance(sources, Tensor), queries, None, float(eps)
    )
    return list(mixes), list(log_sums.movedim(-1, 0).contiguous().unbind())


@overload
def attn_res_merge(
    mix: Tensor,
    log_sum: Tensor,
    source: Tensor,
    query: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    output_weight: Tensor | None = None,
    addend: None = None,
) -> Tensor: ...
@overload
def attn_res_merge(
    mix: Tensor,
    log_sum: Tensor,
    source: Tensor,
    query: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    output_weight: Tensor | None = None,
    addend: Tensor,
) -> tuple[Tensor, Tensor]: ...
def attn_res_merge(
    mix: Tensor,
    log_sum: Tensor,
    source: Tensor,
    query: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    output_weight: Tensor | None = None,
    addend: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """What `attn_res` would have given with `source` (..., d) as one more source.

    `mix` and `log_sum` are one query's results from `attn_res_batched`, and the other arguments are
    those of `attn_res`. With `addend`, the new source is `source + addend`, and the result is the
    mix and that sum: a block's running sum then takes no pass of its own.
    """
    check_rows("mix", mix)
    check_fits("log_sum", log_sum, mix.shape[:-1], "mix", mix)
    check_fits("source", source, mix.shape, "mix", mix)
    if addend is not None:
        check_fits("addend", addend, mix.shape, "mix", mix)
    check_eps(eps)
    parameters = _Parameters("mix", [mix, source] if addend is None else [mix, source, addend])
    merged, total = operators.attn_res_merge(
        mix,
        log_sum.to(parameters.real),
        source,
        addend,
        parameters.query(query, norm_weight),
        parameters.gain(output_weight),
        float(eps),
    )
    return merged if total is None else (merged, total)
