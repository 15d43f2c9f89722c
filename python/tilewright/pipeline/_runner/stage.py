"""The caller's modules, as the stages of a pipeline."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.torch_private import uncompiled

Modules: TypeAlias = Mapping[int, nn.Module] | Sequence[nn.Module | None] | nn.ModuleList
Loss: TypeAlias = Callable[[Any, Any], Tensor]

_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, FSDPModule, FullyShardedDataParallel)


class Stage:
    def __init__(self, index: int, module: nn.Module, loss: Loss | None) -> None:
        """Only the last stage has a `loss`."""
        self.index, self.module, self.loss = index, module, loss
        self.owned = nn.ModuleList(each for each in (module, loss) if isinstance(each, nn.Module))
        for part in self.owned.modules():
            if isinstance(part, _DATA_PARALLEL):
                raise ArgumentError(
                    f"stage {index} is wrapped in {type(part).__name__}; give the plain module, "
                    "and the group of its replicas as data_group"
                )
        parameters = inspect.signature(uncompiled(module).forward).parameters.values()
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._names = {each.name for each in parameters if each.kind is not each.VAR_POSITIONAL}

    def takes(self, keyword: str) -> bool:
        return self._takes_any or keyword in self._names

    def __call__(self, received: Sequence[Tensor | None], batch: Batch) -> Any:
        keywords = {name: value for name, value in batch.keywords.items() if self.takes(name)}
        return self.module(*(received if self.index else batch.inputs), **keywords)

    def loss_of(self, output: Any, batch: Batch) -> Tensor:
        assert self.loss is not None
        loss = self.loss(output, batch.target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
            raise ArgumentError(f"loss must return a tensor of one number, not {found}")
        return loss.reshape(())

    def signature(self) -> Iterator[object]:
        """What, besides the batch, decides the tensors that it returns."""
        yield self.module.training
        yield [(weight.requires_grad, weight.dtype) for weight in self.owned.parameters()]


def modules_by_stage(stages: Modules) -> dict[int, nn.Module]:
    if not isinstance(stages, Mapping | Sequence | nn.ModuleList):
        raise ArgumentError(
            "stages must be a list of all the stages' modules, or a dict from the numbers of this "
            f"rank's stages to theirs, not a {type(stages).__name__}"
        )
    items = stages.items() if isinstance(stages, Mapping) else enumerate(stages)
    modules = {index: module for index, module in items if module is not None}
    for index, module in modules.items():
        if not isinstance(index, int) or index < 0:
            raise ArgumentError(f"stages are numbered from 0, so {index!r} names none")
        if not isinstance(module, nn.Module):
            raise ArgumentError(f"stage {index} is a {type(module).__name__}, not an nn.Module")
    return modules


def choose_device(device: torch.device | str | None, group: dist.ProcessGroup | None) -> Any:
    if device is None:
        device = (
            "cuda" if dist.get_rank(group) >= 0 and dist.get_backend(group) == "nccl" else "cpu"
        )
    return torch.empty(0, device=device).device  # with its index


def settle(stages: Iterable[Stage], device: torch.device, *, move: bool) -> None:
    """Makes sure that the stages are on `device`."""
    for stage in stages:
        if move:
            stage.owned.to(device)
        for name, weight in stage.module.named_parameters():
            if weight.device != device:
                raise ArgumentError(
                    f"{name} of stage {stage.index} is on {weight.device}, but this rank runs on "
                    f"{device}; name the right one as device"
                )


@contextlib.contextmanager
def undisturbed(stages: Iterable[Stage], device: torch.device) -> Iterator[None]:
    """Puts back the random generators, and buffers such as running means, after a trial run."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for stage in stages
        for module in stage.owned.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for module, name, buffer, before in buffers:
            # Through .data, since a graph that the caller holds may have saved the buffer.
            if not torch.equal(buffer, before):
                buffer.data.copy_(before)
            setattr(module, name, buffer)
