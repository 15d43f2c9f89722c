"""Calls a module on samples, to learn what it computes, without a trace in it or in its hooks."""

import contextlib
import dataclasses
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from tilewright._patch.overrides import has_own_forward
from tilewright._torch import Tensor, torch
from tilewright._torch_private import modules, version_counters
from tilewright._torch_private.modules import Module

_OF_EVERY_MODULE = frozenset(vars(Module()))
_OTHER = object()  # an attribute whose changes are not followed


class Mismatch(Exception):
    """A module does not compute what ours does. The text says how."""


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """A trial runs in float32 on the CPU, and keeps the caller's random numbers."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def sample(*shape: int) -> Tensor:
    """Values of both signs from 1e-3 to 1e5, which show a clamp. They require grad."""
    size = torch.Size(shape).numel()
    powers = torch.linspace(-3, 1.3, size, dtype=torch.float32)
    powers[::8] = torch.linspace(1, 5, len(powers[::8]), dtype=torch.float32)
    values = 10**powers * (torch.randint(2, [size]) * 2 - 1)
    return values[torch.randperm(size)].view(shape).requires_grad_()


def call(module: Module, parts: Mapping[str, Any], training: bool, *args: Any) -> Any:
    """Calls a copy of `module` that has these `parts` in place of its children and parameters."""
    copy = modules.bare_copy(module, parts, training)
    before = Settings(copy)
    try:
        result = copy(*args)
    except Exception as error:
        raise Mismatch(f"a trial call raised {type(error).__name__}") from error
    if Settings(copy).values != before.values:
        raise Mismatch("a call changes its attributes")
    return result


class Settings:
    """What a trial may have depended on: the class and the attributes of each part."""

    def __init__(self, module: Module) -> None:
        self._tensors: list[Tensor] = []  # kept, so that no other takes the id of one
        self.values = {
            (index, name): (type(each), type(each).forward, summary)
            for index, each in enumerate(module.modules())
            for name, value in [("", None), *vars(each).items()]
            if name not in _OF_EVERY_MODULE and (summary := self._summary(value)) is not _OTHER
        }

    def hold_for(self, module: Module) -> bool:
        """Libraries such as FSDP add private attributes and tensors, which no forward reads."""
        return self.values == {
            key: value
            for key, value in Settings(module).values.items()
            if key in self.values or not (key[1].startswith("_") or isinstance(value[2], tuple))
        }

    def _summary(self, value: object, depth: int = 2) -> object:
        if isinstance(value, (int, float, str, type(None))):
            return value
        if isinstance(value, Tensor):
            self._tensors.append(value)
            return id(value), version_counters.edit_count(value)
        if isinstance(value, SimpleNamespace | Namespace) or dataclasses.is_dataclass(value):
            value = getattr(value, "__dict__", {})
        if not (depth and isinstance(value, dict | list | tuple)):
            return _OTHER
        items = value.values() if isinstance(value, dict) else value
        return tuple(self._summary(each, depth - 1) for each in items)


def check_own_forward(module: Module) -> None:
    if not has_own_forward(module):
        raise Mismatch("its forward has been replaced")


def agree(
    found: object,
    expected: Tensor,
    inputs: list[Tensor],
    tolerance: float = 2e-5,
    *,
    by_row: bool = False,
) -> bool:
    """Whether the values and the gradients are the same, up to float32's rounding.

    An error is judged by its element's size, or `by_row` by the largest in its row.
    """
    if not isinstance(found, Tensor) or found.shape != expected.shape or not found.requires_grad:
        return False
    upstream = torch.rand_like(expected) + 0.5
    ours, theirs = (
        [
            y,
            *torch.autograd.grad(
                y, inputs, upstream.to(y), retain_graph=True, materialize_grads=True
            ),
        ]
        for y in (expected, found)
    )
    for a, b in zip(ours, theirs, strict=True):
        sizes = a.abs().amax(-1, keepdim=True) if by_row else a.abs() + 0.25
        if not ((a - b).abs() <= tolerance * sizes).all():
            return False
    return True
