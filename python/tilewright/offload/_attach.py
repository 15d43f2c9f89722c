"""Offloads each call of a model's `forward`.

An attachment replaces `forward` with a wrapper, since module hooks are not run after Ctrl-C and
would be saved with the model. Other libraries wrap, unwrap and copy `forward` too, so a wrapper is
a bound method only if the original was. A copy of the model does not offload.
"""

import inspect
import operator
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any

from tilewright._errors import ArgumentError
from tilewright._torch import torch

Forward = Callable[..., Any]

# Accelerate keeps a forward that it has wrapped in these attributes, and later restores it.
_BEFORE_HOOK, _BEFORE_AUTOCAST = "_old_forward", "_original_forward"
_ATTRIBUTES = _BEFORE_HOOK, _BEFORE_AUTOCAST, "forward"

# Each wrapper's attachment, by `id`. `functools.wraps` would copy an attribute to other wrappers.
_owners: "weakref.WeakValueDictionary[int, Attachment]" = weakref.WeakValueDictionary()


def _unbound(forward: Any) -> Any:
    return forward.__func__ if isinstance(forward, MethodType) else forward


def _wraps(outer: Forward, inner: Forward) -> bool:
    def is_inner(forward: Forward) -> bool:
        return _unbound(forward) is _unbound(inner)

    return is_inner(inspect.unwrap(outer, stop=is_inner))


def _class_forward(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(model).forward(model, *args, **kwargs)


class _CallableWrapper:
    """Wraps a forward that is not a method of the model, such as a `functools.partial`."""

    __slots__ = ("__wrapped__", "_attachment", "_forward")

    __wrapped__: Forward

    def __init__(self, attachment: "Attachment", forward: Forward) -> None:
        self._attachment, self._forward = attachment, forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._attachment._call(self._forward, args, kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._forward,), 0)


class Attachment:
    """The link between a model and an offloader, which `Offloader.attach` returns."""

    def __init__(self, offloader: AbstractContextManager[Any], model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module):
            raise ArgumentError(f"attach takes a torch.nn.Module, not a {type(model).__name__}")
        self._offloader: AbstractContextManager[Any] | None = offloader
        self._model = weakref.ref(model)
        #: Each wrapper and the forward that it replaced, both unbound.
        self._wrappers: list[tuple[Forward, Forward]] = []
        state = vars(model)
        for name in _ATTRIBUTES:
            if earlier := _owners.get(id(_unbound(state.get(name)))):
                earlier._unwrap(model)

        forwards = {name: state[name] for name in _ATTRIBUTES if callable(state.get(name))}
        forwards["forward"] = model.forward
        wrappers = {name: self._wrap(model, each) for name, each in forwards.items()}
        # unwrap_model follows `__wrapped__` back to the forward from before autocast.
        if original := forwards.pop(_BEFORE_AUTOCAST, None):
            for name, forward in forwards.items():
                if _wraps(forward, original):
                    _unbound(wrappers[name]).__wrapped__ = _unbound(wrappers[_BEFORE_AUTOCAST])
        state.update(wrappers)

    def _wrap(self, model: torch.nn.Module, forward: Forward) -> Forward:
        if not isinstance(forward, MethodType) or forward.__self__ is not model:
            return self._register(_CallableWrapper(self, forward), forward)
        function: Forward = forward.__func__
        if function is type(model).forward:
            function = _class_forward
        # Trainers choose a model's inputs by its signature. The signature goes on `__wrapped__`, or
        # `functools.wraps` would copy it, with `_model`, to wrappers that are not methods.
        method, inner = self._method(function), self._method(function)
        first = inspect.Parameter("_model", inspect.Parameter.POSITIONAL_ONLY)
        signature = inspect.signature(forward)
        shown = signature.replace(parameters=[first, *signature.parameters.values()])
        vars(inner).update(__signature__=shown)
        vars(method).update(__wrapped__=inner)
        return MethodType(method, model)

    def _method(self, function: Forward) -> Forward:
        # A bound method is pickled by its name, so a saved model gets its class's `forward`.
        def forward(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if model is not self._model():
                return function(model, *args, **kwargs)
            return self._call(function, (model, *args), kwargs)

        if function is not _class_forward:
            forward.__name__ = getattr(function, "__name__", "forward")
        return self._register(forward, function)

    def _register(self, wrapper: Forward, replaced: Forward) -> Forward:
        self._wrappers.append((wrapper, replaced))
        _owners[id(wrapper)] = self
        return wrapper

    def _call(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._offloader is None or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        self._before_forward(args, kwargs)
        with self._offloader:
            return forward(*args, **kwargs)

    def _before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For subclasses."""

    def _unwrap(self, model: torch.nn.Module) -> None:
        """Restores the forwards of `model`, which may be a copy of the attached model."""
        if model is self._model():
            # A wrapper that another library has wrapped stays in place, and only forwards calls.
            self._offloader = None
            for wrapper, forward in self._wrappers:
                if isinstance(wrapper, _CallableWrapper):
                    wrapper.__wrapped__ = forward
        state = vars(model)
        for name in _ATTRIBUTES:
            found = _unbound(state.get(name))
            replaced = next((old for new, old in self._wrappers if new is found), None)
            if replaced is _class_forward and name == "forward":
                del state[name]
            elif replaced is _class_forward:
                state[name] = MethodType(type(model).forward, model)
            elif replaced is not None:
                is_method = isinstance(state[name], MethodType)
                state[name] = MethodType(replaced, model) if is_method else replaced

    def remove(self) -> None:
        """Stops offloading the model."""
        self._offloader = None
        if (model := self._model()) is not None:
            self._unwrap(model)
