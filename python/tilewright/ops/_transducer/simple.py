"""The operator behind the simple and the smoothed loss of `ops.pruned`."""

from typing import NamedTuple

from tilewright import _core
from tilewright._operator import operator
from tilewright._torch import Tensor
from tilewright.ops._executor import Executor
from tilewright.ops._structs import flat_arguments
from tilewright.ops._transducer.arguments import beside
from tilewright.ops._transducer.lattice import LossOptions
from tilewright.ops._types import real_type


class SimpleJoint(NamedTuple):
    am: Tensor
    lm: Tensor
    lm_only_scale: float
    am_only_scale: float


class _Saved(NamedTuple):
    px: Tensor
    py: Tensor
    saved: list[Tensor]


def _driver(
    joint: SimpleJoint, options: LossOptions, saved: _Saved
) -> "_core.transducer.SimpleDriver":
    return _core.transducer.SimpleDriver(
        Executor(joint.am),
        options.checked(joint.am.shape[2]),
        (joint.am, joint.lm),
        float(joint.lm_only_scale),
        float(joint.am_only_scale),
        (saved.px, saved.py),
        saved.saved,
    )


@flat_arguments
def _run_loss(
    joint: SimpleJoint, symbols: Tensor, options: LossOptions, costs: Tensor, saved: _Saved
) -> None:
    assert options.boundary is not None
    boundary = beside(costs, options.boundary)
    transcripts = [beside(costs, symbols), boundary[:, 3], boundary[:, 2]]
    _driver(joint, options, saved).forward(options.caller, transcripts, boundary, costs)


@operator(_run_loss)
@flat_arguments
def simple_loss(
    joint: SimpleJoint, symbols: Tensor, options: LossOptions
) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    (samples, frames, classes), columns = joint.am.shape, joint.lm.shape[1]
    costs = joint.am.new_empty(samples, dtype=real_type(joint.am, joint.lm))
    shape = samples, frames, columns, classes
    return (
        costs,
        costs.new_empty(samples, columns - 1, frames + 1),
        costs.new_empty(samples, columns, frames),
        _core.transducer.allocate_simple(Executor(costs), shape, costs.dtype),
    )


@flat_arguments
def _run_backward(
    joint: SimpleJoint,
    options: LossOptions,
    saved: _Saved,
    grad_costs: Tensor,
    grad_am: Tensor,
    grad_lm: Tensor,
) -> None:
    _driver(joint, options, saved).backward(grad_costs.contiguous(), grad_am, grad_lm)


@operator(_run_backward)
@flat_arguments
def simple_loss_backward(
    joint: SimpleJoint, options: LossOptions, saved: _Saved, grad_costs: Tensor
) -> tuple[Tensor, Tensor]:
    return grad_costs.new_empty(joint.am.shape), grad_costs.new_empty(joint.lm.shape)


@simple_loss.backward
@flat_arguments
def _(
    joint: SimpleJoint, options: LossOptions, saved: _Saved, grad_costs: Tensor
) -> dict[str, Tensor]:
    grad_am, grad_lm = simple_loss_backward(*joint, *options, *saved, grad_costs)
    return {"am": grad_am, "lm": grad_lm}
