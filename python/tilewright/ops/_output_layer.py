"""The last layer of a model, for a loss that never holds all of its logits.

The layer is the user's: it may have an adapter, hooks, a pruning mask or quantised weights. So a
loss fuses the product only if `linear_parameters` gives it the weight, and otherwise calls the
layer itself through `BlockCalls`.
"""

import contextlib
import itertools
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

#: How much logits may depend on the range of the other rows. Dynamic 8-bit quantisation gives 0.01.
_MOST_QUANTISATION_ERROR = 0.05
#: How much logits may depend on the number of rows, by which a BLAS chooses TF32 or bfloat16 code.
_MOST_PRODUCT_ERROR = 0.01
_MOST_TRIAL_ROWS = 256

_USE_UNFUSED = "compute the logits all at once, and give them to the unfused loss"


def linear_parameters(layer: Module) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias, if calling `layer` now would only apply their linear map.

    Each is read once, as a call would read it, so parametrizations apply. torch.compile traces
    this function.
    """
    return ordinary_parameters(layer) if modules.calls_only(layer, modules.LINEAR_FORWARD) else None


def ordinary_parameters(layer: Module) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias, if `Linear.forward` would only apply their linear map."""
    if not modules.is_stock_linear():
        return None
    linear: torch.nn.Linear = layer  # type: ignore[assignment]
    weight, bias = linear.weight, linear.bias
    if modules.is_ordinary(weight) and (bias is None or modules.is_ordinary(bias)):
        return weight, bias
    return None


def between_graphs(name: str) -> Callable[[Function], Function]:
    """Decorates a function that uses `BlockCalls`, so that torch.compile runs it untraced."""
    reason = f"{_untraceable(name)}, or compile without fullgraph=True"
    return lambda function: dynamo.untraced(function, reason)


def _untraceable(name: str) -> str:
    return (
        f"{name} is not a plain torch.nn.Linear, so it is called on blocks that depend on the "
        f"data, which cannot be traced; merge its adapters and remove its hooks, or {_USE_UNFUSED}"
    )


class BlockCalls:
    """One call of a layer on many rows, made a block of rows at a time.

    Each block is checkpointed, so autograd itself finds whatever the layer uses, and gives each
    tensor its gradient once. Every block, in forward and in backward, starts from the buffers that
    the first block started from. The layer keeps the buffers as the first block left them.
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
        """The type to cast rows to: the parameters' if they have only one, and else `given`."""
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
        """Returns `consume(layer(make_rows(*tensors)), is_repeat)`, and saves no rows or logits.

        The rows are a matrix. Backward repeats the three calls, with `is_repeat` true.
        """
        norms: list[Tensor] = []

        def block(*tensors: Tensor) -> Result:
            rows = make_rows(*tensors)
            if is_repeat := bool(norms):
                logits = self._repeat(rows, norms[0])
            else:
                logits = self._first(rows) if self._state is None else self._later(rows)
                if torch.is_grad_enabled():
                    norms.append(_norms_of(logits))
            return consume(logits, is_repeat)

        state = itertools.chain(self._layer.parameters(), self._layer.buffers())
        if self._state is None and any(map(torch.nn.parameter.is_lazy, state)):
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
        # Buffers are compared by value, since some operators write one without a new version.
        before = {slot: buffer.clone() for slot, buffer in _buffers_of(self._layer).items()}
        self._state = modules.State(self._layer)
        logits = self._call(rows, is_first=True)
        for slot, buffer in _buffers_of(self._layer).items():
            if slot in before and not _are_close(before[slot], buffer, exactly=True):
                self._changes[slot] = before[slot], buffer
        if len(rows):
            self._run_trials(rows)
        return logits

    @torch.no_grad()
    def _run_trials(self, rows: Tensor) -> None:
        """Refuses the layer unless a row's logits depend on that row alone."""
        if len(rows) < 3:
            rows = torch.cat([rows, rows.flip(1), rows / 2])
        row, a, b = rows[0], rows[len(rows) // 2], rows[-1]
        four = torch.stack([a, row, a, b])
        in_a_later_call, _ = self._trial(four, state=modules.State(self._layer))
        expected, is_random = self._trial(four)
        self._is_stateful = not torch.equal(in_a_later_call, expected)

        types = [rows.dtype, expected.dtype]
        if torch.is_autocast_enabled(rows.device.type):
            types.append(torch.get_autocast_dtype(rows.device.type))
        rounding = max(torch.finfo(each).eps for each in types if each.is_floating_point) ** 0.5
        rounding = min(rounding, _MOST_QUANTISATION_ERROR)

        # The row keeps its position, and so its part of any dropout mask. Only the second trial
        # changes the range of the rows, on which dynamic quantisation depends.
        for trial, limit in ([b, row, b, a], rounding), ([row] * 4, _MOST_QUANTISATION_ERROR):
            if _rows_differ(self._trial(torch.stack(trial))[0][1], expected[1], limit):
                raise self._dependence_error(
                    "the other rows, on earlier calls, or on random numbers that are not PyTorch's"
                )

        # A row that moves gets another dropout mask, so a random layer is tried in evaluation.
        if is_random:
            expected, _ = self._trial(four, evaluate=True)
        # Copies of three rows put each at early and late, and at odd and even positions.
        copies = min(max(len(rows), 6), _MOST_TRIAL_ROWS) // 3
        moved, is_still_random = self._trial(four[1:].repeat(copies, 1), evaluate=is_random)
        moved = torch.unflatten(moved, 0, (copies, 3))
        by_position = _rows_differ(moved, moved[0], rounding)
        by_count = _rows_differ(moved[0], expected[1:], max(rounding, _MOST_PRODUCT_ERROR))
        if not is_still_random and by_position | by_count:
            raise self._dependence_error("its position, or on the number of rows")

    def _trial(
        self, rows: Tensor, *, state: modules.State | None = None, evaluate: bool = False
    ) -> tuple[Tensor, bool]:
        """Calls the layer in `state`, or else as the first block found it, and undoes the effects.

        Returns the logits, and whether the call drew random numbers.
        """
        state = state or self._state
        assert state is not None
        gpus = [] if rows.is_cpu else [rows.device]
        with state.restored(), self._first_buffers(), torch.random.fork_rng(gpus):
            for module in self._layer.modules() if evaluate else ():
                vars(module)["training"] = False  # eval() makes some adapters merge their weights
            before = _random_state(gpus)
            logits = self._call(rows).nan_to_num(0, 0, 0)
            return logits, not torch.equal(before, _random_state(gpus))

    def _dependence_error(self, cause: str) -> ArgumentError:
        return ArgumentError(
            f"{self._name} is called a block of rows at a time, but a row's logits depend on "
            f"{cause}; {_USE_UNFUSED}"
        )

    def _later(self, rows: Tensor) -> Tensor:
        with self._first_state() if self._is_stateful else self._first_buffers():
            logits = self._call(rows)
            for (module, name), (_, after) in self._changes.items():
                if not _are_close(getattr(module, name), after):
                    raise ArgumentError(
                        f"{self._name} is called a block of rows at a time, but its buffer {name} "
                        f"depends on the rows; put that module in eval(), or {_USE_UNFUSED}"
                    )
        return logits

    def _repeat(self, rows: Tensor, norms: Tensor) -> Tensor:
        with self._first_state():
            logits = self._call(rows)
        if not _are_close(_norms_of(logits), norms, precision=logits.dtype):
            raise StaleTensorError(
                f"{self._name} gave other logits in backward than in forward; change it only after "
                f"backward, draw its random numbers from PyTorch's generator, or {_USE_UNFUSED}"
            )
        return logits

    @contextlib.contextmanager
    def _first_state(self) -> Iterator[None]:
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
        if is_first:  # a layer that constrains its parameter in place has written our copy
            for (module, name), copy in narrowed.items():
                if not torch.equal(copy, self._widened[module, name].to(copy.dtype)):
                    getattr(module, name).data.copy_(copy.detach())
        if not isinstance(logits, Tensor) or logits.shape[:-1] != rows.shape[:-1]:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ArgumentError(
                f"{self._name} must give a row of logits for each row of its input, but gave "
                f"{found} for {tuple(rows.shape)}; {_USE_UNFUSED}"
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
                f"mixes the rows; give that running statistics and eval(), or {_USE_UNFUSED}"
            )


def _buffers_of(layer: Module) -> dict[Slot, Tensor]:
    return {
        (module, name): buffer
        for module in layer.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if modules.is_ordinary(buffer) and not buffer.is_meta
    }


def _random_state(gpus: list[torch.device]) -> Tensor:
    return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])


def _rows_differ(found: Tensor, expected: Tensor, limit: float) -> Tensor:
    """Whether any row differs by more than `limit` times its norm."""
    wide = expected.to(torch.promote_types(expected.dtype, torch.float32))
    return (_norms_of(found - wide) > limit * _norms_of(wide)).any()


def _norms_of(logits: Tensor) -> Tensor:
    """Each row's norm, in which the -inf of a masked class counts as zero."""
    finite = logits.detach().nan_to_num(0, 0, 0)
    wide = torch.promote_types(logits.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(finite, dim=-1, dtype=wide)
    return norms


def _are_close(
    a: Tensor, b: Tensor, *, exactly: bool = False, precision: torch.dtype | None = None
) -> bool:
    """Whether half of the digits agree, since sums on a GPU need not repeat bit for bit."""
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
