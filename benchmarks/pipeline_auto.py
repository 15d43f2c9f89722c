"""SmolLM2-135M on two processes of one thread: `pipeline.auto` beside an even cut in PyTorch."""

import copy
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import assert_near, print_header, print_row, sized, time_beside
from benchmarks.pipeline_runner import MICROBATCHES, median_times, on_two_ranks
from tilewright import pipeline
from tilewright._timing import format_time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"hidden_size": 36, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 64}


class Half(nn.Module):
    """Half of a Llama's blocks, with the embedding or else the head."""

    def __init__(self, model: nn.Module, is_first: bool) -> None:
        super().__init__()
        body, middle = model.model, len(model.model.layers) // 2
        self.before = body.embed_tokens if is_first else nn.Identity()
        self.blocks = body.layers[:middle] if is_first else body.layers[middle:]
        self.after = nn.Identity() if is_first else nn.Sequential(body.norm, model.lm_head)
        self.rotary = body.rotary_emb

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.before(x)
        angles = self.rotary(x, torch.arange(x.shape[1])[None])
        for block in self.blocks:
            x = block(x, position_embeddings=angles)
        return self.after(x)


def _model() -> nn.Module:
    if sized(True, False):
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", num_attention_heads=9, tie_word_embeddings=True, **TINY)
    )


def _smollm() -> None:
    rank, model = dist.get_rank(), _model().train()
    tokens = torch.randint(model.config.vocab_size, (MICROBATCHES, sized(128, 8)))
    other = copy.deepcopy(model)
    half, tied, loss = Half(other, rank == 0), other.lm_head.weight, other.loss_function
    peer = Schedule1F1B(
        PipelineStage(half, rank, 2, tokens.device),
        MICROBATCHES,
        lambda logits, labels: loss(logits, labels, logits.shape[-1]),
    )
    start = time.perf_counter()
    runner = pipeline.auto(model, tokens, target=tokens, microbatches=MICROBATCHES)
    planning = time.perf_counter() - start

    def ours() -> None:
        model.zero_grad()
        runner.step(tokens, target=tokens)

    def theirs() -> None:
        half.zero_grad()
        peer.step(target=tokens, return_outputs=False) if rank else peer.step(tokens)
        dist.all_reduce(tied.grad)

    median_times([ours, theirs], 1)
    assert_near([model.lm_head.weight.grad], [tied.grad], 1e-4)
    measured, even = median_times([ours, theirs], 3)
    predicted = pipeline.simulate(runner.partition.schedule, runner.partition.costs).makespan
    print_header("`auto`", "Even cut, `Schedule1F1B`", "Predicted", "Second stage from", "Planning")
    print_row(
        format_time(measured),
        time_beside(even, measured),
        f"{format_time(predicted)} ({predicted / measured - 1:+.1%})",
        f"`{runner.layers[runner.partition.starts[1]]}`",
        format_time(planning),
    )


def smollm() -> None:
    on_two_ranks(_smollm)
