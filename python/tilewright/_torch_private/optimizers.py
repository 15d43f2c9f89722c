"""Replaces the `step` of one optimizer, so that its hooks and schedulers notice no difference."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from tilewright._torch import torch
from tilewright._torch_private.assumption import assumption

Optimizer = torch.optim.Optimizer

_SCHEDULED = "_wrapped_by_lr_sched"


def bare_step(optimizer: Optimizer) -> Callable[[Optimizer], Any]:
    """The `step` of the optimizer's class, without the hooks."""
    _steps_can_be_replaced()
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[no-any-return]


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether something other than a scheduler has replaced the `step` of this instance."""
    step = vars(optimizer).get("step")
    if hasattr(step, _SCHEDULED):
        step = getattr(step, "__wrapped__", None) or step
    return getattr(step, "__func__", step) not in (None, type(optimizer).step)


def replace_step(optimizer: Optimizer, run: Callable[[Any], Any]) -> Callable[[], None]:
    """Has `optimizer.step(closure)` call `run(closure)` between the hooks. Returns its undoing."""
    _steps_can_be_replaced()
    earlier = vars(optimizer).get("step")
    runs = [run]

    def step(self: Optimizer, closure: Any = None) -> Any:
        vars(self)["_opt_called"] = True
        return runs[0](closure) if runs else bare_step(self)(self, closure)  # type: ignore[call-arg]

    hooked = Optimizer.profile_hook_step(step)
    if hasattr(earlier, _SCHEDULED):
        setattr(hooked, _SCHEDULED, True)
    vars(optimizer)["step"] = ours = MethodType(hooked, optimizer)

    def undo() -> None:
        runs.clear()
        present = vars(optimizer).get("step")
        if getattr(present, "__wrapped__", None) is hooked and hasattr(present, _SCHEDULED):
            # A later scheduler goes on calling ours, which now does what the class's does.
            vars(present)["__wrapped__"] = type(optimizer).step
        elif present is ours and earlier is None:
            del vars(optimizer)["step"]
        elif present is ours:
            vars(optimizer)["step"] = earlier

    return undo


@assumption("an optimizer's hooks are run by a wrapper, and a scheduler marks the step it wraps")
def _steps_can_be_replaced() -> bool:
    calls: list[str] = []
    optimizer = torch.optim.SGD([torch.zeros(1, device="cpu", requires_grad=True)], lr=1)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    is_recognised = hasattr(optimizer.step, _SCHEDULED) and not has_own_step(optimizer)
    replace_step(optimizer, lambda _: calls.append(str(bare_step(optimizer)(optimizer))))
    optimizer.step()
    return is_recognised and calls == ["None", "hook"]
