"""The modules, in a stack of layers, against the paper's bookkeeping in float64."""

import copy

import pytest
import torch
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilewright as tw
import train_attn_res
from ops.test_attn_res import WIDTH, exact
from tilewright import _core, nn


@pytest.fixture(autouse=True, params=[False, True], ids=["one call a layer", "two phases"])
def either_form(request, monkeypatch):
    monkeypatch.setattr(Stack, "two_phase", request.param)


class Stack(torch.nn.Module):
    two_phase = False

    def __init__(self, layers, block_size, output_norm=False, dtype=torch.float32):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers))
        self.attn_res = nn.BlockAttnRes(
            WIDTH, layers, block_size, output_norm=output_norm, two_phase=self.two_phase
        )
        with torch.no_grad():
            for parameter in self.attn_res.parameters():
                parameter += torch.randn(WIDTH) / 10
        self.to(dtype)

    @staticmethod
    def step(layer, x):
        return x.add(layer(x.hidden).tanh())

    def forward(self, embedding, through=lambda step, *arguments: step(*arguments)):
        x = self.attn_res(embedding)
        for layer in self.layers:
            x = through(self.step, layer, x)
        return x.hidden

    def by_definition(self, embedding):
        size, outputs = self.attn_res.block_size, []
        for mix, layer in zip(self.attn_res.mixes, [*self.layers, None], strict=True):
            blocks = [sum(outputs[i : i + size]) for i in range(0, len(outputs), size)]
            hidden = exact(
                [embedding, *blocks], mix.query, mix.norm_weight, 1e-6, mix.output_weight
            )
            if layer is None:
                return hidden
            outputs.append(layer(hidden).tanh())


def results(model, forward, embedding):
    """The output and every gradient."""
    embedding = embedding.detach().requires_grad_()
    output = forward(embedding)
    upstream = torch.linspace(-1, 1, output.numel()).view_as(output).to(output.dtype)
    model.zero_grad()
    output.backward(upstream)
    return [output, embedding.grad, *(parameter.grad for parameter in model.parameters())]


def assert_near_the_definition(model, found, embedding, tolerance):
    wide = copy.deepcopy(model).double()
    for a, b in zip(found, results(wide, wide.by_definition, embedding.double()), strict=True):
        assert a.double().dist(b) <= tolerance * b.norm() + 1e-12


@pytest.mark.parametrize("output_norm", [False, True])
@pytest.mark.parametrize(("layers", "block_size"), [(1, 1), (4, 1), (6, 3), (7, 3), (5, 3), (3, 8)])
def test_full_and_block_variants(layers, block_size, output_norm):
    model = Stack(layers, block_size, output_norm, torch.float64)
    embedding = torch.randn(2, 3, WIDTH, dtype=torch.float64)
    assert_near_the_definition(model, results(model, model, embedding), embedding, 1e-12)


def test_a_new_module_takes_the_mean_of_the_blocks():
    a, b, c, d = torch.randn(4, 5, WIDTH)
    x = nn.BlockAttnRes(WIDTH, layers=3, block_size=2)(a)
    assert torch.equal(x.hidden, a)
    assert_close(x.add(b).hidden, (a + b) / 2)
    assert_close(x.add(b).add(c).hidden, (a + b + c) / 2)
    assert_close(x.add(b).add(c).add(d).hidden, (a + b + c + d) / 3)
    assert repr(x.add(b)) == f"<AttnResStream of (5, {WIDTH}) after 1 of 3 layers>"


def test_a_block_reads_the_finished_ones_once_in_two_phases(monkeypatch):
    counts, launch = [], _core.attn_res.mix
    monkeypatch.setattr(_core.attn_res, "mix", lambda *a: (counts.append(len(a[3])), launch(*a)))
    Stack(7, 3)(torch.randn(2, WIDTH))
    assert counts == ([1, 2, 3] if Stack.two_phase else [1, 2, 2, 2, 3, 3, 3, 4])


@pytest.mark.parametrize("block_size", [1, 2, 3])
@pytest.mark.parametrize(
    "change",
    [
        lambda mix: mix.register_forward_hook(lambda _, sources, hidden: hidden.sin()),
        lambda mix: prune.l1_unstructured(mix, "query", 0.5),
        lambda mix: parametrizations.weight_norm(mix, "query"),
        lambda mix: setattr(mix, "forward", sum),
        lambda mix: setattr(mix, "eps", 0.5),
        lambda mix: setattr(mix, "output_weight", torch.nn.Parameter(mix.norm_weight * 2)),
    ],
)
def test_a_mix_that_has_been_changed_is_not_gone_round(change, block_size):
    model = Stack(4, block_size, dtype=torch.float64)
    change(model.attn_res.mixes[2])

    def by_calls(embedding):
        outputs = []
        for mix, layer in zip(model.attn_res.mixes, [*model.layers, None], strict=True):
            starts = range(0, len(outputs), block_size)
            hidden = mix([embedding, *(sum(outputs[i : i + block_size]) for i in starts)])
            if layer is None:
                return hidden
            outputs.append(layer(hidden).tanh())

    embedding = torch.randn(2, 3, WIDTH, dtype=torch.float64)
    assert_close(results(model, model, embedding), results(model, by_calls, embedding))


def test_the_stacks_eps_is_that_of_its_mixes():
    stack = nn.BlockAttnRes(WIDTH, layers=2)
    stack.eps = 0.5
    assert [module.eps for module in (stack, *stack.mixes)] == [0.5] * 4


def test_one_mix():
    mix = nn.AttnRes(WIDTH, eps=0.5, output_norm=True, device="meta", dtype=torch.float64)
    mix.to_empty(device="cpu").reset_parameters()
    assert [x.mean().item() for x in mix.state_dict().values()] == [0, 1, 1]
    assert list(nn.AttnRes(WIDTH).state_dict()) == ["query", "norm_weight"]
    for parameter in mix.parameters():
        torch.nn.init.normal_(parameter)
    sources = torch.randn(3, 2, WIDTH, dtype=torch.float64)
    expected = exact(sources, mix.query, mix.norm_weight, 0.5, mix.output_weight, True)
    assert_close(mix(sources, return_weights=True), expected)


def checkpointed(step, *arguments):
    return checkpoint(step, *arguments, use_reentrant=False)


def checkpointed_inside(_, layer, x):
    return x.add(checkpoint(layer, x.hidden, use_reentrant=True).tanh())


@pytest.mark.parametrize("through", [checkpointed, checkpointed_inside])
def test_checkpointing_changes_nothing(through):
    model, embedding = Stack(5, 3), torch.randn(4, WIDTH)
    found = results(model, lambda x: model(x, through), embedding)
    assert_close(found, results(model, model, embedding), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_of_the_stream_is_refused_rather_than_losing_gradients():
    with pytest.raises(tw.ArgumentError, match="use_reentrant=False"):
        Stack(2, 2)(torch.randn(4, WIDTH), lambda *call: checkpoint(*call, use_reentrant=True))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    model, embedding = Stack(4, 3), torch.randn(4, WIDTH, requires_grad=True)
    with mode():
        found = model(embedding)
    assert torch.equal(found, model(embedding))


def test_autocast_keeps_a_float32_stream():
    model, embedding = Stack(5, 3), torch.randn(64, WIDTH)
    found = results(model, torch.autocast("cpu", torch.bfloat16)(model), embedding)
    assert {x.dtype for x in found} == {torch.float32}
    assert_near_the_definition(model, found, embedding, 4 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_with_checkpointing_and_any_token_count(backend):
    model = Stack(3, 3)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: model(x, checkpointed), backend=backend, fullgraph=True, dynamic=True
    )
    for tokens, stance in [(4, "default"), (7, "fail_on_recompile")]:
        embedding = torch.randn(2, tokens, WIDTH)
        with torch.compiler.set_stance(stance):
            found = results(model, compiled, embedding)
        assert_close(found, results(model, model, embedding))


X = torch.zeros(2, WIDTH)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.AttnRes(0), "width is 0"),
        (lambda: nn.AttnRes(4, eps=-1), "eps is -1"),
        (lambda: nn.BlockAttnRes(4, 2.0), "layers is 2.0"),
        (lambda: nn.BlockAttnRes(4, 2, 0), "block_size is 0"),
        (lambda: nn.BlockAttnRes(4, 2)(X), "embedding has shape .* the width is 4"),
        (lambda: nn.BlockAttnRes(WIDTH, 2)(X.long()), "embedding is torch.int64"),
        (lambda: nn.BlockAttnRes(WIDTH, 2)(X).add(X).add(X[0]), "the output of layer 1 has shape"),
        (lambda: nn.BlockAttnRes(WIDTH, 2)(X).add((X, None)), "the output of layer 0 is a tuple"),
        (lambda: nn.BlockAttnRes(WIDTH, 2)(X).add(X).add(X).add(X), "was made for 2 layers"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tw.ArgumentError, match=message):
        call()


SMALL = ["--steps", "20", "--batch", "2", "--length", "16", "--width", "32", "--layers", "4"]


def test_the_example_learns_along_the_unfused_curve(capsys):
    train_attn_res.main(SMALL)
    _, first, *_, last, times, verdict = capsys.readouterr().out.splitlines()
    losses = zip(first.split()[1:], last.split()[1:], strict=True)
    assert all(float(end) < float(start) - 0.2 for start, end in losses)
    assert "ms a step" in times and "follow one curve" in verdict


def test_the_example_notices_a_wrong_mix(monkeypatch):
    launch = _core.attn_res.mix
    monkeypatch.setattr(_core.attn_res, "mix", lambda queries, *rest: launch(queries + 1, *rest))
    with pytest.raises(AssertionError, match="losses differ"):
        train_attn_res.main(SMALL)


def test_the_example_refuses_a_missing_text(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train_attn_res.main([str(tmp_path / "absent.txt")])
    assert "cannot read" in capsys.readouterr().err


def test_the_default_form_keeps_less_for_backward():
    def saved_bytes(**options):
        storages = {}

        def pack(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            x = nn.BlockAttnRes(WIDTH, 8, 4, **options)(torch.randn(64, WIDTH, requires_grad=True))
            for _ in range(8):
                x = x.add(x.hidden * 2)
        return sum(storages.values())

    assert saved_bytes() < 0.7 * saved_bytes(two_phase=True)
