"""The operators, against a definition in float64 that shares no code with them."""

import math

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
from tilewright import _core, ops

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
WIDTH = 83  # each width is compiled; this one has unrolled vectors, a single one and a tail


def rms_norm(x, weight, eps):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


def scores_of(sources, query, norm_weight=None, eps=1e-6):
    return torch.stack([rms_norm(source, norm_weight, eps) @ query for source in sources])


def exact(sources, query, norm_weight=None, eps=1e-6, output_weight=None, return_weights=False):
    weights = scores_of(sources, query, norm_weight, eps).softmax(0)
    mix = sum(weight[..., None] * source for weight, source in zip(weights, sources, strict=True))
    if output_weight is not None:
        mix = rms_norm(mix, output_weight, eps)
    return (mix, weights) if return_weights else mix


def random_sources(count, shape, dtype=torch.float32):
    return [((1 + i % 3) * torch.randn(shape)).to(dtype) for i in range(count)]


def random_parameters(*shape, dtype=torch.float32):
    """A query that gives scores of about one, and two gains."""
    query, gains = torch.randn(shape) / math.sqrt(shape[-1]), 1 + torch.randn(2, *shape) / 4
    return query.to(dtype), gains[0].to(dtype), gains[1].to(dtype)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_agree(ours, definition, inputs, roundings=1):
    """Results and gradients. Each is rounded to its type that often, after float32 or float64."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    found, expected = as_tuple(ours(*leaves)), as_tuple(definition(*wide))
    upstream = [torch.randn(y.shape).to(y.dtype) for y in found]
    found += torch.autograd.grad(found, leaves, upstream)
    expected += torch.autograd.grad(expected, wide, [g.double() for g in upstream])
    arithmetic = torch.finfo(torch.promote_types(found[0].dtype, torch.float32)).eps
    for a, b in zip(found, expected, strict=True):
        size = max(b.abs().max().item(), 1) if b.numel() else 1
        rounding = torch.finfo(a.dtype).eps / 2
        # A value that was rounded on the way is out by a share of the largest, not of the result.
        coarsest = max(torch.finfo(x.dtype).eps for x in inputs) / 2
        atol = size * (32 * arithmetic + (roundings - 1) * coarsest)
        assert_close(a.double(), b, rtol=rounding, atol=atol)
    return found


def check(sources, normed=False, eps=1e-6):
    def through(attn_res):
        def call(query, norm_weight, *rest):
            gain, members = (rest[0], rest[1:]) if normed else (None, rest)
            return attn_res(
                members, query, norm_weight, eps, output_weight=gain, return_weights=True
            )

        return call

    real = torch.promote_types(sources[0].dtype, torch.float32)
    parameters = random_parameters(sources[0].shape[-1], dtype=real)[: 3 if normed else 2]
    return assert_agree(through(ops.attn_res), through(exact), [*parameters, *sources])


@pytest.mark.parametrize("dtype", FLOATS)
def test_values_weights_and_gradients(every_back_end, dtype):
    for count in (1, 2, 9):
        mix, weights, *_ = check(random_sources(count, (3, WIDTH), dtype))
        assert mix.dtype == dtype
        assert weights.dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_following_norm(every_back_end, dtype):
    check(random_sources(3, (4, WIDTH), dtype), normed=True, eps=0.25)


@pytest.mark.parametrize(("count", "width"), [(33, 1000), (8, 7168), (64, WIDTH), (3, 1)])
def test_any_depth_and_width(count, width):
    check(random_sources(count, (5, width)))


@pytest.mark.parametrize("tokens", [(), (1,), (2, 3), (2, 1, 3, 1, 1, 1, 2, 1), (4099,)])
def test_any_leading_shape(tokens):
    mix, weights, *_ = check(random_sources(3, (*tokens, WIDTH)))
    assert (mix.shape, weights.shape) == ((*tokens, WIDTH), (3, *tokens))


@pytest.mark.parametrize("tokens", [(0,), (2, 0)])
def test_zero_tokens(every_back_end, tokens):
    mix, _, dquery, *_ = check(random_sources(2, (*tokens, WIDTH)))
    assert mix.shape == (*tokens, WIDTH) and not dquery.any()


def test_one_tensor_of_sources_gets_one_gradient_without_a_copy():
    inputs = [torch.randn(4, 2, 3, WIDTH), *random_parameters(WIDTH)[:2]]
    assert_agree(ops.attn_res, exact, inputs)
    stacked = inputs[0].requires_grad_()
    mix = ops.attn_res(stacked, inputs[1])
    assert mix.grad_fn.next_functions[0][0].variable is stacked


def test_gradcheck():
    def attn_res(query, norm_weight, gain, *sources):
        return ops.attn_res(sources, query, norm_weight, output_weight=gain, return_weights=True)

    inputs = [
        *random_parameters(WIDTH, dtype=torch.float64),
        *random_sources(3, (2, WIDTH), torch.float64),
    ]
    assert torch.autograd.gradcheck(attn_res, [x.requires_grad_() for x in inputs], fast_mode=True)


def test_the_reference_is_the_definition():
    sources = random_sources(3, (2, 5), torch.float64)
    query, norm_weight, gain = random_parameters(5, dtype=torch.float64)
    options = {"output_weight": gain, "return_weights": True}
    expected = exact(sources, query, norm_weight, 0.5, **options)
    assert_close(ops.attn_res_reference(sources, query, norm_weight, 0.5, **options), expected)
    assert_close(ops.attn_res_reference(torch.stack(sources), query), exact(sources, query))


def test_a_zero_query_gives_the_mean_and_one_source_itself(every_back_end):
    sources = random_sources(5, (3, WIDTH))
    assert_close(ops.attn_res(sources, torch.zeros(WIDTH)), torch.stack(sources).mean(0))
    source, query = sources[0].requires_grad_(), torch.randn(WIDTH, requires_grad=True)
    mix = ops.attn_res([source], query)
    mix.backward(sources[1])
    assert torch.equal(mix, source) and torch.equal(source.grad, sources[1])
    assert not query.grad.any()


def test_all_zero_sources(every_back_end):
    zero = torch.zeros(2, WIDTH)
    assert not check([zero, zero, zero])[0].any()
    check([zero, torch.randn(2, WIDTH)])


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_of_ten_thousand(every_back_end, sign):
    ones = torch.ones(2, WIDTH)
    sources = [x.clone().requires_grad_() for x in (ones, -ones, ones, -ones, ones)]
    query = torch.full((WIDTH,), sign * 1e4 / WIDTH, requires_grad=True)
    mix, weights = ops.attn_res(sources, query, return_weights=True)
    winners = torch.tensor([1 / 3, 0, 1 / 3, 0, 1 / 3] if sign > 0 else [0, 0.5, 0, 0.5, 0])
    assert_close(weights, winners[:, None].expand(5, 2))
    assert_close(mix, sign * ones)
    gradients = torch.autograd.grad(mix, [query, *sources], torch.randn(2, WIDTH))
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_nan_stays_in_its_token(every_back_end):
    sources = random_sources(3, (3, WIDTH))
    sources[1][2, 7] = math.nan
    mix = ops.attn_res(sources, torch.randn(WIDTH))
    assert mix[2].isnan().all() and mix[:2].isfinite().all()


def test_the_same_tensor_twice(every_back_end):
    def through(attn_res):
        return lambda a, b, query: attn_res([a, b, a], query)

    inputs = [*random_sources(2, (3, WIDTH)), random_parameters(WIDTH)[0]]
    assert_agree(through(ops.attn_res), through(exact), inputs)


def test_strided_sources_are_read_in_place(every_back_end, monkeypatch):
    sources = [
        torch.randn(3, 2, WIDTH).transpose(0, 1),
        torch.randn(2, 4, 2 * WIDTH)[:, 1:, ::2],
        torch.randn(3, WIDTH).expand(2, 3, WIDTH),
    ]
    seen, launch = [], _core.attn_res.mix
    monkeypatch.setattr(_core.attn_res, "mix", lambda *a: (seen.extend(a[3]), launch(*a)))
    check(sources)
    assert [x.data_ptr() for x in seen] == [x.data_ptr() for x in sources]


def test_broadcast_gradients(every_back_end):
    def through(attn_res):
        return lambda stacked, query: attn_res(stacked, query).sum()

    inputs = [torch.randn(3, 4, WIDTH), random_parameters(WIDTH)[0]]
    assert_agree(through(ops.attn_res), through(exact), inputs)


@pytest.mark.parametrize("types", ["fbb", "fbfb", "fbdb"])
def test_sources_of_mixed_types(every_back_end, types):
    dtypes = [{"f": torch.float32, "b": torch.bfloat16, "d": torch.float16}[t] for t in types]
    with torch.autocast("cpu", torch.bfloat16):
        found = check([torch.randn(3, WIDTH).to(dtype) for dtype in dtypes])
    assert [x.dtype for x in found] == [torch.float32] * 4 + dtypes


def test_parameters_of_another_type_are_widened_before_their_product():
    parameters = random_parameters(WIDTH, dtype=torch.bfloat16)[:2]
    assert_agree(ops.attn_res, exact, [torch.randn(3, 4, WIDTH), *parameters])


def test_backward_keeps_the_inputs_and_three_numbers_a_token_and_source():
    sources = [x.requires_grad_() for x in random_sources(4, (50, WIDTH), torch.bfloat16)]
    query, _, gain = random_parameters(WIDTH)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ops.attn_res(sources, query, output_weight=gain)
    given = {x.data_ptr() for x in (*sources, query, gain)}
    assert sum(x.numel() for x in saved if x.data_ptr() not in given) == 3 * 4 * 50


def test_parameter_gradients_repeat_bit_for_bit_on_any_number_of_threads():
    sources, upstream = random_sources(3, (3001, WIDTH), torch.bfloat16), torch.randn(3001, WIDTH)
    query, norm_weight, gain = parameters = [x.requires_grad_() for x in random_parameters(WIDTH)]

    def gradients(threads):
        torch.set_num_threads(threads)
        mix = ops.attn_res(sources, query, norm_weight, output_weight=gain)
        return torch.stack(torch.autograd.grad(mix, parameters, upstream.bfloat16()))

    before = torch.get_num_threads()
    try:
        first, *rest = [gradients(threads) for threads in (1, 2, 3, 2)]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(first, other) for other in rest)


def test_a_new_depth_or_token_count_does_not_compile(monkeypatch, tmp_path):
    check(random_sources(2, (3, WIDTH)))
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    for count, tokens in [(1, (1,)), (7, (2, 300)), (40, (0,))]:
        check(random_sources(count, (*tokens, WIDTH)))
    with pytest.raises(tw.Error, match="no-such-compiler"):
        check(random_sources(2, (3, WIDTH + 1)))


def test_the_custom_ops_follow_pytorchs_rules():
    from tilewright.ops._attn_res import operators

    a, b, c = (x.requires_grad_() for x in random_sources(3, (4, WIDTH)))
    queries, log_sum = torch.randn(2, WIDTH, requires_grad=True), torch.randn(4, requires_grad=True)
    tests = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(
        operators.attn_res.op, ([a, b], False, queries, None, 1e-6), test_utils=tests
    )
    merge = (a, log_sum, b, c, queries[0], None, 1e-6)
    torch.library.opcheck(operators.attn_res_merge.op, merge, test_utils=tests)


def test_a_second_derivative_raises():
    source = torch.randn(2, 3, WIDTH, requires_grad=True)
    mix = ops.attn_res(source, torch.randn(WIDTH))
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(mix, source, torch.randn_like(mix), create_graph=True)


# The two-phase form.


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_batch_of_queries(every_back_end, dtype):
    def ours(queries, norm_weights, *sources):
        mixes, log_sums = ops.attn_res_batched(sources, queries, norm_weights)
        return (*mixes, *log_sums)

    def definition(queries, norm_weights, *sources):
        pairs = list(zip(queries, norm_weights, strict=True))
        mixes = [exact(sources, *pair) for pair in pairs]
        return (*mixes, *(scores_of(sources, *pair).logsumexp(0) for pair in pairs))

    real = torch.promote_types(dtype, torch.float32)
    for many, count in [(3, 4), (2, 1), (1, 2)]:
        parameters = random_parameters(many, WIDTH, dtype=real)[:2]
        assert_agree(ours, definition, [*parameters, *random_sources(count, (2, 2, WIDTH), dtype)])


def two_phase(queries, norm_weights, gain, first, second, *blocks):
    """Three layers of a block, with the norm after the last."""
    mixes, log_sums = ops.attn_res_batched(blocks, queries, norm_weights)
    middle = ops.attn_res_merge(mixes[1], log_sums[1], first, queries[1], norm_weights[1])
    last, total = ops.attn_res_merge(
        mixes[2], log_sums[2], first, queries[2], norm_weights[2], output_weight=gain, addend=second
    )
    return mixes[0], middle, last, total


def one_phase(queries, norm_weights, gain, first, second, *blocks):
    return (
        exact(blocks, queries[0], norm_weights[0]),
        exact([*blocks, first], queries[1], norm_weights[1]),
        exact([*blocks, first + second], queries[2], norm_weights[2], output_weight=gain),
        first + second,
    )


def two_phase_inputs(dtype, tokens=3):
    queries, norm_weights, gains = random_parameters(
        3, WIDTH, dtype=torch.promote_types(dtype, torch.float32)
    )
    return [queries, norm_weights, gains[0], *random_sources(4, (tokens, WIDTH), dtype)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_two_phases_give_what_one_does(every_back_end, dtype):
    # Phase one's mix, the running sum, and the gradients of both are rounded on the way.
    assert_agree(two_phase, one_phase, two_phase_inputs(dtype), roundings=4)


def test_two_phases_pass_gradcheck_and_take_zero_tokens():
    inputs = [x.requires_grad_() for x in two_phase_inputs(torch.float64)]
    assert torch.autograd.gradcheck(two_phase, inputs, fast_mode=True)
    assert_agree(two_phase, one_phase, two_phase_inputs(torch.float64, tokens=0))


@pytest.mark.parametrize(
    "types",
    [
        (torch.float32, torch.bfloat16, torch.bfloat16),
        pytest.param((torch.float32, torch.float64, torch.float16), marks=pytest.mark.slow),
    ],
)
def test_a_merge_of_mixed_types(every_back_end, types):
    def ours(query, block, source, addend):
        (mix,), (log_sum,) = ops.attn_res_batched([block], query[None])
        return ops.attn_res_merge(mix, log_sum, source, query, addend=addend)

    def definition(query, block, source, addend):
        return exact([block, source + addend], query), source + addend

    inputs = [random_parameters(WIDTH)[0], *(torch.randn(3, WIDTH).to(dtype) for dtype in types)]
    merged, total, *gradients = assert_agree(ours, definition, inputs, roundings=3)
    assert (merged.dtype, total.dtype) == (sum(inputs[1:]).dtype, sum(inputs[2:]).dtype)
    assert [x.dtype for x in gradients] == [x.dtype for x in inputs]


def test_a_merge_of_far_apart_scores_takes_one_side_exactly(every_back_end):
    mix, source = (x.requires_grad_() for x in random_sources(2, (2, WIDTH), torch.float64))
    log_sum = torch.tensor([1e4, -1e4], dtype=torch.float64, requires_grad=True)
    merged = ops.attn_res_merge(mix, log_sum, source, torch.randn(WIDTH))
    assert torch.equal(merged, torch.stack([mix[0], source[1]]))
    merged.backward(torch.ones_like(merged))
    assert mix.grad[:, 0].tolist() == [1, 0] and source.grad[:, 0].tolist() == [0, 1]
    assert not log_sum.grad.any()


# Bad input.

X, Q = torch.zeros(2, 4), torch.zeros(4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], Q), "sources is empty"),
        ((torch.zeros(0, 2, 4), Q), "sources has shape .* at least one source"),
        ((Q, Q), r"sources has shape \(4,\)"),
        ((X.long(), Q), "sources is torch.int64"),
        (([X, X.int()], Q), r"sources\[1\] is torch.int32"),
        (([X, X, X[:1]], Q), r"sources\[2\] has shape \(1, 4\), but needs \(2, 4\)"),
        (([X, X.to("meta")], Q), r"sources\[1\] is on meta, but sources\[0\] is on cpu"),
        (([X, None], Q), r"sources\[1\] is a NoneType"),
        (([X, X.to_sparse()], Q), r"sources\[1\] is nested or sparse"),
        (([torch.zeros(())], Q), r"sources\[0\] has shape \(\)"),
        (([X[:, :0]], Q[:0]), r"sources\[0\] has shape \(2, 0\)"),
        ((None, Q), "sources is a NoneType"),
        (([X], Q[:3]), r"query has shape \(3,\), but needs \(4,\)"),
        (([X], Q.to("meta")), "query is on meta"),
        (([X], Q, Q.long()), "norm_weight is torch.int64"),
        (([X], Q, Q, -1e-6), "eps is -1e-06"),
        (([X], Q, Q, math.nan), "eps is nan"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(tw.ArgumentError, match=message):
        ops.attn_res(*arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.attn_res([X], Q, output_weight=X), "output_weight has shape"),
        (lambda: ops.attn_res_batched([], X), "sources is empty"),
        (lambda: ops.attn_res_batched([X], Q), r"queries has shape \(4,\)"),
        (lambda: ops.attn_res_batched([X], X[:0]), "at least one query"),
        (lambda: ops.attn_res_batched([X], X, X[:1]), "norm_weights has shape"),
        (lambda: ops.attn_res_merge(X, Q, X, Q), r"log_sum has shape \(4,\), but needs \(2,\)"),
        (lambda: ops.attn_res_merge(X, Q[:2], X.int(), Q), "source is torch.int32"),
        (lambda: ops.attn_res_merge(X, Q[:2], X, Q, addend=Q), "addend has shape"),
    ],
)
def test_bad_options_and_phases_are_named(call, message):
    with pytest.raises(tw.ArgumentError, match=message):
        call()
