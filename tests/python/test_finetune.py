import pytest

transformers = pytest.importorskip("transformers")

import finetune_gpt2  # noqa: E402
from tilewright import _core  # noqa: E402

SMALL = ["--steps", "2", "--batch", "1", "--length", "24"]


@pytest.fixture(scope="module")
def downloaded():
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        hf_hub_download(finetune_gpt2.MODEL, "model.safetensors")
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"{finetune_gpt2.MODEL} cannot be downloaded: {error}")


def test_finetuning_matches_the_stock_model(downloaded, monkeypatch, capsys):
    launches, launch = [], _core.gelu_backward
    monkeypatch.setattr(_core, "gelu_backward", lambda *args: launches.append(launch(*args)))
    finetune_gpt2.main(SMALL)
    assert "match the stock model's" in capsys.readouterr().out
    assert len(launches) == 2 * 6  # steps and layers


def test_a_gradient_that_is_one_percent_out_is_noticed(downloaded, monkeypatch):
    launch = _core.gelu_backward
    monkeypatch.setattr(_core, "gelu_backward", lambda x, dy, *rest: launch(x, 1.01 * dy, *rest))
    with pytest.raises(AssertionError, match="the gradients differ"):
        finetune_gpt2.main(SMALL)


def test_an_unreadable_text_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        finetune_gpt2.main([str(tmp_path / "absent.txt")])
    assert "cannot read" in capsys.readouterr().err
