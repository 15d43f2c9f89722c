"""A module's hooks and call path, and the dictionaries in which it keeps its state."""

import contextlib
import sys
import types
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, cast

from tilewright._torch import Tensor, torch
from tilewright._torch_private.assumption import assumption

Module = torch.nn.Module
#: A parameter or a buffer: the module that holds it, and its name there.
Slot = tuple[Module, str]

_C: Any = torch._C
_module: Any = torch.nn.modules.module
_overrides: Any = torch.overrides
_FAKE = torch._subclasses.fake_tensor.FakeTensor
_FUNCTIONAL = torch._subclasses.functional_tensor.FunctionalTensor
_CALL = Module._call_impl.__code__


# While torch.fx or torch.export traces, `Module.__call__` is a wrapper that changes no result.
_CALL_FILES = (_module.__file__, torch.fx._symbolic_trace.__file__)


def _is_written_in(files: tuple[str | None, ...], function: Any) -> bool:
    """A patch can copy a function's name and module, but not its code."""
    return type(function) is types.FunctionType and function.__code__.co_filename in files


#: PyTorch's own `Linear.forward`, or None if that was patched before this import.
LINEAR_FORWARD = (
    torch.nn.Linear.forward
    if _is_written_in((torch.nn.modules.linear.__file__,), torch.nn.Linear.forward)
    else None
)


#: The method by which DataParallel copies a module.
REPLICATE = "_replicate_for_data_parallel"


def calls_only(module: Module, forward: Any) -> bool:
    """Whether a call of `module` runs the method `forward` and nothing else."""
    _hooks_are_found()
    kind = type(module)
    return (
        _is_bound(module.forward, forward, module)
        and _is_written_in(_CALL_FILES, kind.__call__)
        and _is_written_in(_CALL_FILES, kind._call_impl)
        and "_call_impl" not in module.__dict__
        and not _has_hooks(module)
        and not _has_global_hooks()
    )


def running() -> Module | None:
    """The innermost module that this thread is calling. Unlike a hook, this leaves no trace."""
    _calls_are_found()
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _CALL:
        frame = frame.f_back
    return None if frame is None else cast(Module, frame.f_locals["self"])


@assumption("a module's forward is called from the frame of `_call_impl`")
def _calls_are_found() -> bool:
    class Probe(Module):
        def forward(self) -> bool:
            return running() is self

    return bool(Probe()()) and running() is None


def _is_bound(method: Any, function: Any, module: Module) -> bool:
    """`method` may be an instance attribute: removing a wrapper often leaves the stock method."""
    is_method = type(method) is types.MethodType
    return is_method and method.__func__ is function and method.__self__ is module


def _has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_foreign_hooks(module: Module) -> bool:
    """Whether a call of `module` runs a hook that is not Tilewright's."""
    _hooks_are_found()
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    tables = [getattr(module, f"_{kind}") for kind in kinds]
    tables += [getattr(_module, f"_global_{kind}") for kind in kinds]
    hooks = [getattr(hook, "func", hook) for table in tables for hook in table.values()]
    return not all(str(getattr(hook, "__module__", "")).startswith("tilewright.") for hook in hooks)


def _has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def is_stock_linear() -> bool:
    """Whether torch.nn.functional.linear is neither patched nor open to a user's function mode."""
    return torch.nn.functional.linear is _C._nn.linear and all(
        type(mode).__module__.startswith(("torch.", "tilewright."))
        for mode in _overrides._get_current_function_mode_stack()
    )


def is_ordinary(tensor: Any) -> bool:
    """Whether `tensor` is dense and overrides no function, or is a tracer's proxy for a tensor."""
    kind = type(tensor)
    if issubclass(kind, torch.fx.Proxy):
        return True
    if kind not in (Tensor, torch.nn.Parameter, _FAKE, _FUNCTIONAL) and not (
        isinstance(tensor, Tensor)
        and kind.__torch_function__ is _C._disabled_torch_function_impl
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    ):
        return False
    return tensor.layout is torch.strided and not tensor.is_quantized


def _table_of(slot: Slot) -> dict[str, Any]:
    module, name = slot
    if name in module._parameters:
        return module._parameters
    return module._buffers if name in module._buffers else vars(module)


@contextlib.contextmanager
def substituted(tensors: Mapping[Slot, Tensor]) -> Iterator[None]:
    """Puts other tensors in the places of parameters, buffers or attributes, and runs no hook."""
    originals = {slot: _table_of(slot)[slot[1]] for slot in tensors}
    try:
        for slot, tensor in tensors.items():
            _table_of(slot)[slot[1]] = tensor
        yield
    finally:
        for slot, tensor in originals.items():
            _table_of(slot)[slot[1]] = tensor


class State:
    """A snapshot of what a call of a module depends on, except the contents of objects.

    It has the attributes, parameters, buffers and hooks of the module and its submodules, which
    parameters are frozen, and the torch function modes.
    """

    def __init__(self, module: Module) -> None:
        self._attributes = [(each, _copied(vars(each))) for each in module.modules()]
        self._trained = [(each, each.requires_grad) for each in module.parameters() if each.is_leaf]
        self._modes = _overrides._get_current_function_mode_stack()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Restores the snapshot within a `with` block. Changes made in the block are discarded."""
        present = [(module, dict(vars(module))) for module, _ in self._attributes]
        modes = _overrides._get_current_function_mode_stack()
        flipped = [(each, then) for each, then in self._trained if each.requires_grad != then]
        try:
            for parameter, then in flipped:
                parameter.requires_grad = then
            _install([(module, _copied(then)) for module, then in self._attributes], self._modes)
            yield
        finally:
            _install(present, modes)
            for parameter, then in flipped:
                parameter.requires_grad = not then


def bare_copy(module: Module, parts: Mapping[str, Any], training: bool) -> Module:
    """A module of the same class and attributes, with no hooks and with copies of its children.

    `parts` take the places of children and parameters. Buffers are cloned.
    """
    copy = object.__new__(type(module))
    state = _copied(vars(module))
    state = {
        name: x
        for name, x in state.items()
        if not isinstance(x, types.MethodType) or x.__self__ is not module
    }
    vars(copy).update(state | vars(Module()), training=training)
    for name, child in module._modules.items():
        is_copied = name not in parts and child is not None
        copy._modules[name] = bare_copy(child, {}, training) if is_copied else parts.get(name)  # type: ignore[arg-type]
    copy._parameters.update({name: parts.get(name, x) for name, x in module._parameters.items()})
    copy._buffers.update(
        {name: x if x is None else x.clone() for name, x in module._buffers.items()}
    )
    return copy


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.copy() if type(value) in (dict, OrderedDict) else value
        for name, value in attributes.items()
    }


def _install(attributes: list[tuple[Module, dict[str, Any]]], modes: list[Any]) -> None:
    for module, values in attributes:
        vars(module).clear()
        vars(module).update(values)
    for _ in _overrides._get_current_function_mode_stack():
        _overrides._pop_mode()
    for mode in modes:
        _overrides._push_mode(mode)


@assumption("a module keeps its hooks, parameters and buffers in dictionaries that it reads")
def _hooks_are_found() -> bool:
    found = []
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        module = Module()
        getattr(module, f"register_{kind}_hook")(lambda *_: None)
        found.append(_has_hooks(module))
    module = Module()
    module.register_buffer("buffer", torch.zeros(1))
    module.register_parameter("parameter", torch.nn.Parameter(torch.zeros(1)))
    other = torch.ones(1)
    with substituted({(module, "buffer"): other, (module, "parameter"): other}):
        found += [module.buffer is other, module.parameter is other]
    with torch.device("cpu"):
        found.append(len(_overrides._get_current_function_mode_stack()) == 1)
    _has_global_hooks()  # registering one would reach other threads' modules
    found.append(hasattr(module, REPLICATE))
    return all(found) and not _has_hooks(module) and module.buffer is not other
