"""The program in the manual, and the pretrained example."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from pipeline.ranks import LOOPBACK
from project.test_docs import EXAMPLE
from support.paths import DOCS
from support.processes import PATIENCE


def torchrun(*command):
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    launcher = [sys.executable, "-m", "torch.distributed.run", *rendezvous.split()]
    process = subprocess.run(
        [*launcher, "--nproc-per-node", "2", *command],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_the_manual_s_program_runs_under_torchrun(tmp_path):
    ((program, output),) = EXAMPLE.findall((DOCS / "pipeline-training.md").read_text("utf-8"))
    (tmp_path / "train.py").write_text(program, "utf-8")
    assert torchrun(tmp_path / "train.py").endswith(output)  # older gloo prints a greeting


@pytest.fixture
def pretrained():
    if not importlib.util.find_spec("transformers"):
        pytest.skip("transformers is not installed")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@pytest.mark.usefixtures("pretrained")
def test_the_stages_of_gpt2_compute_the_stock_model_s_logits():
    import pipeline_gpt2 as example

    tokenizer, model = example.load()
    tokenizer.pad_token = tokenizer.eos_token
    tokens, mask, _ = example.batch_of(["A short line.", "A line of a few more words."], tokenizer)
    with torch.no_grad():
        logits = example.Back(model)(example.Front(model)(tokens, mask), mask)
        for row, (line, kept) in enumerate(zip(tokens, mask, strict=True)):
            expected = model(line[None, kept]).logits[0]
            torch.testing.assert_close(logits[row, kept], expected, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("pretrained")
def test_the_gpt2_example_runs_under_torchrun():
    assert "match the unsplit model's" in torchrun(DOCS.parent / "examples" / "pipeline_gpt2.py")
