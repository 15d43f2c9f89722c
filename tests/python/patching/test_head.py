"""A patched language model's head and loss, against the stock model's."""

import copy
import inspect
import io
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tilewright as tw
from patching.tiny_models import VOCABULARY, assert_same, batch, expect_fusion, step, tiny
from support.allocations import peak_bytes


@pytest.fixture
def model():
    return tiny("llama", num_hidden_layers=1)


def assert_patch_changes_nothing(model, inputs=None, fuses=True, tolerance=1e-4, **options):
    expected = step(model, inputs, **options)
    patch = tw.patch(model)
    with expect_fusion(fuses):
        assert_same(step(model, inputs, **options), expected, tolerance)
    return patch


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_fused(tied):
    patch = assert_patch_changes_nothing(tiny("llama", tie_word_embeddings=tied))
    assert patch.replaced["lm_head"] == "head, fused with its cross-entropy"
    assert not patch.skipped


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("cohere", {"logit_scale": 1 / 16}),
        ("granite", {"logits_scaling": 8.0}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
        ("phi", {}),
    ],
)
def test_caps_scales_biases_and_auxiliary_losses(model_type, changes):
    assert_patch_changes_nothing(tiny(model_type, **changes))


def test_unknown_last_steps_get_the_logits():
    patch = assert_patch_changes_nothing(tiny("bamba", z_loss_coefficient=0.1), fuses=False)
    assert patch.skipped["lm_head"] == "the model needs the logits themselves, for logsumexp"
    assert "lm_head" not in patch.replaced


@pytest.mark.parametrize("count", [40, torch.tensor(40)], ids=["int", "tensor"])
def test_num_items_in_batch(model, count):
    assert_patch_changes_nothing(model, batch() | {"num_items_in_batch": count})


def test_a_batch_without_labels_has_zero_gradients(model):
    tw.patch(model)
    inputs = batch() | {"labels": torch.full((2, 12), -100)}
    for more, is_nan in ({}, True), ({"num_items_in_batch": 4}, False):
        loss, gradients = step(model, inputs | more)
        assert loss.isnan() if is_nan else loss == 0
        assert len(gradients) == len(list(model.parameters()))
        assert not any(map(torch.any, gradients.values()))


def test_shift_labels_and_tuples(model):
    inputs = batch() | {"shift_labels": batch()["labels"].flip(1), "return_dict": False}
    assert_patch_changes_nothing(model, inputs, loss_of=lambda outputs: outputs[0])


def test_a_loss_outside_the_model_is_fused_too(model):
    ids, labels = batch().values()

    def loss_of(outputs):
        logits = outputs.logits[:, :-1].reshape(-1, VOCABULARY) / 0.7
        losses = F.cross_entropy(
            logits, labels[:, 1:].flatten(), reduction="none", label_smoothing=0.1
        )
        return losses @ torch.linspace(0, 1, 22)

    assert_patch_changes_nothing(model, {"input_ids": ids}, loss_of=loss_of)


def test_the_logits_may_join_the_loss(model):
    assert_patch_changes_nothing(
        model, fuses=False, loss_of=lambda y: y.loss + y.logits.square().mean()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_types(model, dtype):
    assert_patch_changes_nothing(model.to(dtype), tolerance=4e-2 if dtype.itemsize == 2 else 1e-4)


def test_autocast(model):
    def run():
        with torch.autocast("cpu"):
            return model(**batch())

    stock = run()
    expected = stock.loss, dict(enumerate(torch.autograd.grad(stock.loss, [*model.parameters()])))
    tw.patch(model)
    with expect_fusion():
        outputs = run()
        gradients = torch.autograd.grad(outputs.loss, [*model.parameters()])
    assert_same((outputs.loss, dict(enumerate(gradients))), expected, 4e-2)
    assert_close(outputs.logits, stock.logits, atol=0.05, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_patch_changes_nothing(model)


def test_the_logits_never_exist():
    model = tiny("llama", num_hidden_layers=1, vocab_size=20000)
    model.lm_head.requires_grad_(False)
    tw.patch(model)
    assert peak_bytes(lambda: step(model, batch(32, 32))) < 0.45 * 1024 * 20000 * 4


def test_evaluation_and_generation_get_logits(model):
    def results():
        with torch.inference_mode():
            outputs, ids = model.eval()(**batch()), batch()["input_ids"]
            return (
                outputs.loss,
                outputs.logits,
                model(ids).logits,
                model.generate(ids, max_new_tokens=4),
            )

    expected = results()
    tw.patch(model)
    found = results()
    assert_close(found, expected)
    assert type(found[2]) is torch.Tensor
    with torch.no_grad(), expect_fusion():
        model(**batch())


def by_hand(model):
    for parameter in model.parameters():
        parameter.data -= parameter.grad


@pytest.mark.parametrize(
    "update", [by_hand, lambda model: torch.optim.Adam(model.parameters(), 1, fused=True).step()]
)
def test_logits_outlive_an_update(model, update):
    expected = model(**batch()).logits
    tw.patch(model)
    with torch.no_grad():
        evaluated = model(**batch())
    outputs = model(**batch())
    outputs.loss.backward()
    update(model)
    assert_close((outputs.logits, evaluated.logits), (expected, expected))


@pytest.mark.parametrize(
    "change", [lambda weight: weight.data.mul_(2), lambda weight: weight[5].zero_()]
)
def test_logits_that_are_lost_are_refused(model, change):
    tw.patch(model)
    outputs = model(**batch())
    with torch.no_grad():
        change(model.lm_head.weight)
    with pytest.raises(tw.StaleTensorError, match="have changed since the call"):
        outputs.logits.sum()


def test_hooks_on_the_head_run(model):
    patch = tw.patch(model)
    stock, seen = copy.deepcopy(model), []
    for each in (model, stock):
        each.lm_head.register_forward_hook(
            lambda _, args, logits: seen.append(type(logits)) or logits + args[0][..., :1] * logits
        )
    assert_same(step(model), step(stock))
    assert seen == [torch.Tensor] * 2 and "hooks" in patch.skipped["lm_head"]


def test_a_class_that_is_changed_later_is_honoured(model, monkeypatch):
    tw.patch(model)
    for kind in (torch.nn.Linear, type(model.model.norm)):
        monkeypatch.setattr(kind, "forward", lambda *args, old=kind.forward: old(*args) / 2)
    assert_same(step(model), step(copy.deepcopy(model)))


def test_a_frozen_model_without_labels_gives_real_logits(model):
    tw.patch(model.requires_grad_(False))
    assert type(model(batch()["input_ids"]).logits) is torch.Tensor


def test_a_parametrized_head_is_fused(model):
    torch.nn.utils.parametrizations.weight_norm(model.lm_head)
    assert_patch_changes_nothing(model)
    assert_same(step(copy.deepcopy(model)), step(model))


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize(
    ("options", "fuses"),
    [
        ({"target_modules": "all-linear"}, True),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, True),
        ({"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.2}, False),
    ],
    ids=["lora", "saved head", "lora on the head"],
)
def test_peft(model, options, fuses, is_patched_first):
    def adapt(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    expected = step(adapt(copy.deepcopy(model)))
    patch = is_patched_first and tw.patch(model)
    adapted = adapt(model)
    patch = patch or tw.patch(adapted)
    with expect_fusion(fuses):
        assert_same(step(adapted), expected)
    assert any("lm_head" in name for name in patch.replaced) == fuses
    assert any("lm_head" in name for name in patch.skipped) != fuses


def test_resizing_the_vocabulary(model):
    stock = copy.deepcopy(model)
    patch = tw.patch(model)
    for each in (model, stock):
        torch.manual_seed(3)
        each.resize_token_embeddings(300, mean_resizing=False)
    with expect_fusion(classes=300):
        found = step(model)
    assert_same(found, step(stock))
    patch.remove()
    assert "forward" not in vars(model.lm_head)


def attributes_of(model):
    return [(type(module), sorted(vars(module))) for module in model.modules()]


def test_copies_are_ordinary_models(model, tmp_path):
    before, keys, signature = (
        attributes_of(model),
        list(model.state_dict()),
        inspect.signature(model.forward),
    )
    tw.patch(model)
    assert list(model.state_dict()) == keys and inspect.signature(model.forward) == signature
    saved = pickle.dumps(model)
    assert b"tilewright" not in saved
    assert attributes_of(pickle.loads(saved)) == attributes_of(copy.deepcopy(model)) == before
    assert "forward" not in vars(model._replicate_for_data_parallel())
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    with expect_fusion(False):
        expected = step(loaded)
    assert_same(step(model), expected)


def test_saved_logits_are_ordinary_tensors(model):
    tw.patch(model)
    file = io.BytesIO()
    torch.save(model(**batch()).logits, file)
    file.seek(0)
    assert type(torch.load(file, weights_only=True)) is torch.Tensor


def test_patching_twice_and_removing(model):
    before, expected = attributes_of(model), step(model)
    first = tw.patch(model)
    forwards = [module.forward for module in model.modules()]
    second = tw.patch(model)
    assert forwards == [module.forward for module in model.modules()]
    assert str(first) == str(second) and "replaced lm_head: head" in str(first)
    second.remove()
    assert not first.replaced and not second.replaced and "removed" in str(second)
    first.remove()
    assert attributes_of(model) == before
    assert_close(step(model), expected, rtol=0, atol=0)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.out = torch.nn.Linear(8, VOCABULARY)
        self.table, self.mix = torch.nn.Embedding(VOCABULARY, 8), torch.nn.Linear(8, 8)

    def forward(self, input_ids, labels):
        return F.cross_entropy(
            self.out(self.mix(self.table(input_ids))).flatten(0, 1), labels.view(-1)
        )


def test_a_model_without_transformers():
    assert list(assert_patch_changes_nothing(Plain(), loss_of=lambda loss: loss).replaced) == [
        "out"
    ]


def test_a_model_without_a_head():
    assert "no head was found" in str(tw.patch(torch.nn.Linear(4, 2)))
    with pytest.raises(tw.ArgumentError, match="not a str"):
        tw.patch("gpt2")


def test_transforms_and_exports_see_the_stock_model():
    model = Plain()
    expected = step(model, loss_of=lambda loss: loss)
    tw.patch(model)
    call = lambda weights: torch.func.functional_call(model, weights, (), batch())  # noqa: E731
    assert_close(torch.func.grad(call)(dict(model.named_parameters())), expected[1])
    exported = torch.export.export(model, (), batch())
    assert "tilewright" not in str(exported.graph)
    assert_close(exported.module()(**batch()), expected[0])
