"""The public functions' checks, random draws and reductions. torch.compile traces them all."""

from collections.abc import Collection, Iterable
from numbers import Real

from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch
from tilewright.ops._types import INTEGERS, check_float_type

_REDUCTIONS = ("mean", "sum", "none", "mean_batch", "mean_volume", "mean_per_label")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} is {value!r}, but must be one of {', '.join(choices)}")


def check_reduction(reduction: str | None) -> None:
    if reduction is not None:
        check_choice("reduction", reduction, _REDUCTIONS)


def check_flag(name: str, value: bool) -> None:
    if value not in (True, False):
        raise ArgumentError(f"{name} is {value!r}, but must be True or False")


def check_probability(name: str, value: float) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name} is {value!r}, but must be a number from 0 to 1")


def check_floats(name: str, x: Tensor, *axes: str) -> None:
    _check_axes(name, x, axes)
    check_float_type(name, x)


def check_batch(
    name: str, scores: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor
) -> None:
    """Checks that the three integer tensors fit the batch of `scores`, whose name is `name`."""
    for other, x, axes in (
        ("targets", targets, ("B", "U")),
        ("logit_lengths", logit_lengths, ("B",)),
        ("target_lengths", target_lengths, ("B",)),
    ):
        check_integers(name, scores, other, x, *axes)


def check_integers(name: str, scores: Tensor, other: str, x: Tensor, *axes: str) -> None:
    """Checks that `x`, whose name is `other`, fits the batch of `scores`."""
    _check_axes(other, x, axes)
    if x.dtype not in INTEGERS:
        raise ArgumentError(f"{other} is {x.dtype}, but must be int32 or int64")
    if x.is_meta and not scores.is_meta:  # PyTorch would silently skip the kernels
        raise ArgumentError(f"{name} is on {scores.device}, but {other} on meta")
    check_same("samples", name, scores.shape[0], other, x.shape[0])


def check_ranges(name: str, scores: Tensor, ranges: Tensor) -> None:
    check_integers(name, scores, "ranges", ranges, "B", "T", "S")
    check_same("frames", name, scores.shape[1], "ranges", ranges.shape[1])
    if ranges.shape[2] == 0:
        raise ArgumentError(f"ranges has shape {tuple(ranges.shape)}, but a window needs a column")


def check_device(name: str, x: Tensor, other: str, y: Tensor) -> None:
    if x.device != y.device:
        raise ArgumentError(f"{name} is on {x.device}, but {other} on {y.device}")


def check_same(what: str, name: str, count: int, other: str, other_count: int) -> None:
    if count != other_count:
        raise ArgumentError(f"{name} has {count} {what}, but {other} has {other_count}")


def _check_axes(name: str, x: Tensor, axes: tuple[str, ...]) -> None:
    if not isinstance(x, Tensor):
        raise ArgumentError(f"{name} is a {type(x).__name__}, but must be a tensor")
    if x.ndim != len(axes):
        raise ArgumentError(f"{name} has shape {tuple(x.shape)}, but must be ({', '.join(axes)})")


def listed(name: str, durations: Iterable[int] | None) -> list[int]:
    if durations is None:
        return []
    if not isinstance(durations, Iterable):
        raise ArgumentError(f"{name} is {durations!r}, but must be a list of whole numbers")
    return list(durations)


def tdt_durations(durations: Iterable[int] | None) -> list[int]:
    frames = listed("durations", durations)
    if not frames:
        raise ArgumentError(
            f"durations is {durations!r}, but no path can end without a positive one"
        )
    return frames


def optional_durations(durations: Iterable[int] | None) -> list[int]:
    return [] if durations is None else tdt_durations(durations)


def draw_rnnt(omega: float) -> Tensor | None:
    """Draws whether a call of TDT computes RNN-T instead, on the CPU, where reading is free."""
    check_probability("omega", omega)
    return torch.rand((), device="cpu", dtype=torch.float32) < omega if omega > 0 else None


def reduce(costs: Tensor, target_lengths: Tensor, reduction: str | None) -> Tensor:
    if reduction is None or reduction == "none":
        return costs
    if reduction == "sum":
        return costs.sum()
    if reduction == "mean_volume":
        labels = target_lengths.sum().clamp(min=1)
        return costs.sum() / (labels.cpu() if costs.is_cpu else labels)
    if reduction == "mean_per_label":
        return (costs / beside(costs, target_lengths).clamp(min=1)).mean()
    return costs.mean()


def beside(other: Tensor, x: Tensor) -> Tensor:
    """`x` on the device of `other`. A copy to a GPU does not wait for it."""
    return x.to(other.device, non_blocking=not other.is_cpu)
