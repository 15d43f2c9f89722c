"""Offloading each call of a model's `forward`.

An attachment stands in for `forward`, since module hooks are not run after Ctrl-C and would be
saved with the model. Being a bound method, the stand-in is saved as the model's own `forward`.
"""

import inspect
import types
import weakref
from contextlib import AbstractContextManager
from typing import Any

from tilewright._errors import ArgumentError
from tilewright._torch import torch

# A `forward` that another library had put on the instance waits in the model under this name and
# a number, so that a copy of the model gets a copy of it.
_DISPLACED = "_forward_before_offload_"


class Attachment:
    """What `Offloader.attach` returns."""

    def __init__(self, offloader: AbstractContextManager[Any], model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module):
            raise ArgumentError(f"attach takes a torch.nn.Module, not a {type(model).__name__}")
        state = vars(model)
        earlier = getattr(state.get("forward"), "_attachment", None)
        if earlier is not None and earlier._is_outermost_in(model):
            earlier._leave(model)
        self._offloader: AbstractContextManager[Any] | None = offloader
        self._model = weakref.ref(model)
        self._displaced = f"{_DISPLACED}{id(self)}" if "forward" in state else None
        self._stand_in = self._wrap(inspect.signature(model.forward))
        if self._displaced:
            state[self._displaced] = state["forward"]
        state["forward"] = types.MethodType(self._stand_in, model)

    def _wrap(self, signature: inspect.Signature) -> types.FunctionType:
        def forward(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._displaced:
                own = getattr(model, self._displaced)
            else:
                own = types.MethodType(type(model).forward, model)
            if self._offloader is None or model is not self._model() or not torch.is_grad_enabled():
                return own(*args, **kwargs)
            with self._offloader:
                return own(*args, **kwargs)

        # Trainers choose a model's inputs by its signature.
        first = inspect.Parameter("_model", inspect.Parameter.POSITIONAL_ONLY)
        shown = signature.replace(parameters=[first, *signature.parameters.values()])
        vars(forward).update(__signature__=shown, _attachment=self)
        return forward  # type: ignore[return-value]

    def _is_outermost_in(self, model: torch.nn.Module) -> bool:
        return getattr(vars(model).get("forward"), "__func__", None) is self._stand_in

    def _leave(self, model: torch.nn.Module) -> None:
        if model is self._model():
            self._offloader = None
        del model.forward
        if self._displaced:
            vars(model)["forward"] = vars(model).pop(self._displaced)

    def remove(self) -> None:
        """Stops offloading the model."""
        self._offloader = None  # which is enough if something has wrapped the stand-in since
        model = self._model()
        if model is not None and self._is_outermost_in(model):
            self._leave(model)
