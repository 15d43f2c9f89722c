"""Offloading each call of a model's `forward`.

An attachment puts a stand-in in place of `forward`, since module hooks are not run after Ctrl-C and
would be saved with the model. Other libraries wrap, unwrap and copy `forward` too, so a stand-in
looks like what it replaces: it is a bound method only if that was one. A copy does not offload.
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

# Accelerate keeps the forward that it has wrapped in these, and later puts that one back.
_BEFORE_HOOK, _BEFORE_AUTOCAST = "_old_forward", "_original_forward"
_PLACES = _BEFORE_HOOK, _BEFORE_AUTOCAST, "forward"

# By the id of a stand-in. As an attribute, `functools.wraps` would copy it to other wrappers.
_owners: "weakref.WeakValueDictionary[int, Attachment]" = weakref.WeakValueDictionary()


def _unbound(forward: Any) -> Any:
    return forward.__func__ if isinstance(forward, MethodType) else forward


def _wraps(outer: Forward, inner: Forward) -> bool:
    def is_inner(forward: Forward) -> bool:
        return _unbound(forward) is _unbound(inner)

    return is_inner(inspect.unwrap(outer, stop=is_inner))


def _class_forward(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(model).forward(model, *args, **kwargs)


class _CallableStandIn:
    """For a forward that is not a method of the model, such as a `functools.partial`."""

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
    """What `Offloader.attach` returns."""

    def __init__(self, offloader: AbstractContextManager[Any], model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module):
            raise ArgumentError(f"attach takes a torch.nn.Module, not a {type(model).__name__}")
        self._offloader: AbstractContextManager[Any] | None = offloader
        self._model = weakref.ref(model)
        self._stand_ins: list[tuple[Forward, Forward]] = []  # and what each replaced, both unbound
        state = vars(model)
        for place in _PLACES:
            if earlier := _owners.get(id(_unbound(state.get(place)))):
                earlier._leave(model)

        forwards = {place: state[place] for place in _PLACES if callable(state.get(place))}
        forwards["forward"] = model.forward
        stand_ins = {place: self._stand_in(model, each) for place, each in forwards.items()}
        # unwrap_model follows `__wrapped__` back to the forward from before autocast.
        if original := forwards.pop(_BEFORE_AUTOCAST, None):
            for place, forward in forwards.items():
                if _wraps(forward, original):
                    _unbound(stand_ins[place]).__wrapped__ = _unbound(stand_ins[_BEFORE_AUTOCAST])
        state.update(stand_ins)

    def _stand_in(self, model: torch.nn.Module, forward: Forward) -> Forward:
        if not isinstance(forward, MethodType) or forward.__self__ is not model:
            return self._register(_CallableStandIn(self, forward), forward)
        function: Forward = forward.__func__
        if function is type(model).forward:
            function = _class_forward
        # Trainers choose a model's inputs by its signature. That goes on a twin, or else
        # `functools.wraps` would copy it, with `_model`, to wrappers that are not methods.
        method, twin = self._method(function), self._method(function)
        first = inspect.Parameter("_model", inspect.Parameter.POSITIONAL_ONLY)
        signature = inspect.signature(forward)
        shown = signature.replace(parameters=[first, *signature.parameters.values()])
        vars(twin).update(__signature__=shown)
        vars(method).update(__wrapped__=twin)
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

    def _register(self, stand_in: Forward, replaced: Forward) -> Forward:
        self._stand_ins.append((stand_in, replaced))
        _owners[id(stand_in)] = self
        return stand_in

    def _call(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._offloader is None or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        with self._offloader:
            return forward(*args, **kwargs)

    def _leave(self, model: torch.nn.Module) -> None:
        """`model` may be a copy of the one that is attached."""
        if model is self._model():
            # Where something has wrapped a stand-in, it remains, and only passes calls on.
            self._offloader = None
            for stand_in, forward in self._stand_ins:
                if isinstance(stand_in, _CallableStandIn):
                    stand_in.__wrapped__ = forward
        state = vars(model)
        for place in _PLACES:
            found = _unbound(state.get(place))
            replaced = next((old for new, old in self._stand_ins if new is found), None)
            if replaced is _class_forward and place == "forward":
                del state[place]
            elif replaced is _class_forward:
                state[place] = MethodType(type(model).forward, model)
            elif replaced is not None:
                is_method = isinstance(state[place], MethodType)
                state[place] = MethodType(replaced, model) if is_method else replaced

    def remove(self) -> None:
        """Stops offloading the model."""
        self._offloader = None
        if (model := self._model()) is not None:
            self._leave(model)
