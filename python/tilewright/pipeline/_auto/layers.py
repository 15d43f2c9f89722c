"""Finds the modules of a model that a stage can run or skip as a whole."""

import collections
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from tilewright._torch_private.modules import Slot


def possible_layers(model: nn.Module) -> list[nn.Module]:
    """The members of the model's lists of blocks, and its other modules that have weights.

    The layers are those of them that the forward calls from outside any other.
    """
    opened = list(_containers(model))
    members = {child for each in opened if _is_list(each) for child in each.children()}
    closed = [each for each in model.modules() if each not in set(opened)]
    return [each for each in closed if each in members or each.state_dict()]


def _is_list(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleDict):  # an adapter keeps its one part in such a dict
        return len(module) > 1
    is_sequence = isinstance(module, nn.ModuleList | nn.Sequential)
    return is_sequence and not isinstance(module, ParametrizationList)


def _containers(module: nn.Module) -> Iterator[nn.Module]:
    """`module`, and all modules on the way from it to the outermost lists."""
    yield module
    counts = collections.Counter(map(type, module.children()))
    for child in module.children():
        if type(child) in (nn.Sequential, nn.ModuleList):
            is_block = False
        elif isinstance(module, nn.Sequential):
            is_block = counts[type(child)] > 1
        else:
            is_block = _is_list(module)
        if not is_block and any(map(_is_list, child.modules())):
            yield from _containers(child)


def named_slots(model: nn.Module) -> dict[str, Slot]:
    """Where each parameter and buffer is kept, under every name that it has."""
    return {
        f"{path}.{name}".removeprefix("."): (module, name)
        for path, module in model.named_modules(remove_duplicate=False)
        for members in (module.named_parameters, module.named_buffers)
        for name, _ in members(recurse=False, remove_duplicate=False)
    }


def tensor_in(slot: Slot) -> Tensor:
    tensor: Tensor = getattr(*slot)
    return tensor
