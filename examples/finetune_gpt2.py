"""Swap a Tilewright operator into a pretrained model, and fine-tune it on a text file.

GPT-2 spells its GELU as a chain of PyTorch operations, each a trip through memory and several
saving a tensor for the backward pass. `tilewright.nn.GELU` makes one trip and saves only its input.
The swap is one line a layer. To show that it changes nothing else, this script trains the stock
model alongside, and compares the loss and every gradient at every step.

    pip install transformers
    python examples/finetune_gpt2.py [TEXT_FILE] [--steps 5]
"""

import argparse
import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilewright import nn

MODEL = "distilbert/distilgpt2"
LICENSE = Path(__file__).resolve().parents[1] / "LICENSE"

# Both are relative, and leave room for float32 rounding through six layers.
LOSS_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-3


def load(name: str = MODEL):
    # eval() turns dropout off, so that the two models see the same problem.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    return AutoTokenizer.from_pretrained(name), model


def with_tilewright_gelu(model: torch.nn.Module) -> torch.nn.Module:
    model = copy.deepcopy(model)
    for block in model.transformer.h:
        block.mlp.act = nn.GELU(approximate="tanh")
    return model


def batches_of(text: str, tokenizer, steps: int, batch: int, length: int) -> torch.Tensor:
    """(steps, batch, length) tokens, from random places in the text."""
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < length:
        raise SystemExit(f"the text has {len(tokens)} tokens, but --length is {length}")
    windows = tokens.unfold(0, length, 1)
    generator = torch.Generator().manual_seed(0)
    return windows[torch.randint(len(windows), (steps, batch), generator=generator)]


def train_step(model: torch.nn.Module, optimiser, tokens: torch.Tensor) -> float:
    """Returns the loss, and leaves the gradients in the model."""
    optimiser.zero_grad()
    logits = model(tokens[:, :-1], use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimiser.step()
    return loss.item()


def gradient_error(model: torch.nn.Module, stock: torch.nn.Module) -> float:
    """The largest difference in any parameter's gradient, as a share of that gradient's norm."""
    pairs = zip(model.parameters(), stock.parameters(), strict=True)
    return torch.stack([a.grad.dist(b.grad) / b.grad.norm() for a, b in pairs]).max().item()


def finetune(model: torch.nn.Module, stock: torch.nn.Module, batches: torch.Tensor) -> list[float]:
    """Trains both models, asserts that they agree, and returns the first one's losses."""
    optimiser, stock_optimiser = (torch.optim.SGD(m.parameters(), lr=1e-3) for m in (model, stock))
    losses = []
    print("step      loss  stock loss  gradient error")
    for step, tokens in enumerate(batches):
        loss = train_step(model, optimiser, tokens)
        stock_loss = train_step(stock, stock_optimiser, tokens)
        error = gradient_error(model, stock)
        print(f"{step:4} {loss:9.5f} {stock_loss:11.5f} {error:15.1e}")
        assert abs(loss - stock_loss) <= LOSS_TOLERANCE * stock_loss, "the losses differ"
        assert error <= GRADIENT_TOLERANCE, "the gradients differ"
        losses.append(loss)
    return losses


def read_options(parser: argparse.ArgumentParser, arguments: list[str] | None, **defaults: int):
    """Adds the options that choose the batches. Returns the text, and all the options."""
    parser.add_argument("text", nargs="?", type=Path, default=LICENSE, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--batch", type=int, help="sequences in a step")
    parser.add_argument("--length", type=int, help="tokens in a sequence, 2 to 1024")
    parser.set_defaults(**defaults)
    options = parser.parse_args(arguments)
    if options.steps < 1 or options.batch < 1 or not 2 <= options.length <= 1024:
        parser.error("--steps and --batch must be positive, and --length from 2 to 1024")
    try:
        text = options.text.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    return text, options


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    text, options = read_options(parser, arguments, steps=5, batch=4, length=64)
    tokenizer, stock = load()
    batches = batches_of(text, tokenizer, options.steps, options.batch, options.length)
    finetune(with_tilewright_gelu(stock), stock, batches)
    print("The losses and gradients match the stock model's.")


if __name__ == "__main__":
    main()
