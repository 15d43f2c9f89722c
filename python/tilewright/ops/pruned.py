"""Pruned RNN-T, with the names and signatures of k2 and fast_rnnt. See docs/transducer.md.

A row of `boundary` is (0, 0, labels, frames), and None means full lengths.
"""

from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch
from tilewright.ops._transducer import arguments, windows
from tilewright.ops._transducer.lattice import LossOptions
from tilewright.ops._transducer.losses import transducer_loss
from tilewright.ops._transducer.simple import simple_loss

__all__ = [
    "do_rnnt_pruning",
    "get_rnnt_prune_ranges",
    "rnnt_loss_pruned",
    "rnnt_loss_simple",
    "rnnt_loss_smoothed",
]


def rnnt_loss_simple(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Tensor | tuple[Tensor, tuple[Tensor, Tensor]]:
    """The RNN-T loss of the logits `am[:, :, None] + lm[:, None]`, which are never stored.

    `lm` is (B, U + 1, V), `am` is (B, T, V) and `symbols` is (B, U). With `return_grad`, the result
    is `(loss, (px_grad, py_grad))`: the probability that a path takes each label, (B, U, T + 1),
    and each blank, (B, U + 1, T).
    """
    options = _options("rnnt_loss_simple", termination_symbol, rnnt_type, delay_penalty)
    return _smoothed(lm, am, symbols, boundary, 0.0, 0.0, options, reduction, return_grad)


def rnnt_loss_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Tensor | tuple[Tensor, tuple[Tensor, Tensor]]:
    """As `rnnt_loss_simple`, but a share of each log-probability comes from `lm` or `am` alone.

    `am` alone is weighted by the mean of softmax(lm) over the whole batch, padding included.
    """
    arguments.check_probability("lm_only_scale", lm_only_scale)
    arguments.check_probability("am_only_scale", am_only_scale)
    options = _options("rnnt_loss_smoothed", termination_symbol, rnnt_type, delay_penalty)
    scales = lm_only_scale, am_only_scale
    return _smoothed(lm, am, symbols, boundary, *scales, options, reduction, return_grad)


def get_rnnt_prune_ranges(
    px_grad: Tensor, py_grad: Tensor, boundary: Tensor | None, s_range: int
) -> Tensor:
    """Each frame's window of S consecutive columns, as int64 (B, T, S).

    S is `s_range`, but at most U + 1. If a sample would have no path, S is raised, with a warning.
    """
    arguments.check_floats("px_grad", px_grad, "B", "U", "T + 1")
    arguments.check_floats("py_grad", py_grad, "B", "U + 1", "T")
    arguments.check_device("py_grad", py_grad, "px_grad", px_grad)
    samples, columns, frames = py_grad.shape
    if px_grad.shape != (expected := (samples, columns - 1, frames + 1)):
        raise ArgumentError(
            f"px_grad has shape {tuple(px_grad.shape)}, but must be (B, U, T + 1) = {expected}"
        )
    boundary = _checked_boundary("py_grad", py_grad, boundary, columns - 1, frames)
    size = windows.size_for(s_range, boundary, columns)
    return windows.choose_windows(px_grad.detach(), py_grad.detach(), boundary, size)


def do_rnnt_pruning(am: Tensor, lm: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `am` (B, T, C) and of `lm` (B, U + 1, C) for each cell of the windows.

    Both results are (B, T, S, C). `joint_rnnt_loss(..., ranges=ranges)` does without them.
    """
    arguments.check_floats("am", am, "B", "T", "C")
    arguments.check_floats("lm", lm, "B", "U + 1", "C")
    arguments.check_same("samples", "am", am.shape[0], "lm", lm.shape[0])
    arguments.check_ranges("am", am, ranges)
    if lm.shape[1] == 0:
        raise ArgumentError(f"lm has shape {tuple(lm.shape)}, but needs U + 1 rows")
    rows = windows.window_rows(arguments.beside(lm, ranges), lm.shape[1])
    gathered = lm.flatten(0, 1).index_select(0, rows.flatten())
    return am[:, :, None].expand(*ranges.shape, -1), gathered.view(*ranges.shape, lm.shape[2])


def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
) -> Tensor:
    """The RNN-T loss of the paths inside the windows `ranges`, for (B, T, S, V) `logits`."""
    arguments.check_reduction(reduction)
    options = _options("rnnt_loss_pruned", termination_symbol, rnnt_type, delay_penalty)
    arguments.check_floats("logits", logits, "B", "T", "S", "V")
    arguments.check_integers("logits", logits, "symbols", symbols, "B", "U")
    arguments.check_ranges("logits", logits, ranges)
    arguments.check_same("cells a frame", "logits", logits.shape[2], "ranges", ranges.shape[2])
    boundary = _checked_boundary("logits", logits, boundary, symbols.shape[1], logits.shape[1])
    labels, frames = boundary[:, 2], boundary[:, 3]
    options = options._replace(ranges=ranges, boundary=boundary)
    costs, _ = transducer_loss(logits, symbols, frames, labels, *options)
    return arguments.reduce(costs, labels, reduction)


def _options(caller: str, blank: int, rnnt_type: str, delay_penalty: float) -> LossOptions:
    if rnnt_type != "regular":
        raise ArgumentError(f"rnnt_type is {rnnt_type!r}, but only 'regular' is supported")
    return LossOptions(caller, blank, [], [], 0.0, delay_penalty=delay_penalty)


def _checked_boundary(
    name: str, scores: Tensor, boundary: Tensor | None, labels: int, frames: int
) -> Tensor:
    """The kernels check its values."""
    if boundary is None:
        boundary = scores.new_zeros(scores.shape[0], 4, dtype=torch.int64)
        boundary[:, 2], boundary[:, 3] = labels, frames
    arguments.check_integers(name, scores, "boundary", boundary, "B", "4")
    if boundary.shape[1] != 4:
        raise ArgumentError(f"boundary has shape {tuple(boundary.shape)}, but must be (B, 4)")
    return boundary


def _smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    boundary: Tensor | None,
    lm_only_scale: float,
    am_only_scale: float,
    options: LossOptions,
    reduction: str | None,
    return_grad: bool,
) -> Tensor | tuple[Tensor, tuple[Tensor, Tensor]]:
    arguments.check_reduction(reduction)
    arguments.check_flag("return_grad", return_grad)
    arguments.check_floats("am", am, "B", "T", "V")
    arguments.check_floats("lm", lm, "B", "U + 1", "V")
    arguments.check_same("samples", "am", am.shape[0], "lm", lm.shape[0])
    arguments.check_same("classes", "am", am.shape[2], "lm", lm.shape[2])
    arguments.check_device("am", am, "lm", lm)
    arguments.check_integers("am", am, "symbols", symbols, "B", "U")
    if lm.shape[1] != symbols.shape[1] + 1:
        raise ArgumentError(
            f"lm has {lm.shape[1]} rows a sample, but must have U + 1 = {symbols.shape[1] + 1}"
        )
    boundary = _checked_boundary("am", am, boundary, symbols.shape[1], am.shape[1])
    costs, px_grad, py_grad, _ = simple_loss(
        am, lm, lm_only_scale, am_only_scale, symbols, *options._replace(boundary=boundary)
    )
    loss = arguments.reduce(costs, boundary[:, 2], reduction)
    return (loss, (px_grad, py_grad)) if return_grad else loss
