"""Predicts a step's waits for a budget and a bandwidth, with the offloader's planner."""

import numbers
from collections.abc import Iterable

from tilewright import _core
from tilewright._errors import ArgumentError

Size = int | float | str


def _rate(bandwidth: Size | None, name: str) -> float:
    if bandwidth is None:
        raise ArgumentError(f'{name} is None; give bytes a second, such as "2GB/s"')
    if isinstance(bandwidth, numbers.Real) and not isinstance(bandwidth, bool):
        return float(bandwidth)
    size = bandwidth.strip().removesuffix("/s") if isinstance(bandwidth, str) else bandwidth
    return _core.parse_bytes(size, name)


def plan(
    activations: Iterable[_core.offload.Activation],
    *,
    budget: Size,
    bandwidth: Size,
    read_bandwidth: Size | None = None,
) -> _core.offload.Plan:
    """Chooses what to move and when to reload it, and predicts the waits. Nothing is run.

    `activations` may be a report's. `bandwidth` is in bytes a second, or text such as "2GB/s"; it
    holds for reads too, unless `read_bandwidth` is given.
    """
    activations = list(activations)
    for index, activation in enumerate(activations):
        if not isinstance(activation, _core.offload.Activation):
            raise ArgumentError(f"activation {index} is {activation!r}, not an offload.Activation")
    write = _rate(bandwidth, "bandwidth")
    read = write if read_bandwidth is None else _rate(read_bandwidth, "read_bandwidth")
    return _core.offload.plan(activations, _core.parse_bytes(budget, "budget"), write, read)


plan.__module__ = "tilewright.offload"
