"""Fine-tune pretrained GPT-2 on a text file, with its activations offloaded and then without.

Offloading is one line: `offloader.attach(model)`. Both runs use dropout and the same seed, and must
end with the same weights, bit for bit. The report says how much forward saved, and how much of that
was in memory at once. `make bench BENCH=offload-gpt2` compares memory and time with checkpointing.

    pip install transformers
    python examples/offload_gpt2.py [TEXT_FILE] [--budget 256MiB] [--steps 3]
"""

import argparse
import hashlib

import torch

import tilewright as tw
from finetune_gpt2 import batches_of, load, read_options, train_step
from tilewright.offload import Offloader

MODEL = "openai-community/gpt2"


def finetune(text: str, options: argparse.Namespace, offloader: Offloader | None) -> bytes:
    """Returns a digest of the trained weights."""
    tokenizer, model = load(MODEL)
    if offloader:
        offloader.attach(model)
    optimiser = torch.optim.SGD(model.train().parameters(), lr=1e-3)
    batches = batches_of(text, tokenizer, options.steps, options.batch, options.length)
    torch.manual_seed(0)
    print("step      loss")
    for step, tokens in enumerate(batches):
        print(f"{step:4} {train_step(model, optimiser, tokens):9.5f}", flush=True)
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().numpy())
    return digest.digest()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", default="256MiB", help="for the activations in memory")
    text, options = read_options(parser, arguments, steps=3, batch=2, length=512)
    try:
        offloader = Offloader(options.budget)
    except tw.ArgumentError as error:
        parser.error(str(error))

    print("Offloaded")
    offloaded = finetune(text, options, offloader)
    print(offloader.report(), "\nPlain", sep="\n")
    plain = finetune(text, options, None)
    assert offloaded == plain, "the weights differ"
    print("The two runs end with the same weights, bit for bit.")


if __name__ == "__main__":
    main()
