"""The demo's language model, trained plainly, with checkpointing, and with `patch` and `fit`."""

import functools
import importlib
import time
from collections.abc import Iterator
from typing import Any

import tilewright as tw
from tilewright._torch import Tensor, torch

PLAIN, CHECKPOINTED, FITTED = RUNS = "PyTorch", "checkpointed", "patch, fit"
GROWTH = 96 << 20  # what `fit` may add to the process

_CLASSES, _WIDTH, _LAYERS, _BATCH = 8192, 128, 6, (8, 256)


class _LanguageModel(torch.nn.Module):
    def __init__(self, is_checkpointed: bool) -> None:
        super().__init__()
        nn, self.is_checkpointed = torch.nn, is_checkpointed
        self.embed = nn.Embedding(_CLASSES, _WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0, "gelu", batch_first=True)
            for _ in range(_LAYERS)
        )
        self.head = nn.Linear(_WIDTH, _CLASSES, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        mask = torch.nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for layer in self.layers:
            call = functools.partial(layer, src_mask=mask, is_causal=True)
            x = (
                torch.utils.checkpoint.checkpoint(call, x, use_reentrant=False)
                if self.is_checkpointed
                else call(x)
            )
        following = tokens.roll(-1, 1).flatten()
        return torch.nn.functional.cross_entropy(self.head(x).flatten(0, 1), following)


def _example() -> Any:
    """The build installs examples/whole_stack.py under this name."""
    return importlib.import_module("tilewright._whole_stack")


def _train(run: str, steps: int) -> Any:
    """As in the example, a peer's memory is that of a heap that gives blocks back, and its time
    that of one that keeps them."""
    example = _example()
    if run != FITTED:
        example.set_heap(gives_back=True)
    torch.manual_seed(0)
    model, tokens = _LanguageModel(run == CHECKPOINTED), torch.randint(_CLASSES, _BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if run == FITTED:
        tw.patch(model)
    model(tokens[:1, :8]).backward()  # loads the libraries, and compiles the kernels
    optimizer.zero_grad()
    before, losses, times, peaks = example.reset_peak_memory(), [], [], []
    if run == FITTED:
        tw.fit(model, before + GROWTH, optimizer)
    for _ in range(steps):
        start = time.perf_counter()
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
        peaks.append(example.peak_memory())
        if run != FITTED:
            example.set_heap(gives_back=False)
    return example.Result(losses, min(times[1:]), peaks[-1 if run == FITTED else 0] - before)


def runs(steps: int) -> Iterator[tuple[str, Any]]:
    for run in RUNS:
        yield run, _example().in_new_processes(1, functools.partial(_train, run, steps))[0]
