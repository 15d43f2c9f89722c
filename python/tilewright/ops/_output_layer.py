"""The last layer of a model, for a loss that never holds all of its logits.

The layer is the user's: it may have an adapter, hooks, a pruning mask or quantised weights. So a
loss fuses the product only if `linear_parameters` gives it the weight, and otherwise calls the
layer itself through `BlockCalls`.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tilewright._errors import ArgumentError, StaleTensorError
from tilewright._operator.autograd import refuse_transforms
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dynamo, launches, modules
from tilewright._torch_private.modules import Module, Slot

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

#: How far logits may move with the range of the other rows. Dynamic 8-bit quantisation gives 0.01.
_MOST_QUANTISATION_ERROR = 0.05

_ALL_AT_ONCE = "compute the logits all at once, and give them to the unfused loss"


def linear_parameters(layer: Module) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias, if a call of `layer` would now be their linear map and no more.

    Each is read once, as a call would read it, so a parametrization counts. torch.compile traces
    this.
    """
    if not (modules.calls_only(layer, modules.LINEAR_FORWARD) and modules.is_stock_linear()):
        return None
    linear: torch.nn.Linear = layer  # type: ignore[assignment]
    weight, bias = linear.weight, linear.bias
    if modules.is_ordinary(weight) and (bias is None or modules.is_ordinary(bias)):
        return weight, bias
    return None


def between_graphs(name: str) -> Callable[[Function], Function]:
    """For a function that uses `BlockCalls`. torch.compile calls it, and does not trace it."""
    reason = f"{_untraceable(name)}, or compile without fullgraph=True"
    return lambda function: dynamo.untraced(function, reason)


def _untraceable(name: str) -> str:
    return (
        f"{name} is not a plain torch.nn.Linear, so it is called on blocks that depend on the "
        f"data, which cannot be traced; merge its adapters and remove its hooks, or {_ALL_AT_ONCE}"
    )


class BlockCalls:
    """One call of a layer on many rows, made a block of rows at a time.

    Each block is checkpointed, so autograd itself finds whatever the layer uses, and gives each
    tensor its gradient once. Every block, in forward and in backward, meets the buffers that the
    first one met, and the layer is left with those that the first one left.
    """

    def __init__(self, layer: Module, name: str) -> None:
        self._layer, self._name = layer, name
        _refuse_unsuitable(layer, name)
        self._state: modules.State | None = None
        #: The buffers that a call changes, before and after.
        self._changes: dict[Slot, tuple[Tensor, Tensor]] = {}
        #: Whether a call changes attributes that the logits depend on, such as a count of steps.
        self._is_stateful = False
        #: The 16-bit parameters in float32, where the blocks' gradients add up.
        self._widened: dict[Slot, Tensor] = {}

    def input_type(self, given: torch.dtype, device: torch.device) -> torch.dtype:
        """The parameters' type if they have only one, since a fused loss takes any mixture."""
        types = {parameter.dtype for parameter in self._layer.parameters()}
        if len(types) != 1 or torch.is_autocast_enabled(device.type):
            return given
        return dtype if (dtype := types.pop()).is_floating_point else given

    def __call__(
        self,
        make_rows: Callable[..., Tensor],
        consume: Callable[[Tensor, bool], Result],
        *tensors: Tensor,
    ) -> Result:
        """`consume(layer(make_rows(*tensors)), again)`, which keeps no rows and no logits.

        The rows are a matrix. Backward repeats all this, with `again` true.
        """
        norms: list[Tensor] = []

        def block(*tensors: Tensor) -> Result:
            rows = make_rows(*tensors)
            if again := bool(norms):
                logits = self._repeat(rows, norms[0])
            else:
                logits = self._first(rows) if self._state is None else self._later(rows)
                if torch.is_grad_enabled():
                    norms.append(_norms_of(logits))
            return consume(logits, again)

        if self._state is None and _is_lazy(self._layer):
            with torch.no_grad():
                self._layer(make_rows(*tensors))
        if not torch.is_grad_enabled():
            return block(*tensors)
        if self._state is None:
            self._widen()
        result: Result = torch.utils.checkpoint.checkpoint(block, *tensors, use_reentrant=False)
        return result

    def _widen(self) -> None:
        for module in self._layer.modules():
            for name, value in module.named_parameters(recurse=False):
                if value.requires_grad and value.itemsize == 2 and modules.is_ordinary(value):
                    self._widened[module, name] = value.float()

    def _first(self, rows: Tensor) -> Tensor:
        # By value, since some of PyTorch's operators write a buffer and leave its version alone.
        before = {slot: buffer.clone() for slot, buffer in _buffers_of(self._layer).items()}
        self._state = modules.State(self._layer)
        logits = self._call(rows, is_first=True)
        for slot, buffer in _buffers_of(self._layer).items():
            if slot in before and not _are_close(before[slot], buffer, exactly=True):
                self._changes[slot] = before[slot], buffer
        if len(rows):
            self._try_out(rows)
        return logits

    @torch.no_grad()
    def _try_out(self, rows: Tensor) -> None:
        """Finds what else one row's logits depend on, by calls whose effects are undone."""
        if len(rows) < 3:
            rows = torch.cat([rows, rows.flip(1), rows / 2])
        row, a, b = rows[0], rows[len(rows) // 2], rows[-1]

        def among(before: Tensor, *after: Tensor) -> Tensor:
            """The row keeps its place, and so its part of any dropout mask."""
            with torch.random.fork_rng([] if rows.is_cpu else [rows.device]), self._first_buffers():
                return self._call(torch.stack([before, row, *after]))[1].nan_to_num(0, 0, 0)

        assert self._state is not None
        with modules.State(self._layer).restored():
            in_a_later_call = among(a, a, b)
        found = []
        for others in (a, a, b), (b, b, a), (row, row, row):
            with self._state.restored():
                found.append(among(*others))
        self._is_stateful = not torch.equal(in_a_later_call, found[0])

        # Only the last trial changes the range of the rows, on which dynamic quantisation depends.
        types = [rows.dtype, found[0].dtype]
        if torch.is_autocast_enabled(rows.device.type):
            types.append(torch.get_autocast_dtype(rows.device.type))
        rounding = max(torch.finfo(each).eps for each in types if each.is_floating_point) ** 0.5
        real_type = torch.promote_types(found[0].dtype, torch.float32)
        expected, in_the_same_range, alone = (each.to(real_type) for each in found)
        limits = min(rounding, _MOST_QUANTISATION_ERROR), _MOST_QUANTISATION_ERROR
        for logits, limit in zip((in_the_same_range, alone), limits, strict=True):
            if logits.dist(expected) > limit * expected.norm():
                raise ArgumentError(
                    f"{self._name} is called a block of rows at a time, but a row's logits depend "
                    "on the other rows, on earlier calls, or on random numbers that are not "
                    f"PyTorch's; {_ALL_AT_ONCE}"
                )

    def _later(self, rows: Tensor) -> Tensor:
        with self._as_at_first() if self._is_stateful else self._first_buffers():
            logits = self._call(rows)
            for (module, name), (_, after) in self._changes.items():
                if not _are_close(getattr(module, name), after):
                    raise ArgumentError(
                        f"{self._name} is called a block of rows at a time, but its buffer {name} "
                        f"depends on the rows; put that module in eval(), or {_ALL_AT_ONCE}"
                    )
        return logits

    def _repeat(self, rows: Tensor, norms: Tensor) -> Tensor:
        with self._as_at_first():
            logits = self._call(rows)
        if not _are_close(_norms_of(logits), norms, precision=logits.dtype):
            raise StaleTensorError(
                f"{self._name} gave other logits in backward than in forward; change it only after "
                f"backward, draw its random numbers from PyTorch's generator, or {_ALL_AT_ONCE}"
            )
        return logits

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        assert self._state is not None
        with self._state.restored(), self._first_buffers():
            yield

    def _first_buffers(self) -> contextlib.AbstractContextManager[None]:
        return modules.substituted({slot: x.clone() for slot, (x, _) in self._changes.items()})

    def _call(self, rows: Tensor, *, is_first: bool = False) -> Tensor:
        narrowed = {}
        for (module, name), wide in self._widened.items():
            parameter = getattr(module, name)
            narrowed[module, name] = wide.to(parameter.dtype)
            vars(narrowed[module, name]).update(vars(parameter))
        with modules.substituted(narrowed), _without_autocast_cache():
            logits = self._layer(rows)
        if is_first:  # the layer may have written what it took for its parameter, to constrain it
            for (module, name), copy in narrowed.items():
                if not torch.equal(copy, self._widened[module, name].to(copy.dtype)):
                    getattr(module, name).data.copy_(copy.detach())
        if not isinstance(logits, Tensor) or logits.shape[:-1] != rows.shape[:-1]:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ArgumentError(
                f"{self._name} must give a row of logits for each row of its input, but gave "
                f"{found} for {tuple(rows.shape)}; {_ALL_AT_ONCE}"
            )
        return logits


def _refuse_unsuitable(layer: Module, name: str) -> None:
    if launches.is_traced() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise ArgumentError(_untraceable(name))
    refuse_transforms(name)
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in layer.modules():
        if fsdp and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)):
            raise ArgumentError(
                f"{name} is sharded by itself, but ranks call it for different numbers of blocks; "
                "shard the module that holds it instead"
            )
        if isinstance(module, (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm)) and (
            module.training or module.running_mean is None
        ):
            raise ArgumentError(
                f"{name} is called a block of rows at a time, but its {type(module).__name__} "
                f"mixes the rows; give that running statistics and eval(), or {_ALL_AT_ONCE}"
            )


def _is_lazy(layer: Module) -> bool:
    return any(map(torch.nn.parameter.is_lazy, (*layer.parameters(), *layer.buffers())))


def _buffers_of(layer: Module) -> dict[Slot, Tensor]:
    return {
        (module, name): buffer
        for module in layer.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if modules.is_ordinary(buffer) and not buffer.is_meta
    }


def _norms_of(logits: Tensor) -> Tensor:
    """A number for each row, by which to recognise it. A masked class counts as zero."""
    finite = logits.detach().nan_to_num(0, 0, 0)
    wide = torch.promote_types(logits.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(finite, dim=-1, dtype=wide)
    return norms


def _are_close(
    a: Tensor, b: Tensor, *, exactly: bool = False, precision: torch.dtype | None = None
) -> bool:
    """Within half of the digits, since sums on a GPU need not repeat."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if torch.equal(a, b):
        return True
    if exactly or not a.is_floating_point():
        return False
    tolerance = torch.finfo(precision or a.dtype).eps ** 0.5
    floor = tolerance * b.detach().nan_to_num(0, 0, 0).abs().mean().item()
    return torch.allclose(a, b, rtol=tolerance, atol=floor, equal_nan=True)


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Blocks that shared a cached weight would add up its gradient in 16 bits."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
