"""Batched greedy decoding, against a loop over one sample."""

import re

import pytest
import torch

import tilewright as tw
from tilewright import nn

UNITS, CLASSES = 8, 6
LENGTHS = torch.tensor([17, 0, 1, 9, 13])


class Predictor(torch.nn.Module):
    """Its state is a tuple whose batch axis is not the first."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(CLASSES, UNITS)
        self.lstm = torch.nn.LSTM(UNITS, UNITS, 2)

    def forward(self, labels, state):
        output, state = self.lstm(self.embedding(labels)[None], state)
        return 9 * output[0], state


def one_sample(joint, frames, step, max_symbols):
    blank, big_blanks = joint.blank % CLASSES, joint.big_blank_durations or []
    blanks = {blank - i: n for i, n in enumerate([1, *big_blanks])}
    predicted, state = step(torch.tensor([blank]), None)
    emitted, t = [], 0
    while t < len(frames):
        logits = joint.logits(frames[t], predicted[0])
        token = int(logits[:CLASSES].argmax())
        lasts = joint.durations[logits[CLASSES:].argmax()] if joint.durations else 0
        if token in blanks:
            t += max(lasts, blanks[token])
            continue
        emitted.append((token, t))
        predicted, state = step(torch.tensor([token]), state)
        t += max(lasts, sum(frame == t for _, frame in emitted) == max_symbols)
    return emitted


def check(max_symbols, **options):
    joint, step = nn.TransducerJoint(UNITS, CLASSES, activation="tanh", **options), Predictor()
    joint.output.bias.data.zero_()[joint.blank % CLASSES] = 0.3
    encoder = 2 * torch.randn(len(LENGTHS), 17, UNITS)
    encoder[3, 9:] = torch.nan
    labels, frames, counts = joint.decode(encoder, LENGTHS, step, max_symbols=max_symbols)
    expected = [one_sample(joint, encoder[i, :n], step, max_symbols) for i, n in enumerate(LENGTHS)]
    assert counts.tolist() == [len(each) for each in expected]
    assert len(set(counts.tolist())) > 2
    padded = [each + [(-1, -1)] * (max(counts) - len(each)) for each in expected]
    assert torch.equal(torch.stack([labels, frames], -1), torch.tensor(padded))


@pytest.mark.parametrize("max_symbols", [1, 3, 10])
@pytest.mark.parametrize(
    "options", [{}, {"blank": 0}, {"durations": [2, 0, 1, 4]}, {"big_blank_durations": [2, 5]}]
)
def test_a_batch_decodes_as_its_samples_do(options, max_symbols):
    check(max_symbols, **options)


@pytest.mark.usefixtures("every_back_end")
def test_tdt_on_every_back_end():
    check(2, durations=[0, 1, 3])


@pytest.mark.slow
def test_parakeets_loss_and_transcripts_as_the_manual_describes_them():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "subsampling_conv_channels": 4, "num_mel_bins": 16}
    config = transformers.ParakeetTDTConfig(
        encoder_config=sizes, vocab_size=9, blank_token_id=8, decoder_hidden_size=UNITS
    )
    model = transformers.ParakeetForTDT(config).eval()
    for layer in (model.joint.head, model.encoder_projector, model.decoder.decoder_projector):
        torch.nn.init.normal_(layer.weight)
    model.joint.head.bias.data[9] = -99  # no duration of 0, with which `generate` may never move on
    options = {"durations": config.durations, "blank": 8, "activation": config.hidden_act}
    joint = nn.TransducerJoint(UNITS, 9, **options, reduction="mean_per_label")
    joint.output = model.joint.head

    audio = torch.randn(2, 160, 16), (torch.arange(160) < torch.tensor([[160], [100]])).long()
    labels = torch.tensor([[1, 5, 3], [4, config.pad_token_id, config.pad_token_id]])
    history = torch.nn.functional.pad(labels, (1, 0), value=8)
    heard = model.get_audio_features(*audio)
    encoder, lengths = heard.pooler_output, heard.attention_mask.sum(-1)
    found = joint(encoder, model.decoder(history), labels, lengths, torch.tensor([3, 1]))
    torch.testing.assert_close(found, model(*audio, history, labels=labels).loss)

    def step(labels, state):
        output, state = model.decoder.lstm(model.decoder.embedding(labels[:, None]), state)
        return model.decoder.decoder_projector(output[:, 0]), state

    labels, frames, counts = joint.decode(encoder, lengths, step)
    theirs = model.generate(
        audio[0], attention_mask=audio[1], decoder_start_token_id=8, max_length=99
    )
    starts = theirs.durations.cumsum(1) - theirs.durations
    is_label = (theirs.sequences != 8) & (starts < lengths[:, None])
    assert counts.min() > 2
    assert torch.equal(labels[labels >= 0], theirs.sequences[is_label])
    assert torch.equal(frames[labels >= 0], starts[is_label])


def test_silence_and_empty_batches():
    joint = nn.TransducerJoint(UNITS, CLASSES, dropout=1.0)
    joint.output.bias.data[-1] = 1e3
    for samples in (5, 0):
        found = joint.decode(torch.randn(samples, 17, UNITS), LENGTHS[:samples], Predictor())
        assert [x.shape for x in found] == [(samples, 0), (samples, 0), (samples,)]
        assert not found[2].any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logit_lengths": LENGTHS + 1}, "sample 0: logit_lengths is 18, but must be from 0 to"),
        ({"logit_lengths": LENGTHS - 1}, "sample 1: logit_lengths is -1"),
        ({"max_symbols": 0}, "max_symbols is 0, but must be at least 1"),
        ({"step": lambda *_: torch.zeros(5, UNITS)}, "step must return two things"),
        ({"step": lambda *_: (torch.zeros(5, 1, UNITS), None)}, "(5, 1, 8), but must be (B, H)"),
        ({"step": lambda *_: (torch.zeros(1, UNITS), None)}, "but must be (B, H) = (5, 8)"),
    ],
)
def test_bad_arguments(changes, message):
    good = {"encoder": torch.zeros(5, 17, UNITS), "logit_lengths": LENGTHS, "step": Predictor()}
    with pytest.raises(tw.ArgumentError, match=re.escape(message)):
        nn.TransducerJoint(UNITS, CLASSES).decode(**good | changes)
