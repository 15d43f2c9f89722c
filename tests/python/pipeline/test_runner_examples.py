"""The program in the manual, and the pretrained example."""

import importlib.util
import os
import subprocess
import sys

import pytest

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


@pytest.mark.parametrize(
    "page", ["pipeline-training.md", pytest.param("pipeline-models.md", marks=pytest.mark.slow)]
)
def test_the_manual_s_program_runs_under_torchrun(page, tmp_path, monkeypatch):
    ((program, output),) = EXAMPLE.findall((DOCS / page).read_text("utf-8"))
    if "transformers" in program:
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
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


@pytest.mark.slow
@pytest.mark.usefixtures("pretrained")
def test_the_gpt2_example_resumes_where_it_stopped(tmp_path):
    def losses(folder, steps):
        example = DOCS.parent / "examples" / "pipeline_gpt2.py"
        output = torchrun(example, tmp_path / folder, f"--steps={steps}")
        return [line for line in output.splitlines() if line.startswith("step ")]

    unbroken = losses("unbroken", 3)
    assert len(unbroken) == 3 and losses("resumed", 1) + losses("resumed", 2) == unbroken
    assert (tmp_path / "resumed" / "model" / "model.safetensors").is_file()
