"""Parakeet's patched joint and loss, against the stock model's."""

import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close

import tilewright as tw
from patching.tiny_models import assert_same, expect_fusion, step

CLASSES, BLANK = 23, 22
KINDS = ["RNNT", "TDT"]


def parakeet(kind, **changes):
    encoder = transformers.ParakeetEncoderConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        num_mel_bins=16,
        subsampling_conv_channels=4,
    )
    sizes = {"vocab_size": CLASSES, "blank_token_id": BLANK, "decoder_hidden_size": 12}
    config = getattr(transformers, f"Parakeet{kind}Config")(
        encoder_config=encoder, **sizes | changes
    )
    model = getattr(transformers, f"ParakeetFor{kind}")(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.train()


def speech(model):
    padding = model.config.pad_token_id if hasattr(model.config, "durations") else BLANK
    labels = torch.tensor([[5, 7, 9, 4], [8, 6, padding, padding]])
    return {
        "input_features": torch.linspace(0, 99, 2 * 72 * 16).sin().view(2, 72, 16),
        "attention_mask": torch.arange(72) < torch.tensor([[72], [45]]),
        "decoder_input_ids": torch.nn.functional.pad(labels, (1, 0), value=BLANK),
        "labels": labels,
    }


def fusion(model, expected=True):
    # The joint's own products are inside its operator, where no mode sees them.
    return expect_fusion(expected, model.joint.head.out_features)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("activation", "options"),
    [("relu", {}), ("tanh", {"reduction": "mean_batch", "sigma": 0.05, "num_items_in_batch": 3})],
)
def test_the_joint_is_fused(kind, activation, options):
    model = parakeet(kind, hidden_act=activation)
    inputs = speech(model) | options
    expected, logits = step(model, inputs), model.eval()(**inputs).logits
    patch = tw.patch(model.train())
    assert "transducer loss" in patch.replaced["joint"]
    assert_close(model.eval()(**inputs).logits, logits)
    with fusion(model):
        assert_same(step(model.train(), inputs), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_copies_and_removal(kind):
    model = parakeet(kind).eval()
    features = speech(model)["input_features"]
    options = {"decoder_start_token_id": BLANK, "max_new_tokens": 5}
    options["suppress_tokens"] = list(range(CLASSES, model.joint.head.out_features)) or None
    expected = model.generate(features, **options).sequences
    before = set(vars(model))
    patch = tw.patch(model)
    assert str(tw.patch(model)) == str(patch)
    assert torch.equal(model.generate(features, **options).sequences, expected)
    assert b"tilewright" not in pickle.dumps(model)
    patch.remove()
    assert set(vars(model)) == before


def test_another_activation_is_left_alone():
    model = parakeet("TDT", hidden_act="mish")
    expected = step(model, speech(model))
    assert "not a linear layer on" in tw.patch(model).skipped["joint"]
    assert_same(step(model, speech(model)), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda joint: joint.head.register_forward_hook(lambda _, __, logits: logits * 2),
        lambda joint: joint.activation.register_forward_hook(lambda _, __, hidden: hidden * 2),
        lambda joint: setattr(joint, "activation", torch.nn.Tanh()),
    ],
)
def test_a_later_change_to_the_joint_is_honoured(change):
    model = parakeet("TDT")
    patch = tw.patch(model)
    change(model.joint)
    with fusion(model, False):
        found = step(model, speech(model))
    assert "joint" in patch.skipped
    patch.remove()
    assert_same(found, step(model, speech(model)))
