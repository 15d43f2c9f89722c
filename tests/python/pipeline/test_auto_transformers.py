"""`pipeline.auto` on the models of transformers and PEFT, from memory and from the meta device."""

import copy
import random
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing import assert_close

import tilewright as tw
from patching import tiny_models
from pipeline.ranks import on_ranks, shared_folder
from pipeline.whole_models import assert_same_step, auto

TOLERANCE = 1e-4  # float32 in another order of summation
SAMPLE = sorted({"llama", "gpt2", *random.Random(0).sample(tiny_models.CAUSAL_TYPES, 4)})


def padded(rows=5, length=12):
    """Tokens, and the keywords of a step."""
    tokens = torch.randint(5, tiny_models.VOCABULARY - 5, (rows, length))
    mask = torch.arange(length) < torch.randint(3, length + 1, (rows, 1))
    return tokens, {"target": tokens.masked_fill(~mask, -100), "attention_mask": mask.long()}


def assert_same(runner, model, whole, **more):
    """On a batch of another shape than the sample's, and without dropout."""
    tokens, keywords = padded(4, 8)
    model.eval()
    whole.eval().zero_grad()
    assert_same_step(runner, model, whole, tokens, tolerance=TOLERANCE, **keywords, **more)


def verdict(model_type):
    """Raises if the pipeline is wrong."""
    warnings.simplefilter("ignore")
    tokens, keywords = padded()
    try:
        model = tiny_models.tiny(model_type)
        whole = copy.deepcopy(model)
        whole(tokens, labels=tokens, attention_mask=keywords["attention_mask"]).loss.backward()
    except Exception as error:
        return f"does not build: {error!r}"
    try:
        runner = auto(model, tokens, microbatches=2, **keywords)
        assert runner.step(tokens, **keywords).isfinite()
    except tw.ArgumentError as error:
        return f"refused: {error}"
    model.zero_grad()
    assert_same(runner, model, whole)
    return "split"


@on_ranks(2)
def test_a_sample_of_causal_language_models():
    with warnings.catch_warnings():
        verdicts = {name: verdict(name) for name in SAMPLE}
    assert set(verdicts.values()) == {"split"}, verdicts


@pytest.mark.slow
@pytest.mark.parametrize("part", range(8))
@on_ranks(2)
def test_all_causal_language_models(part):
    with warnings.catch_warnings():
        verdicts = [verdict(name) for name in tiny_models.CAUSAL_TYPES[part::8]]
    built = [each for each in verdicts if not each.startswith("does not build")]
    assert verdicts.count("split") >= 0.8 * len(built) > 0, verdicts


@on_ranks(2)
def test_a_vision_transformer():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(num_hidden_layers=3, image_size=8, patch_size=4, **sizes)
    model = transformers.ViTForImageClassification(config)
    whole, images, labels = copy.deepcopy(model), torch.randn(5, 3, 8, 8), torch.randint(2, (5,))
    runner = auto(model, images, target=labels, starts=[0, 2])
    assert_same_step(runner, model, whole, images, target=labels, tolerance=TOLERANCE)


@on_ranks(2)
def test_gradient_checkpointing_and_keyword_inputs():
    model, (tokens, keywords) = tiny_models.tiny("llama"), padded()
    whole = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    runner = auto(model, input_ids=tokens, starts=[0, 3], **keywords)
    assert_same_step(runner, model, whole, input_ids=tokens, tolerance=TOLERANCE, **keywords)


@on_ranks(2)
def test_what_is_collected_from_inside_the_layers_is_never_partial():
    tokens, keywords = padded()
    runner = auto(tiny_models.tiny("mixtral"), tokens, starts=[0, 3], **keywords)
    with pytest.raises(tw.ArgumentError, match="output_router_logits=True may change"):
        runner.step(tokens, output_router_logits=True, **keywords)
    with pytest.raises(tw.ArgumentError, match=r"could not foresee"):
        auto(tiny_models.tiny("mixtral", output_router_logits=True), tokens, **keywords)


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


@on_ranks(2)
def test_adapters():
    model, (tokens, keywords) = with_lora(tiny_models.tiny("llama")), padded()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight)
    whole = copy.deepcopy(model)
    runner = auto(model, tokens, starts=[0, 3], **keywords)
    assert_same(runner, model, whole)
    state = runner.gather()
    with shared_folder() as folder:
        if state is not None:
            model.save_pretrained(folder, state_dict=state)
            again = type(model).from_pretrained(tiny_models.tiny("llama"), folder)
            assert_close(again.state_dict(), whole.state_dict(), rtol=0, atol=0)


@on_ranks(2)
def test_virtual_tokens_are_counted_or_refused_even_if_the_sample_has_no_padding():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    whole, (tokens, keywords) = peft.get_peft_model(tiny_models.tiny("llama"), config), padded()
    sample = {"target": tokens, "attention_mask": torch.ones_like(tokens)}
    with pytest.raises(tw.ArgumentError, match="could not foresee"):
        auto(copy.deepcopy(whole), tokens, starts=[0, 3], **sample).step(tokens, **keywords)
    model = copy.deepcopy(whole)
    runner = auto(model, tokens, count=lambda labels: (labels != -100).sum(), **sample)
    assert_same(runner, model, whole)


@pytest.mark.parametrize("model_type", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
@on_ranks(2)
def test_a_patched_model(model_type):
    model, (tokens, keywords) = tiny_models.tiny(model_type, tie_word_embeddings=True), padded()
    whole = copy.deepcopy(model)
    tw.patch(model)
    runner = auto(model, tokens, starts=[0, 3], **keywords)
    with tiny_models.expect_fusion(dist.get_rank() == 1):
        runner.step(tokens, **keywords)
    model.zero_grad()
    assert_same(runner, model, whole)


def on_meta(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def saved(model, folder):
    if dist.get_rank() == 0:
        model.save_pretrained(folder, max_shard_size="60KB")
    dist.barrier()


# Mixtral's files keep apart the experts that its modules stack. GPT-2's head is tied, and
# BERT's bias too. Gemma's embedding has a buffer that no file holds.
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "gemma3_text", "bert"])
@on_ranks(2)
def test_from_the_meta_device_to_save_pretrained(model_type):
    whole, (tokens, keywords) = tiny_models.tiny(model_type), padded()
    model = on_meta(whole.config)
    runner = auto(model, tokens, starts=[0, 3], **keywords)
    for call in (lambda: runner.step(tokens, **keywords), runner.gather):
        with pytest.raises(tw.ArgumentError, match=r"has no values.*runner\.load"):
            call()
    with shared_folder() as folder:
        saved(whole, folder / "before")
        runner.load(folder / "before")
        assert_same(runner, model, whole)
        assert sum(w.numel() for w in runner.parameters()) < 0.8 * whole.num_parameters()
        if (state := runner.gather()) is not None:
            model.save_pretrained(folder / "after", state_dict=state)
            again = type(whole).from_pretrained(folder / "after")
            assert_close(again.state_dict(), whole.state_dict(), rtol=0, atol=0)


@on_ranks(2)
def test_new_adapters_on_a_base_from_the_meta_device():
    base, (tokens, keywords) = tiny_models.tiny("llama"), padded()
    model = with_lora(on_meta(base.config))
    runner = auto(model, tokens, starts=[0, 3], **keywords)
    with shared_folder() as folder:
        saved(base, folder)
        runner.load(folder)
    expected = base(tokens, labels=keywords["target"], attention_mask=keywords["attention_mask"])
    assert_close(runner.step(tokens, **keywords).float(), expected.loss)
    for name, weight in runner.stages[dist.get_rank()].named_parameters():
        assert weight.requires_grad == ("lora" in name)
        assert "lora_B" not in name or weight.grad.abs().max() > 0


@on_ranks(2)
def test_a_pretrained_folder_that_does_not_match():
    tokens, keywords = padded()
    runner = auto(on_meta(tiny_models.tiny("llama").config), tokens, starts=[0, 3], **keywords)
    for change, reason in (
        ({"num_hidden_layers": 3}, r"has no model\.layers\.3\."),
        ({"intermediate_size": 40}, r"model\.layers\.\d\.mlp\.gate_proj\.weight .*\[48, 32\]"),
    ):
        with shared_folder() as folder:
            saved(tiny_models.tiny("llama", **change), folder)
            with pytest.raises(tw.ArgumentError, match=reason):
                runner.load(folder)
