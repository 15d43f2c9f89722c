"""PyTorch's dispatcher: calling it from a custom op, and when a call may bypass it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tilewright._torch import Tensor, torch
from tilewright._torch_private.assumption import assumption

Result = TypeVar("Result")
Op = torch._ops.OpOverload

_C: Any = torch._C
_forward_ad: Any = torch.autograd.forward_ad


def _keys_except(*names: str) -> int:
    keys = 0
    for name in names:
        keys |= _C.DispatchKeySet(getattr(_C.DispatchKey, name)).raw_repr()
    return ~keys


# With any other key, on a tensor or on the thread, something wants to see or change the call:
# a tracer, a mode, a subclass, torch.func, another device or layout, a lazy negation.
_SPECIAL_KEYS = _keys_except(
    *("BackendSelect", "ADInplaceOrView"),
    *("CPU", "AutogradCPU", "AutocastCPU"),
    *("CUDA", "AutogradCUDA", "AutocastCUDA"),
)


def is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether the dispatcher would do nothing but call autograd and then the kernel."""
    _dispatcher_behaves()
    if _C._has_torch_function(tensors) or _C._autograd._profiler_enabled():
        return False
    keys: int = _C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        keys |= _C._dispatch_keys(tensor).raw_repr()
    return not keys & _SPECIAL_KEYS


def is_plain_but_for_modes(tensors: Sequence[Tensor]) -> bool:
    """Whether the call is plain, but for the profiler and for modes of any kind."""
    return not (_C._is_tracing() or is_transformed()) and all(
        isinstance(tensor, Tensor) and is_plain_tensor(tensor) for tensor in tensors
    )


def is_plain_tensor(tensor: Tensor) -> bool:
    """Whether it is strided, on the CPU or a GPU, and its memory holds its values."""
    return not _C._dispatch_keys(tensor).raw_repr() & _SPECIAL_KEYS


#: Whether a transform of torch.func is active.
is_transformed: Callable[[], bool] = _C._are_functorch_transforms_active
is_autocasting: Callable[[], bool] = _C._is_any_autocast_enabled
any_requires_grad: Callable[[Sequence[Tensor]], bool] = _C._any_requires_grad


def without_autocast(function: Callable[..., Result], arguments: Sequence[Any]) -> Result:
    if not is_autocasting():
        return function(*arguments)
    with _C._DisableAutocast():
        return function(*arguments)


def any_has_tangent(tensors: Sequence[Tensor]) -> bool:
    return _forward_ad._current_level >= 0 and any(
        _forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def any_is_alias(outputs: tuple[Any, ...], inputs: Sequence[Tensor]) -> bool:
    """Whether one of `outputs` shares its storage with an input or with another output."""
    return bool(_C._any_output_is_alias_to_input_or_output((inputs,), {}, outputs))


def call_below_autograd(op: Op, keys: Any, inputs: Sequence[Any]) -> Any:
    """For an op's Autograd kernel, which was given `keys`."""
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *inputs)


@assumption("the dispatcher's keys and flags tell a plain call from any other")
def _dispatcher_behaves() -> bool:
    x, y = torch.zeros(2, requires_grad=True), torch.zeros(2)
    cpu = _C.DispatchKeySet(_C.DispatchKey.CPU)
    with torch.device("cpu"):
        sees_modes = not is_plain([x])
    with torch.autocast("cpu"):
        sees_autocast = is_autocasting() and not without_autocast(is_autocasting, ())
    return (
        sees_modes
        and sees_autocast
        and is_plain([x, y])
        and not any(is_plain([other]) for other in (y.to("meta"), y._neg_view()))
        and (any_requires_grad([y, x]), any_requires_grad([y])) == (True, False)
        and (any_is_alias((y[1:],), [x, y]), any_is_alias((y,), [x])) == (True, False)
        and not (is_autocasting() or is_transformed() or any_has_tangent([x]))
        and not call_below_autograd(torch.ops.aten.neg.default, cpu, [x]).grad_fn
    )
