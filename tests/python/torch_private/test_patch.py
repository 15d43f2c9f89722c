"""What `tw.patch` and the fused head assume of PyTorch."""

import copy

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
from tilewright import _core


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = torch.nn.RMSNorm(4), torch.nn.Linear(4, 9)

    def forward(self, x):
        logits = self.head(self.norm(x)) / 2
        return torch.nn.functional.cross_entropy(logits, torch.arange(len(x))), logits


@pytest.mark.parametrize("fullgraph", [None, False, True])
def test_the_head_is_fused_wherever_a_graph_may_break(fullgraph, monkeypatch):
    runs, run = [], _core.cross_entropy.run
    monkeypatch.setattr(_core.cross_entropy, "run", lambda *args: runs.append(run(*args)))

    def results(model):
        loss, logits = model(torch.arange(12.0).view(3, 4))
        passes = [
            torch.autograd.grad(3 * loss, [*model.parameters()], retain_graph=keep)
            for keep in (True, False)
        ]
        return loss, logits, passes

    model = Model()
    expected = results(copy.deepcopy(model))
    assert list(tw.patch(model).replaced) == ["norm", "head"]
    assert "forward" not in vars(model.head._replicate_for_data_parallel())
    torch.compiler.reset()
    if fullgraph is not None:
        model = torch.compile(model, backend="eager", fullgraph=fullgraph)
    assert_close(results(model), expected)
    assert len(runs) == (not fullgraph)
