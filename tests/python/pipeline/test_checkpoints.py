"""`save`, `load` and `gather`."""

import copy
import os
import random
import signal

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tilewright as tw
from pipeline.ranks import on_ranks, shared_folder
from pipeline.split_models import Custom, language_model, perceptron, plan_for, samples, token_loss
from pipeline.whole_models import LanguageModel, auto, text, whole_loss
from support.paths import TESTS
from tilewright import pipeline

# Users have checkpoints like these, so every release must open them. Add to them; never edit one.
STORED = TESTS / "checkpoints"


def assert_equal(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def adam(runner, rate=0.01):
    """Vectors and matrices have their own settings."""
    groups = [
        {
            "params": [w for w in runner.parameters() if (w.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (False, True)
    ]
    return torch.optim.AdamW(groups, lr=rate)


def train(runner, optimizer, steps):
    """The batches come from all three of the generators that a checkpoint holds."""
    losses = []
    for _ in range(steps):
        tokens, keywords = text(random.randint(4, 7), numpy.random.randint(3, 8))
        optimizer.zero_grad()
        losses.append(runner.step(tokens, **keywords).item())
        runner.clip_grad_norm(0.5)
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] *= 0.9
    return losses


def seed_all(seed):
    for each in (torch.manual_seed, random.seed, numpy.random.seed):
        each(seed)


def new_run(starts, device="cpu", group=None):
    with torch.device(device):
        model = LanguageModel(blocks=4, dropout=0.2)
    tokens, keywords = text()
    runner = auto(model, tokens, starts=starts, group=group, **keywords)
    return runner, adam(runner)


@on_ranks(4)
def test_a_run_resumes_bit_for_bit_with_any_cut_and_number_of_ranks():
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    seed_all(0)
    runner, optimizer = new_run([0, 2, 3, 5])
    train(runner, optimizer, 2)
    with shared_folder() as folder:
        runner.save(folder, optimizer)
        expected = train(runner, optimizer, 3), runner.gather()
        for starts, group in (([0, 1, 2, 4], None), ([0, 3], pairs[dist.get_rank() // 2])):
            seed_all(1)
            runner, optimizer = new_run(starts, "meta", group)
            runner.load(folder, optimizer)
            found = train(runner, optimizer, 3), runner.gather()
            assert found[0] == expected[0]
            if dist.get_rank() == 0:
                assert_equal(found[1], expected[1])


@on_ranks(2)
def test_gather_gives_the_unsplit_state_dict_with_its_ties():
    model, (tokens, keywords) = LanguageModel(), text()
    model.spare = nn.Linear(2, 2)
    model.register_buffer("table", torch.arange(3))
    expected = copy.deepcopy(model.state_dict())
    runner = auto(model, tokens, starts=[0, 2], **keywords)
    state = runner.gather()
    for weight in runner.parameters():
        weight.data.zero_()
    assert (state is None) == (dist.get_rank() > 0)
    if state is not None:
        assert_equal(state, expected)
        assert state["head.weight"] is state["embed.weight"]


class Scaled(nn.Module):
    """A loss with a weight, a buffer and extra state."""

    def __init__(self):
        super().__init__()
        self.scale, self.notes = nn.Parameter(torch.randn((), dtype=torch.float64)), {"calls": 0}
        self.register_buffer("largest", torch.zeros((), dtype=torch.float64))

    def forward(self, output, target):
        self.notes["calls"] += 1
        self.largest = torch.maximum(self.largest, output.detach().max())
        return functional.mse_loss(output * self.scale, target)

    def get_extra_state(self):
        return dict(self.notes)

    def set_extra_state(self, notes):
        self.notes = notes


def hand_made(schedule):
    """Four stages whose names clash, of which a rank is given only its own."""
    stages, loss = perceptron(4), Scaled()
    for stage in stages:
        stage.extend([nn.BatchNorm1d(6, dtype=torch.float64), nn.Dropout(0.1)])
    own = {index: stages[index] for index in schedule.stages_of(dist.get_rank())}
    runner = pipeline.Runner(schedule, own, loss)
    return runner, adam(runner), loss, nn.Sequential(*stages)


def fit(runner, optimizer, steps):
    losses = []
    for _ in range(steps):
        x, y = samples(9)
        optimizer.zero_grad()
        losses.append(runner.step(x, target=y).item())
        optimizer.step()
    return losses


@on_ranks(2)
def test_hand_made_stages_resume_with_their_loss_and_buffers():
    runner, optimizer, loss, unsplit = hand_made(plan_for("zb-v"))
    fit(runner, optimizer, 2)
    with shared_folder() as folder:
        runner.save(folder, optimizer)
        expected = fit(runner, optimizer, 2), runner.gather(), loss.state_dict()
        runner, optimizer, loss, _ = hand_made(plan_for("zb-v"))
        runner.load(folder, optimizer)
        assert fit(runner, optimizer, 2) == expected[0]
        state = runner.gather()
        if state is not None:  # the first rank has the last stage too
            assert_equal((state, loss.state_dict()), expected[1:])
            unsplit.load_state_dict(state)
        # The stages move to other ranks.
        runner.save(folder, optimizer)
        runner, optimizer, _, _ = hand_made(plan_for("interleaved"))
        runner.load(folder, optimizer)
        assert_equal(runner.gather(), state)


@on_ranks(2)
def test_stages_keep_their_names_unless_those_clash():
    whole = nn.Sequential(*perceptron(1)[0], *perceptron(1)[0])
    tied = language_model(2)
    for stages, loss, expected in (
        ([whole[:2], whole[2:]], functional.mse_loss, whole),
        (tied, token_loss, nn.Sequential(*tied)),
        ([whole[:2], whole[2]], functional.mse_loss, nn.Sequential(whole[:2], whole[2])),
    ):
        state = pipeline.Runner(plan_for("1f1b"), stages, loss).gather()
        assert_equal(state, None if dist.get_rank() else expected.state_dict())


@on_ranks(2)
def test_a_weight_that_only_a_closure_holds():
    def run():
        scale = nn.Parameter(torch.randn(6, dtype=torch.float64))
        stages = perceptron(2)
        first = stages[0][0].bias

        def loss(output, target):
            return functional.mse_loss(output * scale + first, target)

        return pipeline.Runner(plan_for("1f1b"), stages, loss)

    x, y = samples(6)
    runner, again = run(), run()
    with shared_folder() as folder:
        runner.save(folder)
        again.load(folder)
    assert again.evaluate(x, target=y) == runner.evaluate(x, target=y)


@on_ranks(2)
def test_pytorch_reads_the_weights_under_their_unsplit_names():
    model, (tokens, keywords) = LanguageModel(), text()
    expected, other = copy.deepcopy(model), LanguageModel()
    with shared_folder() as folder:
        auto(model, tokens, **keywords).save(folder)
        dcp.load({"model": other.state_dict()}, checkpoint_id=folder)
    assert_equal(other.state_dict(), expected.state_dict())


@on_ranks(2)
def test_safetensors_of_any_model():
    safetensors = pytest.importorskip("safetensors.torch")
    whole, (tokens, keywords) = LanguageModel().eval(), text()
    with torch.device("meta"):
        model = LanguageModel().eval()
    runner = auto(model, tokens, **keywords)
    with shared_folder() as folder:
        if dist.get_rank() == 0:  # this stores the tied weight once
            safetensors.save_model(whole, folder / "model.safetensors")
        dist.barrier()
        with pytest.raises(tw.ArgumentError, match="which has no optimizer state"):
            runner.load(folder, adam(runner))
        runner.load(folder)
    assert_close(runner.evaluate(tokens, **keywords), whole_loss(whole, tokens, **keywords))


@on_ranks(2)
def test_a_mismatch_is_named_and_changes_nothing():
    def run(last=None, optimizer=torch.optim.Adam):
        stages = perceptron(2)
        stages[1] = last(stages[1]) if last else stages[1]
        runner = pipeline.Runner(plan_for("1f1b"), stages, functional.mse_loss)
        return runner, optimizer(runner.parameters(), lr=0.1)

    def frozen(parameters, lr):
        return torch.optim.Adam(parameters[1:], lr)

    def grouped(parameters, lr):
        return torch.optim.Adam(
            [{"params": parameters[:1], "lr": 1.0}, {"params": parameters[1:]}], lr
        )

    def refused(reason, folder, runner, optimizer):
        before = copy.deepcopy(runner.parameters())
        with pytest.raises(tw.ArgumentError, match=reason):
            runner.load(folder, optimizer)
        assert_equal(runner.parameters(), before)
        assert not optimizer.state

    with shared_folder() as folder:
        runner, optimizer = run()
        fit(runner, optimizer, 1)
        runner.save(folder / "full", optimizer)
        runner.save(folder / "bare")
        runner.save(folder / "grouped", grouped(runner.parameters(), 0.1))
        for reason, name, (runner, optimizer) in (
            (r"has no model\.1\.3\.weight", "full", run(lambda s: s.append(nn.Linear(6, 6)))),
            (
                r"has model\.1\.2\.bias and 1 more, which no rank's model",
                "full",
                run(lambda s: s[:2]),
            ),
            (
                r"model\.1\.0\.weight is float32\[6, 6\], .* float64",
                "full",
                run(lambda s: s.float()),
            ),
            (
                r"is float64\[3, 6\], .*\[6, 6\]",
                "full",
                run(lambda s: s[:2].append(nn.Linear(6, 3).double())),
            ),
            (r"has no optimizer state for model\.\d\.0\.weight", "bare", run()),
            ("that of Adam, not SGD", "full", run(optimizer=torch.optim.SGD)),
            (
                r"model\.0\.0\.weight and 1 more, which no rank's optimizer",
                "full",
                run(optimizer=frozen),
            ),
            ("saved with different settings", "grouped", run()),
            ("neither a checkpoint nor", "nothing", run()),
            ("must load the same folder", ["full", "bare"][dist.get_rank()], run()),
        ):
            refused(reason, folder / name, runner, optimizer)

        if dist.get_rank() == 0:
            os.truncate(max((folder / "full").glob("*/*.distcp")), 2000)
            (folder / "bare" / ".metadata").write_text("text")
        dist.barrier()
        refused("cannot read the checkpoint", folder / "full", *run())
        refused(r"\.metadata is damaged", folder / "bare", *run())


@on_ranks(2)
def test_saves_that_fail_leave_the_last_one():
    runner, optimizer, _, _ = hand_made(plan_for("zb-v"))
    with shared_folder() as folder:
        for _ in range(2):
            runner.save(folder / "run", optimizer)
        files, expected = sorted(folder.rglob("*")), runner.gather()
        assert len(list(folder.glob("run/data-*"))) == 1
        fit(runner, optimizer, 1)
        if dist.get_rank() == 1:
            optimizer.param_groups[0]["note"] = lambda: "cannot be pickled"
        with pytest.raises(tw.ArgumentError, match=r"on rank 1: cannot write"):
            runner.save(folder / "run", optimizer)
        dist.barrier()
        assert sorted(folder.rglob("*")) == files
        runner.load(folder / "run")
        assert_equal(runner.gather(), expected)

        with pytest.raises(tw.ArgumentError, match="all must share one"):
            runner.save(folder / str(dist.get_rank()) / "run")
        dcp.save({"theirs": torch.ones(1)}, checkpoint_id=folder / "foreign")
        for call in (runner.save, runner.load):
            with pytest.raises(tw.ArgumentError, match="that no Runner saved"):
                call(folder / "foreign")
        stranger = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1)
        with pytest.raises(tw.ArgumentError, match=r"make it from runner\.parameters"):
            runner.save(folder / "run", stranger)


@pytest.mark.parametrize("moment", ["writing", "committing"])
def test_a_save_that_is_killed_leaves_the_last_one(moment, tmp_path):
    save_and_die(folder=tmp_path, moment=moment)
    assert len(list(tmp_path.glob("data-*"))) == 2
    resume_after_death(folder=tmp_path)
    assert len(list(tmp_path.glob("data-*"))) == 1


@on_ranks(2, breaks_group=True, victim=0)
def save_and_die(folder, moment):
    class Fatal:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    runner, optimizer, _, _ = hand_made(plan_for("zb-v"))
    runner.save(folder, optimizer)
    fit(runner, optimizer, 1)
    if dist.get_rank() == 0 and moment == "writing":
        optimizer.param_groups[1]["note"] = Fatal()
    elif dist.get_rank() == 0:
        os.replace = lambda *_: Fatal().__reduce__()
    with pytest.raises((RuntimeError, tw.ArgumentError)):
        runner.save(folder, optimizer)


@on_ranks(2)
def resume_after_death(folder):
    expected = hand_made(plan_for("zb-v"))[0].gather()
    runner, optimizer, _, _ = hand_made(plan_for("zb-v"))
    runner.load(folder, optimizer)
    assert_equal(runner.gather(), expected)
    runner.save(folder, optimizer)


def stored_run():
    """One weight of 1 in each stage, and one in the loss."""

    def times_weight(module, x):
        module.calls += 1
        return x * module.weight

    stages = [Custom(times_weight, weight=nn.Parameter(torch.ones(1))) for _ in range(2)]
    for stage in stages:
        stage.register_buffer("calls", torch.tensor(0))
    scale = nn.Parameter(torch.ones(1))
    runner = pipeline.Runner(plan_for("1f1b", 2), stages, lambda y, _: (y * scale).mean())
    weights = [*runner.parameters(), *[scale][: dist.get_rank()]]
    return runner, torch.optim.SGD(weights, lr=9.0), weights


@on_ranks(2)
def test_a_checkpoint_of_version_1_opens_whole():
    """It was saved with PyTorch 2.10, after a step on inputs of 2 and then `seed_all(7)`."""
    seed_all(7)
    draws = torch.rand(()), random.random(), numpy.random.rand()
    runner, optimizer, weights = stored_run()
    runner.load(STORED / "version-1", optimizer)
    assert (torch.rand(()), random.random(), numpy.random.rand()) == draws
    (group,) = optimizer.param_groups
    assert (group["lr"], group["momentum"]) == (0.125, 0.5)
    for weight in weights:
        assert (weight.item(), optimizer.state[weight]["momentum_buffer"].item()) == (0.75, 2)
    assert runner.stages[dist.get_rank()].calls == 2


@on_ranks(2)
def test_a_later_version_is_refused():
    runner, _, _ = stored_run()
    with shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("tilewright.pipeline._runner.checkpoints.checkpoint.VERSION", 2)
        runner.save(folder)
        patch.undo()
        with pytest.raises(tw.ArgumentError, match=r"version 2.*upgrade Tilewright"):
            runner.load(folder)
