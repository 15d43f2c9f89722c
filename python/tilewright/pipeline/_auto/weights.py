"""Gives a model weights for its trials, and afterwards leaves a rank with only its own."""

import contextlib
import functools
import random
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from tilewright._errors import ArgumentError
from tilewright._torch_private.modules import Slot, substituted
from tilewright.pipeline._auto.layers import named_slots, tensor_in

_SPREAD = 0.02  # of stand-in weights, as transformers initialises its own


def _like(original: Tensor, value: Tensor) -> Tensor:
    is_parameter = isinstance(original, nn.Parameter)
    return nn.Parameter(value, original.requires_grad) if is_parameter else value


def _on_meta(tensor: Tensor) -> Tensor:
    return _like(tensor, torch.empty_like(tensor, device="meta"))


def compute_buffers(model: nn.Module, device: torch.device) -> None:
    """Makes the buffers that are on the meta device and in no `state_dict`, so in no file."""
    stored = model.state_dict().keys()
    for name, slot in named_slots(model).items():
        if name in stored or not (original := tensor_in(slot)).is_meta:
            continue
        # An initialiser that leaves the buffer alone gives two different results.
        first, second = (
            _initialised(model, name, torch.full_like(original, fill, device=device))
            for fill in (0, 1)
        )
        if first.is_meta or not torch.equal(first, second):
            raise ArgumentError(
                f"the buffer {name} is on the meta device, no checkpoint holds it, and its module "
                "does not compute it in reset_parameters; make it on a real device"
            )
        setattr(*slot, first)


def _initialised(model: nn.Module, name: str, buffer: Tensor) -> Tensor:
    *path, attribute = name.split(".")
    ancestors = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    module, slot = ancestors[-1], (ancestors[-1], attribute)
    # In transformers, the nearest enclosing model initialises a module.
    owners = [each._init_weights for each in ancestors if hasattr(each, "_init_weights")]
    others = {each: _on_meta(tensor_in(each)) for each in named_slots(module).values()}
    with substituted(others | {slot: buffer}), torch.no_grad():
        if owners:
            owners[-1](module)  # type: ignore[operator]
        elif callable(reset := getattr(module, "reset_parameters", None)):
            reset()
        return tensor_in(slot)


@contextlib.contextmanager
def standing_in(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Within the block, random values stand in for the parameters that are not on `device`.

    They are overlapping views of one tensor, so the whole model takes little more memory than its
    largest weight.
    """
    slots = [slot for slot in named_slots(model).values() if tensor_in(slot).device != device]
    sizes = [tensor_in(slot).numel() for slot in slots]
    generator, offsets = torch.Generator(device).manual_seed(0), random.Random(0)

    @functools.cache
    def pool(dtype: torch.dtype) -> Tensor:
        values = torch.empty(max(sizes) + 2**16, dtype=dtype, device=device)
        return values.normal_(0, _SPREAD, generator=generator)

    @functools.cache
    def stand_in(tensor: Tensor) -> Tensor:
        if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point()):
            if not tensor.is_meta:
                return _like(tensor, tensor.detach().to(device))
            return _like(tensor, torch.full_like(tensor, tensor.is_floating_point(), device=device))
        values = pool(tensor.dtype)
        start = offsets.randrange(0, len(values) - tensor.numel(), 64)  # keeps the alignment
        view = values[start : start + tensor.numel()].view(tensor.shape).data
        # A vector may be the gain of a norm, which near 0 would hide its layer from the check.
        return _like(tensor, view + 1 if tensor.ndim < 2 else view)

    with substituted({slot: stand_in(tensor_in(slot)) for slot in slots}):
        yield
    stand_in.cache_clear()
    pool.cache_clear()


@contextlib.contextmanager
def keeping_only(
    slots: Mapping[str, Slot], own: set[str], device: torch.device
) -> Iterator[set[str]]:
    """Puts the tensors that `own` names on `device`, and all others on the meta device.

    Yields the names of own tensors that have no values yet. If the block fails, so does the change.
    """
    originals = {name: tensor_in(slot) for name, slot in slots.items()}

    @functools.cache
    def placed(tensor: Tensor, is_own: bool) -> Tensor:
        if not is_own:
            return _on_meta(tensor)
        if tensor.is_meta:
            return _like(tensor, torch.empty_like(tensor, device=device))
        tensor.data = tensor.data.to(device)
        return tensor

    try:
        for name, tensor in originals.items():
            setattr(*slots[name], placed(tensor, name in own))
        yield {name for name in own if originals[name].is_meta}
    except BaseException:
        for name, tensor in originals.items():
            setattr(*slots[name], tensor)
        raise
    finally:
        placed.cache_clear()
