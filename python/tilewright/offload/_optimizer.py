"""Runs the step of the user's own optimizer a few parameters at a time."""

import inspect
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright import _core
from tilewright._errors import Error
from tilewright._torch import Tensor, torch
from tilewright._torch_private import optimizers
from tilewright.offload import _state
from tilewright.offload._cap import Cap
from tilewright.offload._state import MovableState

Optimizer = torch.optim.Optimizer
Group = dict[str, Any]

# In multiples of a parameter's size: state that does not exist yet, and an update's temporaries.
_NEW_STATE, _TEMPORARIES = 2, 3


def _updates_parameters_singly(kind: type) -> bool:
    """No test can prove this of an optimizer: one may couple its parameters only now and then."""
    if kind.__module__.split(".")[:2] == ["torch", "optim"]:
        return kind is not torch.optim.LBFGS
    if (kind.__module__, kind.__name__) == ("transformers.optimization", "Adafactor"):
        return True
    methods = {name for name, each in vars(kind).items() if callable(each)}
    # PyTorch puts a wrapper of the inherited `step` into each class that it instantiates.
    if inspect.unwrap(kind.step).__qualname__ != f"{kind.__qualname__}.step":  # type: ignore[attr-defined]
        methods.discard("step")
    return methods <= {"__init__"} and all(map(_updates_parameters_singly, kind.__bases__))


def reason_to_keep_state(optimizer: Optimizer) -> str:
    """Why the optimizer cannot be stepped in parts, or else ""."""
    kind = type(optimizer)
    if not all(
        issubclass(each, Optimizer) for each in kind.__mro__[:-1]
    ) or not _updates_parameters_singly(kind):
        return f"{kind.__name__} may need all its parameters at once"
    if optimizers.has_own_step(optimizer):
        return f"something has replaced the step of this {kind.__name__}"
    for option in "capturable", "differentiable":
        if any(group.get(option) for group in optimizer.param_groups):
            return f"this {kind.__name__} is {option}"
    return ""


@dataclass
class StepFigures:
    """Of one step of an optimizer, in bytes and seconds."""

    seconds: float = 0
    wait: float = 0
    peak: int = 0
    least: int = 0  # the peak, had all the state been out of memory until it was needed


def resident_state(optimizer: Optimizer, cap: Cap) -> int:
    state = optimizer.state
    return sum(_state.bytes_of(state, each) for each in state) - cap.state_store.bytes_moved


def _movable_state(optimizer: Optimizer, cap: Cap) -> MovableState:
    """The stock dictionary stays until something must move, and `load_state_dict` makes another."""
    state: Any = optimizer.state
    if not isinstance(state, MovableState):
        state = optimizer.state = MovableState(state, cap)  # type: ignore[assignment]
    return state  # type: ignore[no-any-return]


def shrink_state(optimizer: Optimizer, cap: Cap, allowance: int) -> None:
    """Moves state out, from the smallest, until at most `allowance` bytes are in memory."""
    if resident_state(optimizer, cap) <= max(allowance, 0):
        return
    state, kept = _movable_state(optimizer, cap), 0
    for parameter in sorted(state, key=lambda each: -_state.bytes_of(state, each)):
        size = _state.bytes_of(state, parameter)
        if kept + size <= allowance and not _state.items_of(state, [parameter]):
            kept += size
        else:
            state.move_out(parameter)
    state.flush()


def _cost(optimizer: Optimizer, group: Group, parameter: Tensor) -> tuple[int, int]:
    """The bytes of a parameter's state, and of its update's temporaries."""
    size = parameter.numel() * parameter.element_size() * (parameter.grad is not None)
    temporaries = 0 if group.get("fused") else _TEMPORARIES * size
    if parameter in optimizer.state:
        return _state.bytes_of(optimizer.state, parameter), temporaries
    return _NEW_STATE * size, temporaries + size * bool(group.get("amsgrad"))


def _step_only(optimizer: Optimizer, part: list[tuple[Group, Tensor]]) -> None:
    groups = optimizer.param_groups
    runs = (list(run) for _, run in itertools.groupby(part, lambda pair: id(pair[0])))
    try:
        optimizer.param_groups = [run[0][0] | {"params": [each for _, each in run]} for run in runs]
        optimizers.bare_step(optimizer)(optimizer)
    finally:
        optimizer.param_groups = groups


def step_in_parts(
    optimizer: Optimizer, cap: Cap, held_state: int, name_of: Callable[[Tensor], str]
) -> StepFigures:
    """`held_state` is the size of the state that was in memory through the latest forward pass."""
    began, gauge, store = time.perf_counter(), cap.gauge, cap.state_store
    pairs = [(group, each) for group in optimizer.param_groups for each in group["params"]]
    costs = [_cost(optimizer, *pair) for pair in pairs]
    resident, whole = resident_state(optimizer, cap), sum(map(sum, costs))
    if gauge.usage() - resident + whole > cap.memory:
        gauge.trim()
    others = gauge.take_peak() - resident
    allowance = cap.engine.state_allowance(sum(state for state, _ in costs), held_state)
    ends, stays = _core.offload.divide_step(costs, cap.memory - others, allowance)
    spans = list(itertools.pairwise([0, *ends]))
    state = optimizer.state if all(stays) else _movable_state(optimizer, cap)
    movable = state if isinstance(state, MovableState) else None

    def needed(start: int, end: int) -> list[Tensor]:
        return [each for _, each in pairs[start:end] if each.grad is not None]

    figures = StepFigures()
    store.take_wait()
    try:
        if movable is not None:
            # State that came back since the last step, as for a `state_dict`, is in the way.
            for (_, parameter), has_place in zip(pairs, stays, strict=True):
                if not has_place:
                    movable.move_out(parameter)
        for (start, end), following in zip(spans, [*spans[1:], (0, 0)], strict=True):
            parameters = needed(start, end)
            held = sum(_state.bytes_of(state, each) for each in parameters)
            new = sum(map(sum, costs[start:end])) - held
            upcoming = _state.items_of(state, needed(*following))
            store.prefetch(_state.items_of(state, parameters), max(new, 0), upcoming, cap.stream)
            del upcoming
            try:
                for parameter in parameters:
                    state.get(parameter)
            except Error as error:
                raise _partly_updated(error, [each for _, each in pairs], start, name_of) from None
            figures.peak = max(figures.peak, gauge.take_peak())
            before = gauge.usage()
            _step_only(optimizer, pairs[start:end])
            peak = gauge.take_peak()
            figures.peak = max(figures.peak, peak)
            figures.least = max(figures.least, others + held + peak - before)
            for index in range(start, end):
                if movable is not None and not stays[index]:
                    movable.move_out(pairs[index][1])
    finally:
        gauge.pause()
        if movable is not None:
            movable.flush()
    figures.seconds, figures.wait = time.perf_counter() - began, store.take_wait()
    return figures


def _partly_updated(
    error: Error, parameters: list[Tensor], done: int, name_of: Callable[[Tensor], str]
) -> Error:
    updated = "No parameter has been updated"
    if done:
        updated = (
            f"Of the {len(parameters)} parameters in param_groups, the first {done} have been "
            f"updated, up to {name_of(parameters[done - 1])}, and the rest have not"
        )
    return Error(f"cannot reload the optimizer's state: {error}. {updated}.")
