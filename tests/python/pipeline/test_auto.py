"""`pipeline.auto` on models written in plain PyTorch."""

import copy
import itertools
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tilewright as tw
import whole_stack
from pipeline.nccl_double import posing_as_nccl
from pipeline.ranks import on_ranks
from pipeline.whole_models import (
    WIDTH,
    Block,
    LanguageModel,
    assert_same_step,
    assert_trains_as_whole,
    auto,
    in_turn,
    text,
    whole_loss,
)
from tilewright import pipeline
from tilewright._torch_private.allocations import counting_bytes
from tilewright.pipeline._auto import measuring


def residuals_outside(model, x, mask):
    for block in model.blocks:
        x = x + 0.5 * block(x, mask)
    return x


def edits_in_place(model, x, mask):
    for block in model.blocks:
        x = block(x, mask)
        x *= 0.5
        x[:, 0] += 1
    return x


def skips(model, x, mask):
    """The embedding reaches every block, and the first block's output the end."""
    states = [x]
    for block in model.blocks:
        states.append(block(states[-1] + x, mask))
    return states[-1] + states[1]


def fills_a_table(model, x, mask):
    table = x.new_zeros(len(model.blocks), *x.shape)
    for index, block in enumerate(model.blocks):
        table[index] = x = block(x, mask)
    return table.sum(0)


def reads_values(model, x, mask):
    for block in model.blocks:
        x = block(x, mask)
        assert x.isfinite().all() and model.positions.abs().max().item() < 100
    return x


def borrows_weights(model, x, mask):
    x = x * model.blocks[-1].norm.weight
    return functional.linear(in_turn(model, x, mask), model.blocks[0].mix.weight)


def repeats_a_block(model, x, mask):
    return model.blocks[0](model.blocks[1](model.blocks[0](x, mask), mask), mask)


def checkpoints(model, x, mask):
    for block in model.blocks:
        x = checkpoint(block, x, mask, use_reentrant=False)
    return x


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def custom_functions(model, x, mask):
    for block in model.blocks:
        x = Reversed.apply(block(x, mask))
    return x


def hooks_gradients(model, x, mask):
    first = x = model.blocks[0](x, mask)
    for block in model.blocks[1:]:
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient / 2)
        x = block(x, mask)
    return x + first


BODIES = [
    *(in_turn, residuals_outside, edits_in_place, skips, fills_a_table, reads_values),
    *(borrows_weights, repeats_a_block, checkpoints, custom_functions, hooks_gradients),
]


@pytest.mark.parametrize("body", BODIES)
@on_ranks(2)
def test_a_cut_model_trains_as_the_whole_model(body):
    for start in range(1, 5) if body in (in_turn, skips) else (2, 3):
        tokens, keywords = text()
        assert_trains_as_whole(LanguageModel(body), tokens, starts=[0, start], **keywords)


@on_ranks(4)
def test_outputs_pass_through_stages_that_do_not_use_them():
    for body in (skips, edits_in_place, reads_values, hooks_gradients):
        tokens, keywords = text()
        assert_trains_as_whole(LanguageModel(body), tokens, starts=[0, 2, 3, 4], **keywords)


@on_ranks(2)
def test_a_rank_keeps_only_its_own_weights_under_their_names():
    model, (tokens, keywords) = LanguageModel(), text()
    runner = auto(model, tokens, starts=[0, 3], **keywords)
    (stage,) = runner.stages.values()
    modules = [{"embed", "positions", "blocks.0", "blocks.1"}, {"blocks.2", "head"}]
    found = {re.match(r"blocks\.\d|\w+", name)[0] for name in stage.state_dict()}
    assert found - {"embed", "head"} == modules[dist.get_rank()] - {"embed", "head"}
    assert {w for w in model.parameters() if not w.is_meta} == set(runner.parameters())
    assert runner.layers == ["embed", "blocks.0", "blocks.1", "blocks.2", "head"]
    assert "rank 1: blocks.2 to head, 0 of 2 layers recomputed" in str(runner)


@on_ranks(2)
def test_other_batches_modes_and_calls():
    model, (tokens, keywords) = LanguageModel(dropout=0.5), text()
    whole = copy.deepcopy(model).eval()
    runner = auto(model, tokens, starts=[0, 2], **keywords)
    model.eval()
    for rows, length in ((5, 6), (2, 9), (7, 1)):
        tokens, keywords = text(rows, length)
        assert_same_step(runner, model, whole, tokens, **keywords)
    # Each rank gives only what an ordinary Runner needs there.
    own = {"mask": keywords["mask"], "target": [None, keywords["target"]][dist.get_rank()]}
    found = runner.evaluate(*[tokens][dist.get_rank() :], **own)
    torch.testing.assert_close(found, whole_loss(whole, tokens, **keywords))
    logits = runner.predict(tokens)
    torch.testing.assert_close(logits, whole(tokens) if dist.get_rank() else None)


@on_ranks(2)
def test_dropout_does_not_depend_on_the_cut_and_leaves_the_ranks_in_step():
    original, (tokens, keywords) = LanguageModel(skips, dropout=0.3), text()
    losses = []
    for start in (1, 2, 4):
        runner = auto(copy.deepcopy(original), tokens, starts=[0, start], **keywords)
        torch.manual_seed(1)
        losses.append([runner.step(tokens, **keywords).item() for _ in range(2)])
        draws = [None, None]
        dist.all_gather_object(draws, torch.rand(()).item())
        assert draws[0] == draws[1]
    assert losses[0] == losses[1] == losses[2] and len(set(losses[0])) == 2


@on_ranks(2)
def test_sequential_models_with_their_own_losses():
    def build():
        inner = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, 6))
        return nn.Sequential(nn.Flatten(), nn.Linear(8, 6), nn.Tanh(), inner, nn.Linear(6, 2))

    x, y = torch.randn(7, 2, 4).double(), torch.randn(7, 2).double()
    for start in (1, 2, 3):
        runner, _ = assert_trains_as_whole(
            build().double(), x, starts=[0, start], target=y, loss=nn.MSELoss()
        )
    assert runner.layers == ["0", "3.0", "3.2", "4"]


@on_ranks(2)
def test_pytorch_s_transformer_encoder():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 3, nn.LayerNorm(WIDTH))

        def forward(self, x, padding):
            return self.encoder(x, src_key_padding_mask=padding)[:, 0]

    model, x, padding = Encoder().double(), torch.randn(5, 6, WIDTH).double(), ~text()[1]["mask"]
    keywords = {"target": x[:, 1], "padding": padding}
    runner, whole = assert_trains_as_whole(model, x, loss=functional.mse_loss, **keywords)
    model.eval()
    expected = whole_loss(whole, x, loss=functional.mse_loss, **keywords)
    torch.testing.assert_close(runner.evaluate(x, **keywords), expected)


@on_ranks(2)
def test_a_transducer_whose_predictor_reads_the_labels():
    class Transducer(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.ModuleList(Block() for _ in range(2))
            self.embedding = nn.Embedding(5, WIDTH)
            self.predictor = nn.GRU(WIDTH, WIDTH, batch_first=True)
            self.joint = tw.nn.TransducerJoint(WIDTH, 5)

        def forward(self, speech, frames, lengths, labels):
            for block in self.encoder:
                speech = block(speech)
            history = self.embedding(functional.pad(labels, (1, 0), value=4))
            return self.joint(speech, self.predictor(history)[0], labels, frames, lengths)

    speech, labels = torch.randn(4, 6, WIDTH), torch.randint(4, (4, 3))
    inputs = speech, torch.tensor([6, 4, 5, 6]), torch.tensor([3, 1, 2, 3])
    for start in (1, 4):
        model = Transducer()
        whole = copy.deepcopy(model)
        runner = auto(model, *inputs, starts=[0, start], target=labels)
        assert_same_step(runner, model, whole, *inputs, target=labels, tolerance=1e-5)
    with pytest.raises(tw.ArgumentError, match="needs a target, since stage 0 reads it"):
        runner.step(*inputs, target=labels if dist.get_rank() else None)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["FASTEST", "FUSED"])
@on_ranks(2)
def test_the_transducer_of_the_whole_stack(run):
    """Its attention residuals mix all earlier outputs, in the code between the layers."""

    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            size = whole_stack.Size(3, 64, [], "1MiB")
            self.encoder, self.predictor, self.loss = whole_stack.modules(
                size, getattr(whole_stack, run)
            )

        def forward(self, features, frames, counts, labels):
            states = self.predictor(self.encoder(features, frames), labels)
            return self.loss(states, (labels, frames, counts))

    features, labels, *lengths = whole_stack.random_batch([(9, 3), (7, 2), (8, 3), (5, 1)])
    for start in (1, 4, 7, 8):
        model = Whole()
        for mix in model.encoder.attn_res.mixes:
            nn.init.normal_(mix.query, std=0.1)
        whole = copy.deepcopy(model)
        runner = auto(model, features, *lengths, starts=[0, start], target=labels)
        assert_same_step(runner, model, whole, features, *lengths, target=labels, tolerance=1e-4)


@on_ranks(2)
def test_hooks_run_only_where_their_layer_does():
    model, (tokens, keywords), calls = LanguageModel(), text(), []
    for block in model.blocks:
        block.register_forward_hook(lambda _, _arguments, output: calls.append(1) or output * 0.7)
    runner, _ = assert_trains_as_whole(model, tokens, starts=[0, 3], **keywords)
    calls.clear()
    runner.step(tokens, **keywords)
    assert len(calls) == 3 * [2, 1][dist.get_rank()]


@on_ranks(2)
def test_a_loss_that_uses_the_model_s_weights():
    model, (x, y) = nn.Sequential(Block(), Block(), Block()).double(), torch.randn(2, 4, 3, WIDTH)

    def loss_of(model):
        return lambda output, target: functional.mse_loss(model[0].mix(output), target)

    whole, x, y = copy.deepcopy(model), x.double(), y.double()
    runner = auto(model, x, starts=[0, 1], target=y, loss=loss_of(model))
    assert_same_step(runner, model, whole, x, target=y, loss=loss_of(whole))


@on_ranks(2)
def test_the_cut_follows_the_measured_times():
    clock = itertools.count()

    class Slow(Block):
        def forward(self, x, mask=None):
            for _ in range(100):
                next(clock)
            return super().forward(x, mask)

    model = nn.Sequential(Block(), Block(), Block(), Block(), Slow(), Slow())
    x = torch.randn(8, 3, WIDTH)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measuring, "now", lambda _: next(clock))
        runner = auto(model, x, target=x, loss=nn.MSELoss(), microbatches=8)
    assert runner.partition.costs.forward == (105, 102)
    assert runner.partition.starts == [0, 5]


class Wide(Block):
    """Saves far more than its input."""

    def forward(self, x, mask=None):
        return super().forward(x + (x[..., None] * x.new_ones(64)).sin().sin().mean(-1), mask)


def least_memory(model, tokens, keywords):
    with pytest.raises(tw.ScheduleError, match="which no cut fits") as refusal:
        auto(model, tokens, memory="1KiB", **keywords)
    return float(re.search(r"; (\S+) on every rank would do", str(refusal.value))[1])


@on_ranks(2)
def test_a_tight_cap_recomputes_and_changes_no_gradient():
    original, (tokens, keywords) = LanguageModel(blocks=6, block=Wide, dropout=0.2), text(12, 16)
    least = least_memory(original, tokens, keywords)
    states = []
    for memory in (None, least):
        model = copy.deepcopy(original)
        runner = auto(model, tokens, memory=memory, **keywords)
        found = runner.partition
        peak = max(pipeline.simulate(found.schedule, found.costs).peak_memory)
        assert (bool(found.recomputed), peak <= least) == (bool(memory), bool(memory))
        torch.manual_seed(1)
        runner.step(tokens, **keywords)
        torch.optim.SGD(runner.parameters(), lr=1.0).step()
        states.append(runner.gather())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@on_ranks(2)
def test_the_predicted_memory_is_what_a_step_allocates():
    model, (tokens, keywords) = LanguageModel(blocks=6, block=Wide), text(24, 16)
    runner = auto(model, tokens, memory=2 * least_memory(model, tokens, keywords), **keywords)
    with counting_bytes(torch.device("cpu")) as changes:
        runner.step(tokens, **keywords)
    # The step allocates the gradients, but neither the weights nor Adam's moments.
    peak = max(itertools.accumulate(changes)) + 3 * sum(w.nbytes for w in runner.parameters())
    report = pipeline.simulate(runner.partition.schedule, runner.partition.costs)
    assert 0.5 < peak / report.peak_memory[dist.get_rank()] < 1.05


@on_ranks(2)
def test_layers_with_state_are_not_recomputed():
    class Counting(Wide):
        def __init__(self, dropout):
            super().__init__(dropout)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, mask=None):
            self.calls += 1
            return super().forward(x, mask)

    class Told(Wide):
        def forward(self, x):
            return super().forward(x, self.context["mask"])

    def tells(model, x, mask):
        model.blocks[0].context["mask"] = mask
        for block in model.blocks:
            x = block(x)
        return x

    Told.context = {}
    for model in (LanguageModel(None, 4, Counting), LanguageModel(tells, 4, Told)):
        tokens, keywords = text(12, 16)
        runner = auto(model, tokens, memory=least_memory(model, tokens, keywords), **keywords)
        assert not any("blocks" in runner.layers[at] for at in runner.partition.recomputed)
        assert not any(each.item() for each in model.buffers() if not each.is_meta)


class Leaking(Block):
    """Hands a tensor to the next block without returning it."""

    def forward(self, x, shared):
        shared["keys"], earlier = self.norm(x), shared.get("keys", 0)
        return super().forward(x + earlier)


def in_pairs(model, x, mask):
    for index, block in enumerate(model.blocks):
        shared = {} if index % 2 == 0 else shared  # noqa: F821
        x = block(x, shared)
    return x


@on_ranks(2)
def test_no_cut_parts_layers_that_share_a_tensor():
    tokens, keywords = text()
    model = LanguageModel(in_pairs, 4, Leaking)
    runner, _ = assert_trains_as_whole(model, tokens, starts=[0, 2], **keywords)
    assert runner.layers == ["embed", "blocks.0", "blocks.2", "head"]


@on_ranks(2)
def test_what_would_be_wrong_is_refused_and_the_model_stays_whole():
    class Numbered(Block):
        def forward(self, x, count):
            count.append(len(count))
            return super().forward(x) * len(count)

    def counts(model, x, mask):
        count = []
        for block in model.blocks:
            x = block(x, count)
        return x

    def reentrant(model, x, mask):
        for block in model.blocks:
            x = checkpoint(block, x, mask, use_reentrant=torch.is_grad_enabled())
        return x

    def centres(model, x, mask):
        return in_turn(model, x - x.mean(0), mask)

    tokens, keywords = text()
    aliased = LanguageModel()
    aliased.head.weight = nn.Parameter(aliased.embed.weight.data)
    for model, reason in (
        (aliased, "embed.weight and head.weight are two parameters in the same memory"),
        (LanguageModel(counts, block=Numbered), "cut before blocks.1.*the loss differs by"),
        (LanguageModel(reentrant), "cut before blocks.1.*use_reentrant=False"),
        (LanguageModel(centres), "mixes rows.*check_loss=False"),
        (LanguageModel(lambda *_: 1 / 0), "the whole model fails .* ZeroDivisionError"),
    ):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(tw.ArgumentError, match=reason):
            auto(model, tokens, starts=[0, 2], **keywords)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert all(weight.grad is None for weight in model.parameters())

    x = torch.randn(9, 4)
    normed = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4), nn.Linear(4, 4))
    with pytest.raises(tw.ArgumentError, match="2 normalises over the rows"):
        auto(normed, x, target=x, loss=nn.MSELoss())
    assert normed[2].num_batches_tracked == 0
    auto(normed, x, target=x, loss=nn.MSELoss(), check_loss=False).step(x, target=x)


@on_ranks(2)
def test_a_batch_that_takes_another_path_is_refused():
    def depends_on_length(model, x, mask):
        if x.shape[1] == 7:
            return model.blocks[2](model.blocks[1](x))
        return in_turn(model, x, mask) + (x if x.shape[1] == 8 else 0)

    tokens, keywords = text()
    runner = auto(LanguageModel(depends_on_length), tokens, starts=[0, 3], **keywords)
    for length, reason in (
        (7, "called blocks.1 where it called blocks.0"),
        (8, "needs the output of embed in a way that it did not on the sample"),
    ):
        tokens, keywords = text(length=length)
        with pytest.raises(tw.ArgumentError, match=reason):
            runner.step(tokens, **keywords)


@on_ranks(2)
def test_an_auxiliary_loss_that_the_sample_did_not_use_is_refused():
    class Keeping(Block):
        def __init__(self, dropout):
            super().__init__(dropout)
            self.penalty = 0.0

        def forward(self, x, mask):
            self.penalty = self.mix(x).square().mean()
            return super().forward(x, mask)

    def adds_penalties(model, x, mask):
        y = in_turn(model, x, mask)
        return y + sum(block.penalty for block in model.blocks) if x.shape[1] == 7 else y

    model, (tokens, keywords) = LanguageModel(adds_penalties, block=Keeping), text()
    runner = auto(model, tokens, starts=[0, 4], **keywords)
    runner.step(tokens, **keywords)
    if dist.get_rank() == 1:
        assert [block.penalty for block in model.blocks] == [0, 0, 0]
    tokens, keywords = text(length=7)
    with pytest.raises(tw.ArgumentError, match=r"needs blocks\.0\.penalty in a way"):
        runner.step(tokens, **keywords)


@on_ranks(2)
def test_mistakes_on_one_rank_raise_on_all():
    tokens, keywords = text()
    for reason, change in {
        "the model is a str": {"model": "gpt2"},
        "needs a sample on every rank": {"target": None},
        "leave labels= out": {"labels": tokens},
        "loss is a str": {"loss": "mse"},
        "takes no labels=; give loss=": {"model": nn.Embedding(3, 3)},
        "microbatches is 0": {"microbatches": 0},
        "memory": {"memory": "lots"},
        "different models": {"model": LanguageModel(blocks=2)},
        "compile its blocks": {"model": torch.compile(LanguageModel(), backend="eager")},
        "has 5 rows .* has 2": {"target": keywords["target"][:2]},
        "must return a tensor of one number": {"loss": lambda output, target: output},
        "reduction must be": {"reduction": "none"},
    }.items():
        arguments = {"model": LanguageModel(), **keywords} | (change if dist.get_rank() else {})
        model = arguments.pop("model")
        with pytest.raises(tw.Error, match=reason):
            auto(model, tokens, **arguments)
        assert isinstance(model, str) or not any(each.is_meta for each in model.parameters())
    x = torch.randn(4, 3)
    with pytest.raises(tw.ArgumentError, match="1 stages, too few for 2 ranks"):
        auto(nn.Sequential(nn.Linear(3, 3), nn.ReLU()), x, target=x, loss=nn.MSELoss())


@on_ranks(4)
def test_replicas_make_one_cut_under_nccl_s_rules():
    pipes = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    columns = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    replica, rank = divmod(dist.get_rank(), 2)
    whole, (tokens, keywords) = LanguageModel(), text(9)
    model = LanguageModel() if replica else copy.deepcopy(whole)
    rows = [slice(0, 5), slice(5, 9)][replica]
    own = {name: value[rows] for name, value in keywords.items()}
    with posing_as_nccl():
        runner = auto(model, tokens[rows], group=pipes[replica], data_group=columns[rank], **own)
        loss = runner.step(tokens[rows], **own)
    expected = whole_loss(whole, tokens, **keywords)
    expected.backward()
    torch.testing.assert_close(loss, expected)
    for name, weight in runner.stages[rank].named_parameters():
        torch.testing.assert_close(weight.grad, whole.get_parameter(name).grad)
