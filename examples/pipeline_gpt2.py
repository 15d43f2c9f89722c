"""Fine-tune a pretrained model in a pipeline, and resume it from a checkpoint.

No rank ever holds the whole model: it is built without weights, cut, and then each rank reads its
own. Run the command again and the training goes on, also on another number of ranks.

    pip install transformers accelerate
    torchrun --standalone --nproc-per-node 2 examples/pipeline_gpt2.py FOLDER [--steps 3]
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tilewright import pipeline

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).resolve().parents[1] / "LICENSE"


def random_batch(lines: list[str], tokenizer) -> dict[str, torch.Tensor]:
    """All ranks draw the same lines, since their generators agree."""
    chosen = [lines[i] for i in torch.randint(len(lines), (16,))]
    batch = tokenizer(chosen, padding=True, return_tensors="pt")
    return {**batch, "target": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    pretrained = snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    lines = [line.strip() for line in TEXT.read_text("utf-8").splitlines() if " " in line.strip()]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(pretrained))

    runner = pipeline.auto(model, microbatches=4, **random_batch(lines, tokenizer))
    say(runner)
    optimizer = torch.optim.AdamW(runner.parameters(), lr=5e-5)
    if (folder / "checkpoint" / ".metadata").exists():
        runner.load(folder / "checkpoint", optimizer)
    else:
        runner.load(pretrained)

    done = max((int(state["step"]) for state in optimizer.state.values()), default=0)
    for step in range(done, done + steps):
        optimizer.zero_grad()
        loss = runner.step(**random_batch(lines, tokenizer))
        runner.clip_grad_norm(1.0)
        optimizer.step()
        say(f"step {step}: loss {loss:.7f}")

    runner.save(folder / "checkpoint", optimizer)
    if (state := runner.gather()) is not None:
        model.save_pretrained(folder / "model", state_dict=state)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoint and the trained model")
    parser.add_argument("--steps", type=int, default=3, help="how many more to take")
    options = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start it with: torchrun --standalone --nproc-per-node 2")
    dist.init_process_group("gloo")
    train(options.folder, options.steps)
    dist.destroy_process_group()
