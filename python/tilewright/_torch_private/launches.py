"""What a kernel's launch must know of PyTorch: version counters, and whether a tracer is active.

python/bindings/call.cpp calls `hooks` when it first meets a PyTorch tensor.
"""

import types
from collections.abc import Callable
from typing import Any

import torch  # not from tilewright._torch, since a kernel takes the tensors of any version

from tilewright._torch_private.assumption import assumption

_C: Any = torch._C
_ops: Any = torch._ops

# Cheap C functions that every launch calls. If all return false, `refusal_reason` can be skipped.
_PROBES = (
    _C._len_torch_dispatch_stack,
    _C._is_torch_function_mode_enabled,
    _C._is_tracing,
    _C._are_functorch_transforms_active,
)

# The public function wraps this one in Python code, which a pending Ctrl-C would abort.
_increment_versions = _C._increment_version


def hooks() -> tuple[Callable[..., Any], ...]:
    """A function that bumps a list of tensors' versions, `refusal_reason`, and the probes."""
    _launches_behave()
    return _increment_versions, refusal_reason, *_PROBES


def is_traced() -> bool:
    """Whether make_fx, torch.export or the like is intercepting PyTorch's operators.

    Modes that only observe, as FlopCounterMode does, do not count. PyTorch suspends a tracer while
    it runs an operator.
    """
    _launches_behave()
    keys = _C._TorchDispatchModeKey
    return any(
        _C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)
    ) or any(
        _ops._get_dispatch_mode_pre_dispatch(key) is not None
        for key in (keys.PROXY, keys.FUNCTIONAL)
        if _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)
    )


def _is_in_autograd_function() -> bool:
    """Only an autograd.Function's forward and inference mode turn forward-mode AD off."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def refusal_reason(tensor: torch.Tensor) -> str | None:
    """Why a kernel must refuse `tensor`, if a tracer or a transform would miss the launch."""
    if _C._functorch.is_functorch_wrapped_tensor(tensor):
        return "cannot be read in place: it belongs to a transform of torch.func"
    if is_traced():
        return "is being traced by make_fx, torch.export, FakeTensorMode or the like"
    # torch.jit.trace records an autograd.Function as one call, which it later runs again.
    if _C._is_tracing() and not _is_in_autograd_function():
        return "is being traced by torch.jit.trace"
    return None


@assumption("tracers can be detected, and a tensor's version can be increased")
def _launches_behave() -> bool:
    x = torch.zeros(1)
    _increment_versions([x])
    quiet = not any(probe() for probe in _PROBES) and refusal_reason(x) is None
    return quiet and x._version == 1 and _sees_a_tracing_mode(x) and _sees_a_transform(x)


def _is_refused(x: torch.Tensor) -> bool:
    return any(probe() for probe in _PROBES) and refusal_reason(x) is not None


def _sees_a_tracing_mode(x: torch.Tensor) -> bool:
    key = _C._TorchDispatchModeKey.PROXY
    _C._set_dispatch_mode(types.SimpleNamespace(_mode_key=key))  # a real one takes seconds to load
    try:
        return _is_refused(x)
    finally:
        _C._unset_dispatch_mode(key)


def _sees_a_transform(x: torch.Tensor) -> bool:
    level = _C._functorch._vmap_increment_nesting(1, "error")
    try:
        return _is_refused(_C._functorch._add_batch_dim(x, 0, level))
    finally:
        _C._functorch._vmap_decrement_nesting()
