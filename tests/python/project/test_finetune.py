import re
import types

import pytest
import torch

transformers = pytest.importorskip("transformers")

import finetune_gpt2  # noqa: E402
import finetune_smollm2  # noqa: E402
import offload_gpt2  # noqa: E402
from tilewright import _core  # noqa: E402

SMALL = ["--steps", "2", "--batch", "1", "--length", "24"]


def download(model):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        hf_hub_download(model, "model.safetensors")
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def downloaded():
    download(finetune_gpt2.MODEL)


def test_finetuning_matches_the_stock_model(downloaded, monkeypatch, capsys):
    launches, launch = [], _core.gelu_backward
    monkeypatch.setattr(_core, "gelu_backward", lambda *args: launches.append(launch(*args)))
    finetune_gpt2.main(SMALL)
    assert "match the stock model's" in capsys.readouterr().out
    assert len(launches) == 2 * 6  # steps and layers


@pytest.mark.slow
def test_a_gradient_that_is_one_percent_out_is_noticed(downloaded, monkeypatch):
    launch = _core.gelu_backward
    monkeypatch.setattr(_core, "gelu_backward", lambda x, dy, *rest: launch(x, 1.01 * dy, *rest))
    with pytest.raises(AssertionError, match="the gradients differ"):
        finetune_gpt2.main(SMALL)


def test_an_unreadable_text_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        finetune_gpt2.main([str(tmp_path / "absent.txt")])
    assert "cannot read" in capsys.readouterr().err


def load_miniature(_):
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=256)
    torch.manual_seed(0)

    def tokenize(text, **_):
        return types.SimpleNamespace(input_ids=list(text.encode()))

    return tokenize, transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("pretrained", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_offloading_gives_the_same_weights(pretrained, monkeypatch, capsys):
    if pretrained:
        download(offload_gpt2.MODEL)
    else:
        monkeypatch.setattr(offload_gpt2, "load", load_miniature)
    offload_gpt2.main(["--steps=2", "--batch=1", "--length=130", "--budget=256KiB"])
    printed = capsys.readouterr().out
    assert re.search(r"read +[\d.]+ MiB at", printed)
    assert "bit for bit" in printed


@pytest.mark.parametrize("pretrained", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_patching_gives_the_same_losses(pretrained, monkeypatch, capsys, tmp_path):
    if pretrained:
        download(finetune_smollm2.MODEL)
    else:
        monkeypatch.setattr(finetune_smollm2, "load", load_miniature)
    losses = finetune_smollm2.main([*SMALL, "--save", str(tmp_path)])
    assert "lm_head: head, fused" in capsys.readouterr().out
    assert (tmp_path / "adapter_model.safetensors").exists()
    assert losses == pytest.approx(finetune_smollm2.main([*SMALL, "--stock"]), 1e-5)


def test_a_budget_that_is_no_size_is_refused(capsys):
    with pytest.raises(SystemExit):
        offload_gpt2.main(["--budget", "lots"])
    assert 'such as "2GB"' in capsys.readouterr().err
