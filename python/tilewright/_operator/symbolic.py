"""Specialises a kernel on tensors that have no data, and gives its results in the same form."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import _core
from tilewright._errors import ArgumentError
from tilewright._outputs import allocate
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dynamo

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "pow")},
    **{name: getattr(operator, name) for name in ("neg", "abs", "eq", "ne", "lt", "le", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "div": operator.truediv,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "select": lambda condition, a, b: a if condition else b,
}


def example(value: Any) -> Any:
    """What a launcher takes in place of a value that is being traced. It adds no guards."""
    if isinstance(value, Tensor):
        shape = [dynamo.example_size(size) for size in value.shape]
        return _core.TensorType(
            value.dtype, shape, (value.device.index or 0) if value.is_cuda else -1
        )
    if isinstance(value, list):
        if all(isinstance(each, Tensor) for each in value):
            # A kernel is specialised on whether a list's shapes are equal, so that needs a guard.
            all(each.shape == value[0].shape for each in value)
        return [example(each) for each in value]
    return dynamo.example_size(value) if isinstance(value, torch.SymInt) else value


def _evaluate(kernel: _core.Specialised, steps: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    values: list[Any] = []
    for name, dtype, numbers, attribute in steps:
        operands = [values[number] for number in numbers]
        is_bool = dtype is _core.DType.bool
        if name == "const":
            value = bool(attribute) if is_bool else attribute
        elif name in ("argument", "tensor"):
            value = inputs[attribute][operands[0]] if operands else inputs[attribute]
        elif name == "count":
            value = len(inputs[attribute])
        elif name == "dim":
            value = operands[0].shape[attribute]
        elif name == "invert":
            value = torch.sym_not(operands[0]) if is_bool else -1 - operands[0]
        elif name == "cast" and dtype in (_core.DType.bool, _core.DType.int64, _core.DType.float64):
            convert = torch.sym_float if dtype is _core.DType.float64 else torch.sym_int
            known = (
                int(bool(operands[0])) if isinstance(operands[0], torch.SymBool) else operands[0]
            )
            value = known != 0 if is_bool else convert(known)
        elif name in _OPERATIONS:
            value = _OPERATIONS[name](*operands)
        else:
            raise ArgumentError(
                f"a size in {kernel.name} is computed with {name}, which PyTorch cannot trace; "
                "compute it outside, and pass it as an int"
            )
        values.append(value)
    return values


def results_for(kernel: _core.Specialised, inputs: Sequence[Any]) -> list[Tensor]:
    """New tensors like the kernel's results, whose sizes follow from those of `inputs`."""
    steps, static_sizes, results = kernel.symbolic_results()
    values = _evaluate(kernel, steps, inputs)
    for number, _ in static_sizes:
        int(values[number])  # which has the tracer guard it
    return [
        allocate(inputs, like, [values[number] for number in shape], dtype)
        for like, shape, dtype in results
    ]
