"""Trains a small transducer until greedy decoding reproduces its transcripts.

The "speech" is made up: each letter is a noisy vector that lasts two to four frames. The joint and
its loss are one module, so the (B, T, U + 1, V) logits are never stored.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tilewright import nn

TRANSCRIPTS = ["a tile at a time", "keep few things", "move the next", "check"]
LETTERS = sorted(set("".join(TRANSCRIPTS)))
BLANK = len(LETTERS)
FEATURES, WIDTH = 16, 48


class Transducer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = torch.nn.Conv1d(FEATURES, WIDTH, kernel_size=5, padding=2)
        self.embedding = torch.nn.Embedding(BLANK + 1, WIDTH)
        self.predictor = torch.nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.joint = nn.TransducerJoint(WIDTH, BLANK + 1, dropout=0.1, fastemit_lambda=0.01)

    def encode(self, speech: Tensor) -> Tensor:
        return self.encoder(speech.mT).mT

    def predict(self, labels: Tensor) -> Tensor:
        """A state before each label and one after the last. The blank stands for the start."""
        history = torch.nn.functional.pad(labels, (1, 0), value=BLANK)
        return self.predictor(self.embedding(history))[0]

    def step(self, labels: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """`predict` for one more label of each sample."""
        predicted, state = self.predictor(self.embedding(labels[:, None]), state)
        return predicted[:, 0], state

    @torch.no_grad()
    def decode(self, speech: Tensor, lengths: Tensor) -> list[str]:
        labels, _, _ = self.joint.decode(self.encode(speech), lengths, self.step, max_symbols=20)
        return ["".join(LETTERS[i] for i in row if i >= 0) for row in labels.tolist()]


def train(most_steps: int = 500) -> list[str]:
    """Gives what the model hears in the end."""
    torch.manual_seed(0)
    labels = [torch.tensor([LETTERS.index(letter) for letter in text]) for text in TRANSCRIPTS]
    sounds = torch.randn(len(LETTERS), FEATURES)
    held = [sounds[y.repeat_interleave(torch.randint(2, 5, y.shape))] for y in labels]
    speech = [x + 0.1 * torch.randn_like(x) for x in held]

    padded, targets = (pad_sequence(each, batch_first=True) for each in (speech, labels))
    lengths = [torch.tensor([len(x) for x in each]) for each in (speech, labels)]
    model = Transducer()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    heard: list[str] = []
    for step in range(1, most_steps + 1):
        loss = model.joint(model.encode(padded), model.predict(targets), targets, *lengths)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 20 == 0:
            heard = model.decode(padded, lengths[0])
            print(f"step {step:3}  loss {loss.item():6.2f}  {heard}")
            if heard == TRANSCRIPTS:
                break

    frames, _ = model.joint.align(model.encode(padded), model.predict(targets), targets, *lengths)
    print(f"{TRANSCRIPTS[0]!r} is emitted at frames {frames[0].tolist()}")
    return heard


if __name__ == "__main__":
    if train() != TRANSCRIPTS:
        raise SystemExit("the model has not learnt its transcripts")
