"""Saves and restores the state that running a module may change."""

import collections
import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from tilewright.pipeline._runner.captures import is_library


@contextlib.contextmanager
def restoring_state(
    roots: Iterable[object], device: torch.device, *, parameters: bool = True
) -> Iterator[None]:
    """Restores the random generators, and the attributes, containers and tensors below `roots`.

    Inside the block, weights start without gradients. Attributes are restored too, because a module
    may keep a buffer consistent with a Python number, such as the length of a cache. Unless
    `parameters`, those are left as the block leaves them.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        pending, seen = list(roots), set()
        for thing in pending:
            if id(thing) not in seen and (parameters or not isinstance(thing, nn.Parameter)):
                seen.add(id(thing))
                pending += _save(thing, stack.callback)
        yield


def _save(thing: Any, later: Callable[..., object]) -> list[Any]:
    """Arranges for `thing` itself to be restored, and returns its parts."""
    if isinstance(thing, Tensor):
        if not nn.parameter.is_lazy(thing) and thing.layout == torch.strided and not thing.is_meta:
            later(_restore_tensor, thing, thing.data, thing.detach().to("cpu", copy=True))
        if thing.is_leaf and (thing.requires_grad or thing.grad is not None):
            later(setattr, thing, "grad", thing.grad)
            thing.grad = None
    elif isinstance(thing, numpy.ndarray) and thing.flags.writeable:
        later(numpy.copyto, thing, thing.copy())
    elif isinstance(thing, torch.Generator):
        later(thing.set_state, thing.get_state())
    elif isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        later(thing.setstate, thing.getstate())
    elif isinstance(thing, numpy.random.Generator):
        later(setattr, thing.bit_generator, "state", thing.bit_generator.state)
    elif type(thing) in (dict, collections.OrderedDict, collections.defaultdict):
        later(_refill, thing, thing.update, dict(thing))
        return list(thing.values())
    elif isinstance(thing, list | set | collections.deque):
        later(_refill, thing, thing.update if isinstance(thing, set) else thing.extend, list(thing))
        return list(thing)
    elif isinstance(thing, tuple):
        return list(thing)
    elif inspect.ismethod(thing):
        return [thing.__self__]
    elif isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    elif isinstance(thing, nn.modules.lazy.LazyModuleMixin):  # it cannot be made lazy again
        return list(thing.parameters())  # type: ignore[attr-defined]
    elif isinstance(thing, nn.Module) or not (is_library(type(thing)) or isinstance(thing, type)):
        return [getattr(thing, "__dict__", None)]
    return []


def _refill(container: Any, add: Callable[[Any], None], contents: Any) -> None:
    container.clear()
    add(contents)


def _restore_tensor(tensor: Tensor, memory: Tensor, before: Tensor) -> None:
    # Through .data, since a graph that the caller holds may have saved the tensor.
    if (tensor.data_ptr(), tensor.shape) != (memory.data_ptr(), memory.shape):
        tensor.data = memory
    if not torch.equal(memory.cpu(), before):
        memory.copy_(before)
