"""Every use of PyTorch's private API, for 2.10 and later.

PyTorch's schedule classes fix one shape for all microbatches of all steps, and 2.10 gives each of
them its buffers for good. So each microbatch gets a `PipelineStage` of its own, which lives only
while the microbatch is in flight, and `step.py` takes the place of the schedule class.
"""

import contextlib
import copy
import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import PipelineStage
from torch.utils import _pytree

_Function = Callable[..., tuple[Tensor, ...]]


class _Body(torch.nn.Module):
    """What PyTorch takes for the module of a stage. Whoever calls PyTorch says what it is."""

    def __init__(self) -> None:
        super().__init__()
        self.now: Any = SimpleNamespace(function=None, weights=())

    def forward(self, *inputs: Tensor) -> Any:
        return self.now.function(*inputs)

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        yield from self.now.weights


class Lane:
    """A `PipelineStage` for one microbatch. Either all its tensors have gradients, or none.

    A new lane is only a pattern for `open`, which costs much less than making it.
    """

    def __init__(
        self,
        index: int,
        placement: Sequence[int],
        group: dist.ProcessGroup | None,
        device: torch.device,
        inputs: tuple[Tensor, ...],
        outputs: tuple[Tensor, ...],
        *,
        gradients: bool,
    ) -> None:
        stage: Any = PipelineStage(
            _Body(),
            index,
            len(placement),
            device,
            input_args=inputs,
            output_args=outputs,
            group=group,
        )
        stage.stage_index_to_group_rank = dict(enumerate(placement))
        stage.has_backward = gradients
        if hasattr(stage, "_inference_mode"):  # 2.12 and later
            utilities = importlib.import_module("torch.distributed.pipelining._utils")
            stage._inference_mode = utilities.InferenceMode.STATIC
            stage._runtime_validate = False
        else:
            stage._validate_fwd_outputs = lambda outputs: None
        self._stage, self._inputs = stage, inputs
        self._weights: Sequence[Tensor] = ()
        self._containers = [k for k, v in vars(stage).items() if isinstance(v, dict | list)]

    def open(self) -> "Lane":
        lane, stage = copy.copy(self), copy.copy(self._stage)
        for name in self._containers:
            setattr(stage, name, getattr(stage, name).copy())
        stage._prepare_forward_infra(1, (), None)
        lane._stage = stage
        return lane

    def receive_inputs(self) -> list[dist.P2POp]:
        return list(self._stage.get_fwd_recv_ops(0))

    def forward(self, function: _Function) -> list[dist.P2POp]:
        """Calls `function` on the inputs, and returns the sends of its results."""
        self._stage.submod.now.function = function
        try:
            self._stage.forward_one_chunk(0, (), {}, save_forward_output=False)
        except RuntimeError as wrapper:
            # PyTorch hides the stage's own error, which callers may want to catch by its type.
            error = wrapper.__cause__ or wrapper
            raise error from error.__cause__
        finally:
            self._stage.submod.now.function = None  # or it would keep the microbatch alive
        return list(self._stage.get_fwd_send_ops(0))

    def receive_gradients(self) -> list[dist.P2POp]:
        self._stage._prepare_backward_infra(1)
        return list(self._stage.get_bwd_recv_ops(0))

    def backward(self, loss: Tensor | None) -> list[dist.P2POp]:
        """The whole backward pass. Returns the sends of the input gradients."""
        self._stage.backward_one_chunk(0, loss=loss, full_backward=True)
        return self._send_gradients()

    def backward_input(self, loss: Tensor | None, weights: Sequence[Tensor]) -> list[dist.P2POp]:
        self._stage.submod.now.weights = self._weights = weights
        self._stage.backward_one_chunk(0, loss=loss, full_backward=False)
        return self._send_gradients()

    def backward_weight(self) -> None:
        self._stage.submod.now.weights = self._weights
        self._stage.backward_weight_one_chunk(0)

    def _send_gradients(self) -> list[dist.P2POp]:
        # An unused input has no gradient, but the stage before waits for one.
        self._stage.bwd_cache[0] = tuple(
            torch.zeros_like(like, device=self._stage.device) if grad is None else grad.contiguous()
            for like, grad in zip(self._inputs, self._stage.bwd_cache[0], strict=True)
        )
        return list(self._stage.get_bwd_send_ops(0))


def alias(tensor: Tensor) -> Tensor:
    """The same memory, as a tensor that autograd takes for neither a leaf nor a view.

    A stage may then change its input in place, and PyTorch may detach its output in place.
    """
    result: Tensor = torch.ops.aten._unsafe_view.default(tensor, tensor.shape)
    return result


def has_accumulation_hooks(weight: Tensor) -> bool:
    return bool(weight._post_accumulate_grad_hooks)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return getattr(module, "_orig_mod", module)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Applies `function` to each tensor in nested tuples, lists and dicts."""
    return _pytree.tree_map_only(Tensor, function, tree)


def flatten(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The leaves, and a function that builds the same tree around others."""
    leaves, structure = _pytree.tree_flatten(tree)
    return leaves, structure.unflatten


def zip_leaves(function: Callable[..., Any], trees: Sequence[Any]) -> Any:
    return _pytree.tree_map(function, *trees)


def named_leaves(name: str, tree: Any) -> list[tuple[str, Any]]:
    leaves, _ = _pytree.tree_flatten_with_path(tree)
    return [(name + _pytree.keystr(path), leaf) for path, leaf in leaves]


@contextlib.contextmanager
def counting_bytes(device: torch.device) -> Iterator[list[int]]:
    """Yields a list, which afterwards adds up to the bytes allocated less those freed."""
    changes: list[int] = []
    if device.type != "cpu":
        changes.append(-torch.accelerator.memory_allocated(device))
        yield changes
        changes.append(torch.accelerator.memory_allocated(device))
        return
    # The CPU's allocator reports only to a profiler, and the newer one prints to standard error.
    autograd: Any = torch.autograd
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        profiler = importlib.import_module("torch.autograd.profiler_legacy")
        settings = profiler.profile(profile_memory=True).config()
    autograd._enable_profiler_legacy(settings)
    try:
        yield changes
    finally:
        threads = autograd._disable_profiler_legacy()
    changes += (event.cpu_memory_usage() for events in threads for event in events)


@contextlib.contextmanager
def some_process_group() -> Iterator[None]:
    """`PipelineStage` needs a process group, even alone. This one opens no connection."""
    if dist.is_initialized():
        yield
        return
    fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
