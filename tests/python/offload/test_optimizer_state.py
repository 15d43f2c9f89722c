"""Optimizer state moves, and the user's optimizer gives the bits that it would have given.

Accumulation, loading and resuming follow public reports: jiaweizzhao/GaLore 78, NVIDIA/Megatron-LM
5071, PrimeIntellect-ai/prime-rl 3561 and NovaSky-AI/SkyRL 1403.
"""

import copy
import io
import os
import pickle
import warnings
from collections import defaultdict

import pytest
import torch
from torch import nn, optim

import tilewright as tw
from offload.helpers import assert_identical, disk_of, needs_proc, open_files

pytestmark = [needs_proc, pytest.mark.filterwarnings("ignore:the step does not fit")]

WIDTH = 67
MATRIX = WIDTH * WIDTH * 4


def network():
    torch.manual_seed(0)
    model = nn.Sequential(*(each for _ in "abcd" for each in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
    model[0].register_parameter("unused", nn.Parameter(torch.ones(WIDTH, WIDTH)))
    return model


def groups(model):
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    return [{"params": matrices}, {"params": vectors, "lr": 0.03}]


def train(model, optimizer, steps=3, scheduler=None, first=0):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        for part in range(2):
            x = torch.randn(9, WIDTH, generator=torch.Generator().manual_seed(2 * step + part))
            model(x).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if scheduler:
            scheduler.step()


def pair(make, **settings):
    """A stock model and optimizer, and the same with a cap that leaves room for nothing."""
    stock, model = network(), network()
    theirs, ours = make(groups(stock)), make(groups(model))
    return (stock, theirs), (model, ours), tw.fit(model, 0, ours, **settings)


def assert_same_run(ours, theirs):
    assert_identical(ours[0].state_dict(), theirs[0].state_dict())
    found, expected = ours[1].state_dict(), theirs[1].state_dict()
    assert_identical(found["state"], expected["state"])
    assert found["param_groups"] == expected["param_groups"]


def adafactor(parameters):
    return pytest.importorskip("transformers").Adafactor(
        parameters, 0.01, beta1=0.9, relative_step=False
    )


class Configured(optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters, betas=(0.8, 0.9))


OPTIMIZERS = {
    "AdamW": (optim.AdamW, 2),
    "foreach AdamW": (lambda p: optim.AdamW(p, foreach=True, amsgrad=True), 3),
    "fused AdamW": (lambda p: optim.AdamW(p, fused=True), 2),
    "SGD": (lambda p: optim.SGD(p, 0.1), 0),
    "SGD with momentum": (lambda p: optim.SGD(p, 0.1, 0.9, nesterov=True), 1),
    "fused SGD": (lambda p: optim.SGD(p, 0.1, 0.9, fused=True), 1),
    "Adafactor": (optim.Adafactor, 0),
    "transformers' Adafactor": (adafactor, 1),
    "NAdam": (optim.NAdam, 2),
    "a subclass with settings": (Configured, 2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_same_bits_with_clipping_accumulation_and_a_scheduler(name):
    make, tensors = OPTIMIZERS[name]
    theirs, ours, fitted = pair(make)
    for model, optimizer in theirs, ours:
        train(model, optimizer, scheduler=optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    report = fitted.report()
    assert (report.optimizer_state_moved, report.optimizer_note) == (4 * tensors * MATRIX, "")
    assert_same_run(ours, theirs)


@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize("is_scheduled_first", [False, True])
def test_hooks_run_once_and_remove_restores_everything(is_scheduled_first):
    stock, model, calls = network(), network(), []
    theirs, ours = optim.Adam(stock.parameters()), optim.Adam(model.parameters())
    schedule = lambda each: optim.lr_scheduler.StepLR(each, 1, 0.5)  # noqa: E731
    scheduler = schedule(ours) if is_scheduled_first else None
    fitted = tw.fit(model, 0, ours)
    scheduler = scheduler or schedule(ours)
    ours.register_step_pre_hook(lambda each, *_: calls.append(len(each.param_groups[0]["params"])))
    train(model, ours, 2, scheduler)
    fitted.remove()
    assert type(ours.state) is defaultdict and "forward" not in vars(model)
    train(model, ours, 1, scheduler, first=2)
    assert type(ours.state) is defaultdict
    again = tw.fit(model, 0, ours)
    train(model, ours, 1, scheduler, first=3)
    assert again.report().optimizer_state_moved > 0 and calls == [9] * 4
    train(stock, theirs, 4, schedule(theirs))
    assert_same_run((model, ours), (stock, theirs))


def test_opposite_microbatches_make_one_step_that_changes_nothing():
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = optim.Adam(model.parameters(), 0.1)
    tw.fit(model, 0, optimizer)
    for sign in 1, -1:
        (sign * model(torch.ones(WIDTH)).sum()).backward()
    optimizer.step()
    assert not model.weight.any() and optimizer.state[model.weight]["step"] == 1


def test_weights_that_are_loaded_after_the_optimizer_was_made():
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    tw.fit(model, 0, optimizer)
    model.load_state_dict({"weight": torch.ones(WIDTH, WIDTH)})
    model(torch.ones(WIDTH)).sum().backward()
    optimizer.step()
    assert_identical(model.weight.detach(), torch.full((WIDTH, WIDTH), 0.9))


@pytest.mark.parametrize("resumes_fitted", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(resumes_fitted):
    theirs, (model, optimizer), _ = pair(optim.AdamW)
    train(*theirs, 6, optim.lr_scheduler.StepLR(theirs[1], 2, 0.5))
    scheduler, file = optim.lr_scheduler.StepLR(optimizer, 2, 0.5), io.BytesIO()
    train(model, optimizer, 3, scheduler)
    torch.save([each.state_dict() for each in (model, optimizer, scheduler)], file)

    model = network()
    optimizer = optim.AdamW(groups(model), lr=5, betas=(0.1, 0.2))
    if resumes_fitted:
        fitted = tw.fit(model, 0, optimizer)
        train(model, optimizer, 1)  # this state is in the store when the other is loaded
    scheduler = optim.lr_scheduler.StepLR(optimizer, 9)
    file.seek(0)
    for each, state in zip(
        (model, optimizer, scheduler), torch.load(file, weights_only=True), strict=True
    ):
        each.load_state_dict(state)
    train(model, optimizer, 3, scheduler, first=3)
    assert not resumes_fitted or fitted.report().optimizer_state_moved >= 6 * MATRIX
    assert_same_run((model, optimizer), theirs)


def test_state_that_the_program_holds_stays_live():
    theirs, ours, _ = pair(optim.AdamW)
    held = []
    for model, optimizer in theirs, ours:
        train(model, optimizer, 1)
        first, second = (
            optimizer.state[model[0].weight],
            optimizer.state[model[2].weight]["exp_avg"],
        )
        optimizer.state[model[4].weight]["exp_avg"].zero_()
        train(model, optimizer, 2)
        held.append([first, second])
    assert_identical(*held)
    assert_same_run(ours, theirs)


def test_copies_of_the_optimizer_are_stock():
    theirs, ours, _ = pair(optim.AdamW)
    train(*theirs), train(*ours)
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert type(twin[1].state) is defaultdict and "step" not in vars(twin[1])
        assert_same_run(twin, theirs)
    assert ours[1].state.get("absent") is None and "absent" not in ours[1].state


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_the_same_steps(fused):
    theirs, ours, fitted = pair(lambda p: optim.AdamW(p, fused=fused))
    for model, optimizer in theirs, ours:
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        for factor in 1, float("inf"), 2:
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(3, WIDTH)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2
    assert fitted.report().optimizer_state_moved > 0
    assert ours[1].state[ours[0][0].weight]["step"] == 2
    assert_same_run(ours, theirs)


def test_a_closure_runs_once():
    _, (model, optimizer), _ = pair(optim.AdamW)
    losses = []

    def closure():
        losses.append(model(torch.ones(WIDTH)).sum())
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert [optimizer.step(closure)] == losses


class Normalised(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.1, 0.9)

    def step(self, closure=None):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 0.1)
        return super().step(closure)


def wrapped(parameters):
    optimizer = optim.AdamW(parameters)
    step = optimizer.step
    optimizer.step = lambda: step()
    return optimizer


@pytest.mark.parametrize(
    ("make", "note"), [(Normalised, "Normalised may need all"), (wrapped, "replaced")]
)
def test_an_optimizer_that_may_couple_its_parameters_keeps_its_state(make, note):
    theirs, ours, fitted = pair(make)
    train(*theirs), train(*ours)
    report = fitted.report()
    assert report.optimizer_state > report.optimizer_state_moved == 0
    assert note in report.optimizer_note and note in repr(report)
    assert_same_run(ours, theirs)


def test_lbfgs_keeps_its_state():
    results = []
    for is_fitted in False, True:
        model = network()
        optimizer = optim.LBFGS(model.parameters(), max_iter=3)
        fitted = is_fitted and tw.fit(model, 0, optimizer)

        def closure(model=model):
            model.zero_grad()
            loss = model(torch.ones(WIDTH)).square().sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        results.append(model.state_dict())
    assert_identical(*results)
    assert "LBFGS" in fitted.report().optimizer_note


@pytest.mark.parametrize("size", [0, 3 * MATRIX])
def test_a_full_disk_loses_no_state_and_warns_once(size):
    theirs, ours, fitted = pair(optim.AdamW)
    train(*theirs)
    with warnings.catch_warnings(record=True) as caught, disk_of(size):
        warnings.simplefilter("always")
        train(*ours)
    assert sum("Optimizer state that cannot move" in str(each.message) for each in caught) == 1
    assert fitted.report().optimizer_state_moved <= size
    assert_same_run(ours, theirs)


def test_a_failed_read_says_what_has_been_updated(tmp_path):
    _, (model, optimizer), _ = pair(optim.AdamW, to=tmp_path)
    train(model, optimizer, 1)
    before = copy.deepcopy(model.state_dict())
    (path,) = open_files(tmp_path)
    contents = path.read_bytes()
    os.truncate(path, len(contents) // 2)
    with pytest.raises(tw.Error, match=r"ends early. Of the 9 .* first 3 .* up to '2.weight'"):
        optimizer.step()
    changed = [name for name, now in model.state_dict().items() if not now.equal(before[name])]
    assert changed == ["0.weight", "2.weight"]
    assert len(optimizer.param_groups[0]["params"]) == 5


@pytest.mark.parametrize("bf16", [False, True])
def test_the_hugging_face_trainer(tmp_path, bf16):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "n_positions": 64, "vocab_size": 50}
    stock = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    rows = [{"input_ids": t, "labels": t} for t in torch.randint(50, (16, 64))]
    model = copy.deepcopy(stock)
    theirs, ours = (optim.AdamW(each.parameters(), 0.01, fused=True) for each in (stock, model))
    fitted = tw.fit(model, 0, ours)
    settings = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=2,
        bf16=bf16,
        use_cpu=True,
        disable_tqdm=True,
    )
    for each, optimizer in (stock, theirs), (model, ours):
        transformers.Trainer(
            each, settings, train_dataset=rows, optimizers=(optimizer, None)
        ).train()
    assert fitted.report().activations.bytes_moved > 0
    assert_same_run((model, ours), (stock, theirs))
    saved = torch.load(tmp_path / "checkpoint-3/optimizer.pt", weights_only=True)
    assert_identical(saved["state"], theirs.state_dict()["state"])
