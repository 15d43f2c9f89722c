"""Small unsplit models, and what `pipeline.auto` must make of them."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from tilewright import pipeline
from tilewright.pipeline._auto import measuring, planning

WIDTH, VOCABULARY = 8, 13


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, mask=None):
        context = (x if mask is None else x * mask[..., None]).cumsum(1)
        return x + self.dropout(self.mix(self.norm(x + context)).tanh())


class LanguageModel(nn.Module):
    """`body(self, x, mask)` runs the blocks. The head is tied, and positions are in no layer."""

    def __init__(self, body=None, blocks=3, block=Block, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(16, WIDTH))
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(block(dropout) for _ in range(blocks))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.body = body or in_turn
        self.double()

    def forward(self, tokens, mask=None, labels=None):
        x = self.dropout(self.embed(tokens) + self.positions[: tokens.shape[1]])
        logits = self.head(self.body(self, x, mask))
        if labels is None:
            return logits
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def in_turn(model, x, mask):
    for block in model.blocks:
        x = block(x, mask=mask)
    return x


def text(rows=5, length=6):
    """Tokens, and the keywords of a step."""
    tokens, labels = torch.randint(VOCABULARY, (2, rows, length))
    mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    return tokens, {"target": labels.masked_fill(~mask, -100), "mask": mask}


@contextlib.contextmanager
def quickly(starts=None):
    """Measures once. With `starts`, the measured times give way to ones that call for that cut."""

    def steered(ranks, microbatches, costs, *arguments, **options):
        sizes = [b - a for a, b in zip(starts, [*starts[1:], len(costs.forward)], strict=True)]
        times = [1 / size for size in sizes for _ in range(size)]
        steering = pipeline.partition(ranks, 64, pipeline.Costs(times, 0, 0))
        assert steering.starts == starts
        costs = costs.replace(forward=times, backward_input=0, backward_weight=1e-3, transfer=0)
        return pipeline.partition(
            ranks, microbatches, costs.replace(backward=None), *arguments, **options
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measuring, "_MAX_ROUNDS", 1)
        if starts:
            patch.setattr(planning, "partition", steered)
        yield


def auto(model, *inputs, starts=None, microbatches=3, **keywords):
    with quickly(starts):
        runner = pipeline.auto(model, *inputs, microbatches=microbatches, **keywords)
    assert starts in (None, runner.partition.starts)
    return runner


def whole_loss(model, *inputs, target, loss=None, **keywords):
    if loss:
        return loss(model(*inputs, **keywords), target)
    output = model(*inputs, labels=target, **keywords)
    return getattr(output, "loss", output)


def assert_same_step(runner, model, whole, *inputs, loss=None, tolerance=1e-10, **keywords):
    """The loss and every gradient are the whole model's, and some rank has each parameter."""
    found = runner.step(*inputs, **keywords)
    expected = whole_loss(whole, *inputs, loss=loss, **keywords)
    expected.backward()
    torch.testing.assert_close(found, expected.double(), rtol=tolerance, atol=0)
    references, own = dict(whole.named_parameters(remove_duplicate=False)), []
    largest = max(w.grad.abs().max() for w in whole.parameters() if w.grad is not None)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if not weight.is_meta:
            own.append(name)
            pair = [w.grad if w.grad is not None else 0 * w for w in (weight, references[name])]
            torch.testing.assert_close(
                *pair, rtol=0, atol=tolerance * largest, msg=lambda m, name=name: f"{name}: {m}"
            )
    assert set(runner.parameters()) >= {w for w in model.parameters() if not w.is_meta}
    names = [None] * dist.get_world_size()
    dist.all_gather_object(names, own)
    assert set().union(*names) == references.keys()


def assert_trains_as_whole(model, *inputs, starts=None, loss=None, **keywords):
    whole = copy.deepcopy(model)
    runner = auto(model, *inputs, starts=starts, loss=loss, **keywords)
    assert_same_step(runner, model, whole, *inputs, loss=loss, **keywords)
    return runner, whole
