"""`attach`, for loops that a framework owns."""

import copy
import functools
import inspect
import io
import pickle

import pytest
import torch

import tilewright as tw
from offload.helpers import UNIT, assert_identical, batch, chain, gradients
from tilewright.offload import Offloader


def steps_taken(offloader, model):
    before = offloader.report().step
    model(batch()).sum().backward()
    return offloader.report().step - before


@pytest.fixture
def offloader():
    return Offloader(0, min_bytes=0)


def test_an_attachment_offloads_until_it_is_removed(offloader):
    model, x = chain(), batch()
    state, signature = set(vars(model)), inspect.signature(model.forward)
    expected = gradients(lambda: model(x).sum(), model.parameters())
    offloader.attach(model)
    attachment = offloader.attach(model)  # a second replaces the first
    assert inspect.signature(model.forward) == signature
    assert_identical(gradients(lambda: model(x).sum(), model.parameters()), expected)
    assert_identical(gradients(lambda: model(x).sum(), model.parameters(), offloader), expected)
    assert (offloader.report().step, offloader.report().bytes_read) == (2, 8 * UNIT)
    attachment.remove()
    attachment.remove()
    assert set(vars(model)) == state
    assert steps_taken(offloader, model) == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_attachment_does_nothing_without_gradients(offloader, mode):
    model = chain()
    offloader.attach(model)
    hooks = []
    top = torch._C._autograd._top_saved_tensors_default_hooks
    model[0].register_forward_hook(lambda *_: hooks.append(top(False)))
    with mode():
        model(batch())
    model(batch())
    assert [each is None for each in hooks] == [True, False]


def test_copies_and_saved_files_are_ordinary_models(offloader):
    model, x = chain(), batch()
    keys = list(model.state_dict())
    offloader.attach(model)
    file = io.BytesIO()
    torch.save(model, file)
    assert list(model.state_dict()) == keys
    assert b"tilewright" not in file.getvalue()
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_identical(twin(x), model(x))
        assert steps_taken(offloader, twin) == 0
        assert twin[0].weight.grad is not None and model[0].weight.grad is None
        offloader.attach(twin)
        assert steps_taken(offloader, twin) == 1
    model.zero_grad()
    assert steps_taken(offloader, model) == 1


def doubled(model, x):
    return 2 * type(model).forward(model, x)


def test_another_librarys_forward_is_kept(offloader):
    model, x = chain(2), batch()
    theirs = model.forward = functools.partial(doubled, model)
    expected = model(x)
    attachment = offloader.attach(model)
    assert_identical(model(x), expected)
    twin = copy.deepcopy(model)
    twin(x).sum().backward()
    assert twin[0].weight.grad is not None and model[0].weight.grad is None
    attachment.remove()
    assert model.forward is theirs


def test_a_model_that_is_compiled_afterwards(offloader):
    class Model(torch.nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x)).sum()

    model, x = Model(chain(1), chain(1)), batch()
    expected = gradients(lambda: model(x), model.parameters())
    offloader.attach(model)
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        assert_identical(gradients(lambda: compiled(x), model.parameters()), expected)
        assert offloader.report().bytes_read == 2 * UNIT
    assert compiled(x).grad_fn.name() == "CompiledFunctionBackward"


def test_a_copy_of_an_offloader_has_its_settings(tmp_path):
    offloader = Offloader("1k", tmp_path, min_bytes=3, checksum=True)
    steps_taken(offloader, chain())
    for twin in copy.deepcopy(offloader), pickle.loads(pickle.dumps(offloader)):
        assert repr(twin) == f"Offloader(budget=1024, to='{tmp_path}', min_bytes=3, checksum=True)"


def test_only_a_module_can_be_attached(offloader):
    with pytest.raises(tw.ArgumentError, match="not a function"):
        offloader.attach(chain)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_hugging_face_trainer(tmp_path, bf16):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 24, "vocab_size": 50}
    stock = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    rows = [{"input_ids": t, "labels": t, "unused": "text"} for t in torch.randint(50, (16, 24))]
    model, offloader = copy.deepcopy(stock), Offloader("64KiB", min_bytes=1024)
    offloader.attach(model)
    settings = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=3,
        learning_rate=0.01,
        bf16=bf16,
        use_cpu=True,
        disable_tqdm=True,
    )
    for each in stock, model:
        transformers.Trainer(each, settings, train_dataset=rows, eval_dataset=rows[:2]).train()
    assert_identical(model.state_dict(), stock.state_dict())
    saved = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-3")
    assert_identical(saved.state_dict(), stock.state_dict())
    report = offloader.report()
    assert report.step == 6
    assert report.bytes_read > report.budget >= report.peak_resident


class Wrappers:
    """Accelerate's changes to a model and ours, each under a one-word name."""

    def __init__(self, offloader):
        accelerate = pytest.importorskip("accelerate")
        self.hooks, self.offloader, self.attachment = accelerate.hooks, offloader, None
        self.accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")

    def prepare(self, model):
        self.accelerator.prepare_model(model)

    def unwrap(self, model):
        self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)

    def hook(self, model):
        hook = self.hooks.ModelHook()
        hook.post_forward = lambda _, output: 2 * output
        self.hooks.add_hook_to_module(model, hook)

    def unhook(self, model):
        self.hooks.remove_hook_from_module(model)

    def partial(self, model):
        model.forward = functools.partial(doubled, model)

    def attach(self, model):
        self.attachment = self.offloader.attach(model)

    def remove(self, _):
        self.attachment.remove()


@pytest.fixture
def wrappers(offloader):
    reset = pytest.importorskip("accelerate.state").AcceleratorState._reset_state
    reset(True)
    yield Wrappers(offloader)
    reset(True)


def behaviour(model, x):
    """Checks the model, a deep copy and a saved file, and whose weights each of them trains."""

    def observe(make):
        try:
            twin = make()
        except (AttributeError, pickle.PicklingError):
            return "cannot be saved"
        output = twin(x)
        (own,) = torch.autograd.grad(output.sum(), twin[0].weight, allow_unused=True)
        names = list(inspect.signature(twin.forward).parameters)
        return output.tolist(), own is None or own.tolist(), names

    makers = lambda: model, lambda: copy.deepcopy(model), lambda: pickle.loads(pickle.dumps(model))
    return [observe(make) for make in makers]


@pytest.mark.parametrize(
    "history",
    [
        "prepare unwrap",
        "prepare unwrap prepare unwrap",
        "prepare prepare unwrap",
        "hook unhook",
        "hook hook unhook",
        "hook prepare unwrap unhook",
        "prepare hook unhook unwrap",
        "partial prepare unwrap",
    ],
)
def test_accelerate_in_any_order(wrappers, offloader, history):
    """With `attach` at each point of the history, and `remove` at each later one, or never."""
    theirs, x = history.split(), batch(2)
    first = theirs.count("partial")  # it replaces `forward`, and so would drop an attachment
    for start in range(first, len(theirs) + 1):
        for end in range(start, len(theirs) + 2):
            words = [*theirs[:start], "attach", *theirs[start:end], "remove", *theirs[end:]]
            words = words[:-1] if end > len(theirs) else words
            model, is_attached = chain(1), False
            stock = copy.deepcopy(model)
            for word in words:
                getattr(wrappers, word)(model)
                if word in ("attach", "remove"):
                    is_attached = word == "attach"
                else:
                    getattr(wrappers, word)(stock)
                assert behaviour(model, x) == behaviour(stock, x), (words, word)
                assert steps_taken(offloader, model) == is_attached, (words, word)


def test_a_second_attachment_replaces_one_that_has_been_wrapped(wrappers, offloader):
    model, second = chain(2), Offloader(0, min_bytes=0)
    offloader.attach(model)
    wrappers.prepare(model)
    second.attach(model)
    assert (steps_taken(offloader, model), steps_taken(second, model)) == (0, 1)
