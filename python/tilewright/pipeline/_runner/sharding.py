"""Stages that FSDP2 shards over the replicas.

Their weights are gathered as a step begins, and their gradients are reduced as it ends. No
collective comes in between, so replicas may run different numbers of passes.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from tilewright._errors import ArgumentError
from tilewright._torch_private.sharded_gradients import finish_backward
from tilewright.pipeline._runner.communicator import Communicator


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, which shares its memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def _sharded_modules(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """Outer modules come first."""
    return [each for each in nn.ModuleList(roots).modules() if isinstance(each, FSDPModule)]


def _shards(roots: Iterable[nn.Module]) -> list[DTensor]:
    weights = nn.ModuleList(_sharded_modules(roots)).parameters()
    return [each for each in weights if isinstance(each, DTensor)]


def group_of(roots: Iterable[object]) -> dist.ProcessGroup | None:
    """The ranks over which the modules are sharded, if they are."""
    shards = _shards(each for each in roots if isinstance(each, nn.Module))
    return shards[0].device_mesh.get_group(0) if shards else None


def check_meshes(roots: Iterable[nn.Module], replicas: Communicator | None) -> None:
    ranks = dist.get_process_group_ranks(replicas.group) if replicas else None
    for mesh in {each.device_mesh for each in _shards(roots)}:
        if mesh.mesh.tolist() != ranks:
            raise ArgumentError(
                f"a stage is sharded over the ranks {mesh.mesh.tolist()}, but those of data_group "
                f"are {ranks}; shard over a mesh of one axis, and give its group as data_group"
            )


@contextlib.contextmanager
def unsharded(roots: Iterable[nn.Module], replicas: Communicator | None) -> Iterator[None]:
    """Gathers the weights for the block, and then reduces any gradients that it has left."""
    modules: list[FSDPModule] = _sharded_modules(roots)  # type: ignore[assignment]
    if not modules or replicas is None:
        yield
        return
    for module in modules:
        # Each microbatch's loss is already weighted by its share of all replicas' batches.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        module.set_reshard_after_forward(False, recurse=False)
        _set_reducing(module, False)
        module.unshard()
    weights = [w for w in nn.ModuleList(modules).parameters() if w.requires_grad]  # type: ignore[arg-type]
    reached = [False] * len(weights)
    with contextlib.ExitStack() as stack:
        for index, weight in enumerate(weights):
            hook = weight.register_hook(lambda _, index=index: reached.__setitem__(index, True))  # type: ignore[no-untyped-call]
            stack.enter_context(hook)
        yield

    # All replicas must reduce the same weights, even one whose batch was all padding.
    users = torch.tensor(reached, dtype=torch.int32, device=replicas.device)
    replicas.all_reduce(users)
    for weight, is_reached, count in zip(weights, reached, users.tolist(), strict=True):
        if count and not is_reached:
            weight.grad = torch.zeros_like(weight)
    for module in modules:
        _set_reducing(module, True)
    for module in modules:
        if users.any():
            finish_backward(module)
        module.reshard()


def _set_reducing(module: FSDPModule, reduces: bool) -> None:
    module.set_requires_gradient_sync(reduces, recurse=False)
    module.set_reshard_after_backward(reduces, recurse=False)
    module.set_is_last_backward(reduces)
