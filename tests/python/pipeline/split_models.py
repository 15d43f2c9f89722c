"""Small float64 models in stages, and the unsplit runs that pipelines must match."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from tilewright import pipeline

WIDTH, VOCABULARY, PADDING = 6, 11, -100
WHOLE_AND_SPLIT = ["1f1b", "zb-h1", "zb-v"]


def plan_for(name, microbatches=3):
    return pipeline.build(name, dist.get_world_size(), microbatches)


def linear(width=WIDTH):
    return nn.Linear(width, width, dtype=torch.float64)


def perceptron(stages, width=WIDTH):
    return [nn.Sequential(linear(width), nn.Tanh(), linear(width)) for _ in range(stages)]


def samples(rows, width=WIDTH):
    return torch.randn(2, rows, width, dtype=torch.float64).unbind()


class Custom(nn.Module):
    """A stage that is `function(self, *arguments)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *arguments):
        return self.function(self, *arguments)


class Block(nn.Module):
    """Without the mask or the lengths it runs all the same, and is wrong."""

    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH, dtype=torch.float64), linear()

    def forward(self, x, mask=None, lengths=None):
        mean = (x if mask is None else x * mask[..., None]).sum(1, keepdim=True)
        mean = mean / (x.shape[1] if lengths is None else lengths[:, None, None])
        return x + self.mix(self.norm(x + mean)).tanh()


class Embed(Block):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH, dtype=torch.float64)

    def forward(self, tokens, **keywords):
        return super().forward(self.table(tokens), **keywords)


class Head(Block):
    def __init__(self):
        super().__init__()
        self.table = nn.Linear(WIDTH, VOCABULARY, bias=False, dtype=torch.float64)

    def forward(self, x, **keywords):
        return self.table(super().forward(x, **keywords))


def language_model(stages):
    modules = [Embed(), *(Block() for _ in range(stages - 2)), Head()]
    modules[-1].table.weight = modules[0].table.weight
    return modules


def sentences(rows, length):
    """Tokens, and the keywords of a step."""
    tokens, labels = torch.randint(VOCABULARY, (2, rows, length))
    lengths = torch.randint(1, length + 1, (rows,))
    mask = torch.arange(length) < lengths[:, None]
    return tokens, {"target": labels.masked_fill(~mask, PADDING), "mask": mask, "lengths": lengths}


def token_loss(logits, labels):
    each = functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return each.sum() / token_count(labels)


def token_count(labels):
    return (labels != PADDING).sum()


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


class Unsplit:
    """A copy of all the stages, run in one process by plain autograd."""

    def __init__(self, modules, loss=functional.mse_loss):
        self.model, self.loss = copy.deepcopy(nn.ModuleList(modules)), loss

    def predict(self, *values, **keywords):
        for module in self.model:
            output = module(*values, **keywords)
            values = output if isinstance(output, tuple) else (output,)
        return output

    def step(self, *inputs, target, loss_scale=1, **keywords):
        loss = self.loss(self.predict(*inputs, **keywords), target)
        (loss * loss_scale).backward()
        return loss.detach()

    def pairs(self, runner):
        for index, module in runner.stages.items():
            yield from zip(module.parameters(), self.model[index].parameters(), strict=True)

    def check(self, runner):
        for ours, theirs in self.pairs(runner):
            close(ours, theirs)
            close(ours.grad, theirs.grad)

    def check_step(self, runner, *inputs, **keywords):
        close(runner.step(*inputs, **keywords), self.step(*inputs, **keywords))
        self.check(runner)


def with_unsplit(plan, modules, loss=functional.mse_loss, **options):
    unsplit = Unsplit(modules, loss)
    return pipeline.Runner(plan, modules, loss, **options), unsplit


def language_pipeline(plan, **options):
    return with_unsplit(plan, language_model(plan.stages), token_loss, count=token_count, **options)
