"""The caller's modules, as the stages of a pipeline."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from tilewright._errors import ArgumentError
from tilewright._torch_private.dynamo import uncompiled
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.captures import captured_weights
from tilewright.pipeline._runner.communicator import Communicator
from tilewright.pipeline._runner.stage_graph import Values

Modules: TypeAlias = Mapping[int, nn.Module] | Sequence[nn.Module | None] | nn.ModuleList
Loss: TypeAlias = Callable[[Any, Any], Tensor]

DATA_PARALLEL = (nn.parallel.DistributedDataParallel, FullyShardedDataParallel)


class ModelPart(nn.Module):
    """A stage that `auto` has cut from a model. It trains or evaluates as that model does."""

    unsplit: nn.Module
    takes_target = needs_target = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self)["unsplit"] = model  # no submodule, since most of it is on other ranks
        self.unfilled: set[str] = set()  # the tensors that have memory, but no values yet

    def train(self, mode: bool = True) -> "ModelPart":
        self.unsplit.train(mode)
        return super().train(mode)

    def in_model(self) -> AbstractContextManager[None]:
        """Within the block, `unsplit` has this module's parameters."""
        raise NotImplementedError

    def holds(self, key: str, value: object) -> bool:
        """Whether an entry of the model's `state_dict` is this stage's."""
        raise NotImplementedError

    def target_keywords(self, batch: Batch) -> dict[str, Any]:
        raise NotImplementedError


class StageModule:
    def __init__(self, index: int, module: nn.Module, loss: Loss | None) -> None:
        """Only the last stage has a `loss`."""
        self.index, self.module, self.loss = index, module, loss
        self.owned = nn.ModuleList(each for each in (module, loss) if isinstance(each, nn.Module))
        self.part = module if isinstance(module, ModelPart) else None
        self.takes_target = self.part is not None and self.part.takes_target
        self.loss_weights = captured_weights(loss)
        for part in self.owned.modules():
            if isinstance(part, DATA_PARALLEL):
                raise ArgumentError(
                    f"stage {index} is wrapped in {type(part).__name__}; give the plain module, "
                    "or shard it with fully_shard, and the group of its replicas as data_group"
                )
        parameters = inspect.signature(uncompiled(module).forward).parameters.values()
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._names = {each.name for each in parameters if each.kind is not each.VAR_POSITIONAL}

    def takes(self, keyword: str) -> bool:
        return self._takes_any or keyword in self._names

    def __call__(self, received: Values, batch: Batch) -> Any:
        keywords = {name: value for name, value in batch.keywords.items() if self.takes(name)}
        if self.part is not None:
            keywords |= self.part.target_keywords(batch)
        return self.module(*(received if self.index else batch.inputs), **keywords)

    def require_values(self) -> None:
        if self.part is not None and self.part.unfilled:
            raise ArgumentError(
                f"{min(self.part.unfilled)} has no values, since it began on the meta device; "
                "call runner.load with a pretrained folder or a checkpoint first"
            )

    def signature(self) -> Iterator[object]:
        """The properties of the module that the shapes and types of its outputs may depend on."""
        yield (self.module if self.part is None else self.part.unsplit).training
        yield [(weight.requires_grad, weight.dtype) for weight in self.owned.parameters()]


def one_number(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
        raise ArgumentError(f"loss must return a tensor of one number, not {found}")
    return loss.reshape(())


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


def choose_device(
    comm: Communicator, stages: Collection[StageModule], device: torch.device | str | None
) -> None:
    """Moves the stages to `device`, or else has `comm` use their device. All ranks call this."""
    own = {weight.device.type for stage in stages for weight in stage.module.parameters()}
    kinds = {kind for each in comm.gather(own) for kind in each if comm.can_send(kind)}
    if device is None and len(kinds) == 1:
        comm.set_device(kinds.pop())

    def check() -> str:
        kind = comm.device.type
        if comm.size > 1 and not comm.can_send(kind):
            backend = comm.backends.get(kind, "the process group")
            cure = "gloo" if kind == "cpu" else "NCCL"
            raise ArgumentError(f"{backend} cannot send tensors on {comm.device}; use {cure}")
        for stage in stages:
            if device is not None:
                stage.owned.to(comm.device)
            for name, weight in stage.module.named_parameters():
                if weight.device != comm.device:
                    raise ArgumentError(
                        f"{name} of stage {stage.index} is on {weight.device}, but this rank runs "
                        f"on {comm.device}; name the right one as device"
                    )
        return kind

    if len(found := set(comm.run_on_all(check))) > 1:
        raise ArgumentError(f"the ranks must run on one type of device, not {sorted(found)}")
    comm.connect()
