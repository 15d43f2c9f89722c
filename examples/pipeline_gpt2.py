"""Profile a pretrained model in two stages, search for a schedule, and train with it.

GPT-2's first and last layers share one matrix, which here lives on both ranks. The lines of text
differ in length, so every stage needs the mask, and the loss is a mean over tokens. To show that
the pipeline changes nothing, each rank also trains the unsplit model, and compares the loss and
its gradients at every step.

    pip install transformers
    torchrun --standalone --nproc-per-node 2 examples/pipeline_gpt2.py [--steps 3]
"""

import argparse
import copy
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn

from finetune_gpt2 import GRADIENT_TOLERANCE, LICENSE, LOSS_TOLERANCE, load
from tilewright import pipeline

IGNORED = -100
CUT = 5  # of six blocks: the output layer costs as much as five


class Blocks(nn.ModuleList):
    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        itself = torch.eye(mask.shape[1], dtype=torch.bool)  # so that padding sees something
        visible = (mask[:, None, None, :] | itself).tril()
        bias = torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)
        for block in self:
            hidden = block(hidden, attention_mask=bias)
        return hidden


class Front(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        body = model.transformer
        self.words, self.places, self.dropout = body.wte, body.wpe, body.drop
        self.blocks = Blocks(body.h[:CUT])

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.blocks(self.dropout(self.words(tokens) + self.places(positions(mask))), mask)


class Back(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.blocks = Blocks(model.transformer.h[CUT:])
        self.norm, self.head = model.transformer.ln_f, model.lm_head

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(hidden, mask)))


def positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED)


def batch_of(lines: list[str], tokenizer) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, their mask and their labels, padded on the left to the longest line."""
    padded = tokenizer(lines, padding=True, padding_side="left", return_tensors="pt")
    tokens, mask = padded.input_ids, padded.attention_mask[:, :-1].bool()
    return tokens[:, :-1], mask, tokens[:, 1:].masked_fill(~mask, IGNORED)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def plan_for(stages: list[nn.Module], batch: tuple[Tensor, ...], microbatches: int):
    tokens, mask, labels = (each.tensor_split(microbatches)[0] for each in batch)
    costs = pipeline.profile(stages, mean_loss, tokens, target=labels, mask=mask)
    for name in ("forward", "backward", "backward_input", "backward_weight"):
        say(f"{name:16}" + "".join(f"{1e3 * each:8.1f} ms" for each in getattr(costs, name)))
    plan = pipeline.search(2, microbatches, costs, memory=4)
    for label, schedule in (("1f1b", pipeline.build("1f1b", 2, microbatches)), ("found", plan)):
        report = pipeline.simulate(schedule, costs)
        say(f"\n{label}: {report.makespan:.2f} s\n{report.timeline(100)}")
    return plan


def train(steps: int, rows: int, microbatches: int) -> None:
    tokenizer, model = load()
    tokenizer.pad_token = tokenizer.eos_token
    unsplit = copy.deepcopy(model)
    twins = dict(zip(model.parameters(), unsplit.parameters(), strict=True))
    lines = [
        line.strip() for line in LICENSE.read_text("utf-8").splitlines() if " " in line.strip()
    ]
    picks = torch.randint(len(lines), (steps, rows), generator=torch.Generator().manual_seed(0))
    batches = [batch_of([lines[i] for i in each], tokenizer) for each in picks]

    stages = [Front(model), Back(model)]  # the Runner sees that they share a weight
    plan = plan_for(stages, batches[0], microbatches)
    runner = pipeline.Runner(plan, stages, mean_loss, count=lambda y: (y != IGNORED).sum())
    optimisers = [torch.optim.SGD(each.parameters(), lr=1e-2) for each in (runner, unsplit)]

    say("step  length      loss  unsplit loss  gradient error  seconds")
    for step, (tokens, mask, labels) in enumerate(batches):
        start = time.perf_counter()
        loss = runner.step(tokens, target=labels, mask=mask)
        seconds = time.perf_counter() - start

        logits = unsplit(tokens, attention_mask=mask, position_ids=positions(mask)).logits
        expected = mean_loss(logits, labels)
        expected.backward()
        errors = [w.grad.dist(twins[w].grad) / twins[w].grad.norm() for w in runner.parameters()]
        error = torch.stack(errors).max()
        dist.all_reduce(error, dist.ReduceOp.MAX)
        say(f"{step:4} {mask.shape[1]:7} {loss:9.5f} {expected:13.5f} {error:15.1e} {seconds:8.2f}")
        assert abs(loss - expected) <= LOSS_TOLERANCE * expected, "the losses differ"
        assert error <= GRADIENT_TOLERANCE, "the gradients differ"

        runner.clip_grad_norm(1.0)
        nn.utils.clip_grad_norm_(unsplit.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    say("The losses and gradients match the unsplit model's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=16, help="lines in a step")
    parser.add_argument("--microbatches", type=int, default=4)
    options = parser.parse_args()
    if min(options.steps, options.batch, options.microbatches) < 1:
        parser.error("--steps, --batch and --microbatches must be positive")
    if not dist.is_torchelastic_launched():
        parser.error("start it with: torchrun --standalone --nproc-per-node 2")
    dist.init_process_group("gloo")
    if dist.get_world_size() != 2:
        parser.error("it needs 2 ranks")
    train(options.steps, options.batch, options.microbatches)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
