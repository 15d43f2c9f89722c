"""Makes a microbatch's random numbers the same wherever the model is cut.

The generators are seeded afresh after each layer, from one seed that travels with the microbatch.
So the code between layers draws the same numbers in every stage that runs it, and a run that
resumes with another cut goes on as it would have.
"""

import contextlib
import pickle
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy
import torch

_SEEDS = 2**32  # the CPU's generator ignores higher bits
_STEP = 0x9E3779B9  # odd, so that no two layers share a seed


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def _generators(device: torch.device) -> dict[str, _Generator]:
    own = {"cpu": torch.default_generator}
    if device.type == "cuda":
        own["cuda"] = torch.cuda.default_generators[device.index]
    return {
        "python": _Generator(random.getstate, random.setstate, random.seed),
        "numpy": _Generator(numpy.random.get_state, numpy.random.set_state, numpy.random.seed),
    } | {name: _Generator(g.get_state, g.set_state, g.manual_seed) for name, g in own.items()}


def states(device: torch.device) -> dict[str, bytes]:
    """By comparing these, a caller learns which generators some code draws from."""
    found = {name: each.get_state() for name, each in _generators(device).items()}
    return {
        name: pickle.dumps(state.tolist() if isinstance(state, torch.Tensor) else state)
        for name, state in found.items()
    }


def draw_seed() -> torch.Tensor:
    return torch.randint(_SEEDS, (), device="cpu")


@contextlib.contextmanager
def seeded(
    names: Collection[str], seed: int, device: torch.device
) -> Iterator[Callable[[int], None]]:
    """Yields a function that seeds the named generators for a position, and restores them after."""
    generators = [each for name, each in _generators(device).items() if name in names]

    def reseed(position: int) -> None:
        for each in generators:
            each.seed((seed + position * _STEP) % _SEEDS)

    with contextlib.ExitStack() as stack:
        for each in generators:
            stack.callback(each.set_state, each.get_state())
        reseed(0)
        yield reseed
