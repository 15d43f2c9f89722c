"""Tensors that are computed only if something other than a fused operator needs them.

A lazy tensor records the steps that its `Form` can absorb, such as a scale or a reshape. A call
that the form can fuse never computes it. Any other use makes the recorded calls, just as the model
made them, so a model whose last steps are unknown is still right.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from tilewright._errors import ArgumentError, StaleTensorError
from tilewright._patch import steps
from tilewright._patch.source import Modes, Source
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dynamo, subclasses, version_counters

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad_fn", "is_leaf")
_KINDS = ("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_quantized", "is_nested")
_METHODS = ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, *_KINDS, "nbytes", "itemsize")),
    *(getattr(Tensor, name) for name in (*_METHODS, "element_size", "__len__")),
    torch.is_floating_point,
}


class Form:
    """What a fused operator must know of the steps so far. This base class fuses nothing."""

    def after(self, step: steps.Step) -> Form | None:
        return None

    def fuse(self, lazy: Lazy, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of a call that has `lazy` among its arguments, if that can stay lazy."""
        return None


class _Value:
    """The calls that give a lazy tensor, and their result once they are made."""

    def __init__(
        self, source: Source, parent: _Value | None, call: Callable[..., Tensor], layout: Tensor
    ) -> None:
        self.source, self.layout = source, layout
        self.modes = Modes(source.device)
        self.calls: list[tuple[Callable[..., Tensor], Modes]] = [
            *(parent.calls if parent else ()),
            (call, self.modes),
        ]
        self.result: Tensor | None = None
        self.version = 0
        self._parent = parent
        self._children: list[weakref.ref[_Value]] = []
        if parent:
            parent._children.append(weakref.ref(self))

    def compute(self) -> Tensor:
        """Computes all values of the source at once, since a write to one may reach another."""
        if self.result is None:
            if self._parent:
                self._parent.compute()
            else:
                self._compute_from(*self.source.tensors(thorough=True))
        assert self.result is not None
        return self.result

    def _compute_from(self, *inputs: Tensor) -> None:
        with self.modes.restored():
            result = self.calls[-1][0](*inputs)
        for reference in self._children:
            if child := reference():
                child._compute_from(result)
        self.result, self.version = result, version_counters.edit_count(result)

    def release_parents(self) -> None:
        """Lets go of the intermediate results, as the model itself would have."""
        self._parent = None


class Lazy(Tensor):
    """See the module's text. `defer` makes one."""

    form: Form
    _value: _Value
    _lease: object
    #: The `grad_fn` that it was made with. An autograd.Function that returns it gives it another.
    _node: object
    _real: Tensor | None = None

    @property
    def source(self) -> Source:
        return self._value.source

    def is_pending(self) -> bool:
        """Whether its form still describes it, and its history."""
        return self._value.result is None and self.grad_fn is self._node

    def computed(self, needed_by: str) -> Tensor:
        if self._real is None:
            self.source.needed_by = self.source.needed_by or needed_by
            real = self._value.compute()
            self._value.release_parents()
            with subclasses.unintercepted():
                if self.grad_fn is not self._node:
                    with torch.inference_mode(False), torch.enable_grad():
                        real = _Attach.apply(self, real.detach())
            self._real, self._lease = real, None
        return self._real

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _intercept(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++, which has already recorded the call for autograd."""
        args, kwargs = subclasses.replace_all(
            Lazy, lambda x: x._value.compute().detach(), (args, kwargs)
        )
        return func(*args, **kwargs or {})


def defer(source: Source, form: Form, layout: Tensor, lease: object = None) -> Lazy:
    """The result of `source`, which has the shape, strides and type of the meta tensor `layout`."""
    return _new(_Value(source, None, source.function, layout), form, lease)


def _new(value: _Value, form: Form, lease: object) -> Lazy:
    is_recorded = all(modes.has_grad for _, modes in value.calls)
    with subclasses.unintercepted():
        lazy: Lazy = _Defer.apply(value, *value.source.tensors() * is_recorded)
        lazy.form, lazy._value, lazy._lease, lazy._node = form, value, lease, lazy.grad_fn
    return lazy


@dynamo.untraced
def _intercept(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if func in _METADATA and isinstance(first, Lazy) and first._real is None:
        with subclasses.unintercepted():
            return func(*args, **kwargs)
    for lazy in (*args, *kwargs.values()):
        if isinstance(lazy, Lazy) and lazy.is_pending():
            result = lazy.form.fuse(lazy, func, args, kwargs)
            if result is None and lazy is first:
                result = _record(args[0], func, args[1:], kwargs)
            if result is not None:
                return result
    if _is_hook_of_a_library(func, args):
        with subclasses.unintercepted():
            return func(*args, **kwargs)
    _refuse_fused_gradient(func, args, kwargs)
    name = getattr(func, "__name__", str(func))
    args, kwargs = subclasses.replace_all(Lazy, lambda x: x.computed(name), (args, kwargs))
    return func(*args, **kwargs)


def _record(lazy: Lazy, func: Any, args: Any, kwargs: dict[str, Any]) -> Lazy | None:
    source = lazy.source
    if func is Tensor.clone and not source.is_fused:  # DDP clones outputs; others want a snapshot
        return None
    found = steps.recognise(func, lazy._value.layout, source.device, *args, **kwargs)
    form = found and lazy.form.after(found[0])
    if not found or not form:
        return None
    value = _Value(source, lazy._value, lambda x: func(x, *args, **kwargs), found[1])
    return _new(
        value, form if value.modes.has_grad == source.modes.has_grad else Form(), lazy._lease
    )


def _is_hook_of_a_library(func: Any, args: Any) -> bool:
    """FSDP hooks every output, to learn when backward starts. It hooks the loss too."""
    if func is not Tensor.register_hook or not args[0].source.is_fused:
        return False
    owner = getattr(getattr(args[1], "func", args[1]), "__module__", None) or ""
    return owner.startswith(("torch.", "tilewright."))


def _refuse_fused_gradient(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    def refuse(lazy: Lazy) -> Tensor:
        if lazy.source.is_fused:
            raise ArgumentError(
                f"a patched model has fused {lazy.source.name} with their use, so their gradient "
                "never exists; put a hook on the layer that makes them, or remove the patch"
            )
        return lazy

    if func in (Tensor.retain_grad, Tensor.register_hook):
        refuse(args[0])
    elif func in (torch.autograd.grad, torch.autograd.backward):
        subclasses.replace_all(Lazy, refuse, kwargs.get("inputs", args[1:2]))


class _Defer(torch.autograd.Function):
    """Gives a lazy tensor its history, for an autograd.Function, which takes it unintercepted."""

    @staticmethod
    def forward(ctx: Any, value: _Value, *tensors: Tensor) -> Lazy:
        ctx.value = value
        ctx.set_materialize_grads(False)
        return subclasses.without_memory(Lazy, value.layout, value.source.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        value: _Value = ctx.value
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        if value.result is not None and version_counters.edit_count(value.result) != value.version:
            raise StaleTensorError(
                f"{value.source.name} were changed in place, and an autograd.Function took them; "
                "give it a clone, or remove the patch"
            )
        has_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Each alias stops the search, which would otherwise reach a tied weight twice.
            aliases = inputs = [x.view_as(x) for x in value.source.tensors()]
        for call, modes in value.calls:
            with modes.restored():
                inputs = [call(*inputs)]
        wanted = [x for x in aliases if x.requires_grad]
        found = iter(torch.autograd.grad(inputs, wanted, gradient, create_graph=has_graph))
        return None, *(next(found) if x.requires_grad else None for x in aliases)


class _Attach(torch.autograd.Function):
    """`real`, with the history of `lazy`."""

    @staticmethod
    def forward(ctx: Any, lazy: Lazy, real: Tensor) -> Tensor:
        return real.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
