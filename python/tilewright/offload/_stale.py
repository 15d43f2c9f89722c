"""Detects that a saved tensor has changed. Saved-tensor hooks switch off autograd's own check."""

import gc
import itertools
import weakref
from typing import NoReturn

from tilewright import _core
from tilewright._errors import StaleTensorError
from tilewright._torch import Tensor, torch
from tilewright._torch_private import nodes
from tilewright._torch_private.aliases import counter_of, is_plain, version
from tilewright._torch_private.storages import identity


class Description:
    """Text such as "float32 (4, 768) from TanhBackward0", which is formatted only when needed."""

    __slots__ = ("_dtype", "_shape", "_source")

    def __init__(self, tensor: Tensor, source: str | None) -> None:
        self._dtype, self._source = tensor.dtype, source
        self._shape = None if tensor.is_nested else tensor.shape

    def __str__(self) -> str:
        shape = "nested" if self._shape is None else tuple(self._shape)
        source = f" from {self._source}" if self._source else ""
        return f"{str(self._dtype).removeprefix('torch.')} {shape}{source}"


def _name_in_a_module(tensor: Tensor) -> str | None:
    """As in "parameter 'layers.0.weight'". Hooks see no modules, so this searches the heap."""
    if not is_plain(tensor):
        return None
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    modules = [module for module in modules if "training" in vars(module)]
    children = {id(child) for module in modules for child in module.children()}
    wanted, names = identity(tensor), []
    for model in (module for module in modules if id(module) not in children):
        for kind, named in ("parameter", model.named_parameters), ("buffer", model.named_buffers):
            for name, other in named():
                if is_plain(other) and identity(other) == wanted:
                    # If they share a flat storage, take the last that starts at or before `tensor`.
                    distance = tensor.data_ptr() - other.data_ptr()
                    names.append((distance < 0, distance, f"{kind} {name!r}"))
    return min(names)[-1] if names else None


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The first and last bytes of its storage that a plain tensor reaches."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.element_size(), (first + reach + 1) * tensor.element_size() - 1


class OptimizerSteps:
    """When each parameter was last stepped: fused optimizers leave version counters as they were.

    Parameters are known only by their storages' identities. An identity cannot be reused between a
    save and its backward, because the save keeps the storage alive.
    """

    def __init__(self) -> None:
        self.now = 0
        self._clock = itertools.count(1)
        self._latest: dict[int, dict[tuple[int, int], tuple[int, str]]] = {}

    def note(self, optimizer: torch.optim.Optimizer) -> None:
        self.now = next(self._clock)
        step = self.now, f"{type(optimizer).__name__}.step()"
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and is_plain(parameter):
                    self._latest.setdefault(identity(parameter), {})[_extent(parameter)] = step

    def since(self, time: int, tensor: Tensor) -> str | None:
        """The call that has changed `tensor` after `time`, if any."""
        first, last = _extent(tensor)
        for (start, end), (when, call) in list(self._latest.get(identity(tensor), {}).items()):
            if when > time and start <= last and first <= end:
                return call
        return None


# The reference is weak, so optimizers pay for the log only while an offloader or its graph lives.
_steps: "weakref.ref[OptimizerSteps] | None" = None


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and _steps and (steps := _steps()):
        steps.note(optimizer)


def optimizer_steps() -> OptimizerSteps:
    global _steps
    if _steps is None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        register_optimizer_step_post_hook(_after_step)
    steps = (_steps and _steps()) or OptimizerSteps()
    _steps = weakref.ref(steps)
    return steps


def _digest(tensor: Tensor) -> int:
    """A checksum of the tensor's own elements. The rest of its storage is free to change."""
    once = tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]
    dense = once.resolve_conj().resolve_neg().contiguous().cpu()
    return _core.offload.checksum(dense.data_ptr(), dense.nbytes)


def _is_written_by_its_own_kernel(tensor: Tensor, node: nodes.Node | None) -> bool:
    """Batch norm and RReLU write to a tensor after saving it, and do not increase its version."""
    name = "" if node is None else nodes.name(node)
    if "BatchNorm" in name:  # the running statistics, which backward ignores in training
        return tensor.ndim == 1 and nodes.was_training(node)
    return "RreluWithNoise" in name


class ChangeDetector:
    """Remembers a tensor's state at its save, and raises in backward if the tensor has changed."""

    __slots__ = ("_counters", "_digest", "_identity", "_steps", "_time", "has_seen_inputs", "name")

    def __init__(self, name: Description, steps: OptimizerSteps, has_seen_inputs: bool) -> None:
        """`has_seen_inputs` says whether `compiled_code.inputs_by_storage` found any inputs."""
        self.name, self.has_seen_inputs = name, has_seen_inputs
        self._counters: list[tuple[Tensor, int]] = []
        self._steps, self._time = steps, steps.now
        self._identity: int | None = None
        self._digest: int | None = None

    def watch_counter(self, alias: Tensor) -> None:
        """`alias` shares the tensor's version counter."""
        self._counters.insert(0, (alias, version(alias)))

    def watch_storage(
        self, tensor: Tensor, storage: int, base: Tensor | None, checksum: bool
    ) -> None:
        """For a plain tensor. `base` shares its storage, but perhaps not its counter."""
        self._identity = storage
        if base is not None:
            self._counters.append((counter_of(base), version(base)))
        if checksum:
            self._digest = _digest(tensor)

    def check(self, tensor: Tensor) -> None:
        for counter, saved in self._counters:
            if version(counter) != saved:
                self._refuse(tensor, saved, f"is now at version {version(counter)}")
        if self._identity is None:
            return
        saved = self._counters[0][1]
        stepped = self._steps.now != self._time and identity(tensor) == self._identity
        if stepped and (call := self._steps.since(self._time, tensor)):
            self._refuse(
                tensor, saved, f"{call} has made it version {saved + 1}, unseen by its counter"
            )
        if (
            self._digest is not None
            and self._digest != _digest(tensor)
            and not _is_written_by_its_own_kernel(tensor, nodes.running())
        ):
            self._refuse(
                tensor,
                saved,
                f"is still at version {saved}, but its checksum differs: it was written through "
                ".data, NumPy or the like",
            )

    def _refuse(self, tensor: Tensor, saved: int, change: str) -> NoReturn:
        owner = _name_in_a_module(tensor)
        subject = f"{owner}, saved as {self.name}," if owner else f"the tensor {self.name}"
        node = nodes.running()
        raise StaleTensorError(
            f"{subject} has changed since forward saved it for "
            f"{'backward' if node is None else nodes.name(node)}: it was saved at version {saved}, "
            f"and {change}. Run backward before the change, or change a clone."
        )
