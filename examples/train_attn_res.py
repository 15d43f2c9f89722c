"""Train a small GPT on a text file, with plain residuals and with Block Attention Residuals.

Three models start from the same weights and see the same batches: one with plain residuals, one
with `tilewright.nn.BlockAttnRes`, and one with the same attention residuals in plain PyTorch. The
script prints each one's loss, and checks that the last two follow one curve. The step times show
what attention residuals cost. The third model is written for clarity, so its time is left out.

    python examples/train_attn_res.py [TEXT_FILE] [--steps 200]
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from tilewright import nn, ops

LICENSE = Path(__file__).resolve().parents[1] / "LICENSE"
BYTES = 256  # the vocabulary
HEAD = 32  # features in one head of attention

# Relative. Each step's rounding changes the next one's weights, so the curves drift slowly apart.
LOSS_TOLERANCE = 1e-3


class Attention(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = torch.nn.RMSNorm(width, eps=1e-6)
        self.qkv = torch.nn.Linear(width, 3 * width, bias=False)
        self.out = torch.nn.Linear(width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(2))


class MLP(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = torch.nn.RMSNorm(width, eps=1e-6)
        self.up = torch.nn.Linear(width, 4 * width, bias=False)
        self.down = torch.nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.gelu(self.up(self.norm(x))))


class GPT(torch.nn.Module):
    """With plain residuals. Attention and MLP each count as a layer."""

    def __init__(self, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(BYTES, width)
        self.positions = torch.nn.Parameter(torch.randn(length, width))
        self.layers = torch.nn.ModuleList((Attention, MLP)[i % 2](width) for i in range(layers))
        self.norm = torch.nn.RMSNorm(width, eps=1e-6)
        self.head = torch.nn.Linear(width, BYTES, bias=False)

    def stack(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x + layer(x)
        return x

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.stack(self.embedding(tokens) + self.positions)))


class AttnResGPT(GPT):
    """All that adopting attention residuals takes."""

    def __init__(self, width: int, layers: int, length: int, block_size: int) -> None:
        super().__init__(width, layers, length)
        self.attn_res = nn.BlockAttnRes(width, layers, block_size)

    def stack(self, embedding: torch.Tensor) -> torch.Tensor:
        x = self.attn_res(embedding)
        for layer in self.layers:
            x = x.add(layer(x.hidden))
        return x.hidden


class UnfusedGPT(AttnResGPT):
    """The same parameters and mathematics, with the bookkeeping spelled out."""

    def stack(self, embedding: torch.Tensor) -> torch.Tensor:
        sources = [embedding]  # then a sum for each block, of which the last may still be growing
        for i, mix in enumerate(self.attn_res.mixes):
            hidden = ops.attn_res_reference(sources, mix.query, mix.norm_weight)
            if i < len(self.layers):
                output = self.layers[i](hidden)
                opens_block = i % self.attn_res.block_size == 0
                sources.append(output if opens_block else sources.pop() + output)
        return hidden


class Trainer:
    def __init__(self, kind: type[GPT], *sizes: int) -> None:
        torch.manual_seed(0)
        self.model = kind(*sizes)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), lr=1e-3, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, tokens: torch.Tensor) -> None:
        start = time.perf_counter()
        self.optimiser.zero_grad()
        logits = self.model(tokens[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        loss.backward()
        self.optimiser.step()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)


def train(text: bytes, options: argparse.Namespace) -> dict[str, Trainer]:
    sizes = (options.width, options.layers, options.length)
    trainers = {
        "plain": Trainer(GPT, *sizes),
        "AttnRes": Trainer(AttnResGPT, *sizes, options.block_size),
        "unfused": Trainer(UnfusedGPT, *sizes, options.block_size),
    }
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, options.length + 1, 1)
    print(f"{'loss at step':>14}" + "".join(f"{name:>10}" for name in trainers))
    for step in range(1, options.steps + 1):
        tokens = windows[torch.randint(len(windows), (options.batch,))].long()
        for trainer in trainers.values():
            trainer.step(tokens)
        if step in (1, options.steps) or step % max(options.steps // 10, 1) == 0:
            print(f"{step:14}" + "".join(f"{t.losses[-1]:10.4f}" for t in trainers.values()))
    times = (1e3 * statistics.median(trainers[name].seconds) for name in ("plain", "AttnRes"))
    print(f"{'ms a step':>14}" + "".join(f"{each:10.1f}" for each in times))
    return trainers


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, default=LICENSE, help="a text file")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a step")
    parser.add_argument("--length", type=int, default=64, help="bytes in a sequence")
    parser.add_argument("--width", type=int, default=128, help=f"a multiple of {HEAD}")
    parser.add_argument("--layers", type=int, default=8, help="attention and MLP each count")
    parser.add_argument("--block-size", type=int, default=3, help="1 is the Full variant")
    options = parser.parse_args(arguments)
    if min(n for n in vars(options).values() if isinstance(n, int)) < 1 or options.width % HEAD:
        parser.error(f"every number must be positive, and --width a multiple of {HEAD}")
    try:
        text = options.text.read_bytes()
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error}")
    if len(text) <= options.length:
        parser.error(f"the text has {len(text)} bytes, but needs more than --length")

    trainers = train(text, options)
    fused, unfused = (torch.tensor(trainers[name].losses) for name in ("AttnRes", "unfused"))
    gap = (fused / unfused - 1).abs().max().item()
    assert gap <= LOSS_TOLERANCE, f"the fused and unfused losses differ by {gap:.1e}"
    print(f"Fused and unfused attention residuals follow one curve, to {gap:.1e}.")


if __name__ == "__main__":
    main()
